"""Reads tables that come as text, for requests and for jobs. Nothing here imports NumPy."""
