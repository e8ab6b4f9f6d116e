"""Chooses the storage that a URL is in."""

from typing import TYPE_CHECKING, cast

from cortex.lib.errors import StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.base import Storage, Writable
from cortex.lib.storage.local import LocalStorage

if TYPE_CHECKING:
    from cortex.lib.storage.s3 import S3Storage


class Stores:
    def __init__(self) -> None:
        self._remote: dict[str, Storage] = {}

    def of(self, url: str) -> Storage:
        if not urls.is_remote(url):
            return LocalStorage()
        scheme = urls.scheme(url)
        # Threads that race here all get the first one's, which may remember what it has seen.
        return self._remote.get(scheme) or self._remote.setdefault(scheme, _remote(scheme))

    def writable(self, url: str) -> Writable:
        """`url` is local or in S3."""
        return cast(Writable, self.of(url))

    def s3(self) -> "S3Storage":
        return cast("S3Storage", self.of("s3://"))


def _remote(scheme: str) -> Storage:
    """Each library is slow to import, and some are optional."""
    if scheme == "s3":
        from cortex.lib.storage.s3 import S3Storage

        return S3Storage()
    if scheme in ("https", "http"):
        from cortex.lib.storage.web import WebStorage

        return WebStorage()

    from cortex.lib.storage.hosted import HostedStorage

    try:
        if scheme == "gs":
            from cortex.lib.storage.gcs import Gcs

            return HostedStorage(Gcs())
        if scheme == "az":
            from cortex.lib.storage.azure_blobs import AzureBlobs

            return HostedStorage(AzureBlobs())
        from cortex.lib.storage.hugging_face import HuggingFace

        return HostedStorage(HuggingFace())
    except ImportError as error:
        raise StorageError(
            f"{scheme}:// needs the fsspec extra ({error}); run pip install 'cortex-serve[fsspec]'"
        ) from None
