"""Serves with granian, and does for its connections what the workers' rules ask."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from time import monotonic

from msgspec.structs import replace

from cortex.lib.admission import STALLED_SECONDS
from cortex.lib.crew import Crew
from cortex.lib.log import logger
from cortex.lib.rate_limit import RateLimit
from cortex.serve.answering import Answering
from cortex.serve.engine import sockets
from cortex.serve.engine.contract import Caller, Parts
from cortex.serve.engine.granian.exchange import Exchange, Setting, receive
from cortex.serve.engine.granian.runtime import Runtime
from cortex.serve.engine.waitress.engine import waitress_engine
from cortex.serve.workers.board import Row

_CENSUS_SECONDS = 0.5
_CENSUS_PAUSE = 100  # times what the last took
# An idle connection cannot be handed on. One in use is told to go with its next reply, so only
# those that have been silent for so long are closed without a word.
_QUIET_SECONDS = 1.0


class GranianEngine:
    """An `Engine`. Connections that the supervisor hands on cannot be given to granian, so Waitress
    answers each of them once, and sends its caller back to the port. This is that one's `Turns`.
    """

    def __init__(self, parts: Parts, answering: Answering, row: Row, backlog: int) -> None:
        self._parts = parts
        self._row = row
        self._backlog = backlog
        self._loop = waitress_engine(
            replace(parts, turns=self, is_last=lambda: True), listens=False
        )
        self._limits = replace(parts.spec.limits, max_connections=self._loop.max_connections)
        self.share_gil_with = self._loop.share_gil_with
        self._open: set[Exchange] = set()
        self._port = parts.port.number()
        self._setting = Setting(parts, answering, Crew(1, 1), self._port, self._open, self._is_last)
        self._gate = sockets.Gate(parts.port.listener, self._limits.idle_timeout)
        self._surplus = 0  # connections that are to leave; any thread may take one off
        self._census_at = 0.0
        self._busy_at = math.inf
        self._idle: dict[sockets.Peer, int] = {}  # at the last census, if it was full
        self._warnings = RateLimit(1, 60.0)

    def run(self, tick: Callable[[float], None], is_done: Callable[[], bool]) -> None:
        def both(now: float) -> None:
            self._tick(now)
            tick(now)

        self._set_gate()
        on_request = partial(receive, self._setting)
        self._runtime = Runtime(self._gate.descriptor, self._backlog, self._limits, on_request)
        self._loop.run(both, is_done)
        for peer, descriptor in sockets.connections(self._port).items():
            sockets.cut(sockets.borrow(peer, descriptor))

    def wake(self) -> None:
        if self._row.is_off():
            self._gate.shut()
        self._loop.wake()

    def keep(self, count: int) -> None:
        self._set_gate()
        self._surplus = max(self.count_connections() - count, 0)

    def callers(self) -> Sequence[Caller]:
        return [*self._open.copy(), *self._loop.callers()]

    def count_connections(self) -> int:
        return len(sockets.connections(self._port))

    def is_empty(self) -> bool:
        self._set_gate()
        if self._gate.is_open or self._open or not self._loop.is_empty():
            self._busy_at = math.inf
            return False
        descriptors = sockets.connections(self._port).values()
        if self._busy_at == math.inf or not all(map(sockets.has_room, descriptors)):
            self._busy_at = monotonic()
        return not descriptors or monotonic() > self._busy_at + _QUIET_SECONDS

    def is_off(self) -> bool:
        return self._row.is_off()

    def wait(self) -> float:
        return 0.0

    def count(self, connections: int, took_one: bool) -> None:
        """The census counts them."""

    def _is_last(self) -> bool:
        if self._surplus > 0:
            self._surplus -= 1
            return True
        return self._parts.is_last() or self._row.is_off() or not self._gate.is_open

    def _tick(self, now: float) -> None:
        self._set_gate()
        for exchange in self._open.copy():
            exchange.check(now)
        if now >= self._census_at:
            connections = sockets.connections(self._port)
            self._row.count(len(connections), False)
            self._surplus = self._row.surplus()
            self._make_room(connections)
            self._census_at = now + max(_CENSUS_SECONDS, _CENSUS_PAUSE * (monotonic() - now))

    def _set_gate(self) -> None:
        if self._row.is_off() or self._row.is_passed_over():
            self._gate.shut()
        else:
            self._gate.open()

    def _make_room(self, connections: dict[sockets.Peer, int]) -> None:
        """At the limit granian accepts no more, and idle callers would keep a probe out."""
        if len(connections) < (most := self._limits.max_connections):
            self._idle = {}
            return
        if self._warnings.allows():
            logger.warning(
                "%d connections are open (limits.max_connections); closing idle and stalled ones",
                most,
            )
        stalled_at = monotonic() - STALLED_SECONDS
        busy = (x for x in self._open.copy() if x.arrival.received or x.since > stalled_at)
        in_use = {sockets.peer_of(exchange.scope.client) for exchange in busy}
        idle = {x: fd for x, fd in connections.items() if x not in in_use and sockets.has_room(fd)}
        for peer in islice((x for x in idle if x in self._idle), len(idle) // 20 + 1):
            sockets.cut(sockets.borrow(peer, idle[peer]))
        self._idle = idle
