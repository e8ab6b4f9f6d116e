"""One URL's place in the download cache: whole copies, and the record of the current one.

    lock            held while anything here is changed
    current.json    the Copy to use; replaced in one step, after its folder is whole
    copy-<id>/      files/, and in-use, on which each process that uses them holds a shared lock
    partial-<id>/   a download under way, or one that was killed

A record that is missing, damaged or of another format only costs a download.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from cortex.lib.log import logger
from cortex.lib.storage.base import Entry
from cortex.lib.storage.local import LocalStorage

FORMAT_VERSION = 1


class Copy(msgspec.Struct, frozen=True):
    format: int
    folder: str
    entries: list[Entry]
    sizes: list[tuple[bytes, int]]  # of each file on disk


class Copies:
    def __init__(self, home: Path) -> None:
        self._home = home

    @contextmanager
    def locked(self, url: str) -> Iterator[None]:
        from filelock import FileLock, Timeout  # slow to import, and local files need no cache

        self._home.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._home / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("waiting for another process that is fetching %s", url)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def current(self) -> Copy | None:
        """The last copy published, if all of it is still there."""
        with suppress(OSError, msgspec.DecodeError):
            copy = msgspec.json.decode((self._home / "current.json").read_bytes(), type=Copy)
            files = self.files(copy)
            if copy.format == FORMAT_VERSION and all(
                (files / os.fsdecode(name)).stat().st_size == size for name, size in copy.sizes
            ):
                return copy
        return None

    def files(self, copy: Copy) -> Path:
        return self._home / copy.folder / "files"

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder to fill and publish. Whatever is not published is removed."""
        partial = self._home / f"partial-{uuid.uuid4().hex}"
        (partial / "files").mkdir(parents=True)
        try:
            yield partial / "files"
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def publish(self, files: Path, entries: list[Entry]) -> Copy:
        disk = LocalStorage()
        sizes = [
            (os.fsencode(entry.name), entry.size)
            for entry in disk.walk(str(files))
            if not entry.name.endswith(".pyc")  # Python rewrites these
        ]
        copy = Copy(FORMAT_VERSION, f"copy-{uuid.uuid4().hex}", entries, sizes)
        files.parent.rename(self._home / copy.folder)
        disk.write(str(self._home / "current.json"), msgspec.json.encode(copy))
        return copy

    def has(self, folder: str) -> bool:
        return (self._home / folder / "files").is_dir()

    def use(self, folder: str) -> Path:
        """A copy's files, kept from `sweep` until this process ends."""
        marker = os.open(self._home / folder / "in-use", os.O_RDONLY | os.O_CREAT, 0o666)
        fcntl.flock(marker, fcntl.LOCK_SH)
        return self._home / folder / "files"

    def sweep(self, keep: Copy | None) -> None:
        """Remove killed downloads, and old copies that no process is using."""
        for folder in self._home.glob("*-*"):
            if keep is None or folder.name != keep.folder:
                with suppress(OSError), (folder / "in-use").open("a") as marker:
                    fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
