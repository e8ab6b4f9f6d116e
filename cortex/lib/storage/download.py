"""Copies files out of storage: in ranges, several at once, each resumed if it breaks off."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from cortex.lib.errors import NoRoom, StorageError, StorageUnavailable
from cortex.lib.storage.base import Entry, Storage

PART_BYTES = 16 * 1024**2
THREADS = 8
RETRY_WAITS = (0.2, 1.0)


def in_units(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def require_space(folder: Path, size: int, source: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise NoRoom(
            f"{source} needs {in_units(size)} of disk space, and {folder} has {in_units(free)}; "
            "free some, or set --cache-dir to a larger disk"
        )


def download(
    storage: Storage,
    entries: Sequence[Entry],
    folder: Path,
    source: str,
    sleep: Callable[[float], object] = time.sleep,
    is_called_off: Callable[[], bool] = lambda: False,
) -> None:
    """Write each entry at its name below `folder`. The names must be confined already."""
    from tqdm import tqdm  # a start that downloads nothing does without it

    total = sum(entry.size for entry in entries)
    require_space(folder, total, source)
    for entry in entries:
        (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
        (folder / entry.name).touch(exist_ok=False)

    abandoned = threading.Event()
    bar = tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=not sys.stderr.isatty())
    bar_lock = threading.Lock()

    def part_bytes(entry: Entry) -> int:
        """Where storage has no ranges, each part would be read from the file's start."""
        has_ranges = getattr(storage, "has_ranges", lambda entry: True)
        return PART_BYTES if has_ranges(entry) else max(entry.size, 1)

    def copy(entry: Entry, start: int, size: int) -> None:
        stop = min(start + size, entry.size)
        waits = iter(RETRY_WAITS)
        with open(folder / entry.name, "r+b") as file:
            file.seek(start)
            while file.tell() < stop:
                try:
                    for chunk in storage.read(entry, file.tell(), stop):
                        if abandoned.is_set():
                            return
                        if is_called_off():
                            raise StorageError(f"{source}: the download was called off")
                        file.write(chunk)
                        with bar_lock:
                            bar.update(len(chunk))
                    if file.tell() != stop:
                        raise StorageError(f"{source}: storage did not send the range asked for")
                except StorageUnavailable:
                    if abandoned.is_set() or (wait := next(waits, None)) is None:
                        raise
                    sleep(wait)
            file.flush()
            os.fsync(file.fileno())

    pool = ThreadPoolExecutor(THREADS, "cortex-download")
    try:
        parts = [
            pool.submit(copy, entry, start, size)
            for entry, size in zip(entries, map(part_bytes, entries), strict=True)
            for start in range(0, entry.size, size)
        ]
        for part in as_completed(parts):
            part.result()
        for entry in entries:
            os.utime(folder / entry.name, (time.time(), entry.modified))
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
        bar.close()
