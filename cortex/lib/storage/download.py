"""Downloads files from any storage in parallel ranges, with retries and rate limits."""

import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from cortex.lib.errors import NoRoom, StorageError, StorageUnavailable, causes
from cortex.lib.storage.stores import Entry, Storage
from cortex.lib.wording import format_size

T = TypeVar("T")

PART_BYTES = 16 * 1024**2
THREADS = 8
RETRY_WAITS = (0.2, 1.0)  # seconds before the second try, and before the third
MAX_RATE_LIMIT_SECONDS = 3600


def download(
    storage: Storage,
    entries: Sequence[Entry],
    folder: Path,
    source: str,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> None:
    """Write each entry at its name below `folder`. A range that breaks off is resumed.

    The names must have passed `urls.safe_relative_path`. Errors quote `source`.
    """
    total = sum(entry.size for entry in entries)
    require_space(folder, total, source)
    for entry in entries:
        (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
        (folder / entry.name).touch(exist_ok=False)
    is_stopped = threading.Event()  # Once one range fails, the others give up.

    def copy_part(entry: Entry, start: int, stop: int) -> None:
        def copy_the_rest() -> None:
            if is_stopped.is_set() or file.tell() == stop:
                return
            for chunk in storage.read(entry, file.tell(), stop):
                if is_stopped.is_set() or is_cancelled():
                    raise StorageError(f"{source}: the download was cancelled")
                advance(file.write(chunk))
            if file.tell() != stop:
                raise StorageError(f"{source}: storage did not send the range asked for")

        with open(folder / entry.name, "r+b") as file:
            file.seek(start)
            with_retries(copy_the_rest)
            file.flush()
            os.fsync(file.fileno())

    with progress_bar(total) as advance:
        pool = ThreadPoolExecutor(THREADS, "cortex-download")
        try:
            parts = [
                pool.submit(copy_part, entry, start, stop)
                for entry in entries
                for start, stop in _parts(storage, entry)
            ]
            for part in as_completed(parts):
                part.result()
        finally:
            is_stopped.set()
            pool.shutdown(cancel_futures=True)
    for entry in entries:
        os.utime(folder / entry.name, (time.time(), entry.modified))


def _parts(storage: Storage, entry: Entry) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each range. A web server that has no ranges gets just one."""
    has_ranges = getattr(storage, "has_ranges", lambda entry: True)
    step = PART_BYTES if has_ranges(entry) else max(entry.size, 1)
    for start in range(0, entry.size, step):
        yield start, min(start + step, entry.size)


@contextmanager
def progress_bar(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal. Any thread may call the result with a count of bytes."""
    from tqdm import tqdm  # slow to import, and most starts download nothing

    lock, is_hidden = threading.Lock(), not sys.stderr.isatty()
    with tqdm(total=total_bytes, unit="B", unit_scale=True, leave=False, disable=is_hidden) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance


def require_space(folder: Path, size: int, source: str) -> None:
    """Raise NoRoom unless the folder's disk has `size` bytes free."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise NoRoom(
            f"{source} needs {format_size(size)} of disk space, and {folder} has "
            f"{format_size(free)}; free some, or set --cache-dir to a larger disk"
        )


def with_retries(call: Callable[[], T]) -> T:
    """Return the call's result. Try it again, after a wait, if storage is unavailable."""
    for wait in RETRY_WAITS:
        try:
            return call()
        except StorageUnavailable:
            time.sleep(wait)
    return call()


def is_transient(status: int) -> bool:
    """Return whether a request that got this HTTP status may succeed later."""
    return status >= 500 or status in (408, 429)


class RateLimits:
    """Remembers how long each server has asked, in a 429 reply, not to be called."""

    def __init__(self) -> None:
        # By server: the end of the wait, and its length. Threads only replace whole values.
        self._waits: dict[str, tuple[float, int]] = {}

    def note(self, server: str, headers: Mapping[str, str]) -> None:
        """Start the wait that a 429's `Retry-After` or `RateLimit` header gives in seconds."""
        match = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", "").strip())
        if match := match or re.search(r";\s*t=([0-9]{1,9})", headers.get("RateLimit", "")):
            seconds = min(int(match[1]), MAX_RATE_LIMIT_SECONDS)
            self._waits[server] = time.monotonic() + seconds, seconds

    def check(self, server: str, url: str) -> None:
        """Raise StorageUnavailable, which quotes `url`, if the server's wait has not ended."""
        until, seconds = self._waits.get(server, (0.0, 0))
        if time.monotonic() < until:
            raise StorageUnavailable(
                f"{url}: {server} answered 429; it is not asked again for {seconds} s"
            )


def certificate_fault(error: BaseException) -> str | None:
    """Return what is wrong with a TLS certificate, if that is what caused the error."""
    for cause in causes(error):
        if message := getattr(cause, "verify_message", None):
            return str(message).rstrip(".")
        if type(cause).__name__ == "CertificateError":  # urllib3's own check of the name
            return "it is for another host"
        if getattr(cause, "library", None) in ("X509", "PEM"):
            return "the file of trusted certificates cannot be read"
        if isinstance(cause, OSError) and "CA certificate bundle" in str(cause):
            return "the file of trusted certificates does not exist"
    return None
