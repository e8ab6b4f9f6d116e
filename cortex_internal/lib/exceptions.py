"""Provides Cortex's exceptions under the module name that its later releases used."""

from cortex.lib.exceptions import CortexException, UserException, UserRuntimeException

__all__ = ["CortexException", "UserException", "UserRuntimeException"]
