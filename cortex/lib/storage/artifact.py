"""Describes a set of files that the download cache fetches as one, and detects changes to them."""

import hashlib
import os
from collections.abc import Iterable

from msgspec import Struct

from cortex.lib.errors import StorageError
from cortex.lib.storage.base import Entry
from cortex.lib.storage.local import LocalStorage


class Artifact(Struct, frozen=True):
    """Holds files that are fetched together, exactly as they were listed.

    Listings are saved in the cache as JSON, so the names of the fields are a stored format.
    """

    source: str  # the path in the spec
    url: str  # the files' folder, or the one file or archive
    entries: tuple[Entry, ...]
    folder: str | None = None  # for local files, the folder that their names are relative to
    is_archive: bool = False
    sha256: str | None = None  # the expected hash of the first entry
    is_unopened: bool = False  # one file, not yet read for the names of its external weights
    ctimes: tuple[int, ...] = ()  # of local files, as `cp -p` may leave a file's tag unchanged
    linked: tuple[str, ...] = ()  # other names in `folder`, which the copy gets as symbolic links

    def stamp(self) -> str:
        """Return a digest that changes whenever one of the files does."""
        files = [(entry.name, entry.size, entry.tag) for entry in self.entries]
        return digest(files, self.sha256, *self.ctimes)


def digest(*parts: object) -> str:
    """Return a short hash of some values. Stored names and keys depend on how it is computed."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def has_changed(artifact: Artifact) -> bool:
    """Return whether an artifact's local files are no longer those that were listed."""
    if artifact.folder is None:
        return False
    return not has_same_tags(artifact) or ctimes_of(artifact.entries) != artifact.ctimes


def has_same_tags(artifact: Artifact) -> bool:
    """Return whether each local file has the inode, size and mtime with which it was listed."""
    try:
        return all(LocalStorage().stat(entry.url).tag == entry.tag for entry in artifact.entries)
    except StorageError:
        return False


def ctimes_of(entries: Iterable[Entry]) -> tuple[int, ...]:
    """Return when each local file last changed in any way, or 0 for one that is gone."""

    def ctime(path: str) -> int:
        try:
            return os.stat(path).st_ctime_ns
        except OSError:
            return 0

    return tuple(ctime(entry.url) for entry in entries)


def sha256_of(entry: Entry) -> str:
    """Return a local file's SHA-256. Raises ObjectChanged unless the file is as it was listed."""
    found = hashlib.sha256()
    for chunk in LocalStorage().read(entry, 0, entry.size):
        found.update(chunk)
    return found.hexdigest()


def content_digest(entries: Iterable[Entry], *, reads_files: bool = True) -> str:
    """Return a hash of local files' names and sizes and, with `reads_files`, of their bytes.

    Raises StorageError if a file that it reads has changed since it was listed.
    """
    found = hashlib.sha256()
    for entry in entries:
        found.update(ascii((entry.name, entry.size)).encode())
        for chunk in LocalStorage().read(entry, 0, entry.size) if reads_files else ():
            found.update(chunk)
    return found.hexdigest()
