"""The files of a capture: each written in one step, and the oldest removed to keep the bounds."""

import re
import uuid
from collections.abc import Callable, Sequence
from time import gmtime, strftime, time

from cortex.config.spec import CaptureSpec
from cortex.lib.errors import StorageError
from cortex.lib.log import logger
from cortex.lib.rate_limit import RateLimit
from cortex.lib.storage import urls
from cortex.lib.storage.base import Writable

MAX_BYTES = 1024**2  # of a file, unless one line is more
NAME_ENDING = r"-\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{8}\.jsonl"  # after the API's name
_PARTS = 16  # a file has at most this part of the size, and of the age
_SWEEP_SECONDS = 60.0
_GROWING_SECONDS = 3600.0  # a file is written again as it grows, or there would be too many to list


class Segments:
    """For one thread. Every worker and replica writes files of its own, and sweeps them all."""

    def __init__(
        self, spec: CaptureSpec, api: str, storage: Writable, clock: Callable[[], float] = time
    ) -> None:
        self.pause = 5.0 if urls.is_remote(spec.to) else 0.5
        self._spec = spec
        self._api = api
        self._storage = storage
        self._clock = clock
        self._ours = re.compile(re.escape(api) + NAME_ENDING)
        self._most_bytes = min(MAX_BYTES, spec.max_size // _PARTS)
        self._url, self._data, self._began = "", b"", 0.0
        self._swept_at = self._unswept = self._free = 0.0
        self._warnings = RateLimit(1, 60.0)

    def write(self, lines: Sequence[bytes]) -> int:
        """Gives how many were written. With none, it still sweeps when that is due."""
        written, pending, size = 0, list[bytes](), 0
        try:
            if self._clock() > self._began + min(self._spec.max_age / _PARTS, _GROWING_SECONDS):
                self._data = b""
            for line in (each for each in lines if len(each) <= self._spec.max_size):
                if len(self._data) + size + len(line) > self._most_bytes:
                    written += self._flush(pending)
                    self._data, pending, size = b"", [], 0
                pending.append(line)
                size += len(line)
            written += self._flush(pending)
            self._sweep_if_due(0)
        except StorageError as error:
            self._data = b""
            if self._warnings.allows():
                logger.warning("captured requests are being dropped: %s", error)
        return written

    def _flush(self, lines: list[bytes]) -> int:
        if not lines:
            return 0
        added = b"".join(lines)
        self._sweep_if_due(len(added))
        if not self._data:
            self._began = now = self._clock()
            when = f"{strftime('%Y%m%dT%H%M%S', gmtime(now))}.{int(now % 1 * 1000):03}Z"
            self._url = urls.join(self._spec.to, f"{self._api}-{when}-{uuid.uuid4().hex[:8]}.jsonl")
        self._storage.write_private(self._url, self._data + added)
        self._data += added
        self._unswept += len(added)
        return len(lines)

    def _sweep_if_due(self, coming: int) -> None:
        """It fails the write if it cannot be done, or the capture would have no bound."""
        now, spec = self._clock(), self._spec
        is_due = now >= self._swept_at + min(_SWEEP_SECONDS, spec.max_age / _PARTS)
        if not is_due and self._unswept + coming <= min(self._free, spec.max_size / _PARTS):
            return
        files = [x for x in self._storage.walk(spec.to) if self._ours.fullmatch(x.name)]
        size, kept = sum(each.size for each in files), set()
        for entry in sorted(files, key=lambda each: each.name):
            if size + coming > spec.max_size or entry.modified < now - spec.max_age:
                self._storage.remove(entry.url)
                size -= entry.size
            else:
                kept.add(entry.url)
        if self._url not in kept:
            self._data = b""
        self._swept_at, self._unswept, self._free = now, 0, spec.max_size - size
