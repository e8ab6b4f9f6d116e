"""Waits on a process's connections, at a cost that does not grow with the idle ones."""

import os
import resource
import selectors
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from time import monotonic
from typing import Any, Protocol

from cortex.lib.admission import STALLED_SECONDS
from cortex.lib.errors import Unavailable
from cortex.lib.log import logger
from cortex.lib.rate_limit import RateLimit
from cortex.serve.engine.contract import Caller, Turns
from cortex.serve.port import Port

TICK_SECONDS = 0.1
_SPARE_FILES = 256  # for models, logs and user code
_CHECKS_PER_SECOND = 2000  # of connections against their time limits; each at least once a second
_BATCH = 16
# While work is backed up, a wake-up for each request would take more from it than the request does.
_GATHERING_SECONDS = 0.02
_SHORTEST_POLL = 0.001
# Each system call gives the GIL to a thread that computes, which Python lets keep it for so long.
_SWITCH_SECONDS, _HURRIED_SWITCH_SECONDS = 0.001, 0.00005
_AT_EASE = nullcontext()


class Connection(Caller, Protocol):
    """All of it is for the loop's thread."""

    since: float  # its last progress
    leaving: bool  # it is to end its stay in this process as soon as nothing is lost by that

    def handle(self, events: int) -> None:
        """Does what those events allow. With none, what another thread has left for it to do."""

    def events(self) -> int:
        """Those that it waits for."""

    def check(self, now: float) -> bool:
        """Whether a time limit has passed, on which `handle` will act."""

    def is_idle(self) -> bool:
        """Nothing has been read that is not answered in full."""

    def owes_reply(self) -> bool:
        """Tell whether it has a whole request to answer, or a reply that is not yet sent."""

    def drop(self) -> None: ...


class Loop:
    """An `Engine`."""

    def __init__(
        self,
        port: Port,
        turns: Turns,
        connect: Callable[[socket.socket, Any], Connection],
        max_connections: int,
        is_backed_up: Callable[[], bool],
        sources: Sequence[socket.socket],
    ) -> None:
        self.connections: dict[Connection, int] = {}  # with their descriptors
        self._is_contended: Callable[[], bool] = lambda: False
        self._port = port
        self._turns = turns
        self._connect = connect
        self._is_backed_up = is_backed_up
        self.max_connections = _within_file_limit(max_connections)
        self._events: dict[Connection, int] = {}
        self._selector = selectors.DefaultSelector()
        self._source_list = sources
        self._sources = selectors.DefaultSelector()
        for source in sources:
            self._sources.register(source, selectors.EVENT_READ, source)
        # macOS may destroy a connection that is on its way to another process and open in none.
        self._in_transit: list[int] = []
        self._listening = False
        self._paused_until = 0.0
        self._is_off = False
        self._called: deque[Connection] = deque()  # any thread appends
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._warnings = RateLimit(1, 60.0)
        os.register_at_fork(after_in_child=self._let_go)

    def share_gil_with(self, threads: int, are_busy: Callable[[], bool]) -> None:
        """So many threads run user code, which may compute for long."""
        seconds = max(_SWITCH_SECONDS / threads, _HURRIED_SWITCH_SECONDS)
        sys.setswitchinterval(min(seconds, sys.getswitchinterval()))
        self._is_contended = are_busy

    def callers(self) -> Sequence[Caller]:
        return list(self.connections)

    def count_connections(self) -> int:
        return len(self.connections)

    def is_empty(self) -> bool:
        return not self.connections and not self._in_transit

    def run(self, tick: Callable[[float], None], is_done: Callable[[], bool]) -> None:
        next_tick = next_check = 0.0
        while not is_done():
            if (now := monotonic()) < next_tick:
                if self.turn(next_tick - now) < _BATCH and self._is_backed_up():
                    time.sleep(_GATHERING_SECONDS)
                continue
            next_tick = now + TICK_SECONDS
            if now >= next_check:
                next_check = now + min(len(self.connections) / _CHECKS_PER_SECOND, 1.0)
                for connection in list(self.connections):
                    if connection.check(now) or connection.leaving:
                        self._step(connection, 0)
            if self._in_transit:
                self._close_delivered()
            tick(now)

    def turn(self, seconds: float) -> int:
        """How many events there were."""
        pause = self._paused_until - monotonic()
        self._listen(pause <= 0 and not self._is_off)
        ready = self._selector.select(seconds if pause <= 0 else min(seconds, pause))
        if self._turns.is_off() != self._is_off:
            self._is_off = not self._is_off
            if self._is_off:
                self.keep(0)
        with _hurry() if ready and self._is_contended() else _AT_EASE:
            self._handle(ready)
        return len(ready)

    def wake(self) -> None:
        """From any thread."""
        with suppress(BlockingIOError):
            self._waker.send(b"w")

    def call(self, connection: Connection) -> None:
        """From any thread: has the connection handled soon."""
        self._called.append(connection)
        self.wake()

    def keep(self, count: int) -> None:
        """The connections beyond that many are to leave."""
        for connection in list(islice(self.connections, count, None)):
            connection.leaving = True
            self._step(connection, 0)

    def forget(self, connection: Connection) -> None:
        """Before its socket is closed."""
        if (descriptor := self.connections.pop(connection, None)) is not None:
            if self._events.pop(connection, 0):
                self._selector.unregister(descriptor)
            self._turns.count(len(self.connections), False)
            self._paused_until = 0.0

    def _handle(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        for index, (key, events) in enumerate(ready, 1):
            if key.fileobj is self._woken:
                self._woken.recv(4096)
            elif key.data is None:
                self._accept_waiting()
            else:
                self._step(key.data, events)
            if index % _BATCH == 0:  # a probe must not wait for a whole crowd
                self._accept_waiting()
        while self._called:
            self._step(self._called.popleft(), 0)

    def _step(self, connection: Connection, events: int) -> None:
        if (descriptor := self.connections.get(connection)) is None:
            return
        if not (connection.leaving and connection.is_idle()):
            try:
                connection.handle(events)
            except Exception as error:
                if not isinstance(error, OSError):
                    logger.error("a connection failed", exc_info=error)
                connection.drop()
            if connection not in self.connections:
                return
        wanted = connection.events()
        if connection.leaving and connection.is_idle():
            if self._port.hand_on(descriptor):
                with suppress(OSError):
                    self._in_transit.append(os.dup(descriptor))
                connection.drop()
                return
            wanted = 0  # until the next tick's try
        if wanted != (before := self._events.get(connection, 0)):
            self._events[connection] = wanted
            if before:
                self._selector.unregister(descriptor)
            if wanted:
                self._selector.register(descriptor, wanted, connection)

    def _accept_waiting(self) -> None:
        for _ in range(_BATCH):
            if not sum(self._accept(key.data) for key, _ in self._sources.select(0)):
                return

    def _accept(self, source: socket.socket) -> bool:
        if self._is_off or monotonic() < self._paused_until:
            return False
        if (wait := self._turns.wait()) or not self._has_room():
            if 0 < wait < _SHORTEST_POLL:
                time.sleep(wait)
            else:
                self._paused_until = monotonic() + (wait or TICK_SECONDS)
            return False
        try:
            if (taken := self._port.take(source)) is None:
                return False
        except OSError as error:
            self._warn(f"cannot accept a connection: {error.strerror}")
            self._paused_until = monotonic() + TICK_SECONDS
            return False
        try:
            connection = self._connect(*taken)
        except OSError:  # the caller has left already
            taken[0].close()
            return True
        self.connections[connection] = taken[0].fileno()
        self._turns.count(len(self.connections), True)
        self._step(connection, selectors.EVENT_READ)
        return True

    def _close_delivered(self) -> None:
        if all(key.data is not self._port.handed for key, _ in self._sources.select(0)):
            while self._in_transit:
                os.close(self._in_transit.pop())

    def _let_go(self) -> None:
        """In a process that user code has forked, which would keep closed connections open."""
        with open(os.devnull) as nothing:
            for descriptor in (*self.connections.values(), *self._in_transit):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        self.connections.clear()
        self._in_transit.clear()

    def _has_room(self) -> bool:
        """Makes some, so that idle and slow callers cannot keep a probe out."""
        if len(self.connections) >= self.max_connections:
            self._warn(
                f"{self.max_connections} connections are open (limits.max_connections); "
                "closing idle and stalled ones"
            )
            before = monotonic() - STALLED_SECONDS
            idle = [x for x in self.connections if x.since < before and not x.owes_reply()]
            for connection in sorted(idle, key=lambda x: x.since)[: len(idle) // 20 + 1]:
                connection.abandon(Unavailable("the server is full (limits.max_connections)"))
                connection.drop()
        return len(self.connections) < self.max_connections

    def _listen(self, wanted: bool) -> None:
        if wanted != self._listening:
            self._listening = wanted
            for source in self._source_list:
                if wanted:
                    self._selector.register(source, selectors.EVENT_READ)
                else:
                    self._selector.unregister(source)

    def _warn(self, message: str) -> None:
        if self._warnings.allows():
            logger.warning("%s", message)


@contextmanager
def _hurry() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_HURRIED_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _within_file_limit(connections: int) -> int:
    """Raises the process's limit, which is often 1,024, and 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return connections
    with suppress(ValueError, OSError):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        soft = allowed
    return min(connections, max(soft - _SPARE_FILES, soft // 2))
