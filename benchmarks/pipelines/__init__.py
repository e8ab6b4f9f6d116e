"""Measures servers that hold several APIs."""
