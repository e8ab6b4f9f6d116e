"""Cortex Serve's public Python API. Importing it loads nothing heavy."""

from cortex.lib.errors import HTTPError, StartError

TYPE_CHECKING = False  # as in `typing`, which is slow to import
if TYPE_CHECKING:
    from cortex.embed import LoadedApi, create_app, load

__all__ = ["HTTPError", "LoadedApi", "StartError", "__version__", "create_app", "load"]
__version__ = "0.1.0"

_MODULES = {"LoadedApi": "loaded", "create_app": "application", "load": "loaded"}

if not TYPE_CHECKING:  # or a checker would take any misspelt name for one of these

    def __getattr__(name):
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module 'cortex' has no attribute {name!r}")
        return getattr(import_module(f"cortex.serve.embedded.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
