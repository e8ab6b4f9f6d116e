"""Cortex Serve's public Python API. Importing it loads nothing heavy."""

from cortex.lib.errors import HTTPError

__all__ = ["HTTPError", "__version__"]
__version__ = "0.1.0"
