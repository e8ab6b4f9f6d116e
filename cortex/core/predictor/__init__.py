"""Builds a `Predictor` from a user's class, or from a model with no code."""
