"""Serves Seldon's FlatBuffers over TCP: frames of a length and a message, answered in turn."""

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
from cortex.serve.ports import share_port

MAX_CONNECTIONS = 1024
_LENGTH = struct.Struct("<i")
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # a connection cannot be told to go, so it is closed when it has been silent
_MOST_STAY_SECONDS = 5.0  # or failing that, after a reply
_LINGER_SECONDS = 1.0


class FrameServer:
    """A `Transport`, with a thread for each connection."""

    def __init__(self, address: tuple[str, int], dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._route = plugins.load(plugins.FRAME_ROUTE)
        self._listener = share_port(*address)
        self._listener.settimeout(_POLL_SECONDS)
        self._open = {self._listener}  # each use of these two is one step under the GIL
        self._waiting: dict[socket.socket, float] = {}  # for their callers' bytes, and since when
        self._left_at: float | None = None

    def start(self) -> None:
        threading.Thread(target=self._accept, name="cortex-flatbuffers", daemon=True).start()

    def tick(self, now: float) -> None:
        """Its threads keep their own time."""

    def drain(self) -> None:
        self._left_at = self._left_at or monotonic()

    def is_empty(self) -> bool:
        return not self._open

    def close(self) -> None:
        """The process's end closes what is left."""

    def _accept(self) -> None:
        while True:
            if self._left_at:
                self._listener.setblocking(False)  # those that wait would be reset
            try:
                connection, (client, *_) = self._listener.accept()
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    break
                sleep(0 if isinstance(error, TimeoutError) else _POLL_SECONDS)
                continue
            if len(self._open) > MAX_CONNECTIONS and not self._close_stalest():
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
                while self._has_a_frame(connection):
                    if not self._exchange(connection, client) or self._has_overstayed():
                        _linger(connection)
                        break
        finally:
            self._waiting.pop(connection, None)
            self._open.discard(connection)

    def _has_overstayed(self) -> bool:
        return self._left_at is not None and monotonic() > self._left_at + _MOST_STAY_SECONDS

    def _has_a_frame(self, connection: socket.socket) -> bool:
        since = self._waiting[connection] = monotonic()
        connection.settimeout(_POLL_SECONDS)
        while monotonic() < since + self._dispatcher.limits.idle_timeout:
            try:
                return bool(connection.recv(1, socket.MSG_PEEK))
            except TimeoutError:
                if self._left_at and monotonic() > since + _QUIET_SECONDS:
                    break
        return False

    def _exchange(self, connection: socket.socket, client: str) -> bool:
        """Whether it went well. After a failure the connection is closed, as Seldon's was."""
        connection.settimeout(self._dispatcher.limits.read_timeout)
        (size,) = _LENGTH.unpack(_receive(connection, _LENGTH.size, lambda count: None))
        request = HttpRequest("POST", "flatbuffers", "", client, max(size, 0), monotonic())
        request.id, request.route = request_id(None), self._route

        def arrived(count: int) -> None:
            if count // PROGRESS_BYTES > request.size // PROGRESS_BYTES:
                self._waiting[connection] = monotonic()
            self._dispatcher.admission.grow(request, count)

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
    """To close on bytes that have not been read would reset, and lose, the reply."""
    connection.shutdown(socket.SHUT_WR)
    connection.settimeout(_LINGER_SECONDS)
    deadline = monotonic() + _LINGER_SECONDS
    while connection.recv(1024**2) and monotonic() < deadline:
        pass
