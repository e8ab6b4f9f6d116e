"""Copies files out of storage: in ranges, several at once, each resumed if it breaks off."""

import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from cortex.lib.errors import NoRoom, StorageError, StorageUnavailable
from cortex.lib.storage.base import Entry, Storage

PART_BYTES = 16 * 1024**2
THREADS = 8
RETRY_WAITS = (0.2, 1.0)


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def require_space(folder: Path, size: int, source: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise NoRoom(
            f"{source} needs {format_size(size)} of disk space, and {folder} has {format_size(free)}; "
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


# What remote sources do about a call that fails or hangs.

T = TypeVar("T")

MAX_WAIT_SECONDS = 3600


class RateLimits:
    """Remembers how long each server has asked, in a 429, not to be called."""

    def __init__(self) -> None:
        # By server: the end of the wait, and its length. Threads only replace whole values.
        self._waits: dict[str, tuple[float, int]] = {}

    def note(self, server: str, headers: Mapping[str, str]) -> None:
        """Start the wait that a 429's `Retry-After` or `RateLimit` header gives in seconds."""
        match = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", "").strip())
        if match := match or re.search(r";\s*t=([0-9]{1,9})", headers.get("RateLimit", "")):
            seconds = min(int(match[1]), MAX_WAIT_SECONDS)
            self._waits[server] = time.monotonic() + seconds, seconds

    def check(self, server: str, shown: str) -> None:
        """Raise StorageUnavailable if the server's wait has not ended."""
        until, seconds = self._waits.get(server, (0.0, 0))
        if time.monotonic() < until:
            raise StorageUnavailable(
                f"{shown}: {server} answered 429; it is not asked again for {seconds} s"
            )


def retried(call: Callable[[], T], sleep: Callable[[float], object]) -> T:
    """For a look at storage. `download` retries its reads itself."""
    for wait in RETRY_WAITS:
        try:
            return call()
        except StorageUnavailable:
            sleep(wait)
    return call()


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call behind: not every library can be told a limit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="cortex-storage", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError
    return outcome.result()


def is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those that led to it, the outermost first."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        yield cause
        cause = cause.__cause__ or cause.__context__


def certificate_fault(error: BaseException) -> str | None:
    """What is wrong with the server's certificate or with those trusted, if that is the cause."""
    for cause in causes(error):
        if message := getattr(cause, "verify_message", None):
            return str(message).rstrip(".")
        if type(cause).__name__ == "CertificateError":  # urllib3's own check of the name
            return "it is for another host"
        if getattr(cause, "library", None) in ("X509", "PEM"):
            return "the file of trusted certificates cannot be read"
    return None
