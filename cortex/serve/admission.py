"""Bounds the requests that a worker has admitted, in number and in bytes."""

import threading
from collections.abc import Sequence
from time import monotonic

from cortex.config.spec import Limits
from cortex.core.http import HttpRequest, body_too_large
from cortex.lib.errors import HTTPError, Unavailable

# An upload makes progress each time this many bytes arrive, and must within limits.read_timeout.
PROGRESS_BYTES = 64 * 1024
# A full server closes an upload that has made no progress for this long.
STALLED_SECONDS = 1.0

_NO_PLACE = "the server is full (limits.max_queue); try again"
_NO_BYTES = "the server is full (limits.max_queued_bytes); try again"
_TOO_MANY_UPLOADS = "too many requests are still being sent (limits.max_connections); try again"


class Admission:
    """Counts a worker's requests and their bytes against its limits.

    A request is an "upload" until its body is whole, and only then takes a place in the queue.
    Uploads count by the bytes that have arrived, so a caller cannot keep others out by declaring
    a body and not sending it.
    """

    def __init__(self, threads: int, limits: Limits) -> None:
        self._threads = threads
        self._limits = limits
        # Guards the fields below and each request's `size`. Reentrant, as evicting releases.
        self._lock = threading.RLock()
        self.requests: set[HttpRequest] = set()  # the requests whose bodies are whole
        self.uploads: dict[HttpRequest, float] = {}  # oldest first, with times of last progress
        self.bytes = 0  # held by requests and uploads together
        self._upload_bytes = 0
        self.admitted = 0  # since the worker started

    def admit(self, request: HttpRequest) -> None:
        """Start an upload, unless the body is whole. Raise Unavailable if the queue is full."""
        limits = self._limits
        if len(self.requests) >= limits.max_in_flight:
            raise Unavailable(_NO_PLACE)
        if request.is_whole:
            return
        with self._lock:
            if self._exceeds_limit(self.bytes - self._upload_bytes, request.length):
                raise Unavailable(_NO_BYTES)
            if len(self.uploads) >= limits.max_connections:  # one gRPC connection may have many
                self._evict(next(iter(self.uploads)), _TOO_MANY_UPLOADS)
            self.uploads[request] = request.arrived

    def grow(self, request: HttpRequest, size: int) -> None:
        """Record that `size` bytes of an upload have arrived in all. Raise HTTPError to end it."""
        if size > self._limits.max_body_size:
            raise body_too_large(self._limits.max_body_size)
        with self._lock:
            if request not in self.uploads:  # another thread has just ended it
                raise request.why_gone()
            before = request.size
            self._resize(request, size)
            self._upload_bytes += size - before
            if size // PROGRESS_BYTES > before // PROGRESS_BYTES:
                self.uploads[request] = monotonic()

    def enqueue(self, requests: Sequence[HttpRequest]) -> list[HttpRequest]:
        """Queue requests whose bodies are whole, and return them. Cancel any that do not fit."""
        queued, limits = [], self._limits
        with self._lock:
            for request in requests:
                size, ahead = len(request.data), len(self.requests)
                try:
                    if request.is_gone:  # another thread has just ended it
                        continue
                    if size > limits.max_body_size:
                        raise body_too_large(limits.max_body_size)
                    if ahead >= limits.max_in_flight:
                        raise Unavailable(_NO_PLACE)
                    before = request.size
                    self._resize(request, size)
                except HTTPError as error:
                    request.cancel(error)
                    continue
                if self.uploads.pop(request, None) is not None:
                    self._upload_bytes -= before
                request.had_to_wait = ahead >= self._threads
                self.requests.add(request)
                queued.append(request)
            self.admitted += len(queued)
        return queued

    def resize(self, request: HttpRequest, size: int) -> None:
        """Change the size of a request that is in the queue, or raise Unavailable."""
        with self._lock:
            if request in self.requests:
                self._resize(request, size)

    def release(self, request: HttpRequest) -> None:
        """Free a request's place and bytes. It is safe to call this more than once."""
        with self._lock:
            if request in self.requests:
                self.requests.remove(request)
            elif self.uploads.pop(request, None) is not None:
                self._upload_bytes -= request.size
            self.bytes -= request.size
            request.size = 0

    def _exceeds_limit(self, others: int, size: int) -> bool:
        """Tell whether `size` bytes on top of `others` exceed the limit. One body alone fits."""
        return others + size > self._limits.max_queued_bytes and size > 0 and others > 0

    def _resize(self, request: HttpRequest, size: int) -> None:
        if self.bytes - request.size + size > self._limits.max_queued_bytes:
            self._make_room(request, size)
        self.bytes += size - request.size
        request.size = size

    def _make_room(self, request: HttpRequest, size: int) -> None:
        """Evict uploads that have stalled, or already hold more than this one will at its end.

        So uploads of one size that keep arriving never evict each other, and some of them finish.
        """
        stalled_at, others = monotonic() - STALLED_SECONDS, self.bytes - request.size
        final_size = max(size, request.length)
        evictable = [
            each
            for each, progress_at in self.uploads.items()
            if each is not request and (each.size > final_size or progress_at < stalled_at)
        ]
        if self._exceeds_limit(others - sum(each.size for each in evictable), size):
            raise Unavailable(_NO_BYTES)
        evictable.sort(key=lambda each: each.size)
        while self._exceeds_limit(self.bytes - request.size, size):
            self._evict(evictable.pop(), _NO_BYTES)

    def _evict(self, request: HttpRequest, problem: str) -> None:
        self.release(request)
        request.cancel(Unavailable(problem))
