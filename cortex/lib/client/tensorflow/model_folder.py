"""The folder from which a TF Serving reads our models, and the record of which are in use.

TF Serving cannot be asked for its list of models, and each reload replaces that whole list. So
every process that registers models builds the list from this folder. A version is `NAME/NUMBER/`.
It is in use while any process has a shared lock on `NAME/.NUMBER.json`, so a crash leaves no
version in use.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from cortex.lib.client.tensorflow.connection import CallFailed
from cortex.lib.errors import ModelError
from cortex.lib.storage.local import explained, link_or_copy
from cortex.models.protocol import Export

FORMAT = 1
_RECORDS = "*/.*.json"


class StoredVersion(Struct, frozen=True):
    """One version in the folder. `number` is what TF Serving calls it."""

    name: str
    number: int
    key: str  # of the edition whose files it has
    format: int = FORMAT


class ModelFolder:
    """Call every method inside `locked`, which excludes other threads and other processes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = FileLock(root / ".lock")
        self._descriptors: dict[StoredVersion, int] = {}  # with this process's shared locks

    @contextmanager
    def locked(self, timeout: float = -1) -> Iterator[None]:
        """Hold the folder's lock. Raises StorageError, or CallFailed after `timeout` seconds."""
        with explained(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                lock = self._lock.acquire(timeout)
            except Timeout:
                raise CallFailed("DEADLINE_EXCEEDED", "it is busy with another load") from None
            with lock:
                yield

    def base_path(self, name: str) -> Path:
        """Return the folder that holds a model's numbered versions."""
        return self.root / (name.replace(os.sep, "_").lstrip(".") or "model")

    def has(self, name: str, number: int) -> bool:
        """Return whether there are files under that number, in use or not."""
        return (self.base_path(name) / str(number)).exists()

    def in_use(self) -> list[StoredVersion]:
        """Return the versions that any live process uses."""
        return [_read(path) for path in sorted(self.root.glob(_RECORDS)) if _is_locked(path)]

    def add(self, export: Export, number: int) -> StoredVersion:
        """Put an export's files under a number that has none.

        No symbolic link is made, as TF Serving's container may lack its target.
        """
        version = StoredVersion(export.name, number, export.key)
        self.base_path(export.name).mkdir(exist_ok=True)
        self._record(version).write_bytes(msgspec.json.encode(version))
        folder = self._files(version)
        for name in export.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(export.folder / name, folder / name)
        return version

    def use(self, version: StoredVersion) -> None:
        """Mark a version as in use until `release`, or until this process ends."""
        self._descriptors[version] = descriptor = os.open(self._record(version), os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def release(self, version: StoredVersion) -> None:
        descriptor = self._descriptors.pop(version)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have a copy, which stays open
        os.close(descriptor)

    def remove_all_but(self, listed: list[StoredVersion]) -> None:
        """Delete the other versions' files.

        Base paths stay: while one that it has been given is missing, TF Serving loads nothing.
        """
        for folder in {*self.root.glob("*/[0-9]*")} - {*map(self._files, listed)}:
            shutil.rmtree(folder, ignore_errors=True)
        for record in {*self.root.glob(_RECORDS)} - {*map(self._record, listed)}:
            record.unlink()

    def _files(self, version: StoredVersion) -> Path:
        return self.base_path(version.name) / str(version.number)

    def _record(self, version: StoredVersion) -> Path:
        return self.base_path(version.name) / f".{version.number}.json"


def _is_locked(record: Path) -> bool:
    with record.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _read(record: Path) -> StoredVersion:
    version = msgspec.json.decode(record.read_bytes(), type=StoredVersion)
    if version.format > FORMAT:
        raise ModelError(
            f"{record} has format {version.format}, and this Cortex Serve reads {FORMAT}; "
            "upgrade it, or give it a TF Serving of its own"
        )
    return version
