"""Bounds the requests that a worker has taken on, in number and in bytes."""

import threading
from collections.abc import Callable, Sized
from concurrent.futures import Future
from typing import Any

from cortex.lib.errors import CallerGone, HTTPError, Unavailable

# How often a thread that waits on a caller's behalf looks whether the caller is still there.
GONE_SECONDS = 0.05


class Ticket:
    """One request's place, from its headers to the end of its answer."""

    __slots__ = (
        "_all",
        "_unanswered",
        "failure",
        "gone",
        "had_to_wait",
        "has_begun",
        "job",
        "on_release",
        "size",
    )

    def __init__(self, had_to_wait: bool = False, among: Sized = ()) -> None:
        self._all = among
        self.had_to_wait = had_to_wait
        self.has_begun = False
        self.gone = False  # nobody waits for the answer: do not start, and stop a stream
        self.failure: HTTPError | None = None  # why, if not because the caller left
        self.size = 0
        self.job: Future[Any] | None = None  # its place in a slot's queue
        self.on_release: Callable[[], None] | None = None
        self._unanswered = threading.Lock()

    def company(self) -> int:
        """How many other requests are in flight."""
        return (len(self._all) or 1) - 1

    def why_gone(self) -> HTTPError:
        return self.failure or CallerGone()

    def claim(self) -> bool:
        """True for the first to ask, who is the one to answer: a timeout may race the result."""
        return self._unanswered.acquire(False)


class Admission:
    def __init__(self, slots: int, max_requests: int, max_bytes: int) -> None:
        self._slots = slots
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._lock = threading.Lock()  # guards the three below
        self.tickets: set[Ticket] = set()
        self.bytes = 0
        self.admitted = 0

    def admit(self, size: int) -> Ticket:
        """Raises Unavailable."""
        with self._lock:
            if len(self.tickets) >= self._max_requests:
                raise Unavailable("the server is full (limits.max_queue); try again")
            ticket = Ticket(len(self.tickets) >= self._slots, self.tickets)
            self._resize(ticket, size)
            self.tickets.add(ticket)
            self.admitted += 1
        return ticket

    def grow(self, ticket: Ticket, size: int) -> None:
        """For a body whose length was not declared. Raises Unavailable."""
        with self._lock:
            if ticket in self.tickets:  # another thread may just have given it up
                self._resize(ticket, size)

    def release(self, ticket: Ticket) -> None:
        """May be repeated."""
        ticket.gone = True
        with self._lock:
            if ticket not in self.tickets:
                return
            self.tickets.remove(ticket)
            self.bytes -= ticket.size
        if (job := ticket.job) is not None:
            ticket.job = None
            job.cancel()
        if ticket.on_release:
            ticket.on_release()

    def _resize(self, ticket: Ticket, size: int) -> None:
        """A body that is alone always fits, or it could never be served."""
        others = self.bytes - ticket.size
        if size and others and others + size > self._max_bytes:
            raise Unavailable("the server is full (limits.max_queued_bytes); try again")
        ticket.size, self.bytes = size, others + size
