"""Chooses the storage for a path or URL."""

import pkgutil
from typing import cast

from cortex.lib.errors import StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.base import Storage, Writable

# By URL scheme. Each is imported on first use, as its library may be optional or slow to import.
_CLASSES = {
    "": "cortex.lib.storage.local:LocalStorage",
    "s3": "cortex.lib.storage.s3:S3Storage",
    "https": "cortex.lib.storage.web:WebStorage",
    "http": "cortex.lib.storage.web:WebStorage",
    "gs": "cortex.lib.storage.hosted:GcsStorage",
    "az": "cortex.lib.storage.hosted:AzureStorage",
    "hf": "cortex.lib.storage.hosted:HuggingFaceStorage",
}


class Stores:
    """Holds one Storage for each URL scheme, so that connections and rate limits are shared."""

    def __init__(self) -> None:
        self._by_scheme: dict[str, Storage] = {}

    def of(self, url: str) -> Storage:
        """Return the storage that a path or URL is in."""
        scheme = urls.scheme(url) if urls.is_remote(url) else ""
        if scheme not in self._by_scheme:
            try:
                # Threads that race here must all get the same instance.
                self._by_scheme.setdefault(scheme, pkgutil.resolve_name(_CLASSES[scheme])())
            except ImportError as error:
                if scheme not in ("gs", "az", "hf"):
                    raise
                raise StorageError(
                    f"{scheme}:// needs the fsspec extra ({error}); "
                    "run pip install 'cortex-serve[fsspec]'"
                ) from None
        return self._by_scheme[scheme]

    def writable(self, url: str) -> Writable:
        """Return the storage for a URL that is known to be local or in S3."""
        return cast(Writable, self.of(url))
