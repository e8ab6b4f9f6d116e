"""An event-driven gRPC server on `cygrpc`, the private layer below grpcio's Python servers.

Every use of that layer is in this file, and pyproject.toml bounds grpcio's version because of it.
The public servers were measured and do not serve. Both, `grpc.aio` included, cancel calls that
arrive while they stop, so each drain would lose some. The threaded one also passes every call
between threads four times, which takes longer than a small model and all of our own work.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

import grpc

from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.serve.ports import format_address

_core: Any = import_module("grpc._cython.cygrpc")
_REQUESTED_CALLS = 16  # how many new calls gRPC may deliver before we ask for more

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
        self.is_refused = False  # by gRPC itself, as for a message that is too large
        self._server, self._call = server, event.call
        self._lock = threading.Lock()  # guards the three below, and keeps what is sent in order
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
        options: Sequence[tuple[str, int]],
        on_call: Callable[[Rpc], None],
    ) -> None:
        self.open: set[Rpc] = set()  # each use of these two is atomic under the GIL
        self.sending: set[object] = set()
        self.has_stopped = threading.Event()
        self._on_call = on_call
        self._lock = threading.Lock()  # guards changes to the three below
        self._held: list[Callable[[], None]] | None = None  # the sends that wait for a resume
        self._pauses = 0
        self._is_stopping = False
        self._events, self._server = _core.CompletionQueue(), _core.Server(tuple(options), False)
        self._server.register_completion_queue(self._events)
        place = format_address(address)
        if not self._server.add_http2_port(place.encode()):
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


def _start(call: Any, operations: list[Any], then: Callable[[Any], object]) -> None:
    try:
        call.start_server_batch(operations, then)
    except (ValueError, TypeError) as error:
        logger.error("a predictor's gRPC metadata cannot be sent: %a", error)
        call.cancel()
        call.start_server_batch((), then)
