"""Loads our SavedModels into a TF Serving, and unloads them when no worker holds them any more.

TF Serving cannot be asked for its list of models, and each reload replaces that whole list. So
every process that registers models builds the list from one shared folder. A version's files are in
`NAME/NUMBER/`. It is in use while any process has a shared lock on `NAME/.NUMBER.json`, so a crash
leaves no version in use.
"""

import fcntl
import hashlib
import itertools
import math
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from cortex.lib.client.tf_connection import (
    FIRST_PAUSE,
    CallFailed,
    ServableStatus,
    StartupRetry,
    TfConnection,
    TfServer,
)
from cortex.lib.errors import Inconclusive, ModelError, StartError
from cortex.lib.log import logger
from cortex.lib.storage.local import link_or_copy, translate_os_errors
from cortex.lib.wording import quote

RECORD_FORMAT = 1
# TF Serving looks for new versions once a second. After this long it has lost the request.
RESEND_SECONDS = 10.0

_RECORDS = "*/.*.json"
_UNLOADED = ServableStatus("END", None)
_TEMPORARY_FAULTS = ("CANCELLED", "RESOURCE_EXHAUSTED", "UNAVAILABLE")  # no fault of the files


class Export(Struct, frozen=True):
    """Describes a SavedModel on disk that a TF Serving is to load."""

    server: TfServer
    name: str  # in TF Serving
    version: int
    key: str  # identifies its files
    folder: Path
    files: tuple[str, ...]
    shared_dir: Path  # a folder that TF Serving sees at the same path


class StoredVersion(Struct, frozen=True):
    """The record of one version in the shared folder. `number` is what TF Serving calls it."""

    name: str
    number: int
    key: str  # its Export's key
    format: int = RECORD_FORMAT


class _Entry(Struct):
    """A version that this process has registered, and the workers that hold it."""

    version: StoredVersion
    holders: set[object]
    requested_at: float = -math.inf  # when its load was requested, while that is pending


class Registrar:
    """Keeps one TF Serving loaded with the versions that their holders, the workers, need.

    Any thread may call it. Other processes may register models through the same folder.
    """

    def __init__(self, first: Export) -> None:
        self._connection = TfConnection(first.server)
        server = "tf-serving-" + hashlib.sha256(first.server.address.encode()).hexdigest()[:12]
        self._folder = ModelFolder(first.shared_dir / server)
        self._entries: dict[str, _Entry] = {}  # by export key; the folder's lock guards changes
        self._renewing = threading.Lock()  # held by the one thread that waits for a lost version

    def register(self, holder: object, export: Export) -> int:
        """Wait until TF Serving serves the export, and return its number. Raises StartError."""
        retry = StartupRetry(export.server)
        entry = retry.run(partial(self._add_holder, holder, export), export.name)
        advice = (
            f"check its log. It must see {self._folder.root} at that path: share a folder with it, "
            "and name that with --model-dir. Start it with --max_num_load_retries=0"
        )
        try:
            retry.run(partial(self._ensure_loaded, entry), export.name, advice)
        except StartError:
            self.unregister(holder, export)
            raise
        return entry.version.number

    def unregister(self, holder: object, export: Export) -> None:
        """End one holder's use of an export, and unload it if no other holds it."""
        with self._folder.locked():
            if entry := self._entries.get(export.key):
                entry.holders.discard(holder)
            self._unload_unused()

    def forget(self, holders: Collection[object]) -> None:
        """Remove holders that have ended, and unload the versions that only they were using."""
        with self._folder.locked():
            for entry in self._entries.values():
                entry.holders.difference_update(holders)
            self._unload_unused()

    def renew(self, holder: object, export: Export, number: int, timeout: float) -> None:
        """Load again a version that a restart has lost. Only one caller at a time waits for it.

        Raises StartError if TF Serving cannot load it.
        """
        by_number = {(x.version.name, x.version.number): x for x in self._entries.copy().values()}
        entry = by_number.get((export.name, number))
        if entry and self._renewing.acquire(blocking=False):
            deadline = time.monotonic() + min(timeout, RESEND_SECONDS)
            try:
                while (left := deadline - time.monotonic()) > 0:
                    try:
                        self._ensure_loaded(entry, left)
                        break
                    except CallFailed as failure:
                        if failure.code != "NOT_FOUND":
                            break
                    time.sleep(FIRST_PAUSE)
            finally:
                self._renewing.release()

    def _add_holder(self, holder: object, export: Export, timeout: float) -> _Entry:
        """Add the holder to the export's entry. Store its files, unless a process has done so."""
        with self._folder.locked():
            if export.key not in self._entries:
                same = (export.name, export.key)
                stored = next((x for x in self._folder.in_use() if (x.name, x.key) == same), None)
                stored = stored or self._folder.add(export, self._free_number(export, timeout))
                self._folder.use(stored)
                self._entries[export.key] = _Entry(stored, set())
            self._entries[export.key].holders.add(holder)
            return self._entries[export.key]

    def _free_number(self, export: Export, timeout: float) -> int:
        """Return the version's own number, or the next under which TF Serving has nothing.

        If a number were reused, TF Serving would keep that number's old weights, or its old error.
        """
        known = self._connection.statuses(export.name, timeout)
        return next(
            number
            for number in itertools.count(export.version)
            if known.get(number, _UNLOADED) == _UNLOADED
            and not self._folder.has(export.name, number)
        )

    def _ensure_loaded(self, entry: _Entry, timeout: float) -> None:
        """Check that TF Serving serves the entry, and request the load if none is pending.

        Raises CallFailed until the load ends, and ModelError if the load has failed.
        """
        name, number = entry.version.name, entry.version.number
        with self._folder.locked(timeout):
            status = self._connection.statuses(name, timeout).get(number, _UNLOADED)
            if error := status.error:
                address = self._connection.server.address
                kind = Inconclusive if error.code in _TEMPORARY_FAULTS else ModelError
                raise kind(f"TF Serving at {address} cannot load {quote(name)} ({error})")
            if status == _UNLOADED and time.monotonic() > entry.requested_at + RESEND_SECONDS:
                logger.info("asking TF Serving to load %s, as its version %d", quote(name), number)
                self._send_list(timeout)
                entry.requested_at = time.monotonic()
            self._connection.metadata(name, number, timeout)
            entry.requested_at = -math.inf

    def _unload_unused(self) -> None:
        if keys := [key for key, entry in self._entries.items() if not entry.holders]:
            for key in keys:
                self._folder.release(self._entries.pop(key).version)
            with suppress(CallFailed):  # the next list that is sent also leaves them out
                self._send_list(RESEND_SECONDS)

    def _send_list(self, timeout: float) -> None:
        """Give TF Serving the versions that any process uses, and then delete the others."""
        listed = self._folder.in_use()
        numbers: dict[str, list[int]] = {}
        for version in listed:
            numbers.setdefault(version.name, []).append(version.number)
        configs = [
            {
                "name": name,
                "base_path": str(self._folder.base_path(name)),
                "model_platform": "tensorflow",
                "model_version_policy": {"specific": {"versions": versions}},
            }
            for name, versions in numbers.items()
        ]
        try:
            self._connection.reload(configs, timeout)
        except CallFailed as failure:
            if failure.code != "DEADLINE_EXCEEDED":  # after a timeout, TF Serving goes on loading
                raise
        else:
            self._folder.remove_all_but(listed)


class ModelFolder:
    """The folder from which TF Serving reads our models, with the record of those in use.

    Call every method inside `locked`, which excludes other threads and other processes.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = FileLock(root / ".lock")
        self._descriptors: dict[StoredVersion, int] = {}  # with this process's shared locks

    @contextmanager
    def locked(self, timeout: float = -1) -> Iterator[None]:
        """Hold the folder's lock. Raises StorageError, or CallFailed after `timeout` seconds."""
        with translate_os_errors(self.root):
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
        return [_read_record(path) for path in sorted(self.root.glob(_RECORDS)) if _is_locked(path)]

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
        """End this process's use of a version."""
        descriptor = self._descriptors.pop(version)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have a copy, which stays open
        os.close(descriptor)

    def remove_all_but(self, listed: list[StoredVersion]) -> None:
        """Delete the files and records of every version that is not listed.

        Base paths stay, because TF Serving loads nothing while one that it was given is missing.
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
    """Return whether any process has a lock on a version's record, and so uses the version."""
    with record.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _read_record(record: Path) -> StoredVersion:
    version = msgspec.json.decode(record.read_bytes(), type=StoredVersion)
    if version.format > RECORD_FORMAT:
        raise ModelError(
            f"{record} has format {version.format}, and this Cortex Serve reads {RECORD_FORMAT}; "
            "upgrade it, or give it a TF Serving of its own"
        )
    return version
