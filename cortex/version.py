"""Holds the package's version. It imports nothing, so that any layer may import it."""

__version__ = "0.1.0"
