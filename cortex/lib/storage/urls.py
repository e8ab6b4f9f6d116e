"""Places in storage, written as absolute local paths or as `s3://bucket/key`."""

import os
import posixpath
import re

from cortex.lib.errors import StorageError
from cortex.lib.wording import quote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
MAX_NAME_PARTS = 64


def is_remote(url: str) -> bool:
    return url[:5].lower() == "s3://"


def problem(url: str) -> str | None:
    """Why this is not a place that can be read, if it is not."""
    if is_remote(url) and split(url)[0]:
        return None
    if url.lower().startswith("s3:"):
        return f"{quote(url)} names no bucket; write s3://bucket/key"
    if match := _SCHEME.match(url):
        return f"{match[0]} is not supported; copy {quote(url)} to a local folder or to s3://"
    return None


def split(url: str) -> tuple[str, str]:
    """An S3 URL's bucket and key. Keys are taken as written: `?`, `#` and `%` are not special."""
    bucket, _, key = url[5:].partition("/")
    return bucket, key


def bucket_root(url: str) -> str:
    return f"s3://{split(url)[0]}"


def resolve(folder: str, path: str) -> str:
    """`path` as seen from `folder`."""
    if is_remote(path):
        return "s3://" + path[5:]
    path = os.path.expanduser(path)
    if is_remote(folder) and not os.path.isabs(path):
        return "s3://" + posixpath.normpath(f"{folder[5:]}/{path}")
    return os.path.normpath(os.path.join(folder, path))


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def parent(url: str) -> str:
    if is_remote(url) and not split(url)[1].strip("/"):
        return bucket_root(url)
    return url.rstrip("/").rpartition("/")[0] or "/"


def basename(url: str) -> str:
    return url.rstrip("/").rpartition("/")[2]


def confined(name: str, source: str) -> str:
    """A name from a listing, an archive or a model, as a path that stays inside its folder."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name or not parts:
        raise StorageError(
            f"{source}: {quote(name)} points outside its folder; rename or remove it"
        )
    if len(parts) > MAX_NAME_PARTS:
        raise StorageError(f"{source}: {quote(name)} is more than {MAX_NAME_PARTS} folders deep")
    return "/".join(parts)
