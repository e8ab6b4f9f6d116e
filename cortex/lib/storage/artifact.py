"""Describes a set of files that the download cache fetches as one, and detects changes to them."""

import hashlib

from msgspec import Struct

from cortex.lib.errors import StorageError
from cortex.lib.storage.base import Entry
from cortex.lib.storage.local import LocalStorage, ctimes_of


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

    def fingerprint(self) -> str:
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
