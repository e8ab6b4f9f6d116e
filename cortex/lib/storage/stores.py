"""Chooses the storage that a URL is in."""

from functools import cached_property

from cortex.lib.storage import urls
from cortex.lib.storage.base import Storage
from cortex.lib.storage.local import LocalStorage


class Stores:
    def of(self, url: str) -> Storage:
        return self._s3 if urls.is_remote(url) else LocalStorage()

    @cached_property
    def _s3(self) -> Storage:
        from cortex.lib.storage.s3 import S3Storage  # boto3 is slow to import

        return S3Storage()
