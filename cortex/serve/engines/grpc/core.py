"""An event-driven gRPC server on `cygrpc`, the private layer below grpcio's Python servers.

Every use of that layer is in this file, and pyproject.toml bounds grpcio's version because of it.
The public servers fall short in two ways. Both the threaded one and `grpc.aio` cancel calls that
arrive while they stop, so each drain would lose some. The threaded one also passes every call
between threads four times, which takes longer than a small model and all of our own work.
"""

import math
import os
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from time import monotonic, sleep
from typing import Any

import grpc

from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.serve.engines import sockets
from cortex.serve.ports import format_address

_core: Any = import_module("grpc._cython.cygrpc")
_REQUESTED_CALLS = 16  # how many new calls gRPC may deliver before we ask for more
# HTTP/2's GOAWAY, with no error and the highest stream id: every call already sent is answered.
_GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
_SETTINGS_SECONDS = 0.05  # for gRPC to send a new connection its SETTINGS, which must come first
# How long to wait for gRPC's own sends to finish, before sending GOAWAY.
_DRAIN_FLUSH_SECONDS = 1.0
_AGE_FLUSH_SECONDS = 0.05  # shorter, as replies wait meanwhile and the next check can try again
_CHECKS_PER_AGE = 10

Pairs = Iterable[tuple[str, str | bytes]]


class Rpc:
    """One gRPC call. Any thread may use it, with one `receive` and one `send` under way at most."""

    __slots__ = (
        *("_call", "_has_sent_headers", "_is_watched", "_lock", "_server"),
        *("deadline", "is_active", "is_refused", "metadata", "on_end", "path"),
    )

    def __init__(self, server: "CoreServer", event: Any) -> None:
        self.path: bytes = event.call_details.method
        self.metadata: Sequence[tuple[str, str | bytes]] = event.invocation_metadata
        self.deadline: float = event.call_details.deadline  # on the clock of time.time
        self.on_end: list[Callable[[], object]] = []  # called on the server's thread
        self.is_refused = False  # gRPC itself has refused a message, such as one too large
        self._server, self._call = server, event.call
        self._lock = threading.Lock()  # guards the three flags below, and keeps sends in order
        self.is_active = True
        self._has_sent_headers = self._is_watched = False

    def receive(self, then: Callable[[bytes | None], object]) -> None:
        """Pass the next message to `then`, or None if there are no more or the call has ended."""

        def received(done: Any) -> None:
            self.is_refused = not done.success
            then(done.batch_operations[0].message())

        self._call.start_server_batch((_core.ReceiveMessageOperation(0),), received)

    def after_events(self, then: Callable[[], object]) -> None:
        """Call `then` after the events that are already queued, such as a cancellation."""
        self._call.start_server_batch((), lambda done: then())

    def watch(self) -> None:
        """Start to notice if the caller leaves. Doing that for every quick call costs too much."""
        with self._lock:
            if not self._is_watched:
                self._is_watched = True
                self._call.start_server_batch(
                    (_core.ReceiveCloseOnServerOperation(0),), self._on_end
                )

    def send_headers(self, metadata: Pairs) -> None:
        """Send the initial metadata, unless it has been sent."""
        with self._lock:
            if self.is_active and not self._has_sent_headers:
                self._server.send(
                    self._call, self._headers_once(tuple(metadata)), lambda done: None
                )

    def send(self, message: bytes, then: Callable[[bool], object]) -> None:
        """Send a message, and tell `then` whether it was sent."""
        with self._lock:
            if self.is_active:
                operations = [*self._headers_once(), _core.SendMessageOperation(message, 0)]
                self._server.send(self._call, operations, lambda done: then(done.success))
                return
        then(False)

    def finish(self, message: bytes | None, code: str, details: bytes, trailers: Pairs) -> None:
        """End the call with a status and perhaps a last message, unless it has ended."""
        status = grpc.StatusCode[code].value[0]
        with self._lock:
            if not self.is_active:
                return
            self.is_active, operations = False, self._headers_once()
            if message is not None:
                operations.append(_core.SendMessageOperation(message, 0))
            operations.append(_core.SendStatusFromServerOperation(trailers, status, details, 0))
            if is_last := not self._is_watched:
                self._is_watched = True
                operations.append(_core.ReceiveCloseOnServerOperation(0))
            self._server.send(
                self._call, operations, self._on_end if is_last else lambda done: None
            )

    def cancel(self) -> None:
        """End the call at once, with no status."""
        self._call.cancel()
        self.watch()

    def peer(self) -> str:
        """Return the caller's address, as gRPC writes it."""
        return str(self._call.peer().decode())

    def _headers_once(self, metadata: object = None) -> list[Any]:
        """Return the operation that sends the initial metadata, the first time only."""
        were_sent, self._has_sent_headers = self._has_sent_headers, True
        return [] if were_sent else [_core.SendInitialMetadataOperation(metadata, 0)]

    def _on_end(self, done: object) -> None:
        self.is_active = False
        self._server.open.discard(self)
        callbacks, self.on_end = self.on_end, []
        for each in callbacks:
            each()


class CoreServer:
    """Passes each new call to `on_call`. All callbacks run on one thread, and must not block."""

    def __init__(
        self,
        address: tuple[str, int],
        pem: tuple[bytes, bytes] | None,  # the key and the certificate chain, for TLS
        options: Sequence[tuple[str, int]],
        on_call: Callable[[Rpc], None],
    ) -> None:
        # These sets need no lock, as each use of them is atomic under the GIL.
        self.open: set[Rpc] = set()
        self.sending: set[object] = set()  # one token for each send that is under way
        self.has_stopped = threading.Event()
        self._on_call = on_call
        self._lock = threading.Lock()  # guards changes to the three fields below
        self._held: list[Callable[[], None]] | None = None  # the sends that wait for a resume
        self._pauses = 0
        self._is_stopping = False
        self._events, self._server = _core.CompletionQueue(), _core.Server(tuple(options), False)
        self._server.register_completion_queue(self._events)
        place = format_address(address)
        pairs = [_core.SslPemKeyCertPair(*pem)] if pem else []
        credentials = _core.server_credentials_ssl(None, pairs, False) if pem else None
        if not self._server.add_http2_port(place.encode(), credentials):
            raise StartError(f"cannot listen on {place}; choose another --grpc-port")
        self._server.start()

    def serve(self) -> None:
        """Start to take calls, on a new thread."""
        for _ in range(_REQUESTED_CALLS):
            self._request_call()
        threading.Thread(target=self._run, name="cortex-grpc", daemon=True).start()

    def send(self, call: Any, operations: list[Any], then: Callable[[Any], object]) -> None:
        """Start a call's send operations, or hold them back while sending is paused."""

        def sent(done: object) -> None:
            self.sending.discard(sent)
            then(done)

        def start() -> None:
            self.sending.add(sent)
            _start(call, operations, sent)

        self.sending.add(sent)
        if self._held is not None:
            with self._lock:
                if self._held is not None:
                    self.sending.discard(sent)
                    self._held.append(start)
                    return
        _start(call, operations, sent)

    def pause_sending(self) -> None:
        """Send nothing more until each pause has had its `resume_sending`."""
        with self._lock:
            self._pauses += 1
            self._held = self._held or []

    def resume_sending(self) -> None:
        """End a pause. After the last, send what was held back."""
        with self._lock:
            self._pauses -= 1
            if not self._pauses:
                for each in self._held or ():
                    each()
                self._held = None

    def stop(self) -> None:
        """Take no more calls. Those that have begun go on."""
        with self._lock:
            if not self._is_stopping:
                self._is_stopping = True
                self._server.shutdown(self._events, lambda done: self.has_stopped.set())

    def cancel_all(self) -> None:
        """Take no more calls, and cancel those that have begun."""
        self.stop()
        self._server.cancel_all_calls()

    def _request_call(self) -> None:
        with self._lock:
            if not self._is_stopping:
                self._server.request_call(self._events, self._events, self._on_new_call)

    def _on_new_call(self, event: Any) -> None:
        self._request_call()
        if event.success and event.call_details.method is not None:
            self.open.add(rpc := Rpc(self, event))
            try:
                self._on_call(rpc)
            except BaseException:
                rpc.cancel()
                raise

    def _run(self) -> None:
        while not self.has_stopped.is_set() or self.open:
            event = self._events.poll()
            try:
                event.tag(event)
            except Exception as error:
                logger.error("a gRPC call failed", exc_info=error)
            del event  # it may hold a large message


class GrpcDrain:
    """Sends GOAWAY to all of a server's connections in a drain, and to each that grows too old.

    gRPC's own shutdown cancels the calls that cross its GOAWAY frame. So we close the port and
    write that frame to its sockets ourselves, and stop the server only when the clients have gone.
    gRPC's sending is paused meanwhile, so that our frame cannot land inside one of its own.

    No frame can be written into a TLS connection. There a drain only closes the port, and the
    server has to give its connections a maximum age, at which gRPC sends them away itself.
    """

    def __init__(self, core: CoreServer, port: int, *, has_tls: bool) -> None:
        self._has_tls = has_tls
        self.has_begun = threading.Event()
        self.sent_at: float | None = None  # when the drain's GOAWAY frames had been sent
        self._core = core
        self._port = port
        # A process that user code has forked would keep the port open, and never accept.
        os.register_at_fork(after_in_child=partial(sockets.close_listeners, port))

    def begin(self) -> None:
        """Close the port and send every client away, on a new thread. It may be called again."""
        if not self.has_begun.is_set():
            self.has_begun.set()
            self._core.pause_sending()
            threading.Thread(target=self._drain, name="cortex-goaway", daemon=True).start()

    def has_clients(self) -> bool:
        """Tell whether any connection to the port is open."""
        return bool(sockets.connections(self._port))

    def limit_age(self, seconds: float) -> None:
        """From now on, have clients open a new connection once theirs is that old.

        gRPC's own `max_connection_age` ends with a GOAWAY that names the last call. The one that
        `begin` sends would then name a higher one, which HTTP/2 forbids.
        """
        threading.Thread(None, self._check_ages, "cortex-grpc-age", (seconds,), daemon=True).start()

    def _drain(self) -> None:
        try:
            sockets.close_listeners(self._port)
            if self.has_clients() and not self._has_tls:
                sleep(_SETTINGS_SECONDS)
                # A connection that misses ours gets gRPC's own GOAWAY when the server stops.
                self._send_goaway(sockets.connections(self._port), _DRAIN_FLUSH_SECONDS)
        finally:
            self.sent_at = monotonic()
            self._core.resume_sending()

    def _check_ages(self, seconds: float) -> None:
        due: dict[sockets.Peer, float] = {}
        while not self.has_begun.wait(max(seconds / _CHECKS_PER_AGE, _SETTINGS_SECONDS)):
            connections, now = sockets.connections(self._port), monotonic()
            due = {peer: due.get(peer, now + seconds) for peer in connections}
            if old := {peer: connections[peer] for peer in due if due[peer] <= now}:
                self._core.pause_sending()
                try:
                    due |= dict.fromkeys(self._send_goaway(old, _AGE_FLUSH_SECONDS), math.inf)
                finally:
                    self._core.resume_sending()

    def _send_goaway(self, connections: dict[sockets.Peer, int], wait: float) -> list[sockets.Peer]:
        """Wait for the sends under way to end, send GOAWAY, and return the peers that got it."""
        deadline, sent = monotonic() + wait, []
        while self._core.sending and monotonic() < deadline:
            sleep(0.001)
        if self._core.sending:
            return []
        for peer, descriptor in connections.items():
            if connection := sockets.duplicate(peer, descriptor):
                with connection, suppress(OSError):
                    if sockets.is_writable(connection.fileno()):
                        connection.send(_GOAWAY, socket.MSG_DONTWAIT)
                        sent.append(peer)
        return sent


def _start(call: Any, operations: list[Any], then: Callable[[Any], object]) -> None:
    try:
        call.start_server_batch(operations, then)
    except (ValueError, TypeError) as error:
        logger.error("a predictor's gRPC metadata cannot be sent: %a", error)
        call.cancel()
        call.start_server_batch((), then)
