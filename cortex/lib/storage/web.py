"""Read-only storage on a web server: one file or archive for each URL.

A file is known by its size and validator (ETag or Last-Modified). Where the server withholds
either, the file is measured instead: read through for its size and hash, which are remembered.
"""

import hashlib
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from msgspec import Struct

from cortex.lib.errors import NotInStorage, ObjectChanged, StorageError, StorageUnavailable
from cortex.lib.log import logger
from cortex.lib.storage import urls, web_request
from cortex.lib.storage.base import Entry
from cortex.lib.storage.download import RateLimits, format_size, retried
from cortex.lib.storage.web_reply import Reply

# How long a measure stands when no header would tell of a change.
REMEASURE_SECONDS = 600
MAX_MEASURED_BYTES = 100 * 1000**3  # a body of no stated length may have no end

_HASHED = "sha256:"


class _Measure(Struct, frozen=True):
    entry: Entry
    signs: tuple[str, int | None]  # the validator and size that the headers gave
    taken: float


class WebStorage:
    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._clock = clock
        self._sleep = sleep
        self._limits = RateLimits()
        # By URL. Threads share these with no lock: a lost race only costs a request.
        self._measures: dict[str, _Measure] = {}
        self._has_ranges: dict[str, bool] = {}

    def origin(self) -> str:
        return "web"  # the URL names the host

    def stat(self, url: str) -> Entry:
        return retried(lambda: self._stat(url), self._sleep)

    def walk(self, url: str) -> Iterator[Entry]:
        raise NotInStorage(
            f"{urls.shown(url)}: an https URL names one file or archive, not a folder; "
            "pack the folder as a .zip or .tar.gz"
        )

    def has_ranges(self, entry: Entry) -> bool:
        """Whether a part can be read without all that comes before it."""
        return self._has_ranges.get(entry.url, False) and not entry.tag.startswith(_HASHED)

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop, entry.size)
        if start >= stop:
            return
        try:
            if entry.tag.startswith(_HASHED):
                yield from self._read_measured(entry, start, stop)
                return
            while start < stop:  # a server may cap its ranges
                start = yield from self._read_range(entry, start, stop)
        except NotInStorage:
            raise _changed(entry) from None

    def write(self, url: str, data: bytes) -> None:
        raise StorageError(f"{urls.shown(url)}: https:// is read-only; use a local path or s3://")

    def _stat(self, url: str) -> Entry:
        # Not HEAD: a presigned URL is signed for GET alone.
        with self._ask(url, range(1)) as reply:
            self._has_ranges[url] = reply.status == 206
            is_told = reply.status == 200 or reply.size is not None
            if is_told:
                _refuse_page(url, reply)
        if not is_told:  # an empty file has no first byte, and some ranges give no total
            self._has_ranges[url] = False
            with self._ask(url) as reply:
                _refuse_page(url, reply)
        known = self._measures.get(url)
        # A file that was measured stays so, or its tag would change while its content did not.
        if known is None and reply.validator and reply.size is not None:
            return Entry(urls.basename(url), url, reply.size, _tag(reply), reply.modified)
        signs = reply.validator, reply.size
        is_current = known and (reply.validator or self._clock() < known.taken + REMEASURE_SECONDS)
        if known and known.signs == signs and is_current:
            return known.entry
        if known is None:
            lacking = "size" if reply.validator else "ETag or settled Last-Modified"
            logger.info("%s has no %s; reading it through to identify it", urls.shown(url), lacking)
        entry = self._measure(url)
        self._measures[url] = _Measure(entry, signs, self._clock())
        return entry

    def _read_range(self, entry: Entry, start: int, stop: int) -> Generator[bytes, None, int]:
        """Returns how far it came."""
        # Each answer is compared here, as servers ignore If-Match, and it fails for weak ETags.
        is_range = stop - start < entry.size or self.has_ranges(entry)
        with self._ask(entry.url, range(start, stop) if is_range else None) as reply:
            if reply.status == 416 or _tag(reply) != entry.tag:
                raise _changed(entry)
            if reply.size not in (entry.size, None):
                raise _changed(entry)
            if reply.start > start or (reply.status == 206 and reply.size is None):
                raise StorageError(
                    f"{urls.shown(entry.url)}: the server did not send the range asked for"
                )
            at = reply.start
            for chunk in reply.chunks():
                if piece := chunk[max(start - at, 0) : stop - at]:
                    yield piece
                if (at := at + len(chunk)) >= stop:
                    return stop
        if reply.status == 206 and at > start:
            return at
        raise StorageUnavailable(f"{urls.shown(entry.url)}: the answer broke off; try later")

    def _read_measured(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        digest, at, held = hashlib.sha256(), 0, b""
        with self._ask(entry.url) as reply:
            for chunk in reply.chunks():
                digest.update(chunk)
                if piece := chunk[max(start - at, 0) : max(stop - at, 0)]:
                    yield held
                    held = piece  # so that no caller has all it asked for before the check
                if (at := at + len(chunk)) > entry.size:
                    break
        if _HASHED + digest.hexdigest() != entry.tag:
            self._measures.pop(entry.url, None)
            raise _changed(entry)
        yield held

    @contextmanager
    def _ask(self, url: str, span: range | None = None) -> Iterator[Reply]:
        with web_request.get(url, span, self._limits) as response:
            yield Reply(url, response)

    def _measure(self, url: str) -> Entry:
        digest, size = hashlib.sha256(), 0
        with self._ask(url) as reply:
            for chunk in reply.chunks():
                digest.update(chunk)
                if (size := size + len(chunk)) > MAX_MEASURED_BYTES:
                    raise StorageError(
                        f"{urls.shown(url)} goes on past {format_size(MAX_MEASURED_BYTES)}; "
                        "serve it with a Content-Length and an ETag"
                    )
        return Entry(urls.basename(url), url, size, _HASHED + digest.hexdigest(), reply.modified)


def _refuse_page(url: str, reply: Reply) -> None:
    if reply.is_page():
        raise StorageError(
            f"{urls.shown(url)} is a web page, not a model; use the link that downloads the file, "
            "and one that needs no login"
        )


def _tag(reply: Reply) -> str:
    return f"http:{reply.validator}"


def _changed(entry: Entry) -> ObjectChanged:
    return ObjectChanged(f"{urls.shown(entry.url)} changed while it was being read")
