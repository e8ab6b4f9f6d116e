"""Decides which requests to a model may run together, and joins and splits their rows."""
