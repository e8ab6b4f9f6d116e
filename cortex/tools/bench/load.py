"""Sends the load, in a closed loop or at a fixed rate, from one thread."""

import asyncio
import math
import os
import resource
import select
import selectors
import ssl
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import cycle

from cortex.tools.bench.caller import Caller
from cortex.tools.bench.connection import Connection
from cortex.tools.bench.errors import BenchError
from cortex.tools.bench.interruption import postponed_interruption
from cortex.tools.bench.plan import Plan
from cortex.tools.bench.tally import LATE_SECONDS, Tally

CATCH_UP_SECONDS = 1.0  # after the end, for requests that are behind their schedule
_TICK_SECONDS = 0.05
_SPARE_FILES = 64


class Load:
    """Connections outlast a run, so that a warm-up opens them for the next."""

    def __init__(self, plan: Plan, caller: Caller, requests: Sequence[bytes]) -> None:
        _allow_connections(plan.connection_limit)
        self._plan = plan
        self._limit = plan.connection_limit
        self._caller = caller
        self._requests = cycle(requests)
        self._loop = asyncio.SelectorEventLoop(_PunctualSelector() if plan.rate else None)
        self._buffer = memoryview(bytearray(256 * 1024))
        self._idle: deque[Connection] = deque()
        # When each request was due and when it was sent, oldest first.
        self._busy: dict[Connection, tuple[float, float]] = {}
        self._opening: dict[Connection, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._tally = Tally()
        self._start = self._end = 0.0
        self._scheduled = 0

    def run(self, seconds: float, progress: Callable[[float, Tally], None]) -> Tally:
        """Returns once every request that it sent has ended."""
        with postponed_interruption() as interrupted:
            self._loop.run_until_complete(self._run(seconds, progress, interrupted))
        return self._tally

    def close(self) -> None:
        self._end = -math.inf
        for connection in (*self._busy, *self._idle):
            connection.fail("stopped")
        # The loop must turn again for the sockets to close.
        closing = asyncio.gather(
            self._loop.create_task(asyncio.sleep(0)),
            *self._opening.values(),
            return_exceptions=True,
        )
        self._loop.run_until_complete(closing)
        self._loop.close()

    async def _run(
        self,
        seconds: float,
        progress: Callable[[float, Tally], None],
        interrupted: Callable[[], bool],
    ) -> None:
        tally = self._tally = Tally()
        tally.seconds = seconds
        self._scheduled = math.ceil(round(seconds * (self._plan.rate or 0), 9))
        cpu, starved = time.process_time(), _seconds_starved()
        self._start = time.monotonic()
        self._end = self._start + seconds
        while not interrupted():
            self._time_out()
            self._send_more()
            now = time.monotonic()
            if not self._busy and now >= self._end:
                break
            progress(now - self._start, tally)
            await asyncio.sleep(min(_TICK_SECONDS, self._plan.timeout / 10))
            if now < self._end:  # waiting for the last replies would dilute it
                elapsed = time.monotonic() - self._start
                tally.cpu_share = (time.process_time() - cpu) / elapsed
                tally.starved_share = (_seconds_starved() - starved) / elapsed
        tally.unsent = max(0, self._scheduled - tally.sent)
        self._scheduled = 0  # a timer that is still set must find nothing to send

    def _send_more(self) -> None:
        now, rate = time.monotonic(), self._plan.rate
        if rate is None:
            while now < self._end and len(self._busy) < self._limit:
                self._send(now, now)
                now = time.monotonic()
            return
        # The backlog is only a number: each request's time follows from its place in line.
        while self._tally.sent < self._scheduled and now < self._end + CATCH_UP_SECONDS:
            due = self._start + self._tally.sent / rate
            if due > now:
                self._timer = self._timer or self._loop.call_at(due, self._wake)
                return
            if len(self._busy) >= self._limit:
                self._tally.ran_out_of_connections = True
                return
            self._send(due, now)
            now = time.monotonic()

    def _wake(self) -> None:
        self._timer = None
        self._send_more()

    def _send(self, due: float, now: float) -> None:
        while self._idle and self._idle[0].is_closed:
            self._idle.popleft()
        connection = self._idle.popleft() if self._idle else self._open()
        self._busy[connection] = due, now
        self._tally.sent += 1
        self._tally.late += now - due > LATE_SECONDS
        connection.send(next(self._requests))

    def _open(self) -> Connection:
        connection = Connection(self._buffer, self._ended)
        task = self._opening[connection] = self._loop.create_task(self._connect(connection))
        task.add_done_callback(lambda _: self._opening.pop(connection))
        return connection

    async def _connect(self, connection: Connection) -> None:
        caller = self._caller
        try:
            await self._loop.create_connection(
                lambda: connection,
                caller.address,
                caller.endpoint.port,
                ssl=caller.tls,
                server_hostname=caller.endpoint.host if caller.tls else None,
            )
        except OSError as error:
            if self._plan.rate is None:  # or a closed loop would spin on a server that is down
                await asyncio.sleep(_TICK_SECONDS)
            is_system = error.errno and not isinstance(error, ssl.SSLError)
            connection.fail(os.strerror(error.errno or 0).lower() if is_system else "TLS failure")

    def _ended(self, connection: Connection, outcome: int | str) -> None:
        now, tally = time.monotonic(), self._tally
        due, sent = self._busy.pop(connection)
        if isinstance(outcome, str):
            tally.failures[outcome] += 1
            if opening := self._opening.get(connection):
                opening.cancel()
        else:
            tally.statuses[outcome] += 1
            if outcome < 300:
                tally.succeeded(now - due, sent - due)
                tally.seconds = max(tally.seconds, now - self._start)
        if not connection.is_closed:
            self._idle.append(connection)
        self._send_more()

    def _time_out(self) -> None:
        oldest_allowed = time.monotonic() - self._plan.timeout
        for connection in [each for each, (_, sent) in self._busy.items() if sent < oldest_allowed]:
            connection.fail("timeout")


class _PunctualSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to a millisecond, which would be added to latencies at a fixed rate.

    select() counts microseconds, and can wait on the epoll or kqueue descriptor itself.
    """

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            select.select([self], [], [], timeout)
        return super().select(0)


def _seconds_starved() -> float:
    """How long this thread has waited for a core that others held. Only Linux tells."""
    try:
        with open("/proc/thread-self/schedstat", "rb") as file:
            return int(file.read().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


def _allow_connections(count: int) -> None:
    needed = count + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise BenchError(
                f"{count:,} connections need {needed:,} open files, which the system refuses; "
                "lower --connections, or raise `ulimit -n`"
            ) from None
