"""gRPC's server, by events. All that leans on grpcio's internals is in this file.

Its Python server gives each call a thread, and passes it between threads four times. That takes
longer than a small model and all of our own work together.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

import grpc

from cortex.lib.errors import StartError
from cortex.lib.log import logger

_core: Any = import_module("grpc._cython.cygrpc")
_ASKED_AHEAD = 16  # calls that gRPC may hand over in one turn

Pairs = Iterable[tuple[str, str | bytes]]


class Rpc:
    """One call. It may have one `receive` and one `send` under way, from any thread."""

    __slots__ = (
        *("_call", "_has_greeted", "_is_watched", "_lock", "_server"),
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
        self._has_greeted = self._is_watched = False

    def receive(self, then: Callable[[bytes | None], object]) -> None:
        """`then` gets None if there are no more, or if the call has ended."""

        def received(done: Any) -> None:
            self.is_refused = not done.success
            then(done.batch_operations[0].message())

        self._call.start_server_batch((_core.ReceiveMessageOperation(0),), received)

    def after_events(self, then: Callable[[], object]) -> None:
        """Once those that have happened are known: as a rule, a cancellation follows its None."""
        self._call.start_server_batch((), lambda done: then())

    def watch(self) -> None:
        """Only from now on is it noticed if the caller leaves. It costs too much to do for all."""
        with self._lock:
            if not self._is_watched:
                self._is_watched = True
                self._call.start_server_batch(
                    (_core.ReceiveCloseOnServerOperation(0),), self._ended
                )

    def greet(self, metadata: Pairs) -> None:
        with self._lock:
            if self.is_active and not self._has_greeted:
                self._server.send(self._call, self._greeting(tuple(metadata)), lambda done: None)

    def send(self, message: bytes, then: Callable[[bool], object]) -> None:
        """`then` gets whether it has left."""
        with self._lock:
            if self.is_active:
                operations = [*self._greeting(), _core.SendMessageOperation(message, 0)]
                self._server.send(self._call, operations, lambda done: then(done.success))
                return
        then(False)

    def finish(self, message: bytes | None, code: str, details: bytes, trailers: Pairs) -> None:
        """The first to call it decides."""
        status = grpc.StatusCode[code].value[0]
        with self._lock:
            if not self.is_active:
                return
            self.is_active, operations = False, self._greeting()
            if message is not None:
                operations.append(_core.SendMessageOperation(message, 0))
            operations.append(_core.SendStatusFromServerOperation(trailers, status, details, 0))
            if is_last := not self._is_watched:
                self._is_watched = True
                operations.append(_core.ReceiveCloseOnServerOperation(0))
            self._server.send(self._call, operations, self._ended if is_last else lambda done: None)

    def cancel(self) -> None:
        self._call.cancel()
        self.watch()

    def peer(self) -> str:
        return str(self._call.peer().decode())

    def _greeting(self, metadata: object = None) -> list[Any]:
        has_greeted, self._has_greeted = self._has_greeted, True
        return [] if has_greeted else [_core.SendInitialMetadataOperation(metadata, 0)]

    def _ended(self, done: object) -> None:
        self.is_active = False
        self._server.open.discard(self)
        callbacks, self.on_end = self.on_end, []
        for each in callbacks:
            each()


class CoreServer:
    """`on_call`, like every callback here, runs on the server's one thread, and must not wait."""

    def __init__(
        self,
        address: tuple[str, int],
        options: Sequence[tuple[str, int]],
        on_call: Callable[[Rpc], None],
    ) -> None:
        self.open: set[Rpc] = set()  # each use of these two is one step under the GIL
        self.sending: set[object] = set()
        self.has_stopped = threading.Event()
        self._on_call = on_call
        self._lock = threading.Lock()  # guards changes to the three below
        self._held: list[Callable[[], None]] | None = None
        self._holders = 0
        self._is_stopping = False
        self._events, self._server = _core.CompletionQueue(), _core.Server(tuple(options), False)
        self._server.register_completion_queue(self._events)
        host, port = address
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not self._server.add_http2_port(place.encode()):
            raise StartError(f"cannot listen on {place}; choose another --grpc-port")
        self._server.start()

    def serve(self) -> None:
        for _ in range(_ASKED_AHEAD):
            self._ask()
        threading.Thread(target=self._run, name="cortex-grpc", daemon=True).start()

    def send(self, call: Any, operations: list[Any], then: Callable[[Any], object]) -> None:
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

    def hold(self) -> None:
        """Nothing more is sent until each `hold` has had its `release`."""
        with self._lock:
            self._holders += 1
            self._held = self._held or []

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                for each in self._held or ():
                    each()
                self._held = None

    def stop(self) -> None:
        """Calls that have been handed over go on."""
        with self._lock:
            if not self._is_stopping:
                self._is_stopping = True
                self._server.shutdown(self._events, lambda done: self.has_stopped.set())

    def cancel_all(self) -> None:
        self.stop()
        self._server.cancel_all_calls()

    def _ask(self) -> None:
        with self._lock:
            if not self._is_stopping:
                self._server.request_call(self._events, self._events, self._arrived)

    def _arrived(self, event: Any) -> None:
        self._ask()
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
