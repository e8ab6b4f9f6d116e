"""The interface that every kind of storage implements, and the choice of one for a path or URL."""

import pkgutil
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Protocol, TypeVar, cast

from msgspec import Struct
from msgspec.structs import astuple, replace

from cortex.lib.errors import AccessDenied, NotInStorage, StorageError, StorageUnavailable
from cortex.lib.storage import urls

MAX_FILES = 100_000
CHUNK_BYTES = 1024**2
# What storage may raise when a folder is asked for as a file, or a file as a folder.
WRONG_KIND_ERRORS = (AccessDenied, NotInStorage, StorageUnavailable)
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

T = TypeVar("T")


class Entry(Struct, frozen=True, eq=False):
    """Describes one file in storage. Entries that differ only in `modified` are equal."""

    name: str  # relative to the folder that was listed
    url: str
    size: int
    tag: str  # changes when the content does, like an ETag
    modified: float = 0.0  # in seconds since the epoch

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and astuple(self)[:-1] == astuple(other)[:-1]

    def __ne__(self, other: object) -> bool:
        return not self == other  # A Struct's own __ne__ would compare by identity.

    def __hash__(self) -> int:
        return hash(astuple(self)[:-1])


class Storage(Protocol):
    """Lists and reads the files in one kind of storage. Every failure is a StorageError."""

    def origin(self) -> str:
        """Return the endpoint, which tells apart two stores that have the same URLs."""

    def stat(self, url: str) -> Entry:
        """Describe the file at `url`. Raises NotInStorage if there is none, as for a folder."""

    def walk(self, url: str) -> Iterator[Entry]:
        """Yield every file below the folder `url`."""

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        """Yield bytes `start` to `stop`. Raises ObjectChanged unless the file is as listed."""

    def write(self, url: str, data: bytes) -> None:
        """Create or replace a file atomically."""


class Writable(Storage, Protocol):
    """Adds the operations with which a server keeps its own files, on disk or in S3."""

    def write_private(self, url: str, data: bytes) -> None:
        """Write a file that only its owner can read."""

    def create(self, url: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several callers that race, one gets True."""

    def upload(self, url: str, file: Path) -> None:
        """Write the content of a local file, which need not fit in memory."""

    def fetch(self, url: str) -> bytes | None:
        """Return a file's whole content, even while it is being replaced, or None if absent."""

    def starting_with(self, start: str) -> Iterator[Entry]:
        """Yield every file whose URL begins with `start`."""

    def remove(self, url: str) -> None:
        """Remove a file, if it exists."""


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
                extra = "huggingface" if scheme == "hf" else "fsspec"
                raise StorageError(
                    f"{scheme}:// needs the {extra} extra ({error}); "
                    f"run pip install 'cortex-serve[{extra}]'"
                ) from None
        return self._by_scheme[scheme]

    def writable(self, url: str) -> Writable:
        """Return the storage for a URL that is known to be local or in S3."""
        return cast(Writable, self.of(url))


def list_folder(storage: Storage, url: str) -> list[Entry]:
    """Return the files below a folder, sorted, without junk, and with names safe to write."""
    listed = list(islice(storage.walk(url), MAX_FILES + 1))
    if len(listed) > MAX_FILES:
        raise StorageError(f"{url} holds more than {MAX_FILES:,} files; name a folder inside it")
    entries = [
        replace(entry, name=urls.safe_relative_path(entry.name, url))
        for entry in listed
        if not is_junk_file(entry.name)
    ]
    if not all(entry.size for entry in entries):
        # Some tools mark a folder with an empty object of the folder's own name.
        folders = {str(parent) for x in entries for parent in PurePosixPath(x.name).parents}
        entries = [entry for entry in entries if entry.size or entry.name not in folders]
    if not entries:
        raise NotInStorage(f"there are no files under {url}; check the path, or upload them")
    return sorted(entries, key=lambda entry: (entry.name, entry.url))


def is_junk_file(name: str) -> bool:
    """Return whether this is a file that a desktop or a tool leaves beside the real ones."""
    parts = name.split("/")
    return (
        "__MACOSX" in parts
        or parts[-1] in (".DS_Store", "Thumbs.db")
        or parts[-1].startswith("._")
        or parts[-1].endswith("_$folder$")
    )


def file_or_folder(url: str, as_file: Callable[[str], T], as_folder: Callable[[str], T]) -> T:
    """Call `as_file` or `as_folder`, whichever works. The URL's name says which to try first."""
    if urls.is_web(url):
        return as_file(url)
    has_suffix = "." in url.rpartition("/")[2]
    first, second = (as_file, as_folder) if has_suffix else (as_folder, as_file)
    try:
        return first(url)
    except WRONG_KIND_ERRORS as error:
        try:
            return second(url)
        except StorageUnavailable:  # The path may exist, so report the outage.
            raise
        except WRONG_KIND_ERRORS:
            raise error from None
