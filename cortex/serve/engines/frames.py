"""Serves frames over TCP: each is a length and a message, and is answered in turn."""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

from cortex.config import plugins
from cortex.core.http import HttpRequest, request_id
from cortex.lib.errors import CallerGone, InputError
from cortex.serve.admission import PROGRESS_BYTES, STALLED_SECONDS
from cortex.serve.dispatch import Dispatcher, serve_and_wait
from cortex.serve.ports import bind

_MAX_CONNECTIONS = 1024
_LENGTH = struct.Struct("<i")
_POLL_SECONDS = 0.1
# The protocol cannot tell a caller to reconnect, so a draining worker has to close connections.
_QUIET_SECONDS = 1.0  # it closes one that has been silent for this long
_DRAIN_SECONDS = 5.0  # and this long into the drain, it closes each after its next reply
_LINGER_SECONDS = 1.0


class FrameServer:
    """Implements `Transport` for `--flatbuffers-port`, with a thread for each connection."""

    def __init__(self, address: tuple[str, int], dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._route = plugins.load(plugins.FRAME_ROUTE)
        self._listener = bind(*address, "port", backlog=socket.SOMAXCONN, is_shared=True)
        self._listener.settimeout(_POLL_SECONDS)
        # `_open` and `_waiting` need no lock, as each use of them is atomic under the GIL.
        self._open = {self._listener}
        self._waiting: dict[socket.socket, float] = {}  # since when each has waited for bytes
        self._draining_since: float | None = None

    def start(self) -> None:
        threading.Thread(target=self._accept, name="cortex-flatbuffers", daemon=True).start()

    def tick(self, now: float) -> None:
        """Do nothing, since each thread has its own timeouts."""

    def drain(self) -> None:
        self._draining_since = self._draining_since or monotonic()

    def is_empty(self) -> bool:
        return not self._open

    def close(self) -> None:
        """Do nothing, since the process's exit closes the connections."""

    def _accept(self) -> None:
        while True:
            if self._draining_since:
                self._listener.setblocking(False)  # accept the backlog, or it would be reset
            try:
                connection, (client, *_) = self._listener.accept()
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    break
                sleep(0 if isinstance(error, TimeoutError) else _POLL_SECONDS)
                continue
            if len(self._open) > _MAX_CONNECTIONS and not self._close_stalest():
                connection.close()
                continue
            self._open.add(connection)
            threading.Thread(target=self._serve, args=(connection, client), daemon=True).start()
        self._listener.close()
        self._open.discard(self._listener)

    def _close_stalest(self) -> bool:
        """Close the connection that has been idle or stalled for longest, if there is one."""
        waiting = self._waiting.copy()
        stalest = min(waiting, key=waiting.__getitem__, default=None)
        if stalest is None or waiting[stalest] > monotonic() - STALLED_SECONDS:
            return False
        self._waiting.pop(stalest, None)
        _stop_reading(stalest)
        return True

    def _serve(self, connection: socket.socket, client: str) -> None:
        try:
            with connection, suppress(OSError, CallerGone):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self._wait_for_frame(connection):
                    if not self._answer_frame(connection, client) or self._is_drain_over():
                        _linger(connection)
                        break
        finally:
            self._waiting.pop(connection, None)
            self._open.discard(connection)

    def _is_drain_over(self) -> bool:
        since = self._draining_since
        return since is not None and monotonic() > since + _DRAIN_SECONDS

    def _wait_for_frame(self, connection: socket.socket) -> bool:
        since = self._waiting[connection] = monotonic()
        connection.settimeout(_POLL_SECONDS)
        while monotonic() < since + self._dispatcher.limits.idle_timeout:
            try:
                return bool(connection.recv(1, socket.MSG_PEEK))
            except TimeoutError:
                if self._draining_since and monotonic() > since + _QUIET_SECONDS:
                    break
        return False

    def _answer_frame(self, connection: socket.socket, client: str) -> bool:
        """Answer one frame. Return False if it failed: callers then expect a disconnection."""
        connection.settimeout(self._dispatcher.limits.read_timeout)
        (size,) = _LENGTH.unpack(_receive(connection, _LENGTH.size, lambda count: None))
        request = HttpRequest("POST", "flatbuffers", "", client, max(size, 0), monotonic())
        request.id, request.route = request_id(None), self._route

        def arrived(count: int) -> None:
            if count // PROGRESS_BYTES > request.size // PROGRESS_BYTES:
                self._waiting[connection] = monotonic()
            self._dispatcher.by_api[request.api].admission.grow(request, count)

        def read() -> bytes:
            if size < 0:
                raise InputError(f"the frame's length is {size}")
            self._waiting[connection] = monotonic()
            data = _receive(connection, size, arrived)
            self._waiting.pop(connection, None)
            return data

        serve_and_wait(self._dispatcher, request, read, partial(_stop_reading, connection))
        self._dispatcher.conclude(request)
        reply = request.reply
        connection.sendall(_LENGTH.pack(len(reply.body)) + reply.body)
        return reply.status == 200


def _stop_reading(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def _receive(connection: socket.socket, size: int, arrived: Callable[[int], None]) -> bytes:
    """Read `size` bytes, and call `arrived` with the count so far after each piece."""
    pieces, count = [], 0
    while count < size:
        try:
            pieces.append(connection.recv(min(size - count, 1024**2)))
        except OSError:
            raise CallerGone from None
        if not pieces[-1]:
            raise CallerGone
        arrived(count := count + len(pieces[-1]))
    return b"".join(pieces)


def _linger(connection: socket.socket) -> None:
    """Read what is left, since closing with bytes unread would reset and lose the reply."""
    connection.shutdown(socket.SHUT_WR)
    connection.settimeout(_LINGER_SECONDS)
    deadline = monotonic() + _LINGER_SECONDS
    while connection.recv(1024**2) and monotonic() < deadline:
        pass
