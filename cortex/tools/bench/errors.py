"""Why a load test does not run."""

from cortex.lib.errors import StartError


class BenchError(StartError):
    """The server cannot be started or reached, or it refuses the first request."""


class BadArgument(BenchError):
    """The command line is wrong."""
