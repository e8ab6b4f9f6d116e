"""Serves one HTTP/1 connection under either engine: its requests, time limits and replies."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from queue import SimpleQueue
from ssl import SSLContext
from time import monotonic
from typing import Any, Protocol, cast

from cortex.core.http import HttpRequest, request_id
from cortex.lib.errors import CallerGone, HTTPError, InputError, TooSlow, Unavailable
from cortex.lib.log import logger
from cortex.serve.admission import PROGRESS_BYTES
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.framing import (
    UNREADABLE_HEAD,
    ParseHead,
    RequestHead,
    RequestReader,
    Write,
    checked_and_cached,
)

_STEP_WAIT = 0.05  # seconds that a step may be queued for a caller that may have left
_READ_AHEAD = 16 * 1024  # reading pauses when this many bytes wait behind the current request
_WRITE_BYTES = 1024**2
_MAX_SKIPPED_BODY = 1024**2  # a refused request with a larger body closes its connection
_LINGER_SECONDS = 10.0  # for reading and discarding what a client still sends
_DRAIN_SECONDS = 1.0  # how long a drain waits for a request that has not been admitted
_NO_REQUEST = cast(HttpRequest, None)


class Engine(ABC):
    """Holds what differs between the HTTP engines: the event loop, the parser and the writer."""

    def __init__(
        self, parse: ParseHead, max_connections: int, max_header_size: int, idle_timeout: float
    ) -> None:
        self.parse_head = checked_and_cached(parse)
        self.max_connections = max_connections
        self.max_header_size = max_header_size
        self.idle_timeout = idle_timeout

    @abstractmethod
    def new_loop(self) -> asyncio.AbstractEventLoop:
        """Return the event loop to serve on."""

    def headers_from(self, head: RequestHead, client: str) -> dict[str, str]:
        """Return the headers that may be trusted from this client. Raises HTTPError."""
        return head.headers

    @abstractmethod
    def write_reply(
        self, head: RequestHead, request: HttpRequest, closes: bool, write: Write
    ) -> bool:
        """Conclude a request and write its reply. Return whether the connection must close.

        A streamed reply is written on a thread of its own, and may raise HTTPError or OSError.
        """


class ConnectionOwner(Protocol):
    """The part of `HttpServer` that its connections use."""

    loop: asyncio.AbstractEventLoop
    engine: Engine
    dispatcher: Dispatcher
    tls: SSLContext | None
    scratch: memoryview  # the receive buffer, except for a large body, which has its own
    received: list[HttpRequest]  # to be dispatched at the end of this loop iteration

    def read_soon(self, connection: "HttpConnection") -> None:
        """Have the connection's `read_request` called at the end of this loop iteration."""

    def respond(self, connection: "HttpConnection", request: HttpRequest) -> None:
        """Have the connection's reply sent. Any thread may call this."""

    def hand_off(self, connection: "HttpConnection") -> bool:
        """Pass an idle connection to another process. Return False if that must be tried again."""

    def forget(self, connection: "HttpConnection") -> None:
        """Stop counting a connection that has ended."""


class _Stage(Enum):
    """What a connection is doing."""

    READING = auto()  # it is idle, or a request's head is arriving
    UPLOADING = auto()  # its request has been admitted, and the body is arriving
    ANSWERING = auto()  # it waits for the dispatcher's reply
    STREAMING = auto()  # another thread sends the reply
    SENDING = auto()  # the reply is complete, but the caller has yet to read some of it
    SKIPPING = auto()  # the body of a refused request is arriving
    CLOSING = auto()


READING, UPLOADING, ANSWERING, STREAMING, SENDING, SKIPPING, CLOSING = _Stage


class HttpConnection(asyncio.BufferedProtocol):
    """Answers a client's requests one at a time. All but `_stream` runs on the loop's thread."""

    def __init__(self, server: ConnectionOwner, client: str) -> None:
        self.since = monotonic()  # when it last made progress
        self._server = server
        self._dispatcher = server.dispatcher
        self._client = client
        self._respond: Any = partial(server.respond, self)
        self._transport = cast(asyncio.Transport, None)
        self._reader = RequestReader(server.engine.parse_head, server.engine.max_header_size)
        self._stage = READING
        self._head, self._request = UNREADABLE_HEAD, _NO_REQUEST  # the request being read or served
        self._has_partial_head = False
        self._is_in_place = False  # bytes are being received straight into a body's buffer
        self._skip = 0  # bytes still to come of a body that was refused
        self._output: list[bytes | memoryview] = []  # what is left to write of the reply
        self._closes = False  # the connection closes after the current reply
        self._unsent = 0  # bytes of the reply that were left at the last check
        self._on_sent: Callable[[], object] | None = None
        self._is_reading_paused = self._is_writing_paused = False
        self._is_draining = False  # it will be handed off or closed as soon as it is idle
        self._has_eof = False  # the caller sends no more
        self._needs_flow_control = False  # it is draining, at EOF, or has paused reading
        self._is_lost = False

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # so any unsent byte calls `pause_writing`
        if self._is_draining:  # `drain` was called before there was a transport
            self._server.read_soon(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        space = self._reader.free_space() if self._stage is UPLOADING else None
        self._is_in_place = space is not None
        return space or self._server.scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_in_place:
            self._reader.filled(nbytes)
        elif self._stage is not CLOSING:
            self._reader.feed(self._server.scratch[:nbytes].tobytes())
            if self._reader.unread >= _READ_AHEAD:
                self.read_request()  # now, as uvloop may deliver megabytes in one iteration
        self._server.read_soon(self)

    def eof_received(self) -> bool:
        self._has_eof = self._needs_flow_control = True
        self._server.read_soon(self)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        self._server.forget(self)
        if self._stage not in (UPLOADING, ANSWERING, STREAMING, SENDING):
            self._close()
        elif self._request.is_admitted and not self._request.is_gone:
            self._request.cancel(CallerGone())
        else:
            self._request.is_gone = True
        self.resume_writing()

    def pause_writing(self) -> None:
        self._is_writing_paused, self.since = True, monotonic()

    def resume_writing(self) -> None:
        self._is_writing_paused, self.since = False, monotonic()
        if (on_sent := self._on_sent) is not None:
            self._on_sent = None
            self._server.loop.call_soon(on_sent)

    # Called by the server.

    def read_request(self) -> None:
        """Process the received bytes, until they run out or a request awaits its reply."""
        reader = self._reader
        if self._stage is SKIPPING:
            self._skip -= len(reader.take(self._skip))
            self._stage = SKIPPING if self._skip else READING
        try:
            if self._stage is READING and reader.unread:
                self._read_head()
            if self._stage is UPLOADING:
                self._read_body()
        except HTTPError as error:
            self._fail(error)
        if reader.unread or self._needs_flow_control:
            self._control_flow()

    def prepare_reply(self, is_last: bool) -> None:
        """Format the current request's reply. With `is_last`, the connection closes after it."""
        head, request = self._head, self._request
        closes = is_last or self._is_draining or not head.keeps_alive
        if not request.is_whole:
            self._skip = head.length - self._reader.body_size()
            closes = closes or not _can_skip_body(head, request)
        if request.reply.rest is not None:
            self._stage = STREAMING
            self._dispatcher.pool.start(self._stream, closes)
            return
        self._stage = SENDING
        try:
            self._closes = self._server.engine.write_reply(
                head, request, closes, self._output.append
            )
        except Exception as error:
            logger.error("a reply could not be sent", exc_info=error)
            self._closes = True

    def send_reply(self, now: float) -> None:
        """Send the reply that `prepare_reply` has formatted."""
        if self._stage is SENDING:
            self.since = now
            self._send_output()

    def check_timeouts(self, now: float) -> None:
        """Enforce the connection's time limits. The dispatcher times an admitted request."""
        stage, waited = self._stage, now - self.since
        if self._transport is None:
            return
        if self._is_writing_paused:
            if (unsent := self._transport.get_write_buffer_size()) != self._unsent:
                self._unsent, self.since = unsent, now
            elif waited > self._server.engine.idle_timeout:
                self._transport.abort()
        elif stage is SKIPPING or stage is CLOSING:
            if waited > (_DRAIN_SECONDS if self._is_draining else _LINGER_SECONDS):
                self._transport.abort()
        elif stage is READING and self._has_partial_head:
            if waited > self._dispatcher.limits.read_timeout:
                self._fail(TooSlow("the request came too slowly (limits.read_timeout)"))
            elif self._is_draining and waited > _DRAIN_SECONDS:
                self._fail(Unavailable("the worker is stopping; try again"))
        elif stage is READING and self._is_draining:
            self._control_flow()
        elif self._is_idle() and waited > self._server.engine.idle_timeout:
            self._close()

    def drain(self) -> None:
        """Pass the connection to another process if it is idle, or else close it after a reply."""
        self._is_draining = self._needs_flow_control = True
        if self._transport is not None:
            self._control_flow()

    def evict(self, error: HTTPError) -> None:
        """Close the connection to make room. A request that is arriving gets the error first."""
        if self._stage is UPLOADING or (self._stage is READING and self._has_partial_head):
            self._fail(error)
            self._server.loop.call_soon(self._transport.close)  # after its reply
        elif self._transport is not None:
            self._close()

    def abort(self) -> None:
        """Close the connection at once."""
        self._transport.abort()

    def owes_reply(self) -> bool:
        """Tell whether it has a whole request to answer, or a reply that is not yet sent."""
        if self._stage is READING:  # it may have bytes that have not been looked at
            return bool(self._reader.unread) and not self._has_partial_head
        return self._stage in (ANSWERING, STREAMING, SENDING)

    # Reading.

    def _is_idle(self) -> bool:
        """Tell whether every byte that was received has been answered."""
        return self._stage is READING and not self._reader.unread

    def _read_head(self) -> None:
        if (head := self._reader.read_head()) is None:
            if self._reader.unread and not self._has_partial_head:
                self._has_partial_head, self.since = True, monotonic()
            return
        request = self._begin(head)
        if self._reader.unread >= head.length and not head.is_chunked:
            request.data, request.is_whole = self._reader.take(head.length), True
        if not self._dispatcher.admit(request):
            return
        if request.is_whole:
            self._server.received.append(request)
            return
        self._stage, self.since = UPLOADING, request.arrived
        if _expects_continue(head):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _begin(self, head: RequestHead) -> HttpRequest:
        headers = self._server.engine.headers_from(head, self._client)
        self._stage, self._head = ANSWERING, head
        self._has_partial_head = False
        self._request = request = HttpRequest(
            head.method,
            head.path,
            head.query_string,
            self._client,
            head.length,
            monotonic(),
            self._respond,
            id=request_id(headers.get("x-request-id")),
            headers=headers,
        )
        return request

    def _read_body(self) -> None:
        request = self._request
        if request.is_gone:  # it has been cancelled, and its reply is on the way
            return
        if (body := self._reader.read_body(self._head)) is None:
            size = self._reader.body_size()
            if size // PROGRESS_BYTES > request.size // PROGRESS_BYTES:
                self.since = monotonic()
            self._dispatcher.receive(request, size)
        else:
            self._stage, request.is_whole, request.data = ANSWERING, True, body
            if self._head.is_chunked:  # a predictor sees it as a body with a length
                headers = {x: y for x, y in request.headers.items() if x != "transfer-encoding"}
                request.headers = headers | {"content-length": str(len(body))}
            self._server.received.append(request)

    def _fail(self, error: HTTPError) -> None:
        """Answer the request that is arriving with an error, and then close."""
        if self._stage is UPLOADING:
            self._stage = ANSWERING
            self._request.cancel(error)
        else:
            self._dispatcher.refuse(self._begin(UNREADABLE_HEAD), error)

    def _control_flow(self) -> None:
        """Act on EOF or a drain. Otherwise pause reading while too many bytes wait unread."""
        stage = self._stage
        if stage is CLOSING and not self._has_eof:
            return
        if self._has_eof:
            self._on_eof()
        elif self._is_draining and self._is_idle() and self._server.tls:
            # No other process has its keys. A busy caller sends again soon, and that reply tells it
            # to close, whereas closing now could cross with its request.
            self._pause_reading(False)
            if monotonic() > self.since + _DRAIN_SECONDS:
                self._close()
        elif self._is_draining and self._is_idle():
            self._pause_reading(True)  # its next request is for the other process
            if self._server.hand_off(self):
                self._close()
        else:
            is_waiting = stage in (ANSWERING, STREAMING, SENDING)
            self._pause_reading(is_waiting and self._reader.unread >= _READ_AHEAD)

    def _pause_reading(self, pauses: bool) -> None:
        if pauses != self._is_reading_paused and not self._is_lost:
            self._is_reading_paused = pauses
            self._needs_flow_control = pauses or self._has_eof or self._is_draining
            if pauses:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def _on_eof(self) -> None:
        """Act on the caller's EOF. It may have left, or may still be waiting for the reply."""
        stage, request = self._stage, self._request
        if stage is STREAMING:
            self._transport.abort()
        elif stage is UPLOADING:
            self._fail(InputError("the connection ended before the body did"))
        elif stage is ANSWERING:
            self._server.loop.call_soon(self._cancel_if_waiting, request)  # once it is dispatched
        elif stage is not SENDING and not self.owes_reply():
            self._close()

    def _cancel_if_waiting(self, request: HttpRequest) -> None:
        """Cancel a request whose caller has stopped sending, if it or a step of it is queued."""
        if not request.on_done:
            return
        is_queued = request.had_to_wait and not request.has_begun
        if is_queued or request.has_step_queued_since(monotonic() - _STEP_WAIT):
            request.cancel(CallerGone())
        elif request.steps is not None:
            self._server.loop.call_later(_STEP_WAIT, self._cancel_if_waiting, request)

    # Writing and closing.

    def _stream(self, closes: bool) -> None:
        """Send a streamed reply. This runs on a thread of the pool."""
        request = self._request
        self._closes = True  # if the stream fails, closing is how the caller finds out
        try:
            with suppress(HTTPError, OSError):
                write_reply = self._server.engine.write_reply
                self._closes = write_reply(self._head, request, closes, self._write_and_wait)
        finally:
            if (stream := request.stream) is not None:
                request.stream = None
                stream.close()
            self.since = monotonic()
            self._server.loop.call_soon_threadsafe(self._end_reply)

    def _write_and_wait(self, data: bytes) -> None:
        """Write bytes and wait until the kernel has them, so a slow caller slows its stream."""
        was_lost: SimpleQueue[bool] = SimpleQueue()

        def report() -> None:
            # Decided on the loop's thread, as a caller may leave as soon as it has the bytes.
            was_lost.put(self._is_lost)

        def write() -> None:
            if not self._is_lost:
                self._transport.write(data)
            if self._is_writing_paused:
                self._on_sent = report
            else:
                report()

        self._server.loop.call_soon_threadsafe(write)
        if was_lost.get():
            raise ConnectionError

    def _send_output(self) -> None:
        """Write the reply as fast as it is read, in pieces so the transport does not copy it."""
        output = self._output
        while output and not (self._is_writing_paused or self._is_lost):
            if len(data := output.pop(0)) > _WRITE_BYTES:
                output.insert(0, (view := memoryview(data))[_WRITE_BYTES:])
                data = view[:_WRITE_BYTES]
            self._transport.write(data)
            if output and self._transport.is_closing():  # a write has failed
                break
        if self._is_writing_paused:
            self._on_sent = self._send_output
        else:
            output.clear()
            self._end_reply()

    def _end_reply(self) -> None:
        has_body, self._request = self._request.is_whole, _NO_REQUEST
        if self._closes or self._is_lost:
            self._close(lingers=not has_body or self._reader.unread > 0)
            return
        self._stage = READING if has_body else SKIPPING
        if self._reader.unread or self._needs_flow_control:
            self._server.read_soon(self)

    def _close(self, *, lingers: bool = False) -> None:
        """Close the connection. With `lingers`, read it to its end first.

        Closing a socket that has unread bytes resets it, and the caller could lose the reply.
        """
        self._stage = CLOSING
        self._reader.clear()
        if self._is_lost:
            self._respond = None  # break the reference cycle
        elif lingers and not self._has_eof:
            with suppress(OSError):
                self._transport.write_eof()
            self._pause_reading(False)
        else:
            self._transport.close()


def _expects_continue(head: RequestHead) -> bool:
    return head.headers.get("expect", "").lower() == "100-continue" and not head.is_http_1_0


def _can_skip_body(head: RequestHead, request: HttpRequest) -> bool:
    """Tell whether a refused request's body can be discarded, to keep the connection."""
    is_short = 0 < head.length <= _MAX_SKIPPED_BODY
    return is_short and not request.is_admitted and not _expects_continue(head)
