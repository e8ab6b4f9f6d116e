"""Runs the event loop of both HTTP engines: accepts connections, and sends their replies."""

import asyncio
import os
import re
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from threading import get_ident
from time import monotonic
from typing import Any, Protocol

from cortex.core.http import HttpRequest, request_id
from cortex.lib.errors import HTTPError, Unavailable
from cortex.lib.log import RateLimit, logger
from cortex.lib.processes import allow_open_files
from cortex.serve.admission import STALLED_SECONDS
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.connection import Engine, HttpConnection
from cortex.serve.engines.tls import TlsLayer
from cortex.serve.ports import SharedPort

_TICK_SECONDS = 0.1
_SPARE_FILES = 256  # descriptors that are kept for models, logs and user code
# About this many connections a second have their time limits checked, and each at least once.
_CHECKS_PER_SECOND = 2000
_ACCEPT_BATCH = 64
_ACCEPT_EVERY = 24  # a long loop iteration accepts after this many connections, to let probes in
_PROBE = re.compile(rb"GET /(healthz|readyz) HTTP/1\.[01]\r\n([^\r]+\r\n)*\r\n")
_PROBE_BYTES = 1024
# While the queue is deep, waking for each request costs the predictor more time than reading the
# request does. So the loop sleeps, and then serves all the requests that have gathered.
_SLEEP_SECONDS, _AWAKE_SECONDS = 0.02, 0.002
_READ_BYTES = 256 * 1024
_TIMER_RESOLUTION = 0.001
_NEW_CONNECTION_SECONDS = 0.05
# The kernel buffers at most this much of a reply, so that we can see a slow reader's progress.
_UNSENT_BYTES = 256 * 1024
_EVICT_ONE_IN = 20  # a full server closes this share of its idle connections at a time


class AcceptPolicy(Protocol):
    """Decides when this process, of those that share the port, accepts a connection."""

    def is_accepting(self) -> bool:
        """Tell whether this process accepts any. If not, it passes its own to the others."""

    def accept_delay(self) -> float:
        """Return 0 to accept a connection now, or else the seconds to wait before asking again."""

    def set_connections(self, count: int, has_accepted: bool) -> None:
        """Tell the other processes how many connections this one has."""


class HttpServer:
    """Serves HTTP on a shared port. Other threads may call only `wake` and `respond`."""

    def __init__(
        self,
        engine: Engine,
        dispatcher: Dispatcher,
        port: SharedPort,
        policy: AcceptPolicy,
        is_stopping: Callable[[], bool],
        tls: ssl.SSLContext | None,
    ) -> None:
        """While `is_stopping`, each connection closes after its reply."""
        self.tls = tls  # for new connections. Any thread may replace it
        self.loop = loop = engine.new_loop()
        self.engine = engine
        self.dispatcher = dispatcher
        self.connections: dict[HttpConnection, socket.socket] = {}
        self.scratch = memoryview(bytearray(_READ_BYTES))
        self.received: list[HttpRequest] = []
        self._opening: set[asyncio.Task[Any]] = set()
        self._port = port
        self._policy = policy
        self._is_stopping = is_stopping
        self._max_connections = _within_file_limit(engine.max_connections)
        self._readable: list[HttpConnection] = []
        self._answered: deque[HttpConnection] = deque()  # any thread appends
        self._is_send_scheduled = False
        self._thread = 0
        self._is_accepting = True
        self._is_listening = self._is_port_closed = False
        self._paused_until = self._next_check = self._next_sleep = 0.0
        # Copies of the descriptors that are on their way to another process. macOS may destroy a
        # connection that is open in no process.
        self._in_transit: list[int] = []
        self._is_done: Callable[[], bool] = lambda: False
        self._warnings = RateLimit(1, 60.0)
        loop.set_exception_handler(_log_failure)
        os.register_at_fork(after_in_child=self._close_in_child)

    def run(self, tick: Callable[[float], None], is_done: Callable[[], bool]) -> None:
        """Serve until `is_done`. `tick` is called every tenth of a second."""

        def each_tick() -> None:
            self.loop.call_later(_TICK_SECONDS, each_tick)
            self._tick(now := monotonic())
            tick(now)
            self._update_listening()

        self._thread, self._is_done = get_ident(), is_done
        self.loop.call_soon(each_tick)
        self.loop.run_forever()

    def wake(self) -> None:
        """Have the server check at once whether it should accept connections, or is done."""
        self.loop.call_soon_threadsafe(self._update_listening)

    def shed_connections(self, count: int) -> None:
        """Drain all connections but the first `count`."""
        for connection in list(islice(self.connections, count, None)):
            connection.drain()

    def is_empty(self) -> bool:
        """Tell whether the process could end without losing a request."""
        return not self.connections and not self._in_transit

    def close_port(self) -> None:
        """Accept the connections that are waiting, and then stop listening for good."""
        for source in (self._port.handoff_in, self._port.listener):
            for _ in range(self._max_connections):
                if not _is_readable(source) or not self._accept(source):
                    break
        self._is_port_closed = True
        self._update_listening()
        self._port.listener.close()

    def has_waiting_clients(self) -> bool:
        """Tell whether a connection is owed a reply, or is too new to have sent its request."""
        before = monotonic() - _NEW_CONNECTION_SECONDS
        return any(each.owes_reply() or each.since > before for each in self.connections)

    # The methods of `ConnectionOwner`.

    def read_soon(self, connection: HttpConnection) -> None:
        if not self._readable:
            self.loop.call_soon(self._read_requests)
        self._readable.append(connection)
        if len(self._readable) % _ACCEPT_EVERY == 0:
            self._accept_mid_iteration()

    def respond(self, connection: HttpConnection, _: HttpRequest) -> None:
        self._answered.append(connection)
        if not self._is_send_scheduled:  # one wake-up sends all the replies that are ready by then
            self._is_send_scheduled = True
            if get_ident() == self._thread:
                self.loop.call_soon(self._send_replies)
            else:
                self.loop.call_soon_threadsafe(self._send_replies)

    def hand_off(self, connection: HttpConnection) -> bool:
        descriptor = self.connections[connection].fileno()
        if is_passed := self._port.hand_off(descriptor):
            with suppress(OSError):
                self._in_transit.append(os.dup(descriptor))
        return is_passed

    def forget(self, connection: HttpConnection) -> None:
        if self.connections.pop(connection, None) is not None:
            self._policy.set_connections(len(self.connections), False)
            self._resume()

    # Reading and sending each take one step for all connections before the next step. So the
    # requests of one loop iteration make one batch, and a step's code stays in the CPU's caches.

    def _read_requests(self) -> None:
        readable, self._readable = self._readable, []
        for connection in readable:
            try:
                connection.read_request()
            except Exception as error:
                logger.error("a connection failed", exc_info=error)
                connection.abort()
        received, self.received = self.received, []
        self.dispatcher.dispatch(received)

    def _send_replies(self) -> None:
        self._is_send_scheduled = False
        answered = [self._answered.popleft() for _ in range(len(self._answered))]
        is_last = self._is_stopping()
        for connection in answered:
            connection.prepare_reply(is_last)
        now = monotonic()
        for count, connection in enumerate(answered, 1):
            connection.send_reply(now)
            if count % _ACCEPT_EVERY == 0:
                self._accept_mid_iteration()
        if (
            len(answered) < _ACCEPT_EVERY
            and now > self._next_sleep
            and self.dispatcher.is_backed_up()
        ):
            time.sleep(_SLEEP_SECONDS)
            self._next_sleep = monotonic() + _AWAKE_SECONDS

    def _tick(self, now: float) -> None:
        if now >= self._next_check:
            self._next_check = now + min(len(self.connections) / _CHECKS_PER_SECOND, 1.0)
            self.dispatcher.check_timeouts(now)
            for connection in list(self.connections):
                connection.check_timeouts(now)
        if self._in_transit and not _is_readable(self._port.handoff_in):
            while self._in_transit:
                os.close(self._in_transit.pop())

    def _update_listening(self) -> None:
        """Listen only while the policy allows it, and stop the loop once the server is done."""
        was_accepting, self._is_accepting = self._is_accepting, self._policy.is_accepting()
        if was_accepting and not self._is_accepting:
            self.shed_connections(0)
        listens = self._is_accepting and not self._is_port_closed
        listens = listens and monotonic() >= self._paused_until
        if listens != self._is_listening:
            self._is_listening = listens
            for source in (self._port.listener, self._port.handoff_in):
                if listens:
                    self.loop.add_reader(source.fileno(), self._accept_waiting, source)
                else:
                    self.loop.remove_reader(source.fileno())
        if self._is_done():
            self.loop.stop()

    def _pause(self, seconds: float) -> None:
        self._paused_until = monotonic() + seconds
        self._update_listening()
        self.loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._paused_until = 0.0
        self._update_listening()

    def _accept_mid_iteration(self) -> None:
        """Accept during a long loop iteration, so that a probe does not wait for its end."""
        if self._is_listening and _is_readable(self._port.listener):
            self._accept_waiting(self._port.listener)

    def _accept_waiting(self, source: socket.socket) -> None:
        for _ in range(_ACCEPT_BATCH):
            if not self._accept(source) or not _is_readable(source):
                return

    def _accept(self, source: socket.socket) -> bool:
        """Accept one connection if this process may, and return whether it has."""
        if not self._policy.is_accepting():
            self._update_listening()
            return False
        if (wait := self._policy.accept_delay()) or not self._has_room():
            if 0 < wait < _TIMER_RESOLUTION:  # too short for the loop's timers
                time.sleep(wait)
            else:
                self._pause(wait or _TICK_SECONDS)
            return False
        try:
            if (found := self._port.accept(source)) is None:
                return False
        except OSError as error:
            self._warn(f"cannot accept a connection: {error.strerror}")
            self._pause(_TICK_SECONDS)
            return False
        accepted, (client, *_) = found
        if not self.tls and self._answer_probe(accepted):
            return True
        connection = HttpConnection(self, client.removeprefix("::ffff:"))  # IPv4 on an IPv6 socket
        self.connections[connection] = accepted
        self._policy.set_connections(len(self.connections), True)
        with suppress(OSError):  # the caller may have left already
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._opening.add(task := self.loop.create_task(self._open(connection, accepted)))
        task.add_done_callback(self._opening.discard)
        return True

    def _answer_probe(self, accepted: socket.socket) -> bool:
        """Answer and close a new connection that has sent a kubelet's probe, and nothing else.

        Return False for any other connection. This keeps probes quick while user code computes:
        a new connection usually takes several loop iterations, and loses the GIL in each.
        """
        try:
            data = accepted.recv(_PROBE_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            head = self.engine.parse_head(data) if _PROBE.fullmatch(data) else None
        except (OSError, HTTPError):
            return False
        if head is None or head.keeps_alive or head.length or head.is_chunked:
            return False
        request = HttpRequest(head.method, head.path, "", "", 0, monotonic())
        request.id, request.headers = request_id(head.headers.get("x-request-id")), head.headers
        if (route := self.dispatcher.routes.find(request)).kind != "probe":  # under a URL prefix
            return False
        request.route, request.respond = route, lambda _: None
        self.dispatcher.admit(request)
        with accepted, suppress(OSError):
            accepted.recv(len(data))
            self.engine.write_reply(head, request, True, accepted.send)
        return True

    async def _open(self, connection: HttpConnection, accepted: socket.socket) -> None:
        protocol = TlsLayer(self.tls, connection) if self.tls else connection
        try:
            await self.loop.connect_accepted_socket(lambda: protocol, accepted)
        except OSError:  # the caller has left already
            accepted.close()
            self.forget(connection)

    def _has_room(self) -> bool:
        """Tell whether another connection fits. If not, close idle ones so a probe can get in."""
        if len(self.connections) >= self._max_connections:
            self._warn(
                f"{self._max_connections} connections are open (limits.max_connections); "
                "closing idle and stalled ones"
            )
            before = monotonic() - STALLED_SECONDS
            idle = [x for x in self.connections if x.since < before and not x.owes_reply()]
            for connection in sorted(idle, key=lambda x: x.since)[: len(idle) // _EVICT_ONE_IN + 1]:
                connection.evict(Unavailable("the server is full (limits.max_connections)"))
        return len(self.connections) < self._max_connections

    def _close_in_child(self) -> None:
        """Close the connections in a child that user code has forked, or they would stay open."""
        with open(os.devnull) as nothing:
            descriptors = [each.fileno() for each in self.connections.values()] + self._in_transit
            for descriptor in (each for each in descriptors if each >= 0):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        self._in_transit.clear()

    def _warn(self, message: str) -> None:
        if self._warnings.allows():
            logger.warning("%s", message)


def _log_failure(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(error := context.get("exception"), OSError):
        logger.error("a connection failed: %s", context["message"], exc_info=error)


def _is_readable(source: socket.socket) -> bool:
    poll = select.poll()
    poll.register(source, select.POLLIN)
    return bool(poll.poll(0))


def _within_file_limit(connections: int) -> int:
    """Raise the process's file limit, often 1,024, and return how many connections it allows."""
    files = allow_open_files(connections + _SPARE_FILES)
    return min(connections, max(files - _SPARE_FILES, files // 2))
