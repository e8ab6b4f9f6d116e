"""One connection: its requests as they arrive, their time limits, and their replies."""

import socket
import time
from contextlib import suppress
from functools import lru_cache, partial
from selectors import EVENT_READ, EVENT_WRITE
from time import monotonic
from typing import Any

from waitress.channel import ClientDisconnected, HTTPChannel
from waitress.receiver import FixedStreamReceiver
from waitress.utilities import build_http_date

from cortex.lib.admission import PROGRESS_BYTES
from cortex.lib.errors import (
    CallerGone,
    HTTPError,
    ServerFault,
    TimedOut,
    TooSlow,
    Unavailable,
)
from cortex.lib.log import logger
from cortex.serve.door import Later
from cortex.serve.engine.contract import (
    DELIVER,
    HEAD,
    UNDERSCORED,
    Deferred,
    StreamBroken,
)
from cortex.serve.engine.waitress.parser import Parser
from cortex.serve.engine.waitress.task import Task
from cortex.serve.engine.whole_body import WholeBody
from cortex.serve.head import Head
from cortex.serve.protocols.http import (
    Reply,
    body_too_large,
    headers_too_large,
    request_id,
    status_line,
)

RESPONSE = "cortex.response"  # in the environ: one that was deferred, and has come

_SPOOL_READ_BYTES = 1024**2
_MAX_SKIPPED_BODY = 1024**2
_LINGER_SECONDS = 10.0
_LEAVING_SECONDS = 1.0  # what a request with no ticket may add to a drain
_LATE_SECONDS = 0.05  # the app's own 504 goes first, as it can keep the connection
_http_date = lru_cache(maxsize=1)(build_http_date)


class Channel(HTTPChannel):
    """One request at a time: `request` while it arrives, and in `requests` while a thread has it.

    That thread sets what it has to before it empties `requests`. All else is the loop's.
    """

    server: Any
    socket: Any
    request: Any
    requests: list[Any]
    head: Head | None = None  # of the admitted request
    since = 0.0
    leaving = False
    streaming = False
    _unread = b""
    _progress = 0  # bytes of the body since `since`
    _skip = 0  # bytes still to come of a body that was refused
    _overdue: HTTPError | None = None
    _ended = False  # the caller sends no more
    _closing = False
    _may_linger = False  # closing on bytes that we have not read would reset, and lose, the reply
    _lingering = False

    # What the loop calls.

    def handle(self, events: int) -> None:
        if events & EVENT_WRITE:
            self.since = monotonic()
            self.handle_write()
        if events & EVENT_READ and self.connected and self._reads():
            self._read()
        if (error := self._overdue) is not None:
            self._overdue = None
            self.abandon(error)
        while self._unread and self.connected and not self._is_answering():
            self._parse()
        if self.connected and not self.total_outbufs_len:
            if self._closing and not self._ended and (self._may_linger or self._unread):
                self._linger()
            elif self._closing or (self._ended and not self.requests):
                self.drop()

    def events(self) -> int:
        return (EVENT_READ if self._reads() else 0) | (EVENT_WRITE if self.total_outbufs_len else 0)

    def check(self, now: float) -> bool:
        waited, head = now - self.since, self.head
        is_late = bool(head and head.deadline and now > head.deadline + _LATE_SECONDS)
        if self.total_outbufs_len or self.is_idle():
            if waited > self.adj.channel_timeout and not self._sends_more():
                self.drop()
        elif self._lingering or self._skip:
            if waited > (_LEAVING_SECONDS if self.leaving else _LINGER_SECONDS):
                self.drop()
        elif self.requests:
            self._overdue = TimedOut() if is_late and not self.streaming else None
        elif head and head.ticket and head.ticket.failure:
            self._overdue = head.ticket.failure
        elif self.request and (is_late or waited > self.server.limits.read_timeout):
            key = "timeout" if is_late else "read_timeout"
            self._overdue = TooSlow(f"the request came too slowly (limits.{key})")
        elif self.request and self.leaving and not head and waited > _LEAVING_SECONDS:
            self._overdue = Unavailable("the worker is stopping; try again")
        return self._overdue is not None

    def is_idle(self) -> bool:
        return not (self._is_answering() or self.request or self._unread or self._skip)

    def owes_reply(self) -> bool:
        return bool(self.requests or self.total_outbufs_len)

    def abandon(self, error: HTTPError) -> None:
        head = self.head or (self.request and self._head_of(self.request))
        if self.streaming and head and head.ticket:  # the stream itself sends it
            head.ticket.failure, head.ticket.gone = error, True
        if not head or self._closing or (head.ticket and not head.ticket.claim()):
            return
        self._withdraw()
        reply = self.server.door.refuse(head, error)
        self._forget_request()
        self._closing = self._may_linger = True
        self._send(head, reply)
        self.server.loop.call(self)

    def drop(self) -> None:
        self._withdraw()
        self._forget_request()
        super().handle_close()

    # What Waitress calls.

    def handle_close(self) -> None:
        self.drop()

    def add_channel(self, map: Any = None) -> None:
        """The loop that made it knows of it."""

    def del_channel(self, map: Any = None) -> None:
        self.server.loop.forget(self)

    # What a task's thread calls.

    def _serve(self) -> bool:
        task = Task(self, self.requests[0])
        if (head := self.head) is None:  # abandoned, just as this thread took it
            self._conclude(task.request, True)
            return False
        environ = task.get_environment()
        environ[HEAD], environ[DELIVER] = head, partial(self._deliver, task.request, head)
        if task.request.underscored:
            environ[UNDERSCORED] = task.request.underscored
        return self._run(task)

    def _deliver(self, request: Any, head: Head, response: Any) -> None:
        answer = response.answer
        if (
            answer.is_late
            or answer.stream
            or not answer.reply.content_type
            or request.version != "1.1"
        ):
            task = Task(self, request)
            task.environ = {RESPONSE: response, "REQUEST_METHOD": head.method}
            self._run(task)
        else:  # one of our own making needs none of Waitress's checks
            close = request.connection_close or self.is_last()
            self.release()
            self._send(head, answer.reply, close)
            self._conclude(request, close)

    def _run(self, task: Task) -> bool:
        """True if the reply is to come later."""
        try:
            task.service()
        except Deferred:
            return True
        except (StreamBroken, ClientDisconnected, OSError):
            task.close_on_finish = True  # with no last chunk, so half cannot pass for the whole
        except Exception as error:
            logger.error("a reply could not be sent", exc_info=error)
            task.close_on_finish = True
        self._conclude(task.request, task.close_on_finish)
        return False

    def _conclude(self, request: Any, close: bool) -> None:
        request.close()
        self.release()
        self.head = None
        self._finish(close)

    def write_soon(self, data: Any) -> int:
        """Most replies fit the socket, and need neither a buffer nor the loop."""
        with self.outbuf_lock:
            if self.connected and not self.total_outbufs_len:
                self.since = monotonic()
                if not (data := data[self.send(data, do_close=False) :]):
                    return 0
        count: int = super().write_soon(data)
        self.server.loop.call(self)
        return count

    def is_last(self) -> bool:
        """Whether to tell the caller to use another connection after this reply."""
        return self.leaving or bool(self.server.is_last())

    def release(self) -> None:
        if (head := self.head) and head.ticket:
            self.server.admission.release(head.ticket)

    def _finish(self, close: bool) -> None:
        self._closing = self._closing or close
        self.since = monotonic()
        self.requests = []
        if self._closing or self._unread or self._ended or self.leaving:
            self.server.loop.call(self)

    # Reading.

    def _is_answering(self) -> bool:
        return bool(self.requests or self.total_outbufs_len or self._closing)

    def _reads(self) -> bool:
        """A little ahead, to see a caller leave. If it is leaving, the next request is not ours."""
        if self._ended or len(self._unread) >= self.adj.recv_bytes:
            return False
        if not self.leaving or self.request or self._skip or self._closing:
            return True
        return bool((head := self.head) and head.ticket and not head.ticket.gone)

    def _read(self) -> None:
        receiver = self.request and self.request.body_rcv
        remaining = receiver.remain if type(receiver) is FixedStreamReceiver else self._skip
        try:
            if self._lingering:
                count = len(self.socket.recv(_SPOOL_READ_BYTES))
            elif remaining > self.adj.recv_bytes and (body := self._whole_body()) is not None:
                # All but the last byte, so that Waitress is the one to complete the request.
                count = body.receive(self.socket, remaining - 1)
                receiver.remain -= count
                self._count_body(self.request)
            else:
                data = self.socket.recv(max(self.adj.recv_bytes, min(remaining, _SPOOL_READ_BYTES)))
                self._unread += data
                count = len(data)
        except BlockingIOError:
            return
        except HTTPError as error:
            self.abandon(error)
            return
        if not count:
            self._caller_ended()
        elif self.request and self.head:
            self._progress += count
            if self._progress >= PROGRESS_BYTES:
                self.since, self._progress = monotonic(), 0

    def _whole_body(self) -> WholeBody | None:
        request = self.request
        if not request or self._unread or request.content_length > self.adj.inbuf_overflow:
            return None
        if type(body := request.body_rcv.buf) is not WholeBody:
            beginning, body = body.get(), WholeBody(request.content_length)
            body.append(beginning)
            request.body_rcv.buf = body
        return body

    def _caller_ended(self) -> None:
        """It may have closed only its own side, so work that need not wait is still done."""
        self._ended = True
        ticket = (head := self.head) and head.ticket
        if self.streaming:
            self.drop()
        elif self.requests and ticket and ticket.had_to_wait:
            ticket.gone = True
            if self._withdraw():
                self.abandon(CallerGone())

    def _parse(self) -> None:
        if self._skip:
            skipped = min(self._skip, len(self._unread))
            self._skip, self._unread = self._skip - skipped, self._unread[skipped:]
            return
        if self.request is None:
            if not (data := self._unread.lstrip(b"\r\n")):
                self._unread = b""
                return
            self.request, self._unread = Parser(self.adj), data
            self.since, self._progress = monotonic(), 0
        request = self.request
        try:
            self._unread = self._unread[request.received(self._unread) :]
            if request.empty:
                self.request = None
            elif request.error and not (request.error.code == 413 and self.head is None):
                raise self._malformed(request.error)
            elif self.head is None and request.headers_finished:
                self._present(request)
            elif request.chunked:
                self._bound_chunks(request)
            if self.head and self.request and (request.completed or not self._unread):
                self._count_body(request)
        except HTTPError as error:
            self.abandon(error)
        except OSError as error:
            logger.error("a body could not be written to a temporary file: %s", error)
            self.abandon(ServerFault("the server has no room for the body"))
        if self.request and self.head and request.completed:
            self.head.received = monotonic()
            self.request, self.requests = None, [request]
            self.server.crew.run(self._serve)

    def _malformed(self, error: Any) -> HTTPError:
        if error.code == 413:
            return body_too_large(self.adj.max_request_body_size - 1)
        if error.code == 431:
            return headers_too_large(self.adj.max_request_header_size)
        return HTTPError(error.code, f"{error.reason.lower()}: {error.body[:200]}")

    def _bound_chunks(self, request: Any) -> None:
        receiver = request.body_rcv
        if len(receiver.control_line) + len(receiver.trailer) > self.adj.max_request_header_size:
            raise HTTPError(
                400, "a chunk's size line, or the trailer, is over limits.max_header_size"
            )

    def _count_body(self, request: Any) -> None:
        """Tell admission how much of the body has arrived. Raise HTTPError if it has no room."""
        assert self.head is not None
        admission, receiver = self.server.admission, request.body_rcv
        count = admission.enqueue if request.completed else admission.grow
        count(self.head.ticket, 0 if receiver is None else len(receiver))

    def _head_of(self, request: Any) -> Head:
        """A malformed request may have no method or path."""
        path, prefix = "/" + getattr(request, "path", "").lstrip("/"), self.adj.url_prefix
        if prefix and f"{path}/".startswith(f"{prefix}/"):
            path = path[len(prefix) :]
        header = request.headers.get
        name = request_id(header("X_REQUEST_ID"))
        method, length = getattr(request, "command", "-").upper(), request.content_length
        return Head(method, path, header, self.addr[0], length, name, monotonic())

    def _present(self, request: Any) -> None:
        head = self._head_of(request)
        answer: Reply | Later | None = self.server.door.receive(head)
        if answer is None:
            self.head = head
            if request.error:
                raise self._malformed(request.error)
            if request.expect_continue and not request.completed:
                self.write_soon(b"HTTP/1.1 100 Continue\r\n\r\n")
            return
        self._forget_request()
        close = request.connection_close or request.version != "1.1" or self.is_last()
        if request.chunked or request.expect_continue or head.length > _MAX_SKIPPED_BODY:
            close = self._may_linger = True
        elif close:
            self._may_linger = head.length > 0
        else:
            self._skip = head.length
        if isinstance(answer, Reply):
            self._closing = close
            self._send(head, answer)
        else:
            self.requests = [request]
            self.server.side_crew.run(lambda: self._send_later(head, answer, close))

    def _withdraw(self) -> bool:
        """Takes its request back out of the queue, if no thread has it yet."""
        if withdrawn := bool(self.requests and self.server.crew.withdraw(self._serve)):
            self.requests.pop().close()
        return withdrawn

    def _forget_request(self) -> None:
        if self.request:
            self.request.close()
        self.release()
        self.request = self.head = None

    # Writing, and replies that are not the app's.

    def _sends_more(self) -> bool:
        """A slow reader frees room long before the kernel calls the socket writable."""
        before = self.last_activity
        if self.total_outbufs_len:
            self.handle_write()
        if progressed := self.last_activity != before:
            self.since = monotonic()
            self.server.loop.call(self)
        return progressed

    def _send(self, head: Head, reply: Reply, close: bool = False) -> None:
        lines = [
            f"HTTP/1.1 {status_line(reply.status)}",
            f"Content-Type: {reply.content_type}",
            f"Content-Length: {len(reply.body)}",
            f"Date: {_http_date(int(time.time()))}",
            *([f"Server: {self.adj.ident}"] if self.adj.ident else []),
            *(["Connection: close"] if close or self._closing else []),
            *(f"{name}: {value}" for name, value in reply.headers),
            "\r\n",
        ]
        body = b"" if head.method == "HEAD" else reply.body
        with suppress(ClientDisconnected, OSError):
            self.write_soon("\r\n".join(lines).encode("latin-1") + body)

    def _send_later(self, head: Head, later: Later, close: bool) -> None:
        try:
            if self.connected:
                self._send(head, later(), close)
        finally:
            self._finish(close)

    def _linger(self) -> None:
        self._unread = b""
        if not self._lingering:
            self._lingering, self.since = True, monotonic()
            self.socket.shutdown(socket.SHUT_WR)
