"""Seldon."""
