"""Storage in S3, or in anything that speaks its protocol."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from botocore import exceptions as boto

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
)
from cortex.lib.storage import urls
from cortex.lib.storage.aws import (
    SET_CREDENTIALS,
    AwsService,
    code_of,
    denial,
    is_transient_error,
    sanitize,
    status_of,
    translate_aws_errors,
)
from cortex.lib.storage.stores import CHUNK_BYTES, MAX_FILES, Entry

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
# How the names of directory buckets (S3 Express), and of their access points, end.
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")


class S3Storage:
    """Reads and writes objects, as a Writable. Errors name the permission that is missing."""

    def __init__(self) -> None:
        self._aws = AwsService("s3")

    @property
    def _client(self) -> "S3Client":
        client: S3Client = self._aws.client()
        return client

    def origin(self) -> str:
        return urlsplit(self._aws.endpoint).hostname or ""

    def stat(self, url: str) -> Entry:
        bucket, key = urls.split(url)
        if not key or key.endswith("/"):
            raise NotInStorage(f"{url} is a folder, not a file")
        with self._translate_errors(url, "s3:GetObject"):
            try:
                head = self._client.head_object(Bucket=bucket, Key=key)
            except boto.ClientError as error:
                if status_of(error) >= 500:
                    raise
                # An answer to HEAD has no body, and only the body says what is wrong.
                self._client.get_object(Bucket=bucket, Key=key)["Body"].close()
                head = self._client.head_object(Bucket=bucket, Key=key)
        modified = head["LastModified"].timestamp()
        return Entry(urls.basename(url), url, head["ContentLength"], head["ETag"], modified)

    def walk(self, url: str) -> Iterator[Entry]:
        return self.starting_with(url.rstrip("/") + "/", url)

    def starting_with(self, start: str, url: str | None = None) -> Iterator[Entry]:
        """Yield every file whose URL begins with `start`. Errors quote `url`, if it is given."""
        bucket, prefix = urls.split(start)
        if not bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES):
            yield from self._list(bucket, prefix, prefix, url or start)
            return
        # A directory bucket lists only whole folders, unsorted. Jobs need a stable order.
        entries = self._list(bucket, prefix[: prefix.rfind("/") + 1], prefix, url or start)
        yield from sorted(islice(entries, MAX_FILES), key=lambda entry: entry.url)
        yield from entries

    def _list(self, bucket: str, asked: str, prefix: str, url: str) -> Iterator[Entry]:
        """List the keys that start with `asked`, and yield the files that start with `prefix`."""
        with self._translate_errors(url, "s3:ListBucket"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=asked):
                for item in page.get("Contents", ()):
                    key = item["Key"]
                    if key.startswith(prefix) and not key.endswith("/"):
                        name = key.removeprefix(prefix).lstrip("/")
                        place, modified = f"s3://{bucket}/{key}", item["LastModified"].timestamp()
                        yield Entry(name, place, item["Size"], item["ETag"], modified)

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        if start >= stop:
            return
        bucket, key = urls.split(entry.url)
        try:
            with self._translate_errors(entry.url, "s3:GetObject"):
                body = self._client.get_object(
                    Bucket=bucket, Key=key, IfMatch=entry.tag, Range=f"bytes={start}-{stop - 1}"
                )["Body"]
                try:
                    yield from body.iter_chunks(CHUNK_BYTES)
                finally:
                    body.close()
        except NotInStorage:
            raise ObjectChanged(f"{entry.url} was removed while it was being read") from None

    def write(self, url: str, data: bytes) -> None:
        bucket, key = urls.split(url)
        with self._translate_errors(url, "s3:PutObject"):
            self._client.put_object(Bucket=bucket, Key=key, Body=data)

    def write_private(self, url: str, data: bytes) -> None:
        """Write with no ACL, which most buckets refuse. An object is private by default."""
        self.write(url, data)

    def create(self, url: str, data: bytes) -> bool:
        bucket, key = urls.split(url)
        try:
            with self._translate_errors(url, "s3:PutObject"):
                self._client.put_object(Bucket=bucket, Key=key, Body=data, IfNoneMatch="*")
        except ObjectChanged:
            return False
        return True

    def upload(self, url: str, file: Path, sent: Callable[[int], None] | None = None) -> None:
        """Upload a local file. `sent` is called with counts of bytes, from several threads."""
        bucket, key = urls.split(url)
        with self._translate_errors(url, "s3:PutObject"), file.open("rb") as stream:
            self._client.upload_fileobj(stream, bucket, key, Callback=sent)

    def copy(self, source: str, url: str) -> None:
        """Copy an object within S3, so that nothing passes through this machine."""
        bucket, key = urls.split(source)
        with self._translate_errors(url, "s3:PutObject"):
            self._client.copy({"Bucket": bucket, "Key": key}, *urls.split(url))

    def fetch(self, url: str) -> bytes | None:
        bucket, key = urls.split(url)
        try:
            with self._translate_errors(url, "s3:GetObject"):
                return self._client.get_object(Bucket=bucket, Key=key)["Body"].read()
        except NotInStorage:
            return None

    def content_type(self, url: str) -> str:
        """Return the Content-Type that an object was stored with."""
        bucket, key = urls.split(url)
        with self._translate_errors(url, "s3:GetObject"):
            return self._client.head_object(Bucket=bucket, Key=key).get("ContentType", "")

    def remove(self, url: str) -> None:
        bucket, key = urls.split(url)
        with self._translate_errors(url, "s3:DeleteObject"):
            self._client.delete_object(Bucket=bucket, Key=key)

    @contextmanager
    def _translate_errors(self, url: str, action: str) -> Iterator[None]:
        endpoint = self._aws.endpoint
        try:
            with translate_aws_errors(url, "S3", endpoint):
                yield
        except boto.ClientError as error:
            raise _storage_error(error, url, action, endpoint) from None


def _storage_error(error: boto.ClientError, url: str, action: str, endpoint: str) -> StorageError:
    code, status = code_of(error), status_of(error)
    if code == "NoSuchBucket":
        return StorageError(
            f'{url}: there is no bucket "{urls.split(url)[0]}" at {endpoint}; '
            "check its name and AWS_ENDPOINT_URL"
        )
    if code in _BAD_CREDENTIALS:
        return StorageError(f"{url}: S3 refused the credentials ({code}); {SET_CREDENTIALS}")
    if code == "AccessDenied":
        return AccessDenied(f"{url}: {denial(error, action)}")
    if status == 404:
        return NotInStorage(f"{url} does not exist; check the key, or upload it")
    if status in (412, 416):
        return ObjectChanged(f"{url} changed while it was being read")
    if is_transient_error(error) or code == "ConditionalRequestConflict":
        return StorageUnavailable(f"{url}: S3 at {endpoint} answered {status} {code}; try later")
    return StorageError(f"{url}: {sanitize(error)}")
