"""One request under granian, from its headers to the end of its reply."""

import time
from collections.abc import Callable
from contextlib import closing
from time import monotonic
from typing import Any

from msgspec import Struct

from cortex.lib.admission import GONE_SECONDS, PROGRESS_BYTES
from cortex.lib.crew import Crew, waiting
from cortex.lib.errors import CallerGone, HTTPError, TimedOut, TooSlow, Unavailable
from cortex.serve.answering import Answer, Answering, Chunks
from cortex.serve.door import Later
from cortex.serve.engine import sockets
from cortex.serve.engine.contract import Parts, StreamBroken
from cortex.serve.engine.granian.headers import Headers, environ_of
from cortex.serve.engine.whole_body import WholeBody
from cortex.serve.head import Head
from cortex.serve.protocols.http import (
    HttpRequest,
    Reply,
    body_too_large,
    error_reply,
    headers_too_large,
    request_id,
)

_DISCARDING_SECONDS = 10.0
_FLUSH_SECONDS = 0.05
_CLOSE = ("Connection", "close")


class Setting(Struct, frozen=True):
    """What all exchanges share."""

    parts: Parts
    answering: Answering
    side_crew: Crew
    port: int
    open: set["Exchange"]  # each use is one step under the GIL
    is_last: Callable[[], bool]


class Exchange(Struct, eq=False):
    """granian's thread reads it, the crew answers it, and the engine's thread holds it to its time
    limits. Whoever claims the ticket is the one to reply.
    """

    setting: Setting
    scope: Any
    proto: Any
    headers: Headers
    arrival: Head
    since: float  # the body's last progress
    head: Head | None = None  # while it has a ticket
    body: bytes = b""
    pieces: WholeBody | None = None  # of a long body; None once they are not wanted
    size: int = 0
    progress: int = 0  # `size` at `since`
    gaps: int = 0
    # Futures of granian's. Each holds its callback, so they are dropped by hand.
    reading: Any = None
    watching: Any = None
    is_streaming: bool = False

    # On granian's thread.

    def present(self) -> None:
        head, parts = self.arrival, self.setting.parts
        limit = parts.spec.limits.max_header_size
        answer: Reply | Later | None
        if self.headers.size() + len(head.path) + len(self.scope.query_string) > limit:
            answer = parts.door.refuse(head, headers_too_large(limit))
        else:
            answer = parts.door.receive(head, is_shut=parts.is_last() and parts.turns.is_off())
        is_chunked = "transfer-encoding" in self.headers.by_name
        if answer is None:
            self.head = head
            self.setting.open.add(self)
            if is_chunked or head.length > PROGRESS_BYTES:
                self.pieces = WholeBody(head.length)
                self._read_piece(self.proto.__aiter__())
            elif head.length:
                self.reading = self.proto()
                self.reading.add_done_callback(self._on_body)
            else:
                self._received(b"")
            return
        if isinstance(answer, Reply):
            self._send(answer)
        else:
            self.setting.side_crew.run(lambda: self._send(answer()))
        # To close on bytes that have not been read would reset, and lose, the reply.
        if (is_chunked or head.length) and "expect" not in self.headers.by_name:
            self.setting.open.add(self)
            self._read_piece(self.proto.__aiter__())

    def _on_body(self, future: Any) -> None:
        self.reading = None
        if not future.cancelled():
            if future.exception() is None:
                self._received(future.result())
            else:
                self.abandon(_cut_short())
        self._end_if_answered()

    def _read_piece(self, stream: Any) -> None:
        try:
            self.reading = stream.__anext__()
        except StopAsyncIteration:
            self._on_end()
        else:
            self.reading.add_done_callback(self._on_piece)

    def _on_piece(self, future: Any) -> None:
        self.reading = None
        if future.cancelled():
            self._end_if_answered()
            return
        piece, head, pieces = future.result(), self.head, self.pieces
        self.size += len(piece)
        self.gaps += not piece
        if pieces is not None and head is not None and head.ticket:
            pieces.append(piece)
            if self.size >= self.progress + PROGRESS_BYTES:
                self.since, self.progress = monotonic(), self.size
            try:
                if self.size > (limit := self.setting.parts.spec.limits.max_body_size):
                    raise body_too_large(limit)
                self.setting.parts.admission.grow(head.ticket, self.size)
            except HTTPError as error:
                self.abandon(error)
        self._read_piece(self.proto)

    def _on_end(self) -> None:
        """granian gives an empty piece at the end, and another for a fault or a trailer."""
        pieces, self.pieces = self.pieces, None
        if pieces is None:
            self._end_if_answered()
        elif self.gaps > 1 or self.size < self.arrival.length:
            self.abandon(_cut_short())
        else:
            self._received(pieces.getfile().getvalue())

    def _received(self, body: bytes) -> None:
        if (head := self.head) is None or head.ticket is None:
            return
        try:
            self.setting.parts.admission.enqueue(head.ticket, len(body))
        except HTTPError as error:
            self.abandon(error)
        else:
            self.body, head.received = body, monotonic()
            self.setting.parts.crew.run(self._serve)

    def _on_disconnect(self, future: Any) -> None:
        self.watching = None
        if not future.cancelled() and (head := self.head) and head.ticket:
            head.ticket.gone = True
            if self._withdraw():
                self.abandon(CallerGone())

    # On a thread of the crew.

    def _serve(self) -> bool:
        head, setting, query = self.arrival, self.setting, self.scope.query_string
        body, self.body = self.body, b""
        if head.found is None:
            self._ask_app(environ_of(head, self.headers, query, body, setting.port))
            return False
        http = HttpRequest(head, self.headers, query, body)
        if (answer := setting.answering.begin(http, self._deliver)) is not None:
            setting.answering.conclude(answer)
            self._deliver(answer)
        return answer is None

    def _deliver(self, answer: Answer) -> None:
        if answer.stream is not None:
            with closing(answer.stream), waiting(indefinitely=True):
                self._stream(answer.reply, answer.stream)
        elif not answer.is_late:
            self._end(answer.reply)

    def _ask_app(self, environ: dict[str, Any]) -> None:
        reply = Reply(500, b"", None)

        def start_response(status: str, headers: list[tuple[str, str]]) -> None:
            reply.status, reply.headers = int(status[:3]), headers

        try:
            reply.body = b"".join(self.setting.parts.app(environ, start_response))
        except StreamBroken:  # it was too late
            return
        self._end(reply)

    def _stream(self, reply: Reply, chunks: Chunks) -> None:
        """granian would buffer without limit, and end a broken stream as if it were whole."""
        peer = sockets.peer_of(self.scope.client)
        connection = sockets.borrow(peer, sockets.connections(self.setting.port).get(peer))
        if connection is None:  # or more likely the caller has left
            self._end(error_reply(Unavailable("the server has no file descriptor for the stream")))
            return
        self.is_streaming = True
        try:
            transport = self.proto.response_stream(reply.status, self._headers_of(reply))
            self._watch()
            try:
                for chunk in filter(None, chunks):
                    self._wait_for_room(connection.fileno())
                    next(transport.send_bytes(chunk), None)
            except (StreamBroken, RuntimeError):  # the second if the caller has left
                time.sleep(_FLUSH_SECONDS)  # for the stream's last words
                with closing(connection):
                    self._wait_for_room(connection.fileno())
                    sockets.cut(connection)
        finally:
            connection.close()
            self._end(None)

    def _wait_for_room(self, descriptor: int) -> None:
        """Or for the connection's end, which the kernel brings about if it is not read."""
        while not sockets.has_room(descriptor, GONE_SECONDS):
            pass

    # On the engine's thread.

    def check(self, now: float) -> None:
        if (head := self.head) is None or head.ticket is None:
            if now > self.since + _DISCARDING_SECONDS:
                self._stop_reading()
            return
        is_late = head.deadline is not None and now > head.deadline
        if head.received is None:
            if head.ticket.failure:
                self.abandon(head.ticket.failure)
            elif is_late or now > self.since + self.setting.parts.spec.limits.read_timeout:
                key = "timeout" if is_late else "read_timeout"
                self.abandon(TooSlow(f"the request came too slowly (limits.{key})"))
                self._stop_reading()
        elif is_late and not self.is_streaming:
            self.abandon(TimedOut())
        elif not head.ticket.has_begun and not head.ticket.gone and self.watching is None:
            self._watch()  # it costs too much to do for those that do not wait

    def _stop_reading(self) -> None:
        if (reading := self.reading) is not None:
            reading.cancel()

    # On any thread.

    def abandon(self, error: HTTPError) -> None:
        if (head := self.head) is None or head.ticket is None:
            return
        if self.is_streaming:  # the stream itself sends it
            head.ticket.failure, head.ticket.gone = error, True
        elif head.ticket.claim():
            self._withdraw()
            self.body, self.pieces, self.since = b"", None, monotonic()
            reply = self.setting.parts.door.refuse(head, error)
            if head.received is None:
                reply.headers.append(_CLOSE)
            self._end(reply)

    def _withdraw(self) -> bool:
        return self.arrival.received is not None and self.setting.parts.crew.withdraw(self._serve)

    def _watch(self) -> None:
        self.watching = watching = self.proto.client_disconnect()
        if hasattr(watching, "add_done_callback"):  # or the caller has left already
            watching.add_done_callback(self._on_disconnect)
            if self.head is None:
                watching.cancel()

    def _end(self, reply: Reply | None) -> None:
        head, self.head = self.head, None
        if head is not None and head.ticket:
            self.setting.parts.admission.release(head.ticket)  # before the caller can send another
        if reply is not None:
            self._send(reply)
        if (watching := self.watching) is not None and hasattr(watching, "cancel"):
            watching.cancel()
        if self.reading is None:
            self.setting.open.discard(self)

    def _end_if_answered(self) -> None:
        if self.head is None:
            self.setting.open.discard(self)

    def _send(self, reply: Reply) -> None:
        self.proto.response_bytes(reply.status, self._headers_of(reply), reply.body)

    def _headers_of(self, reply: Reply) -> list[tuple[str, str]]:
        headers = reply.headers
        if reply.content_type:
            headers.append(("Content-Type", reply.content_type))
        if self.setting.is_last():
            headers.append(_CLOSE)
        return headers


def receive(setting: Setting, scope: Any, proto: Any) -> None:
    headers, path, now = Headers(scope.headers), scope.path, monotonic()
    if not path.isascii():
        path = path.encode().decode("latin-1")  # as in WSGI
    head = Head(
        scope.method,
        "/" + path.lstrip("/"),
        headers.by_wsgi_name,
        scope.client.rpartition(":")[0].strip("[]"),
        _length(headers.by_name.get("content-length", "0")),
        request_id(headers.by_name.get("x-request-id")),
        now,
    )
    Exchange(setting, scope, proto, headers, head, now).present()


def _length(text: str) -> int:
    """granian has checked it. It may be given twice over."""
    return int(text if text.isdecimal() else text.partition(",")[0])


def _cut_short() -> HTTPError:
    return HTTPError(400, "the body was cut short or badly chunked, or it has a trailer")
