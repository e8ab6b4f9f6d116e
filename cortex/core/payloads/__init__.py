"""Gives `predict` its payload in the type that it is annotated with."""
