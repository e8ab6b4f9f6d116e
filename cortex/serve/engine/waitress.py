"""Runs the app on Waitress. All that leans on Waitress's internals is in this file."""

import io
import logging
import re
import select
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import flask
from waitress import wasyncore
from waitress.channel import ClientDisconnected, HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.receiver import FixedStreamReceiver
from waitress.server import create_server
from waitress.task import ErrorTask, WSGITask
from waitress.utilities import RequestEntityTooLarge

from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.tensor.json_writer import write_json
from cortex.serve.wsgi import BODY_REFUSED, UNDERSCORED, StreamBroken

MAX_HEADER_BYTES = 64 * 1024
MAX_CONNECTIONS = 1000
GRACE_SECONDS = 30.0
# Threads beyond the predictor's slots: they read bodies, and answer probes while slots are busy.
_SPARE_THREADS = 3
_SPOOL_READ_BYTES = 1024**2
_MAX_BODY_IN_MEMORY = 8 * 1024**2
_LINGER_SECONDS = 10.0
_ADDRESS_OPTIONS = {"listen", "host", "port", "sockets", "unix_socket"}
_UNDERSCORED_HEADER = re.compile(rb"\r\n([^\s:_]*_[^\s:]*):([^\r]*)")


class WaitressEngine:
    def __init__(
        self, app: flask.Flask, spec: ApiSpec, listener: socket.socket, backlog: int
    ) -> None:
        logging.getLogger("waitress.queue").disabled = True  # a line for each request that waits
        # Freeing one large block raises glibc's thresholds (see mallopt(3)). Otherwise it gives
        # each large body's pages back to the kernel, and the next body faults them in again.
        bytes(_MAX_BODY_IN_MEMORY + 1)
        options: dict[str, Any] = {
            "threads": spec.predictor.threads + _SPARE_THREADS,
            "ident": "cortex",
            "backlog": backlog,  # Waitress listens again, with its own
            "connection_limit": MAX_CONNECTIONS,
            "asyncore_use_poll": True,  # select() fails on descriptors above 1023
            "max_request_header_size": MAX_HEADER_BYTES,
            "max_request_body_size": spec.limits.max_body_size + 1,
            "inbuf_overflow": _MAX_BODY_IN_MEMORY,
            "outbuf_overflow": _MAX_BODY_IN_MEMORY,
            "clear_untrusted_proxy_headers": False,  # they are the predictor's to read
        }
        self._sockets: dict[int, Any] = {}
        try:
            options |= _configured_options(spec.predictor.config)
            server: Any = create_server(app, self._sockets, sockets=[listener], **options)
        except (ValueError, TypeError) as error:
            raise SpecError(f"predictor.config: a waitress_ key is wrong: {error}") from None
        server.channel_class = _Channel
        server.threads = _Threads(server)
        self._server = server
        self._stopping = False

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True
        self._server.pull_trigger()

    def run(self) -> float:
        """Serve until `stop`, then finish the requests that have begun. Gives the grace left."""
        while not self._stopping:
            self._poll(1.0)
        deadline = time.monotonic() + GRACE_SECONDS
        for _ in range(MAX_CONNECTIONS):  # callers in the backlog have connected already
            if not select.select([self._server.socket], [], [], 0)[0]:
                break
            self._server.handle_accept()
        wasyncore.dispatcher.close(self._server)  # the server's own close() ends its trigger too
        logger.info("stopping: finishing the requests that have begun")
        self._poll(0)
        while time.monotonic() < deadline and any(
            channel.requests or channel.request or channel.total_outbufs_len
            for channel in list(self._server.active_channels.values())
        ):
            self._poll(0.1)
        return max(deadline - time.monotonic(), 0)

    def _poll(self, seconds: float) -> None:
        wasyncore.loop(seconds, self._server.adj.asyncore_use_poll, self._sockets, count=1)


def _configured_options(config: Mapping[object, object]) -> dict[str, object]:
    """Cortex's `waitress_X` keys. `waitress_threads` has become the number of slots."""
    keys = (key for key in config if isinstance(key, str) and key.startswith("waitress_"))
    options = {key.removeprefix("waitress_"): config[key] for key in keys}
    return {k: v for k, v in options.items() if k not in _ADDRESS_OPTIONS and k != "threads"}


class _Threads:
    """A stream keeps its thread for as long as it likes, so another takes that one's place."""

    def __init__(self, server: Any) -> None:
        self._dispatcher = server.task_dispatcher
        self._lock = threading.Lock()  # guards _count
        self._count: int = server.adj.threads

    def add(self, count: int) -> None:
        with self._lock:
            self._count += count
            self._dispatcher.set_thread_count(self._count)


class _Parser(HTTPRequestParser):
    """Waitress drops a header with "_" in its name, which WSGI would confuse with "-"."""

    underscored: dict[str, str] | None = None

    def parse_header(self, header_plus: bytes) -> None:
        super().parse_header(header_plus)
        if b"_" in header_plus:
            self.underscored = {
                name.decode("latin-1").lower(): value.strip(b" \t").decode("latin-1")
                for name, value in _UNDERSCORED_HEADER.findall(header_plus)
            }


class _Task(WSGITask):
    channel: "_Channel"
    request: Any
    _streaming = False

    def execute(self) -> None:
        if self.request.underscored:
            self.get_environment()[UNDERSCORED] = self.request.underscored
        try:
            super().execute()
        except StreamBroken:
            raise ClientDisconnected from None  # closes the connection, with no last chunk
        finally:
            if self._streaming:
                self.channel.server.threads.add(-1)

    def write(self, data: bytes) -> None:
        """Sends a small reply's head and body in one write."""
        if not self.channel.server.accepting:  # stopping: a busy caller must not hold that up
            self.set_close_on_finish()
        if not self.wrote_header and data and len(data) != self.content_length:
            self._streaming = True
            self.channel.server.threads.add(1)
        if self.wrote_header or len(data) != self.content_length or not 0 < len(data) < 65536:
            super().write(data)
            return
        self.channel.write_whole(self.build_response_header() + data)
        self.wrote_header = True
        self.content_bytes_written = len(data)


class _OversizeTask(_Task):
    """Lets the app refuse a large body, so that it gets the app's headers and is counted."""

    def execute(self) -> None:
        self.get_environment()[BODY_REFUSED] = True
        self.set_close_on_finish()
        super().execute()


class _MalformedTask(ErrorTask):
    """Waitress's own refusals, as JSON."""

    request: Any
    response_headers: list[tuple[str, str]]

    def execute(self) -> None:
        error = self.request.error
        body = write_json({"error": f"{error.reason.lower()}: {error.body[:200]}"})
        self.status = f"{error.code} {error.reason}"
        self.response_headers.append(("Content-Type", "application/json"))
        self.set_close_on_finish()
        self.content_length = len(body)
        self.write(body)


class _WholeBody:
    """Stands in for Waitress's buffer. The socket fills it in place, and it is never copied."""

    def __init__(self, size: int, beginning: bytes) -> None:
        self._file = io.BytesIO(bytes(size))
        self.append = self._file.write
        self.append(beginning)

    def receive(self, connection: Any, most: int) -> int:
        with self._file.getbuffer() as whole, whole[self._file.tell() :] as rest:
            count: int = connection.recv_into(rest, most)
        self._file.seek(count, io.SEEK_CUR)
        return count

    def getfile(self) -> io.BytesIO:
        self._file.seek(0)
        return self._file

    def close(self) -> None:
        self._file.close()


class _Channel(HTTPChannel):
    task_class = _Task
    parser_class = _Parser
    server: Any
    request: Any
    _map: Any
    _refused = False
    _writing = False  # set by the task's thread, read by the loop's

    def write_whole(self, reply: bytes) -> None:
        """While a task holds the buffer, the loop would spin on a socket that it may not flush.

        It is woken when the task ends, and then sends whatever the socket did not take.
        """
        self._writing = not self.total_outbufs_len
        try:
            self.write_soon(reply)
        finally:
            self._writing = False

    def writable(self) -> bool:
        return not self._writing and bool(
            self.total_outbufs_len or self.will_close or self.close_when_flushed
        )

    def error_task_class(self, channel: HTTPChannel, request: Any) -> Any:  # type: ignore[override]
        self._refused = True
        oversize = isinstance(request.error, RequestEntityTooLarge)
        return (_OversizeTask if oversize else _MalformedTask)(channel, request)

    def handle_read(self) -> None:
        receiver = self.request and self.request.body_rcv
        if type(receiver) is not FixedStreamReceiver or receiver.remain <= self.adj.recv_bytes:
            super().handle_read()
            return
        body: Any = receiver.buf
        if type(body) is not _WholeBody:
            if self.request.content_length > _MAX_BODY_IN_MEMORY:
                super().handle_read()
                return
            body = _WholeBody(self.request.content_length, body.get())
            receiver.buf = body
        # All but the last byte, so that Waitress is the one to complete the request.
        try:
            received = body.receive(self.socket, receiver.remain - 1)
        except BlockingIOError:
            return
        except OSError:
            received = 0
        if not received:
            self.handle_close()
        receiver.remain -= received
        self.last_activity = time.time()

    def recv(self, buffer_size: int) -> bytes:
        """A body that is spooled to disk is read in large pieces too."""
        remaining = getattr(self.request and self.request.body_rcv, "remain", 0)
        return super().recv(max(buffer_size, min(remaining, _SPOOL_READ_BYTES)))

    def send_continue(self) -> None:
        if not self.request.error:  # or Waitress invites the body that it has just refused
            super().send_continue()

    def handle_close(self) -> None:
        if self._refused and self.socket is not None:
            self._refused = False
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
                _Lingering(self.socket.dup(), self._map)
        super().handle_close()


class _Lingering(wasyncore.dispatcher):
    """Discards the rest of a refused request: closing on it would reset, and lose, the reply."""

    def __init__(self, connection: socket.socket, sockets: Any) -> None:
        super().__init__(connection, sockets)
        self._deadline = time.monotonic() + _LINGER_SECONDS

    def writable(self) -> bool:
        return time.monotonic() > self._deadline

    def handle_read(self) -> None:
        self.recv(256 * 1024)

    def handle_write(self) -> None:
        self.close()

    def handle_close(self) -> None:
        self.close()
