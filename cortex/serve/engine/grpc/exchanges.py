"""From a gRPC call to requests, and from their replies back. Only a stream takes a thread."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from queue import SimpleQueue
from time import monotonic
from urllib.parse import unquote

from cortex.lib.errors import CallerGone, HTTPError, InputError, Unavailable
from cortex.lib.log import access_logger
from cortex.serve.answering import Answer
from cortex.serve.engine.contract import StreamBroken
from cortex.serve.engine.grpc.context import Context
from cortex.serve.engine.grpc.core import Rpc
from cortex.serve.engine.grpc.metadata import Metadata
from cortex.serve.engine.relay import Relay, Visit
from cortex.serve.head import Head, Route
from cortex.serve.protocols.grpc import STATUS, Call, Method, failure
from cortex.serve.protocols.http import HttpRequest, Reply, body_too_large, request_id

STOPPING = "the worker is stopping; call again"
_NO_MESSAGE = "the call has no message"


class Unary:
    """One message in and one out. `visit` is None if the door has answered."""

    __slots__ = ("_call", "_headers", "_rpc", "visit")

    def __init__(self, rpc: Rpc, method: Method, relay: Relay) -> None:
        self._rpc, self._headers = rpc, Metadata(rpc.metadata)
        self._call = Call(Context(rpc) if method.has_context else None, iter(()))
        self.visit: Visit | None = None
        self.visit = relay.admit(head_of(rpc, method.route, self._headers), self._deliver)
        if self.visit is not None:
            rpc.on_end.append(self._ended)
            rpc.receive(self._received)

    def _received(self, data: bytes | None) -> None:
        if (visit := self.visit) is None:
            return
        if data is None:
            too_large = body_too_large(visit.relay.limits.max_body_size)
            visit.abandon(too_large if self._rpc.is_refused else InputError(_NO_MESSAGE))
        else:
            visit.proceed(HttpRequest(visit.head, self._headers, "", data, call=self._call))

    def _deliver(self, answer: Answer) -> None:
        visit, self.visit = self.visit, None
        if visit is not None:
            visit.end()  # before the caller can send another
        conclude(self._rpc, answer.reply, self._call, answer.reply.body)

    def _ended(self) -> None:
        if (visit := self.visit) is not None:
            visit.abandon(CallerGone())


class Conversation:
    """A call that streams either way. Its methods are for its own thread, and wait."""

    def __init__(self, rpc: Rpc, relay: Relay) -> None:
        self.rpc = rpc
        self.silent_since: float | None = None  # while it waits for a message
        self.is_idle = False  # and has no request under way
        self._relay = relay
        self._headers = Metadata(rpc.metadata)
        self._visit: Visit | None = None
        rpc.on_end.append(self._ended)
        rpc.watch()

    def answer(self, method: Method, is_last: Callable[[], bool]) -> None:
        call = Call(Context(self.rpc) if method.has_context else None, iter(self.receive, None))
        if method.takes != "each":
            conclude(self.rpc, self._exchange(method, call, None), call)
            return
        for data in self.requests(method.route, is_last):
            reply = self._exchange(method, call, data)
            if any(name == STATUS for name, _ in reply.headers):
                conclude(self.rpc, reply, call)
        conclude(self.rpc, Reply(200, b""), call)

    def requests(self, route: Route, is_last: Callable[[], bool]) -> Iterator[bytes]:
        """Between them a stream has no ticket, so it needs a key from the start."""
        if refused := self._relay.door.turn_away(head_of(self.rpc, route, self._headers)):
            conclude(self.rpc, refused)
        while self.rpc.is_active:
            self.is_idle = True
            data, self.is_idle = self.receive(), False
            if data is None:
                return
            yield data
            if is_last():
                raise Unavailable(STOPPING)

    def receive(self) -> bytes | None:
        """None at the end. Raises CallerGone, so that no work is done on half a stream."""
        arrived: SimpleQueue[bytes | None] = SimpleQueue()
        self.silent_since = monotonic()
        self.rpc.receive(arrived.put)
        data, self.silent_since = arrived.get(), None
        if data is None:
            self.rpc.after_events(lambda: arrived.put(None))
            arrived.get()
            if not self.rpc.is_active:
                raise CallerGone
        return data

    def send(self, message: bytes) -> None:
        has_left: SimpleQueue[bool] = SimpleQueue()
        self.rpc.send(message, has_left.put)
        if not has_left.get():
            raise CallerGone

    def _exchange(self, method: Method, call: Call, data: bytes | None) -> Reply:
        """Sends the messages. Gives the reply that says how it has ended."""
        head = head_of(self.rpc, method.route, self._headers)

        def read(visit: Visit) -> HttpRequest:
            self._visit = visit
            if (body := self.receive() if method.takes == "one" else data or b"") is None:
                raise InputError(_NO_MESSAGE)
            return HttpRequest(head, self._headers, "", body, call=call)

        with self._relay.exchange(head, read, self.rpc.cancel) as answer:
            reply = answer.reply
            if answer.stream is not None:
                try:
                    for chunk in islice(answer.stream, 1, None):
                        self.send(chunk)
                    return reply
                except StreamBroken:
                    assert answer.stream.failure is not None
                    reply = self._relay.explain(answer.stream.failure, head)
        if all(name != STATUS for name, _ in reply.headers):
            self.send(reply.body)
        return reply

    def _ended(self) -> None:
        if (visit := self._visit) is not None:
            visit.abandon(CallerGone())


def head_of(rpc: Rpc, route: Route, headers: Metadata) -> Head:
    is_logged = access_logger.isEnabledFor(logging.INFO)
    client = unquote(rpc.peer().partition(":")[2].rpartition(":")[0]) if is_logged else ""
    name, path = request_id(headers.get("x-request-id")), rpc.path.decode("latin-1")
    head = Head("POST", path, headers.by_wsgi_name, client.strip("[]"), 0, name, monotonic())
    head.found = route
    return head


def conclude(
    rpc: Rpc, reply: Reply, call: Call | None = None, message: bytes | None = None
) -> None:
    """The code and the metadata that a predictor has set on its context stand."""
    pairs = (*call.trailers, *reply.headers) if call and call.trailers else reply.headers
    ours = {name.lower(): value for name, value in pairs}
    code, details = ours.pop(STATUS, "OK"), b""
    if code != "OK":
        message, details = None, reply.body
    trailers: list[tuple[str, str | bytes]] = list(ours.items())
    if context := call and call.context:
        trailers += [each for each in context.trailing_metadata() if each[0] not in ours]
        if context.code() and (code == "OK" or context.code().name != "OK"):
            code, details = context.code().name, context.details() or b""
    rpc.finish(message, code, details, trailers)


def refuse(rpc: Rpc, error: HTTPError) -> None:
    conclude(rpc, failure(error))
