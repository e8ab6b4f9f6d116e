"""Runs a Seldon class of either generation."""
