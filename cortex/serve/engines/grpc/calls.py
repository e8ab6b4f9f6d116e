"""Turns gRPC calls into the dispatcher's requests, and sends their replies."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from cortex.core.grpc import STATUS, GrpcCall, GrpcMethod, grpc_error_reply, status_for
from cortex.core.http import HttpRequest, Reply, Route, body_too_large, request_id
from cortex.lib.errors import CallerGone, HTTPError, InputError, Unavailable
from cortex.lib.log import access_logger
from cortex.serve.dispatch import Dispatcher, serve_and_wait
from cortex.serve.engines.grpc.core import Pairs, Rpc

STOPPING = "the worker is stopping; call again"
_NO_MESSAGE = "the call has no message"


class UnaryCall:
    """Serves a call with one message in and one out. No thread waits for it."""

    __slots__ = ("_dispatcher", "_request", "_rpc")

    def __init__(self, rpc: Rpc, method: GrpcMethod, dispatcher: Dispatcher) -> None:
        self._rpc, self._dispatcher = rpc, dispatcher
        request = _new_request(rpc, method.route)
        self._request: HttpRequest | None = request  # until it is answered
        request.call = GrpcCall(ServicerContext(rpc) if method.has_context else None, iter(()))
        request.respond = self._respond
        if dispatcher.admit(request):
            rpc.on_end.append(self._on_end)
            rpc.receive(self._on_message)

    def _on_message(self, data: bytes | None) -> None:
        if (request := self._request) is None:
            return
        if data is None:
            too_large = body_too_large(self._dispatcher.limits.max_body_size)
            request.cancel(too_large if self._rpc.is_refused else InputError(_NO_MESSAGE))
        else:
            request.data = data
            self._dispatcher.dispatch([request])

    def _respond(self, request: HttpRequest) -> None:
        self._request = None
        self._dispatcher.conclude(request)
        _finish_call(self._rpc, request.reply, request.call, request.reply.body)

    def _on_end(self) -> None:
        if (request := self._request) is not None:
            request.cancel(CallerGone())


class StreamingCall:
    """Serves a call that streams in either direction. Its methods block the call's own thread."""

    def __init__(self, rpc: Rpc, dispatcher: Dispatcher) -> None:
        self.rpc = rpc
        self.silent_since: float | None = None  # set while it waits for a message
        self.is_idle = False  # it has no request under way
        self._dispatcher = dispatcher
        self._request: HttpRequest | None = None
        rpc.on_end.append(self._on_end)
        rpc.watch()

    def answer(self, method: GrpcMethod, is_draining: Callable[[], bool]) -> None:
        """Answer the call's requests, to its end or until the worker is draining."""
        call = GrpcCall(
            ServicerContext(self.rpc) if method.has_context else None, iter(self.receive, None)
        )
        if method.takes != "each":
            _finish_call(self.rpc, self._serve_request(method, call, None), call)
            return
        for data in self.requests(method.route, is_draining):
            reply = self._serve_request(method, call, data)
            if any(name == STATUS for name, _ in reply.headers):
                _finish_call(self.rpc, reply, call)
        _finish_call(self.rpc, Reply(200, b""), call)

    def requests(self, route: Route, is_draining: Callable[[], bool]) -> Iterator[bytes]:
        """Yield the stream's messages. Its key is checked first, as it may never send one."""
        opening = _new_request(self.rpc, route)
        try:
            self._dispatcher.check_access(opening)
        except HTTPError as error:
            opening.respond = self._dispatcher.conclude
            self._dispatcher.refuse(opening, error)
            _finish_call(self.rpc, opening.reply)
        while self.rpc.is_active:
            self.is_idle = True
            data, self.is_idle = self.receive(), False
            if data is None:
                return
            yield data
            if is_draining():
                raise Unavailable(STOPPING)

    def receive(self) -> bytes | None:
        """Return the next message, or None at the end.

        Raises CallerGone if the call was cancelled, so that no work is done on half a stream.
        """
        arrived: SimpleQueue[bytes | None] = SimpleQueue()
        self.silent_since = monotonic()
        self.rpc.receive(arrived.put)
        data, self.silent_since = arrived.get(), None
        if data is None:  # a cancellation looks the same, until its own event has been handled
            self.rpc.after_events(lambda: arrived.put(None))
            arrived.get()
            if not self.rpc.is_active:
                raise CallerGone
        return data

    def send(self, message: bytes) -> None:
        """Send a message, and wait until it has been sent. Raises CallerGone."""
        was_sent: SimpleQueue[bool] = SimpleQueue()
        self.rpc.send(message, was_sent.put)
        if not was_sent.get():
            raise CallerGone

    def _serve_request(self, method: GrpcMethod, call: GrpcCall, data: bytes | None) -> Reply:
        """Serve one request and send its messages. Return the reply that says how it ended."""
        dispatcher, request = self._dispatcher, _new_request(self.rpc, method.route)
        request.call, self._request = call, request

        def read() -> bytes:
            if (body := self.receive() if method.takes == "one" else data or b"") is None:
                raise InputError(_NO_MESSAGE)
            return body

        serve_and_wait(dispatcher, request, read, self.rpc.cancel if data is None else None)
        dispatcher.conclude(request)
        reply, stream, request.stream = request.reply, request.stream, None
        if stream is not None:
            with closing(stream):
                try:
                    for chunk in islice(stream, 1, None):
                        self.send(chunk)
                    return reply
                except HTTPError as error:
                    reply = dispatcher.encode_error(error, request)
        if all(name != STATUS for name, _ in reply.headers):
            self.send(reply.body)
        return reply

    def _on_end(self) -> None:
        if (request := self._request) is not None and request.is_admitted:
            request.cancel(CallerGone())


def _new_request(rpc: Rpc, route: Route) -> HttpRequest:
    """Return a request whose headers are a call's metadata, less those that are binary."""
    headers: dict[str, str] = {}
    for name, value in rpc.metadata:
        if isinstance(value, str):
            text = value if value.isascii() else value.encode(errors="replace").decode("latin-1")
            headers[name] = f"{headers[name]}, {text}" if name in headers else text
    is_logged = access_logger.isEnabledFor(logging.INFO)
    address = unquote(rpc.peer().partition(":")[2].rpartition(":")[0]) if is_logged else ""
    client, path = address.strip("[]").removeprefix("::ffff:"), rpc.path.decode("latin-1")
    request = HttpRequest("POST", path, "", client, 0, monotonic(), route=route, headers=headers)
    request.id = request_id(headers.get("x-request-id"))
    return request


def _finish_call(
    rpc: Rpc, reply: Reply, call: GrpcCall | None = None, message: bytes | None = None
) -> None:
    """End a call with a reply's status, or the one that a predictor has set on its context."""
    pairs = (*call.trailers, *reply.headers) if call and call.trailers else reply.headers
    headers = {name.lower(): value for name, value in pairs}
    code, details = headers.pop(STATUS, "OK"), b""
    if code != "OK":
        message, details = None, reply.body
    trailers: list[tuple[str, str | bytes]] = list(headers.items())
    if context := call and call.context:
        trailers += [each for each in context.trailing_metadata() if each[0] not in headers]
        if context.code() and (code == "OK" or context.code().name != "OK"):
            code, details = context.code().name, context.details() or b""
    rpc.finish(message, code, details, trailers)


def fail_call(rpc: Rpc, error: HTTPError) -> None:
    """End a call with the status that corresponds to an error."""
    _finish_call(rpc, grpc_error_reply(error))


class ServicerContext:
    """Implements `grpc.ServicerContext`, for a predictor that serves its own gRPC service.

    There is no TLS, so a peer has no identity. Replies are not compressed.
    """

    def __init__(self, rpc: Rpc) -> None:
        self.cancel, self.peer, self.send_initial_metadata = rpc.cancel, rpc.peer, rpc.send_headers
        self._rpc = rpc
        self._code: Any = None
        self._details: bytes | None = None
        self._trailers: Sequence[tuple[str, str | bytes]] = ()

    def is_active(self) -> bool:
        return self._rpc.is_active

    def time_remaining(self) -> float:
        return max(self._rpc.deadline - time.time(), 0)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        self._rpc.on_end.append(callback)
        return self._rpc.is_active

    def invocation_metadata(self) -> Pairs:
        return self._rpc.metadata

    def peer_identities(self) -> None:
        return None

    def peer_identity_key(self) -> None:
        return None

    def auth_context(self) -> dict[str, object]:
        return {}

    def set_compression(self, compression: object) -> None:
        return None

    def disable_next_message_compression(self) -> None:
        return None

    def set_trailing_metadata(self, trailing_metadata: Pairs) -> None:
        self._trailers = tuple(trailing_metadata or ())

    def trailing_metadata(self) -> Sequence[tuple[str, str | bytes]]:
        return self._trailers

    def set_code(self, code: Any) -> None:
        self._code = grpc.StatusCode(code)

    def code(self) -> Any:
        return self._code

    def set_details(self, details: str | bytes) -> None:
        self._details = details if isinstance(details, bytes) else details.encode(errors="replace")

    def details(self) -> bytes | None:
        return self._details

    def abort(self, code: Any, details: str) -> NoReturn:
        self.set_code(code)
        self.set_details(details)
        raise HTTPError(status_for(code.name), details)

    def abort_with_status(self, status: Any) -> NoReturn:
        self.set_trailing_metadata(status.trailing_metadata)
        self.abort(status.code, status.details)
