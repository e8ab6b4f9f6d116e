"""Keeps the processes that share a download cache from removing what another is using.

A folder in the cache has a file `in-use`. Each process that uses the folder has a shared lock on
that file, and its modification time says when the folder was last known to be in use.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cortex.lib.log import logger
from cortex.lib.storage import urls

IN_USE = "in-use"


@contextmanager
def locked(path: Path, what: str | None) -> Iterator[None]:
    """Hold a lock across processes. Remove its file afterwards, so that none pile up.

    `what` is fetched under the lock. With None it does not wait, and raises BlockingIOError.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = path.open("a")
        except FileNotFoundError:  # Its folder was empty, and has just expired.
            continue
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if what is None:
                    raise
                logger.info("waiting for another process that is fetching %s", urls.shown(what))
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # It is 0 if the last holder removed the file.
                try:
                    yield
                finally:
                    path.unlink()
                return


def mark_in_use(folder: Path, *, creates: bool = True) -> int:
    """Keep a folder from being removed until the returned descriptor is closed."""
    lock = os.open(folder / IN_USE, os.O_RDONLY | (os.O_CREAT if creates else 0), 0o666)
    fcntl.flock(lock, fcntl.LOCK_SH)
    with suppress(OSError):  # The cache may be another user's, or read-only.
        os.utime(lock)
    return lock


def last_use(folder: Path) -> float | None:
    """Return when a folder was last in use, or None if it is now. Raises OSError."""
    with (folder / IN_USE).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.utime(lock.fileno())
            return None
        return os.fstat(lock.fileno()).st_mtime


def remove_if_unused(folder: Path) -> bool:
    """Remove a folder unless some process uses it, and return whether it is gone."""
    with suppress(OSError), (folder / IN_USE).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder.rename(folder.with_name(f"removed-{uuid.uuid4().hex}")))
        return True
    return False
