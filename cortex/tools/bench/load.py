"""Sends the load from one thread, at full speed or at a fixed rate, and counts the results."""

import asyncio
import math
import os
import select
import selectors
import signal
import ssl
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from types import FrameType
from typing import cast

from msgspec import Struct

from cortex.lib.errors import StartError
from cortex.lib.processes import allow_open_files
from cortex.tools.bench.client import Endpoint, MalformedReply, ReplyParser

LATE_SECONDS = 0.01  # A request that is sent this long after it was due counts as late.
CATCH_UP_SECONDS = 1.0  # Late requests may still be sent for this long after the end.
_TICK_SECONDS = 0.05
_SPARE_FILES = 64
_BUCKETS_PER_E = 1000  # Each bucket is 0.1% wide, and 25,000 span a microsecond to a day.


class LoadSettings(Struct, frozen=True):
    """Says how much load to send, and for how many seconds.

    With no `rate`, each connection sends again as soon as it is answered. With one, requests are
    due on a schedule and latency counts from the due time, so a stall shows in all that it delays.
    """

    duration: float
    warmup: float
    timeout: float
    rate: float | None = None
    connections: int | None = None

    @property
    def connection_limit(self) -> int:
        return self.connections or (512 if self.rate else 16)


class LoadStats:
    """Counts the results of one run, in memory that does not grow with the number of requests."""

    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.failures: Counter[str] = Counter()  # by reason, of requests that got no status
        self.sent = 0
        self.late = 0
        self.unsent = 0
        self.ran_out_of_connections = False
        self.seconds = 0.0
        self.cpu_share = 0.0  # the share of one core that the generator used
        self.starved_share = 0.0  # the share of the time that the generator waited for a core
        # Latency counts only successes, as quick refusals would make an overload look fast.
        self.successes = 0
        self.total_latency = 0.0
        self.total_delay = 0.0  # the part of that latency before sending
        self.max_latency = 0.0
        self._buckets: Counter[int] = Counter()

    def add_success(self, latency: float, delay: float) -> None:
        """Count a request that got a 2xx reply."""
        self.successes += 1
        self.total_latency += latency
        self.total_delay += delay
        self.max_latency = max(self.max_latency, latency)
        self._buckets[math.ceil(math.log(max(latency, 1e-6)) * _BUCKETS_PER_E)] += 1

    def percentile(self, percent: int) -> float:
        """Return a percentile of the latency, by nearest rank. It is at most 0.1% too high."""
        left = math.ceil(self.successes * percent / 100)
        for bucket, count in sorted(self._buckets.items()):
            left -= count
            if left <= 0:
                return min(math.exp(bucket / _BUCKETS_PER_E), self.max_latency)
        return 0.0


class LoadGenerator:
    """Sends requests in turn over a pool of connections, which a warm-up leaves open."""

    def __init__(
        self, settings: LoadSettings, endpoint: Endpoint, requests: Sequence[bytes]
    ) -> None:
        self._settings = settings
        self._limit = settings.connection_limit
        files = self._limit + _SPARE_FILES
        if allow_open_files(files) < files:
            raise StartError(
                f"{self._limit:,} connections need {files:,} open files, which the system refuses; "
                "lower --connections, or raise `ulimit -n`"
            )
        self._endpoint = endpoint
        self._requests = cycle(requests)
        self._loop = asyncio.SelectorEventLoop(_PreciseSelector() if settings.rate else None)
        self._buffer = memoryview(bytearray(256 * 1024))
        self._idle: deque[_Connection] = deque()
        self._busy: dict[_Connection, tuple[float, float]] = {}  # when it was due, and when sent
        self._opening: dict[_Connection, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._stats = LoadStats()
        self._start = self._end = 0.0
        self._scheduled = 0  # with a rate, how many requests this run is to send

    def run(self, seconds: float, phase: str, progress: Callable[[str], None]) -> LoadStats:
        """Send load for that long, and return once every request has ended."""
        stats = self._stats = LoadStats()
        stats.seconds = seconds
        self._scheduled = math.ceil(round(seconds * (self._settings.rate or 0), 9))
        cpu, starved = time.process_time(), _seconds_starved()
        self._start = time.monotonic()
        self._end = self._start + seconds
        tick = min(_TICK_SECONDS, self._settings.timeout / 10)
        with defer_interrupt() as signals:
            while not signals:
                self._time_out()
                self._send_more()
                now = time.monotonic()
                if not self._busy and now >= self._end:
                    break
                elapsed = now - self._start
                progress(f"{phase}: {elapsed:.0f} of {seconds:g} s, {stats.successes:,} succeeded")
                self._loop.run_until_complete(asyncio.sleep(tick))
                if now < self._end:  # Waiting for the last replies would dilute these shares.
                    elapsed = time.monotonic() - self._start
                    stats.cpu_share = (time.process_time() - cpu) / elapsed
                    stats.starved_share = (_seconds_starved() - starved) / elapsed
        stats.unsent = max(0, self._scheduled - stats.sent)
        self._scheduled = 0  # A timer that is still set must find nothing to send.
        return stats

    def close(self) -> None:
        """Close every connection, and the event loop."""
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

    def _send_more(self) -> None:
        now, rate = time.monotonic(), self._settings.rate
        if rate is None:
            while now < self._end and len(self._busy) < self._limit:
                self._send(now, now)
                now = time.monotonic()
            return
        # The backlog is only a number: each request's time follows from its place in line.
        while self._stats.sent < self._scheduled and now < self._end + CATCH_UP_SECONDS:
            due = self._start + self._stats.sent / rate
            if due > now:
                self._timer = self._timer or self._loop.call_at(due, self._wake)
                return
            if len(self._busy) >= self._limit:
                self._stats.ran_out_of_connections = True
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
        self._stats.sent += 1
        self._stats.late += now - due > LATE_SECONDS
        connection.send(next(self._requests))

    def _open(self) -> "_Connection":
        connection = _Connection(self._buffer, self._ended)
        task = self._opening[connection] = self._loop.create_task(self._connect(connection))
        task.add_done_callback(lambda _: self._opening.pop(connection))
        return connection

    async def _connect(self, connection: "_Connection") -> None:
        endpoint = self._endpoint
        try:
            await self._loop.create_connection(
                lambda: connection,
                endpoint.address,
                endpoint.port,
                ssl=endpoint.tls,
                server_hostname=endpoint.host if endpoint.tls else None,
            )
        except OSError as error:
            if self._settings.rate is None:  # Do not spin on a server that is down.
                await asyncio.sleep(_TICK_SECONDS)
            is_system = error.errno and not isinstance(error, ssl.SSLError)
            connection.fail(os.strerror(error.errno or 0).lower() if is_system else "TLS failure")

    def _ended(self, connection: "_Connection", outcome: int | str) -> None:
        now, stats = time.monotonic(), self._stats
        due, sent = self._busy.pop(connection)
        if isinstance(outcome, str):
            stats.failures[outcome] += 1
            if opening := self._opening.get(connection):
                opening.cancel()
        else:
            stats.statuses[outcome] += 1
            if outcome < 300:
                stats.add_success(now - due, sent - due)
                stats.seconds = max(stats.seconds, now - self._start)
        if not connection.is_closed:
            self._idle.append(connection)
        self._send_more()

    def _time_out(self) -> None:
        oldest_allowed = time.monotonic() - self._settings.timeout
        for connection in [each for each, (_, sent) in self._busy.items() if sent < oldest_allowed]:
            connection.fail("timeout")


class _Connection(asyncio.BufferedProtocol):
    """Carries one request at a time, and calls `ended` with its status or the reason for none.

    All connections read into one `buffer`, as a plain Protocol allocates 256 KiB for every read.
    """

    def __init__(
        self, buffer: memoryview, ended: Callable[["_Connection", int | str], None]
    ) -> None:
        self.is_closed = False
        self._buffer = buffer
        self._ended = ended
        self._transport: asyncio.Transport | None = None
        self._request = b""
        self._parser: ReplyParser | None = None  # while a reply is awaited

    def send(self, request: bytes) -> None:
        """Send a request now, or as soon as the connection is open."""
        self._request, self._parser = request, ReplyParser()
        if self._transport:
            self._transport.write(request)

    def fail(self, reason: str) -> None:
        """Close the connection, and end its request with that reason."""
        self._close()
        self._end(reason)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.is_closed:
            self._transport.abort()
        else:
            self._transport.write(self._request)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        parser = self._parser
        if parser is None or self._transport is None:
            self._close()  # Nothing was asked. It may be a 408 on an idle connection.
            return
        try:
            if not parser.feed(self._buffer[:nbytes].tobytes()):
                return
        except MalformedReply:
            self.fail("malformed reply")
            return
        # After an early refusal, the rest of the body is still to be written.
        if not parser.reusable or self._transport.get_write_buffer_size():
            self._close()
        self._end(parser.status)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close()
        if self._parser and self._parser.ends_at_close() and exc is None:
            self._end(self._parser.status)
        else:
            self._end("connection lost")

    def _close(self) -> None:
        if self._transport and not self.is_closed:
            self._transport.abort()
        self.is_closed = True

    def _end(self, outcome: int | str) -> None:
        if self._parser:
            self._parser = None
            self._ended(self, outcome)


class _PreciseSelector(selectors.DefaultSelector):
    """Waits to the microsecond, by calling select() on the epoll or kqueue descriptor itself.

    epoll rounds a wait up to a millisecond, which would be added to latencies at a fixed rate.
    """

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            select.select([self], [], [], timeout)
        return super().select(0)


def _seconds_starved() -> float:
    """Return how long this thread has waited for a core. Outside Linux it is 0."""
    try:
        with open("/proc/thread-self/schedstat", "rb") as file:
            return int(file.read().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


@contextmanager
def defer_interrupt() -> Iterator[list[int]]:
    """Delay KeyboardInterrupt to the end of a block, and yield the signals received so far."""
    received: list[int] = []
    with on_stop_signals(lambda number, _: received.append(number)):
        yield received
    if received:
        raise KeyboardInterrupt


@contextmanager
def on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle SIGINT, SIGTERM and SIGHUP within a block, unless they are ignored, as by nohup."""
    before = {
        number: signal.signal(number, handler)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
