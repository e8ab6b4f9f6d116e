"""Cortex's exceptions, under their later name."""

from cortex.lib.exceptions import CortexException, UserException, UserRuntimeException

__all__ = ["CortexException", "UserException", "UserRuntimeException"]
