"""Chooses the storage for a path or URL."""

import pkgutil
from typing import TYPE_CHECKING, cast

from cortex.lib.errors import StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.base import Storage, Writable
from cortex.lib.storage.local import LocalStorage

if TYPE_CHECKING:
    from cortex.lib.storage.s3 import S3Storage

# These are imported on first use, as their libraries are slow to import or optional.
_CLASSES = {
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
        self._remote: dict[str, Storage] = {}

    def of(self, url: str) -> Storage:
        """Return the storage that a path or URL is in."""
        if not urls.is_remote(url):
            return LocalStorage()
        if (scheme := urls.scheme(url)) not in self._remote:
            try:
                # Threads that race here must all get the same instance.
                self._remote.setdefault(scheme, pkgutil.resolve_name(_CLASSES[scheme])())
            except ImportError as error:
                if scheme not in ("gs", "az", "hf"):
                    raise
                raise StorageError(
                    f"{scheme}:// needs the fsspec extra ({error}); "
                    "run pip install 'cortex-serve[fsspec]'"
                ) from None
        return self._remote[scheme]

    def writable(self, url: str) -> Writable:
        """Return the storage for a URL that is known to be local or in S3."""
        return cast(Writable, self.of(url))

    def s3(self) -> "S3Storage":
        """Return the storage for s3:// URLs, which has a few operations of its own."""
        return cast("S3Storage", self.of("s3://"))
