"""Cortex Serve's public Python API. Importing it loads nothing heavy."""

from cortex.lib.errors import HTTPError, StartError
from cortex.version import __version__

__all__ = ["HTTPError", "LoadedApi", "StartError", "__version__", "create_app", "load"]

TYPE_CHECKING = False  # as in `typing`, which is slow to import
if TYPE_CHECKING:
    from cortex.embed import LoadedApi, create_app, load
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'cortex' has no attribute {name!r}")
        import cortex.embed  # lazy: it imports the whole server

        return getattr(cortex.embed, name)

    def __dir__():
        return __all__
