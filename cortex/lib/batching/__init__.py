"""Runs requests together: at a model, or through a predictor's own batch method."""
