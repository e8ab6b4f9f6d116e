"""Keeps a TF Serving of our own loaded with the versions that workers hold."""

import fcntl
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from cortex.lib.client.tensorflow.connection import CallFailed, Connection
from cortex.lib.client.tensorflow.waiting import FIRST_PAUSE, Patience
from cortex.lib.errors import ModelError, StartError
from cortex.lib.lifecycle.protocol import Export
from cortex.lib.log import logger
from cortex.lib.storage.local import explained, link_or_copy
from cortex.lib.wording import quote

# How long to wait for what TF Serving does after it has answered a reload.
SETTLING_SECONDS = 10.0


class _Entry(Struct):
    name: str
    number: int
    base: Path
    is_laid_out: bool
    holders: set[object]


class Registrar:
    """For any thread. Each call to TF Serving replaces its whole list of models."""

    def __init__(self, first: Export) -> None:
        self._connection = Connection(first.server)
        server = "tf-serving-" + hashlib.sha256(first.server.address.encode()).hexdigest()[:12]
        self._claims = first.cache_dir / server
        self._layouts = (first.shared_dir or first.cache_dir) / server
        self._lock = threading.Lock()  # guards all below, and is held while TF Serving is told
        self._entries: dict[str, _Entry] = {}  # by the edition's key
        self._numbers: dict[str, dict[int, str]] = {}  # by name: the key that each has ever had
        self._claimed: dict[str, bool] = {}  # by name: whether no other server has it too

    def register(self, holder: object, export: Export) -> int:
        """Gives its number in TF Serving. Raises StartError."""
        with self._lock:
            if export.key not in self._entries:
                self._add(export)
            self._entries[export.key].holders.add(holder)
            return self._entries[export.key].number

    def unregister(self, holder: object, export: Export) -> None:
        with self._lock:
            if entry := self._entries.get(export.key):
                entry.holders.discard(holder)
            self._drop_unheld()

    def forget(self, holders: Collection[object]) -> None:
        with self._lock:
            for entry in self._entries.values():
                entry.holders.difference_update(holders)
            self._drop_unheld()

    def renew(self, name: str, number: int, timeout: float) -> None:
        """After a restart it has forgotten them. One caller waits for the load, and others not."""
        if self._lock.acquire(blocking=False):
            try:
                with suppress(CallFailed):
                    if not self._serves(name, number, timeout):
                        logger.warning(
                            "TF Serving has lost its models; asking it to load them again"
                        )
                        self._connection.reload(self._configs(), timeout)
                        _settle(lambda: self._serves(name, number, timeout))
            finally:
                self._lock.release()

    def _add(self, export: Export) -> None:
        name, patience = export.name, Patience(export.server)
        if name not in self._claimed:
            with explained(self._claims):
                self._claims.mkdir(parents=True, exist_ok=True)
            self._claimed[name] = _claim(self._claims / f".{_folder_name(name)}.claim", export)
        if self._claimed[name] and name not in self._numbers:
            shutil.rmtree(self._layouts / _folder_name(name), ignore_errors=True)
            # It would keep a version that it has, though the files under that number have changed.
            if patience.until(partial(self._serves, name, None), name):
                logger.warning("TF Serving has %s already; unloading that first", quote(name))
                patience.until(partial(self._reload_or_fail, export.folder), name)
            _settle(lambda: self._connection.has_unloaded(name))
        entry = self._entries[export.key] = self._place(export)
        self._numbers.setdefault(name, {})[entry.number] = export.key
        logger.info("asking TF Serving to load %s, version %d", quote(name), entry.number)
        try:
            patience.until(partial(self._reload_or_fail, entry.base), name)
        except StartError:
            self._drop_unheld()
            raise

    def _place(self, export: Export) -> _Entry:
        """New files under a number that has been used get another, so that both can be loaded."""
        name, folder, shared = export.name, export.folder, export.shared_dir
        taken = self._numbers.get(name, {})
        others = [each for each in self._entries.values() if each.name == name]
        is_numbered = folder.name.isdecimal() and int(folder.name) == export.version
        is_seen = export.is_in_place and (shared is None or shared in folder.parents)
        in_place = not others[0].is_laid_out if others else is_numbered and is_seen
        if in_place:
            if not is_numbered or any(
                x.number == export.version or x.base != folder.parent for x in others
            ):
                raise ModelError(
                    f"{folder}: TF Serving reads these folders itself, and takes no new files "
                    "under a number that it serves; give the version a new number"
                )
            return _Entry(name, export.version, folder.parent, False, set())
        is_free = taken.get(export.version, export.key) == export.key
        number = export.version if is_free else max(taken) + 1
        number = next((x for x, key in taken.items() if key == export.key), number)
        base = self._layouts / _folder_name(name)
        if self._claimed[name] or not (base / str(number)).is_dir():
            _lay_out(export, base / str(number))
        return _Entry(name, number, base, True, set())

    def _drop_unheld(self) -> None:
        keys = [key for key, entry in self._entries.items() if not entry.holders]
        if dropped := list(map(self._entries.pop, keys)):
            with suppress(CallFailed):  # the next list that it gets is without them too
                self._connection.reload(self._configs(), SETTLING_SECONDS)
        for entry in dropped:
            if entry.is_laid_out and self._claimed[entry.name]:
                shutil.rmtree(entry.base / str(entry.number), ignore_errors=True)

    def _configs(self) -> list[dict[str, Any]]:
        numbers: dict[tuple[str, Path], list[int]] = {}
        for entry in self._entries.values():
            numbers.setdefault((entry.name, entry.base), []).append(entry.number)
        return [
            {
                "name": name,
                "base_path": str(base),
                "model_platform": "tensorflow",
                "model_version_policy": {"specific": {"versions": versions}},
            }
            for (name, base), versions in numbers.items()
        ]

    def _serves(self, name: str, version: int | None, timeout: float) -> bool:
        try:
            self._connection.metadata(name, version, timeout)
        except CallFailed as failure:
            if failure.code != "NOT_FOUND":
                raise
            return False
        return True

    def _reload_or_fail(self, path: Path, timeout: float) -> None:
        try:
            self._connection.reload(self._configs(), timeout)
        except CallFailed as failure:
            if failure.code in ("UNAVAILABLE", "CANCELLED"):
                raise
            raise ModelError(
                f"TF Serving at {self._connection.spec.address} did not load {path} ({failure}); "
                "its log has the cause. It must see the files at that path: share a folder with "
                "it, and name that with --model-dir"
            ) from None


def _claim(path: Path, export: Export) -> bool:
    """Until this process ends: other weights under this name would be answers in our place.

    Gives whether it is the first to hold them.
    """
    is_first, ours = False, export.key.encode()
    with explained(path):
        claim = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(BlockingIOError):
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(claim, os.write(claim, ours))
            is_first = True
        fcntl.flock(claim, fcntl.LOCK_SH)
        if path.read_bytes() != ours:
            os.close(claim)
            raise ModelError(
                f"a running server has put another model named {quote(export.name)} in this "
                "TF Serving; stop it first, or give each API a TF Serving of its own"
            )
    return is_first


def _settle(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + SETTLING_SECONDS
    with suppress(CallFailed):
        while not is_done() and time.monotonic() < deadline:
            time.sleep(FIRST_PAUSE)


def _folder_name(model: str) -> str:
    return model.replace(os.sep, "_").lstrip(".") or "model"


def _lay_out(export: Export, folder: Path) -> None:
    """Not symbolic links, whose targets another container may lack."""
    shutil.rmtree(folder, ignore_errors=True)
    with explained(folder):
        for name in export.files:
            link_or_copy(export.folder / name, folder / name)
