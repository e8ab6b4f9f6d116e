"""The gRPC server: its methods, its limits and its drain."""

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

from cortex.core.api import Api
from cortex.core.grpc import GrpcMethod, grpc_method
from cortex.lib.errors import HTTPError, TooSlow, Unavailable, UnknownModel, UnknownOperation
from cortex.lib.log import logger
from cortex.serve.admission import STALLED_SECONDS
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.grpc import standard
from cortex.serve.engines.grpc.calls import STOPPING, StreamingCall, UnaryCall, fail_call
from cortex.serve.engines.grpc.core import CoreServer, Rpc
from cortex.serve.engines.grpc.drain import GrpcDrain
from cortex.serve.routes import grpc_methods

SPARE_STREAMS = 256  # beyond the requests in flight, for those that are idle
_MAX_INT32 = 2**31 - 1
_WATCH_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # that an idle stream may add to a drain
_MOST_LINGERING = 5.0  # for a caller that calls on, though it has been told to go
_TOO_MANY_STREAMS = "too many streams are open; try again"
_REFLECTION = grpc_method("", "", "query").route

Handler = Callable[[Rpc], object]


class GrpcServer:
    """A `Transport`. Workers share its port, and the kernel deals out the connections."""

    def __init__(
        self,
        address: tuple[str, int],
        api: Api,
        dispatcher: Dispatcher,
        unready: Callable[[], str | None],
    ) -> None:
        self._dispatcher = dispatcher
        self._conversations: set[StreamingCall] = set()  # each use is one step under the GIL
        self._handlers = self._all_handlers(api, unready)
        self._core = CoreServer(address, _options(api), self._called)
        self._parting = GrpcDrain(self._core, address[1])
        self._leaving, self.drain = self._parting.has_begun, self._parting.begin
        self._is_stopping = False
        self._busy_at = 0.0

    def start(self) -> None:
        self._core.serve()
        if age := self._dispatcher.limits.max_connection_age:
            self._parting.limit_age(age)

    def tick(self, now: float) -> None:
        for rpc in self._core.open.copy():
            rpc.watch()
            self._busy_at = now
        for each in self._conversations.copy():
            waited = now - (each.silent_since or now)
            if waited > self._dispatcher.limits.idle_timeout:
                fail_call(each.rpc, TooSlow("no message has come in time (limits.idle_timeout)"))
            elif waited > _QUIET_SECONDS and each.is_idle and self._leaving.is_set():
                fail_call(each.rpc, Unavailable(STOPPING))
        if (told_at := self._parting.told_at) and not self._is_stopping:
            is_over = now > min(
                told_at + _MOST_LINGERING, max(told_at, self._busy_at) + _QUIET_SECONDS
            )
            if is_over or not self._parting.has_callers():
                self._is_stopping = True
                self._core.stop()

    def is_empty(self) -> bool:
        return self._is_stopping and not self._core.open

    def close(self) -> None:
        if self.is_empty():
            self._core.has_stopped.wait(_QUIET_SECONDS)  # for the last replies to leave
        self._core.cancel_all()

    def _all_handlers(self, api: Api, unready: Callable[[], str | None]) -> dict[bytes, Handler]:
        module = api.predictor().proto_module
        methods = grpc_methods(module)
        handlers = {path: self._handler(each) for path, each in methods.items()}
        services = {path.split("/")[1] for path in methods} | {standard.HEALTH, standard.REFLECTION}
        health = standard.Health(services, unready)
        handlers[f"/{standard.HEALTH}/Check"] = partial(self._converse, partial(_check, health))
        watch = partial(self._watch, health)
        handlers[f"/{standard.HEALTH}/Watch"] = partial(self._converse, watch)
        reflection = standard.Reflection(services, [module.DESCRIPTOR.pool] if module else [])
        for name in (standard.REFLECTION, standard.OLD_REFLECTION):
            reflect = partial(self._reflect, reflection)
            handlers[f"/{name}/ServerReflectionInfo"] = partial(self._converse, reflect)
        return {path.encode(): handler for path, handler in handlers.items()}

    def _handler(self, grpc_method: GrpcMethod) -> Handler:
        if grpc_method.takes == "one" and not grpc_method.gives_stream:
            return lambda rpc: UnaryCall(rpc, grpc_method, self._dispatcher)
        return partial(self._converse, lambda each: each.answer(grpc_method, self._leaving.is_set))

    def _called(self, rpc: Rpc) -> None:
        if handler := self._handlers.get(rpc.path):
            handler(rpc)
        else:
            fail_call(
                rpc, UnknownOperation("no such method; reflection lists those that there are")
            )

    def _converse(self, talk: Callable[[StreamingCall], None], rpc: Rpc) -> None:
        is_full = len(self._conversations) >= self._dispatcher.limits.max_in_flight + SPARE_STREAMS
        if is_full and not self._close_stalest():
            fail_call(rpc, Unavailable(_TOO_MANY_STREAMS))
            return
        self._conversations.add(conversation := StreamingCall(rpc, self._dispatcher))

        def run() -> None:
            try:
                talk(conversation)
                rpc.finish(None, "OK", b"", ())
            except HTTPError as error:
                fail_call(rpc, error)
            except BaseException as error:
                logger.error("a gRPC stream failed", exc_info=error)
                rpc.cancel()
            finally:
                self._conversations.discard(conversation)

        threading.Thread(target=run, name="cortex-grpc-stream", daemon=True).start()

    def _close_stalest(self) -> bool:
        """End a health watch, or else the stream that has been silent for longest, if any has."""
        waiting = (x for x in self._conversations.copy() if x.is_idle or x.silent_since)
        stalest = min(waiting, key=lambda each: each.silent_since or 0.0, default=None)
        if stalest is None or (stalest.silent_since or 0.0) > monotonic() - STALLED_SECONDS:
            return False
        self._conversations.discard(stalest)
        fail_call(stalest.rpc, Unavailable(_TOO_MANY_STREAMS))
        return True

    def _watch(self, health: standard.Health, conversation: StreamingCall) -> None:
        request, last = conversation.receive() or b"", None
        conversation.is_idle = True
        while conversation.rpc.is_active:
            is_last = self._leaving.is_set()
            if (status := health.status(request)) != last:
                conversation.send(health.reply(last := status))
            if is_last:
                raise Unavailable(STOPPING)
            self._leaving.wait(_WATCH_SECONDS)

    def _reflect(self, reflection: standard.Reflection, conversation: StreamingCall) -> None:
        for request in conversation.requests(_REFLECTION, self._leaving.is_set):
            conversation.send(reflection.reply(request))


def _check(health: standard.Health, conversation: StreamingCall) -> None:
    if (status := health.status(conversation.receive() or b"")) == "SERVICE_UNKNOWN":
        raise UnknownModel("no such service")
    conversation.send(health.reply(status))


def _options(api: Api) -> list[tuple[str, int]]:
    limits, both_ways = api.spec.limits, api.spec.listeners.max_message_size
    options = {
        "so_reuseport": 1,
        "max_receive_message_length": both_ways or limits.max_body_size,
        "max_send_message_length": both_ways or -1,
        "max_metadata_size": limits.max_header_size,
        "absolute_max_metadata_size": limits.max_header_size + 1,
        "max_connection_idle_ms": int(1000 * limits.idle_timeout) + 1,
        # Beyond these it would cancel calls that the dispatcher has yet to see.
        "server.max_pending_requests": limits.max_connections,
        "server.max_pending_requests_hard_limit": limits.max_connections + SPARE_STREAMS,
    }
    return [(f"grpc.{key}", min(value, _MAX_INT32)) for key, value in options.items()]
