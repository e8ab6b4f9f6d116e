"""A model's files and versions."""
