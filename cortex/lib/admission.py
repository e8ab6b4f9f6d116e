"""Bounds the requests that a worker has taken on, in number and in bytes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any

from cortex.lib.errors import CallerGone, HTTPError, Unavailable
from cortex.lib.spec.api_spec import Limits

# How often a thread that waits on a caller's behalf looks whether the caller is still there.
GONE_SECONDS = 0.05
PROGRESS_BYTES = 64 * 1024  # so much of a body must come within each limits.read_timeout
# A full server closes an upload that has not made that much progress for this long.
STALLED_SECONDS = 1.0

_NO_PLACE = "the server is full (limits.max_queue); try again"
_NO_BYTES = "the server is full (limits.max_queued_bytes); try again"
_TOO_MANY_UPLOADS = "too many requests are still being sent (limits.max_connections); try again"


class Ticket:
    """One request's place, from its headers to the end of its answer."""

    __slots__ = (
        "_admission",
        "_unanswered",
        "declared",
        "failure",
        "gone",
        "had_to_wait",
        "has_begun",
        "job",
        "on_release",
        "size",
    )

    def __init__(self, admission: "Admission | None" = None, declared: int = 0) -> None:
        self._admission = admission
        self.declared = declared  # the body's length, if the headers give it
        self.had_to_wait = False
        self.has_begun = False
        self.gone = False  # nobody waits for the answer: do not start, and stop a stream
        self.failure: HTTPError | None = None  # why, if not because the caller left
        self.size = 0
        self.job: Future[Any] | None = None  # its place in a slot's queue
        self.on_release: Callable[[], None] | None = None
        self._unanswered = threading.Lock()

    def company(self) -> int:
        """How many other requests are in flight."""
        return (len(self._admission.tickets) or 1) - 1 if self._admission else 0

    def resize(self, size: int) -> None:
        """Count the body at the size that it has inflated to, or raise Unavailable."""
        if self._admission:
            self._admission.resize(self, size)

    def why_gone(self) -> HTTPError:
        return self.failure or CallerGone()

    def claim(self) -> bool:
        """True for the first to ask, who is the one to answer: a timeout may race the result."""
        return self._unanswered.acquire(False)


class Admission:
    """Limits a worker's requests. A request is an upload until its body is whole, and only then
    takes a place in the queue. Uploads count by the bytes that have arrived, so a caller cannot
    keep others out by declaring a body and not sending it.
    """

    def __init__(self, slots: int, limits: Limits) -> None:
        self._slots = slots
        self._limits = limits
        self._lock = threading.Lock()  # guards all below, and each ticket's size
        self.tickets: set[Ticket] = set()  # of the requests whose bodies are whole
        self.uploads: dict[Ticket, float] = {}  # the others, oldest first, and their last progress
        self.bytes = 0  # of both
        self._upload_bytes = 0
        self.admitted = 0

    def admit(self, declared: int) -> Ticket:
        """Start an upload. Raise Unavailable if the queue has no room for it even now."""
        ticket, limits = Ticket(self, declared), self._limits
        with self._lock:
            if len(self.tickets) >= limits.max_in_flight:
                raise Unavailable(_NO_PLACE)
            if self._is_over(self.bytes - self._upload_bytes, declared):
                raise Unavailable(_NO_BYTES)
            if len(self.uploads) >= limits.max_connections:  # gRPC has many on a connection
                self._evict(next(iter(self.uploads)), _TOO_MANY_UPLOADS)
            self.uploads[ticket] = monotonic()
            self.admitted += 1
        return ticket

    def grow(self, ticket: Ticket, size: int) -> None:
        """Record that `size` bytes of an upload have arrived in all. Raise HTTPError to end it."""
        with self._lock:
            if ticket not in self.uploads:  # another thread has just ended it
                raise ticket.why_gone()
            before = ticket.size
            self._resize(ticket, size)
            self._upload_bytes += size - before
            if size // PROGRESS_BYTES > before // PROGRESS_BYTES:
                self.uploads[ticket] = monotonic()

    def enqueue(self, ticket: Ticket, size: int) -> None:
        """Give a request whose body is whole its place in the queue, or raise HTTPError."""
        with self._lock:
            if ticket not in self.uploads:
                raise ticket.why_gone()
            if (ahead := len(self.tickets)) >= self._limits.max_in_flight:
                raise Unavailable(_NO_PLACE)
            before = ticket.size
            self._resize(ticket, size)
            self._upload_bytes -= before
            del self.uploads[ticket]
            ticket.had_to_wait = ahead >= self._slots
            self.tickets.add(ticket)

    def resize(self, ticket: Ticket, size: int) -> None:
        """Change the size of a request that is in the queue, or raise Unavailable."""
        with self._lock:
            if ticket in self.tickets:
                self._resize(ticket, size)

    def release(self, ticket: Ticket) -> None:
        """Free all that a request holds. It is safe to call this more than once."""
        ticket.gone = True
        with self._lock:
            self._remove(ticket)
            on_release, ticket.on_release = ticket.on_release, None
        if (job := ticket.job) is not None:
            ticket.job = None
            job.cancel()
        if on_release:
            on_release()

    def _is_over(self, others: int, size: int) -> bool:
        """Tell whether a body passes the byte limit. One that is alone always fits."""
        return bool(size and others and others + size > self._limits.max_queued_bytes)

    def _resize(self, ticket: Ticket, size: int) -> None:
        if self.bytes - ticket.size + size > self._limits.max_queued_bytes:
            self._make_room(ticket, size)
        self.bytes += size - ticket.size
        ticket.size = size

    def _make_room(self, ticket: Ticket, size: int) -> None:
        """Evict uploads that have stalled, or already hold more than this one will at its end.

        So uploads of one size that keep arriving never evict each other, and some of them finish.
        """
        stalled_at, others = monotonic() - STALLED_SECONDS, self.bytes - ticket.size
        final_size = max(size, ticket.declared)
        evictable = [
            each
            for each, progress_at in self.uploads.items()
            if each is not ticket and (each.size > final_size or progress_at < stalled_at)
        ]
        if self._is_over(others - sum(each.size for each in evictable), size):
            raise Unavailable(_NO_BYTES)
        evictable.sort(key=lambda each: each.size)
        while self._is_over(self.bytes - ticket.size, size):
            self._evict(evictable.pop(), _NO_BYTES)

    def _evict(self, ticket: Ticket, problem: str) -> None:
        """End an upload. Its engine sees `failure` at its next check, and sends that."""
        ticket.failure = Unavailable(problem)
        self._remove(ticket)

    def _remove(self, ticket: Ticket) -> None:
        if ticket in self.uploads:
            del self.uploads[ticket]
            self._upload_bytes -= ticket.size
        self.tickets.discard(ticket)
        self.bytes -= ticket.size
        ticket.size = 0
