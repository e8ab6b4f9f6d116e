"""One HTTP/1 connection under either engine: its requests in turn, their limits and replies."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from cortex.lib.errors import CallerGone, HTTPError, InputError, TooSlow, Unavailable
from cortex.lib.log import logger
from cortex.serve.admission import PROGRESS_BYTES
from cortex.serve.protocols.http import request_id, status_line
from cortex.serve.request import HttpRequest

if TYPE_CHECKING:
    from cortex.serve.engines.server import HttpServer

Write = Callable[[bytes], object]

# So much is parsed at once, and read ahead of a request that is being answered.
_PIECE_BYTES = 16 * 1024
_MAX_SKIPPED_BODY = 1024**2  # of a refused request; after a larger one the connection is closed
_LINGER_SECONDS = 10.0
_LEAVING_SECONDS = 1.0  # what a request that has not been admitted may add to a drain
JOINED_BYTES = 64 * 1024  # a body up to this size is sent in one write with its headers


class Settings(Struct, frozen=True):
    """What Waitress's options can change, and otherwise comes from the limits."""

    max_connections: int
    idle_timeout: float
    server_header: str


class _Stage(Enum):
    READING = auto()  # it is idle, or a request's headers are arriving
    UPLOADING = auto()  # the first request has been admitted, and its body is arriving
    ANSWERING = auto()  # it waits for the dispatcher's reply
    STREAMING = auto()  # another thread sends the reply
    SENDING = auto()  # the reply is complete, but the caller has yet to read some of it
    SKIPPING = auto()  # the body of a refused request is arriving
    CLOSING = auto()


READING, UPLOADING, ANSWERING, STREAMING, SENDING, SKIPPING, CLOSING = _Stage


class HttpConnection(asyncio.Protocol, ABC):
    """Answers one request at a time. All of it is for the loop's thread, but for `_stream`.

    An engine supplies the parser, which appends to `requests`, and writes the replies.
    """

    def __init__(self, server: "HttpServer", client: str) -> None:
        self.server = server
        self.client = client
        self.since = monotonic()  # its last progress
        self.opening: asyncio.Task[Any] | None = None
        self.requests: deque[HttpRequest] = deque()  # whose headers have come; the first is served
        self.is_in_head = False  # the parser has a part of a request's headers
        self._dispatcher = server.dispatcher
        self._respond = partial(server.respond, self)
        self._transport = cast(asyncio.Transport, None)
        self._stage = READING
        self._unread, self._read_to = b"", 0
        self._skip = 0  # bytes still to come of a body that was refused
        self._unsent = 0  # bytes of the reply that were left at the last look
        self._on_sent: Callable[[], object] | None = None
        self._is_paused = self._is_backed_up = False  # reading, and writing
        self._is_leaving = False  # it is to leave this process as soon as nothing is lost by that
        self._has_ended = False  # the caller sends no more
        self._is_lost = False

    @abstractmethod
    def parse(self, data: bytes) -> int:
        """Feed the parser, and return how many bytes it has taken. Raises HTTPError."""

    @abstractmethod
    def body_size(self) -> int:
        """Return how much has come of the body that is being parsed."""

    @abstractmethod
    def reset_parser(self) -> None:
        """Forget the request that is being parsed."""

    @abstractmethod
    def write_reply(self, request: HttpRequest, closes: bool, write: Write) -> bool:
        """Conclude a request and write its reply. Return whether the connection must close."""

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # so it tells of every byte that has to wait

    def data_received(self, data: bytes) -> None:
        if self._stage is not CLOSING:
            self._unread = self._unread[self._read_to :] + data if self._unread else data
            self._read_to = 0
            self._advance()

    def eof_received(self) -> bool:
        self._has_ended = True
        self.server.loop.call_soon(self._caller_ended)  # after this turn's requests are dispatched
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost, self._unread = True, b""
        self.server.forget(self)
        if self._stage in (UPLOADING, ANSWERING, STREAMING) and self.requests[0].is_admitted:
            self.requests[0].cancel(CallerGone())
        elif self._stage is not ANSWERING:
            self._close(lingers=False)
        self.resume_writing()

    def pause_writing(self) -> None:
        self._is_backed_up, self.since = True, monotonic()

    def resume_writing(self) -> None:
        self._is_backed_up, self.since = False, monotonic()
        if (on_sent := self._on_sent) is not None:
            self._on_sent = None
            self.server.loop.call_soon(on_sent)

    # What the server calls.

    def send_reply(self) -> None:
        """Send the reply that the dispatcher has made for the first request."""
        request = self.requests[0]
        closes = not request.keeps_alive or self._is_leaving or self.server.is_last
        if not request.is_whole:
            closes = closes or not self._can_skip(request)
            self._skip = request.length - self.body_size()
            self.reset_parser()
        if request.reply.rest is not None:
            self._stage = STREAMING
            self._dispatcher.pool.start(self._stream, request, closes)
            return
        try:
            closes = self.write_reply(
                request, closes, id if self._is_lost else self._transport.write
            )
        except Exception as error:
            logger.error("a reply could not be sent", exc_info=error)
            closes = True
        self._end_reply(closes)

    def check(self, now: float) -> None:
        """Act on the connection's own time limits. An admitted request's are the dispatcher's."""
        stage, waited = self._stage, now - self.since
        if self._transport is None:
            return
        if self._is_backed_up:
            if (unsent := self._transport.get_write_buffer_size()) != self._unsent:
                self._unsent, self.since = unsent, now
            elif waited > self.server.settings.idle_timeout:
                self._transport.abort()
        elif stage is SKIPPING or stage is CLOSING:
            if waited > (_LEAVING_SECONDS if self._is_leaving else _LINGER_SECONDS):
                self._transport.abort()
        elif stage is READING and self.is_in_head:
            if waited > self._dispatcher.limits.read_timeout:
                self._fail(TooSlow("the request came too slowly (limits.read_timeout)"))
            elif self._is_leaving and waited > _LEAVING_SECONDS:
                self._fail(Unavailable("the worker is stopping; try again"))
        elif stage is READING and self._is_leaving:
            self._hand_on()
        elif stage is READING and waited > self.server.settings.idle_timeout:
            self._close(lingers=False)

    def leave(self) -> None:
        """Pass the connection to another process if it is idle, or else close it after a reply."""
        self._is_leaving = True
        if self._stage is READING and not self.is_in_head and self._transport is not None:
            self._hand_on()

    def evict(self, error: HTTPError) -> None:
        """Close the connection to make room. A request that is arriving gets the error first."""
        if self._stage is UPLOADING or (self._stage is READING and self.is_in_head):
            self._fail(error)
            self.server.loop.call_soon(self._transport.close)  # after its reply
        elif self._transport is not None:
            self._close(lingers=False)

    def is_opening(self) -> bool:
        """Tell whether it is so new that its first request may be about to be read."""
        return self.opening is not None

    def owes_reply(self) -> bool:
        """Tell whether it has a whole request to answer, or a reply that is not yet sent."""
        return self._stage in (ANSWERING, STREAMING, SENDING) or self._is_backed_up

    # What an engine calls.

    def add_request(
        self, method: str, path: str, query: str, headers: dict[str, str], length: int
    ) -> HttpRequest:
        """Add a request whose headers have been parsed."""
        id, now = request_id(headers.get("x-request-id")), monotonic()
        request = HttpRequest(
            method, path, query, self.client, length, now, self._respond, id=id, headers=headers
        )
        self.requests.append(request)
        self.is_in_head = False
        return request

    def format_head(self, request: HttpRequest, closes: bool, framing: str) -> bytes:
        """Return a reply's status line and headers. `framing` is the header for its length."""
        reply, common = request.reply, self.server.common_headers
        if reply.content_type is not None:
            common = f"Content-Type: {reply.content_type}\r\n{common}"
        elif any(name in ("date", "server") for name, _ in reply.headers):
            common = ""
        if closes or request.is_http_1_0:
            common += "Connection: close\r\n" if closes else "Connection: keep-alive\r\n"
        for name, value in reply.headers:
            common += f"{name}: {value}\r\n"
        return f"HTTP/1.1 {status_line(reply.status)}\r\n{framing}{common}\r\n".encode("latin-1")

    def write_whole(self, request: HttpRequest, closes: bool, write: Write) -> bool:
        """Conclude a request whose reply is not streamed, and write that as it is."""
        self._dispatcher.conclude(request)
        body = request.reply.body
        has_none = request.reply.status in (204, 304)
        framing = "" if has_none else f"Content-Length: {len(body)}\r\n"
        head = self.format_head(request, closes, framing)
        if has_none or request.method == "HEAD":
            write(head)
        elif len(body) <= JOINED_BYTES:
            write(head + body)
        else:
            write(head)
            write(body)
        return closes

    # Reading.

    def _advance(self) -> None:
        """Parse and start requests, until one has to be waited for or the bytes run out."""
        while (stage := self._stage) is READING or stage is UPLOADING or stage is SKIPPING:
            if stage is READING and self.requests:
                self._admit(self.requests[0])
            elif stage is UPLOADING and (self.requests[0].is_whole or self.requests[0].malformed):
                self._dispatch(self.requests[0])
            elif self._unread:
                self._parse_piece()
            else:
                self._wait_for_bytes()
                return
        if len(self._unread) - self._read_to >= _PIECE_BYTES and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def _parse_piece(self) -> None:
        unread, start = self._unread, self._read_to
        if self._stage is SKIPPING:
            self._skip -= (count := min(self._skip, len(unread) - start))
            self._stage = SKIPPING if self._skip else READING
        else:
            size, was_in_head = _PIECE_BYTES, self.is_in_head
            if self.requests:  # the rest of a declared body holds no further request
                size = max(size, self.requests[0].length - self.body_size())
            try:
                count = self.parse(unread[start : start + size])
            except HTTPError as error:
                self._mark_malformed(error)
                return
            if self.is_in_head and not was_in_head:
                self.since = monotonic()
        if start + count < len(unread):
            self._read_to += count
        else:
            self._unread, self._read_to = b"", 0

    def _admit(self, request: HttpRequest) -> None:
        self._stage = ANSWERING
        if request.malformed is not None:
            self._dispatcher.refuse(request, request.malformed)
        elif self._dispatcher.admit(request):
            if request.is_whole:
                self.server.dispatch_soon(request)
                return
            self._stage, self.since = UPLOADING, request.arrived
            if _expects_continue(request):
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _dispatch(self, request: HttpRequest) -> None:
        self._stage = ANSWERING
        if request.malformed is not None:
            request.cancel(request.malformed)
        else:
            self.server.dispatch_soon(request)

    def _wait_for_bytes(self) -> None:
        if self._stage is UPLOADING:
            request, size = self.requests[0], self.body_size()
            if size // PROGRESS_BYTES > request.size // PROGRESS_BYTES:
                self.since = monotonic()
            self._dispatcher.receive(request, size)
        if self._has_ended:
            self._caller_ended()
        elif self._is_leaving and self._stage is READING and not self.is_in_head:
            self._hand_on()
        elif self._is_paused:
            self._is_paused = False
            self._transport.resume_reading()

    def _mark_malformed(self, error: HTTPError) -> None:
        """Have the request that is being parsed get this error, after those before it."""
        if not self.requests or self.requests[-1].is_whole:
            self.add_request("-", "/", "", {}, 0)
        request = self.requests[-1]
        request.malformed, request.keeps_alive = error.with_traceback(None), False
        self._unread, self._read_to = b"", 0

    def _fail(self, error: HTTPError) -> None:
        self._mark_malformed(error)
        self._advance()

    def _caller_ended(self) -> None:
        """Act on the end of the caller's bytes. It may still be reading, or may have left."""
        stage, request = self._stage, self.requests[0] if self.requests else None
        if stage is STREAMING:
            self._transport.abort()
        elif stage is UPLOADING:
            self._fail(InputError("the connection ended before the body did"))
        elif stage is ANSWERING and request:
            if request.had_to_wait and not request.has_begun and request.on_done:
                request.cancel(CallerGone())
        elif stage is not SENDING:
            self._close(lingers=False)

    # Writing and closing.

    def _can_skip(self, request: HttpRequest) -> bool:
        """Tell whether the rest of a refused request's body can be read past."""
        is_short = 0 < request.length <= _MAX_SKIPPED_BODY
        return is_short and not request.is_admitted and not _expects_continue(request)

    def _stream(self, request: HttpRequest, closes: bool) -> None:
        """Send a streamed reply. This runs on a thread of the pool."""
        try:
            closes = self.write_reply(request, closes, self._write_and_wait)
        except (HTTPError, OSError):
            closes = True  # with no last chunk, so that half cannot pass for the whole
        except Exception as error:
            logger.error("a reply could not be sent", exc_info=error)
            closes = True
        finally:
            if (stream := request.stream) is not None:
                request.stream = None
                stream.close()
        self.server.loop.call_soon_threadsafe(self._end_reply, closes)

    def _write_and_wait(self, data: bytes) -> None:
        """Return once the kernel has taken the bytes, so that a slow caller slows its stream."""
        sent = threading.Event()

        def write() -> None:
            if not self._is_lost:
                self._transport.write(data)
            self._when_sent(sent.set)

        self.server.loop.call_soon_threadsafe(write)
        sent.wait()
        if self._is_lost:
            raise ConnectionError

    def _when_sent(self, then: Callable[[], object]) -> None:
        if self._is_backed_up and not self._is_lost:
            self._on_sent = then
        else:
            then()

    def _end_reply(self, closes: bool) -> None:
        if self._is_backed_up and not self._is_lost:
            self._stage, self._on_sent = SENDING, partial(self._end_reply, closes)
            return
        is_whole = self.requests.popleft().is_whole if self.requests else True
        self.since = self.server.now if self._stage is ANSWERING else monotonic()
        if closes or self._is_lost:
            self._close(lingers=not is_whole or bool(self._unread or self.requests))
            return
        self._stage = READING if is_whole else SKIPPING
        if self._unread or self.requests or self._has_ended or self._is_leaving or self._is_paused:
            self._advance()

    def _hand_on(self) -> None:
        if not self._is_paused:  # its next request is for the other process
            self._is_paused = True
            self._transport.pause_reading()
        if self.server.hand_on(self):
            self._close(lingers=False)

    def _close(self, *, lingers: bool) -> None:
        """Close the connection. To do so on bytes that are not read would reset it, and lose the
        reply. So with `lingers` it is read to its end first.
        """
        self._stage, self._unread = CLOSING, b""
        self.requests.clear()
        self.reset_parser()
        if self._is_lost:
            del self._respond  # it refers to this connection
        elif lingers and not self._has_ended:
            with suppress(OSError):
                self._transport.write_eof()
            if self._is_paused:
                self._transport.resume_reading()
        else:
            self._transport.close()


def _expects_continue(request: HttpRequest) -> bool:
    return request.headers.get("expect", "").lower() == "100-continue" and not request.is_http_1_0
