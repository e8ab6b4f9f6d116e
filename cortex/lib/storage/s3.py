"""Storage in S3, or in anything that speaks its protocol."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import boto3
import urllib3
from botocore import exceptions as boto
from botocore.config import Config

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
)
from cortex.lib.storage import urls
from cortex.lib.storage.base import CHUNK_BYTES, Entry

_SET_CREDENTIALS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or run under an IAM role"
)
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_BROKEN_CONNECTION = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


class S3Storage:
    """The endpoint, region and credentials come from boto3's chain, which also refreshes them."""

    def __init__(self) -> None:
        config = Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard"})
        try:
            session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
            self._client = session.client("s3", config=config)
        except (boto.BotoCoreError, ValueError) as error:
            raise StorageError(f"cannot set up S3: {error}; check the AWS settings") from None

    def origin(self) -> str:
        return urlsplit(self._client.meta.endpoint_url).hostname or ""

    def stat(self, url: str) -> Entry:
        bucket, key = urls.split(url)
        if not key or key.endswith("/"):
            raise NotInStorage(f"{url} is a folder, not a file")
        with self._explained(url, "s3:GetObject"):
            try:
                head = self._client.head_object(Bucket=bucket, Key=key)
            except boto.ClientError as error:
                if _status(error) >= 500:
                    raise
                # An answer to HEAD has no body, and only the body says what is wrong.
                self._client.get_object(Bucket=bucket, Key=key)["Body"].close()
                head = self._client.head_object(Bucket=bucket, Key=key)
        modified = head["LastModified"].timestamp()
        return Entry(urls.basename(url), url, head["ContentLength"], head["ETag"], modified)

    def walk(self, url: str) -> Iterator[Entry]:
        bucket, prefix = urls.split(url.rstrip("/") + "/")
        with self._explained(url, "s3:ListBucket"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix):
                for item in page.get("Contents", ()):
                    key = item["Key"]
                    if not key.endswith("/"):
                        name = key.removeprefix(prefix).lstrip("/")
                        place, modified = f"s3://{bucket}/{key}", item["LastModified"].timestamp()
                        yield Entry(name, place, item["Size"], item["ETag"], modified)

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        if start >= stop:
            return
        bucket, key = urls.split(entry.url)
        try:
            with self._explained(entry.url, "s3:GetObject"):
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
        with self._explained(url, "s3:PutObject"):
            self._client.put_object(Bucket=bucket, Key=key, Body=data)

    def write_private(self, url: str, data: bytes) -> None:
        """An object is private unless the bucket's policy shares it. Most buckets refuse ACLs."""
        self.write(url, data)

    def remove(self, url: str) -> None:
        bucket, key = urls.split(url)
        with self._explained(url, "s3:DeleteObject"):
            self._client.delete_object(Bucket=bucket, Key=key)

    @contextmanager
    def _explained(self, url: str, action: str) -> Iterator[None]:
        endpoint = self._client.meta.endpoint_url
        try:
            yield
        except boto.ClientError as error:
            raise _refusal(error, url, action, endpoint) from None
        except boto.NoCredentialsError:
            raise StorageError(f"{url}: no AWS credentials found; {_SET_CREDENTIALS}") from None
        except boto.SSLError as error:
            raise StorageError(f"{url}: {error}; check the endpoint and AWS_CA_BUNDLE") from None
        except _BROKEN_CONNECTION as error:
            raise StorageUnavailable(
                f"{url}: cannot reach S3 at {endpoint} ({type(error).__name__}); "
                "check the network and AWS_ENDPOINT_URL"
            ) from None
        except boto.BotoCoreError as error:
            raise StorageError(f"{url}: {error}") from None


def _status(error: boto.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _refusal(error: boto.ClientError, url: str, action: str, endpoint: str) -> StorageError:
    code, status = error.response.get("Error", {}).get("Code", ""), _status(error)
    if code == "NoSuchBucket":
        return StorageError(
            f'{url}: there is no bucket "{urls.split(url)[0]}" at {endpoint}; '
            "check its name and AWS_ENDPOINT_URL"
        )
    if code in _BAD_CREDENTIALS:
        return StorageError(f"{url}: S3 refused the credentials ({code}); {_SET_CREDENTIALS}")
    if code == "AccessDenied":
        return AccessDenied(f"{url}: access denied; allow {action} on it for these credentials")
    if status == 404:
        return NotInStorage(f"{url} does not exist; check the key, or upload it")
    if status in (412, 416):
        return ObjectChanged(f"{url} changed while it was being read")
    if status >= 500 or status in (408, 429):
        return StorageUnavailable(f"{url}: S3 at {endpoint} answered {status} {code}; try later")
    return StorageError(f"{url}: {error}")
