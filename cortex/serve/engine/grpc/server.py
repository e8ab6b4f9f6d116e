"""The gRPC server. Each call has a thread, which does little but wait for the crew."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from cortex.lib.api import Api
from cortex.lib.errors import CallerGone, HTTPError, InputError, StartError, Unavailable
from cortex.lib.log import access_logger
from cortex.serve.answering import Answer
from cortex.serve.engine.contract import StreamBroken
from cortex.serve.engine.grpc import standard
from cortex.serve.engine.grpc.metadata import Metadata
from cortex.serve.engine.grpc.parting import Parting
from cortex.serve.engine.relay import Relay, Visit
from cortex.serve.head import Head
from cortex.serve.protocols.cortex.grpc import methods as own_methods
from cortex.serve.protocols.grpc import STATUS, Call, Method, failure, method
from cortex.serve.protocols.http import HttpRequest, Reply, request_id
from cortex.serve.protocols.open_inference import grpc as open_inference
from cortex.serve.protocols.seldon import grpc as seldon
from cortex.serve.protocols.tf_serving import grpc as tf_serving

SPARE_CALLS = 256  # beyond the requests in flight: probes, refusals and streams that are idle
_MAX_MESSAGE = 2**31 - 1
_WATCH_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # that an idle stream may add to a drain
_MOST_LINGERING = 5.0  # for a caller that calls on, though it has been told to go
_FOR_EVER = 365 * 24 * 3600.0
_REFLECTION = method("", "", "query")


class GrpcServer:
    """A `Sideline`. Workers share its port, and the kernel deals out the connections."""

    def __init__(
        self, address: tuple[str, int], api: Api, relay: Relay, unready: Callable[[], str | None]
    ) -> None:
        self._relay = relay
        self._open: set[Any] = set()  # contexts. Each use of these three is one step under the GIL
        self._silent: dict[Any, float] = {}  # since when a call has waited for a message
        self._idle: set[Any] = set()  # those of them that have no request under way
        self._parting = Parting(address[1])
        self._leaving, self.drain = self._parting.has_begun, self._parting.begin
        self._stopped: Any = None
        self._busy_at = 0.0
        most = api.spec.limits.max_in_flight + SPARE_CALLS
        threads = ThreadPoolExecutor(most, "cortex-grpc")
        self._server = grpc.server(threads, options=_options(api), maximum_concurrent_rpcs=most)
        self._server.add_generic_rpc_handlers([_Table(self._handlers(api, unready))])
        host, port = address
        try:
            self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError:
            raise StartError(
                f"cannot listen on {host}:{port}; choose another --grpc-port"
            ) from None
        self._server.start()

    def tick(self, now: float) -> None:
        for context, since in self._silent.copy().items():
            is_in_the_way = self._leaving.is_set() and context in self._idle
            if now > since + (_QUIET_SECONDS if is_in_the_way else self._relay.limits.idle_timeout):
                context.cancel()
        if self._open:
            self._busy_at = now
        if (told_at := self._parting.told_at) and self._stopped is None:
            has_lingered = now > told_at + _MOST_LINGERING or now > self._busy_at + _QUIET_SECONDS
            if (has_lingered and now > told_at + _QUIET_SECONDS) or not self._parting.has_callers():
                self._stopped = self._server.stop(_FOR_EVER)

    def is_empty(self) -> bool:
        return self._stopped is not None and not self._open

    def close(self) -> None:
        if self.is_empty():
            self._stopped.wait(_QUIET_SECONDS)  # for the last replies to leave
        self._server.stop(0)

    def _handlers(self, api: Api, unready: Callable[[], str | None]) -> dict[str, Any]:
        """All take a stream, which is the same on the wire, and so run before a message is read."""
        module = api.predictor().proto_module
        methods = {**open_inference.METHODS, **tf_serving.METHODS, **seldon.METHODS}
        methods |= own_methods(module) if module else {}
        one, stream = self._answering_once, self._answering_often
        handlers: dict[str, Any] = {
            path: stream(self._stream, path, each)
            if each.gives_stream
            else one(self._unary, path, each)
            for path, each in methods.items()
        }
        services = {path.split("/")[1] for path in methods} | {standard.HEALTH, standard.REFLECTION}
        health = standard.Health(services, unready)
        handlers[f"/{standard.HEALTH}/Check"] = one(self._check, health)
        handlers[f"/{standard.HEALTH}/Watch"] = stream(self._watch, health)
        reflection = standard.Reflection(services, [module.DESCRIPTOR.pool] if module else [])
        for name in (standard.REFLECTION, standard.OLD_REFLECTION):
            path = f"/{name}/ServerReflectionInfo"
            handlers[path] = stream(self._reflect, path, reflection)
        return handlers

    def _answering_once(self, answer: Callable[..., bytes], *first: object) -> Any:
        def handle(messages: Iterator[bytes], context: Any) -> bytes:
            reply = answer(*first, self._begin(messages, context))
            self._parting.sends(context)
            if context not in self._open:
                self._parting.sent(context)
            return reply

        return grpc.stream_unary_rpc_method_handler(handle)

    def _answering_often(self, answer: Callable[..., Generator[bytes]], *first: object) -> Any:
        def handle(messages: Iterator[bytes], context: Any) -> Iterator[bytes]:
            with closing(answer(*first, self._begin(messages, context))) as replies:
                for reply in replies:
                    self._parting.sends(context)
                    try:
                        yield reply
                    finally:
                        self._parting.sent(context)

        return grpc.stream_stream_rpc_method_handler(handle)

    # On a call's own thread.

    def _unary(self, path: str, method: Method, call: Call) -> bytes:
        with self._exchange(path, method, call, None) as answer:
            reply = answer.reply
        _conclude(reply, call.context, call.trailers)
        return reply.body

    def _stream(self, path: str, method: Method, call: Call) -> Generator[bytes]:
        for data in self._awaited(path, method, call) if method.takes == "each" else [None]:
            with self._exchange(path, method, call, data) as answer:
                failed = None if answer.stream is None else (yield from self._chunks(answer))
            reply = failed or answer.reply
            _conclude(reply, call.context, call.trailers)
            if failed or answer.stream is None:
                yield reply.body

    def _chunks(self, answer: Answer) -> Generator[bytes, None, Reply | None]:
        """Returns the reply to what has broken it off, if anything has."""
        assert answer.stream is not None
        chunks = iter(answer.stream)
        next(chunks)
        try:
            yield from chunks
        except StreamBroken:
            assert answer.stream.failure is not None
            return self._relay.explain(answer.stream.failure, answer.head)
        return None

    def _check(self, health: standard.Health, call: Call) -> bytes:
        status = self._status(health, self._next(call) or b"", call.context)
        if status == "SERVICE_UNKNOWN":
            call.context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return health.reply(status)

    def _watch(self, health: standard.Health, call: Call) -> Generator[bytes]:
        request, context, last = self._next(call) or b"", call.context, None
        while context.is_active():
            is_last = self._leaving.is_set()
            if (status := self._status(health, request, context)) != last:
                yield health.reply(last := status)
            if is_last:
                _abort(Unavailable("the worker is stopping; try again"), context)
            self._leaving.wait(_WATCH_SECONDS)

    def _status(self, health: standard.Health, request: bytes, context: Any) -> str:
        try:
            return health.status(request)
        except HTTPError as error:
            _abort(error, context)

    def _reflect(self, path: str, reflection: standard.Reflection, call: Call) -> Generator[bytes]:
        try:
            yield from map(reflection.reply, self._awaited(path, _REFLECTION, call))
        except HTTPError as error:
            _abort(error, call.context)

    def _begin(self, messages: Iterator[bytes], context: Any) -> Call:
        self._open.add(context)
        call = Call(context, self._timed(messages, context))

        def ended() -> None:
            self._open.discard(context)
            self._parting.sent(context)
            if call.visit is not None:
                call.visit.abandon(CallerGone())

        if not context.add_callback(ended):
            ended()
        return call

    def _awaited(self, path: str, method: Method, call: Call) -> Iterator[bytes]:
        """Between its requests a stream has no ticket, so it needs a key from the start."""
        head, _ = _head(path, method, call.context)
        if refused := self._relay.door.turn_away(head):
            _conclude(refused, call.context)
        while (data := self._next(call)) is not None:
            yield data
            if self._leaving.is_set():
                _abort(Unavailable("the worker is stopping; open another stream"), call.context)

    def _next(self, call: Call) -> bytes | None:
        self._idle.add(call.context)
        try:
            return next(call.messages, None)
        except CallerGone:
            return None
        finally:
            self._idle.discard(call.context)

    def _timed(self, messages: Iterator[bytes], context: Any) -> Iterator[bytes]:
        while True:
            self._silent[context] = monotonic()
            try:
                data = next(messages, None)
            except grpc.RpcError:
                raise CallerGone from None
            finally:
                del self._silent[context]
            if data is None:
                return
            yield data

    def _exchange(
        self, path: str, method: Method, call: Call, data: bytes | None
    ) -> AbstractContextManager[Answer]:
        head, headers = _head(path, method, call.context)

        def read(visit: Visit) -> HttpRequest:
            call.visit = visit
            body = next(call.messages, None) if method.takes == "one" else data or b""
            if body is None:
                head.received = monotonic()
                raise InputError("the call has no message")
            return HttpRequest(head, headers, "", body, call=call)

        return self._relay.exchange(head, read, call.context.cancel)


class _Table(grpc.GenericRpcHandler):
    def __init__(self, handlers: Mapping[str, Any]) -> None:
        self._handlers = handlers

    def service(self, handler_call_details: Any) -> Any:
        return self._handlers.get(handler_call_details.method)


def _options(api: Api) -> list[tuple[str, int]]:
    limits, both_ways = api.spec.limits, api.spec.listeners.max_message_size
    return [
        ("grpc.so_reuseport", 1),
        ("grpc.max_receive_message_length", min(both_ways or limits.max_body_size, _MAX_MESSAGE)),
        ("grpc.max_send_message_length", min(both_ways or -1, _MAX_MESSAGE)),
        ("grpc.max_metadata_size", min(limits.max_header_size, _MAX_MESSAGE)),
        ("grpc.absolute_max_metadata_size", min(limits.max_header_size + 1, _MAX_MESSAGE)),
        ("grpc.max_connection_idle_ms", min(int(1000 * limits.idle_timeout) + 1, _MAX_MESSAGE)),
        # Beyond these it would cancel calls that wait for its own thread, and not for ours.
        ("grpc.server.max_pending_requests", limits.max_connections),
        ("grpc.server.max_pending_requests_hard_limit", limits.max_connections + SPARE_CALLS),
    ]


def _head(path: str, method: Method, context: Any) -> tuple[Head, Metadata]:
    headers = Metadata(context.invocation_metadata())
    is_logged = access_logger.isEnabledFor(logging.INFO)  # to ask gRPC would give up the GIL
    client = unquote(context.peer().partition(":")[2].rpartition(":")[0]) if is_logged else ""
    name = request_id(headers.get("x-request-id"))
    head = Head("POST", path, headers.by_wsgi_name, client.strip("[]"), 0, name, monotonic())
    head.found = method.route
    return head, headers


def _conclude(reply: Reply, context: Any, more: Iterable[tuple[str, str]] = ()) -> None:
    """Sets the trailing metadata, and ends a call that has failed. A predictor's own stand."""
    pairs = {name.lower(): value for name, value in (*more, *reply.headers)}
    code = pairs.pop(STATUS, None)
    theirs = [(name, value) for name, value in context.trailing_metadata() or ()]
    context.set_trailing_metadata((*(x for x in theirs if x[0] not in pairs), *pairs.items()))
    if code is None:
        return
    if context.code() not in (None, grpc.StatusCode.OK):
        context.abort(context.code(), context.details() or b"")
    context.abort(grpc.StatusCode[code], reply.body.decode(errors="ignore"))


def _abort(error: HTTPError, context: Any) -> NoReturn:
    _conclude(failure(error), context)
    raise AssertionError("abort has returned")
