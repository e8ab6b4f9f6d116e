"""The gRPC server: routes calls, limits streams, drains, and serves health and reflection.

grpcio's packages for those two services are not used. They would put their messages in protobuf's
default pool, and tie this package to one release of protobuf.
"""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.grpc import GrpcMethod, grpc_method
from cortex.lib.errors import HTTPError, TooSlow, Unavailable, UnknownModel, UnknownOperation
from cortex.lib.log import logger
from cortex.lib.protos.messages import POOL, message, parse
from cortex.serve.admission import STALLED_SECONDS
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.grpc.calls import STOPPING, StreamingCall, UnaryCall, fail_call
from cortex.serve.engines.grpc.core import CoreServer, GrpcDrain, Rpc
from cortex.serve.routes import grpc_methods

_HEALTH = "grpc.health.v1.Health"
_REFLECTION = "grpc.reflection.v1.ServerReflection"
_OLD_REFLECTION = "grpc.reflection.v1alpha.ServerReflection"
_REFLECTION_ROUTE = grpc_method("", "", "query").route
_NOT_FOUND = 5  # gRPC's status code

_SPARE_STREAMS = 256  # idle streams that are allowed on top of the requests in flight
_MAX_INT32 = 2**31 - 1
_HEALTH_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # how long a drain waits for an idle stream or connection
_MAX_LINGER_SECONDS = 5.0  # for a client that goes on calling after GOAWAY
_TLS_AGE_SECONDS = 10.0
_TOO_MANY_STREAMS = "too many streams are open; try again"


class GrpcServer:
    """Implements `Transport` for gRPC. Workers share the port, and the kernel picks one of them."""

    def __init__(
        self,
        address: tuple[str, int],
        pem: tuple[bytes, bytes] | None,
        apis: Sequence[Api],
        spec: ApiSpec,
        dispatcher: Dispatcher,
        why_not_ready: Callable[[], str | None],
    ) -> None:
        modules = {x.spec.name: module for x in apis if (module := x.predictor().proto_module)}
        methods = grpc_methods(modules)
        self._dispatcher = dispatcher
        self._why_not_ready = why_not_ready
        self._services = {path.split("/")[1] for path in methods} | {_HEALTH, _REFLECTION}
        self._pools = [*(module.DESCRIPTOR.pool for module in modules.values()), POOL]
        self._handlers = {path.encode(): self._handler(each) for path, each in methods.items()}
        for path, serve in {
            f"/{_HEALTH}/Check": self._check_health,
            f"/{_HEALTH}/Watch": self._watch_health,
            f"/{_REFLECTION}/ServerReflectionInfo": self._reflect,
            f"/{_OLD_REFLECTION}/ServerReflectionInfo": self._reflect,
        }.items():
            self._handlers[path.encode()] = partial(self._start_stream, serve)
        self._streams: set[StreamingCall] = set()  # each use is atomic under the GIL
        self._has_tls, options = pem is not None, _options(spec)
        self._linger = _MAX_LINGER_SECONDS
        if self._has_tls:  # See `GrpcDrain`. The age must end well within a shutdown.
            limits = spec.limits
            to_drain = limits.shutdown_grace - limits.drain_delay
            age = max(min(limits.max_connection_age or math.inf, _TLS_AGE_SECONDS, to_drain / 2), 1)
            options.append(("grpc.max_connection_age_ms", int(1000 * age)))
            self._linger += age
        self._core = CoreServer(address, pem, options, self._on_call)
        self._drain = GrpcDrain(self._core, address[1], has_tls=self._has_tls)
        self._draining = self._drain.has_begun
        self.drain = self._drain.begin
        self._is_stopping = False
        self._busy_at = 0.0

    def start(self) -> None:
        self._core.serve()
        if (age := self._dispatcher.limits.max_connection_age) and not self._has_tls:
            self._drain.limit_age(age)

    def tick(self, now: float) -> None:
        for rpc in self._core.open.copy():
            rpc.watch()
            self._busy_at = now
        for stream in self._streams.copy():
            waited = now - (stream.silent_since or now)
            if waited > self._dispatcher.limits.idle_timeout:
                fail_call(stream.rpc, TooSlow("no message has come in time (limits.idle_timeout)"))
            elif waited > _QUIET_SECONDS and stream.is_idle and self._draining.is_set():
                fail_call(stream.rpc, Unavailable(STOPPING))
        # After GOAWAY, stop once the clients have gone, have fallen quiet or have had long enough.
        if (sent_at := self._drain.sent_at) and not self._is_stopping:
            quiet_at = max(sent_at, self._busy_at) + _QUIET_SECONDS
            if now > min(quiet_at, sent_at + self._linger) or not self._drain.has_clients():
                self._is_stopping = True
                self._core.stop()

    def is_empty(self) -> bool:
        return self._is_stopping and not self._core.open

    def close(self) -> None:
        if self.is_empty():
            self._core.has_stopped.wait(_QUIET_SECONDS)  # for the last replies to be sent
        self._core.cancel_all()

    def _handler(self, method: GrpcMethod) -> Callable[[Rpc], object]:
        if method.takes == "one" and not method.gives_stream:
            return lambda rpc: UnaryCall(rpc, method, self._dispatcher)
        return partial(self._start_stream, lambda call: call.answer(method, self._draining.is_set))

    def _on_call(self, rpc: Rpc) -> None:
        if self._has_tls:  # Its clients are not sent away, and a quick call ends between two ticks.
            self._busy_at = monotonic()
        if handler := self._handlers.get(rpc.path):
            handler(rpc)
        else:
            problem = "no such method; reflection lists those that there are"
            fail_call(rpc, UnknownOperation(problem))

    def _start_stream(self, serve: Callable[[StreamingCall], None], rpc: Rpc) -> None:
        is_full = len(self._streams) >= self._dispatcher.limits.max_in_flight + _SPARE_STREAMS
        if is_full and not self._evict_stream():
            fail_call(rpc, Unavailable(_TOO_MANY_STREAMS))
            return
        self._streams.add(stream := StreamingCall(rpc, self._dispatcher))

        def run() -> None:
            try:
                serve(stream)
                rpc.finish(None, "OK", b"", ())
            except HTTPError as error:
                fail_call(rpc, error)
            except BaseException as error:
                logger.error("a gRPC stream failed", exc_info=error)
                rpc.cancel()
            finally:
                self._streams.discard(stream)

        threading.Thread(target=run, name="cortex-grpc-stream", daemon=True).start()

    def _evict_stream(self) -> bool:
        """End a health watch, or else the most stalled stream. Return False if there is neither."""
        waiting = (x for x in self._streams.copy() if x.is_idle or x.silent_since)
        stalest = min(waiting, key=lambda each: each.silent_since or 0.0, default=None)
        if stalest is None or (stalest.silent_since or 0.0) > monotonic() - STALLED_SECONDS:
            return False
        self._streams.discard(stalest)
        fail_call(stalest.rpc, Unavailable(_TOO_MANY_STREAMS))
        return True

    # Health.

    def _check_health(self, call: StreamingCall) -> None:
        if (status := self._health(call.receive() or b"")) == "SERVICE_UNKNOWN":
            raise UnknownModel("no such service")
        call.send(_health_reply(status))

    def _watch_health(self, call: StreamingCall) -> None:
        request, last_sent = call.receive() or b"", None
        call.is_idle = True
        while call.rpc.is_active:
            is_draining = self._draining.is_set()
            if (status := self._health(request)) != last_sent:
                call.send(_health_reply(last_sent := status))
            if is_draining:
                raise Unavailable(STOPPING)
            self._draining.wait(_HEALTH_POLL_SECONDS)

    def _health(self, request: bytes) -> str:
        service = parse(message("grpc.health.v1.HealthCheckRequest"), request).service
        if service and service not in self._services:
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if self._why_not_ready() else "SERVING"

    # Reflection.

    def _reflect(self, call: StreamingCall) -> None:
        for data in call.requests(_REFLECTION_ROUTE, self._draining.is_set):
            request = parse(message("grpc.reflection.v1.ServerReflectionRequest"), data)
            reply = message("grpc.reflection.v1.ServerReflectionResponse")(original_request=request)
            asked = request.WhichOneof("message_request")
            if asked == "list_services":
                for name in sorted(self._services):
                    reply.list_services_response.service.add(name=name)
            elif not (file := asked and self._find_file(asked, getattr(request, asked))):
                reply.error_response.error_code = _NOT_FOUND
                reply.error_response.error_message = "not found"
            elif asked == "all_extension_numbers_of_type":  # our messages have none
                reply.all_extension_numbers_response.base_type_name = getattr(request, asked)
            else:
                reply.file_descriptor_response.file_descriptor_proto.extend(_with_imports(file))
            call.send(reply.SerializeToString())

    def _find_file(self, asked: str, name: object) -> Any:
        """Return the descriptor of the .proto file that has a name or a symbol, or None."""
        if not isinstance(name, str):
            return None
        # A method is found by way of its service.
        names = [name] if asked == "file_by_filename" else [name, name.rpartition(".")[0]]
        for pool in self._pools:
            find = pool.FindFileByName if len(names) == 1 else pool.FindFileContainingSymbol
            for each in names:
                with suppress(KeyError, TypeError, ValueError):
                    return find(each)
        return None


def _health_reply(status: str) -> bytes:
    return bytes(message("grpc.health.v1.HealthCheckResponse")(status=status).SerializeToString())


def _with_imports(first: Any) -> list[bytes]:
    """Serialise a file's descriptor, and those of all the files that it imports."""
    files, written = [first], []
    for file in files:
        files += [each for each in file.dependencies if each not in files]
        file.CopyToProto(proto := FileDescriptorProto())
        written.append(proto.SerializeToString())
    return written


def _options(spec: ApiSpec) -> list[tuple[str, int]]:
    limits, max_message = spec.limits, spec.listeners.max_message_size
    options = {
        "so_reuseport": 1,
        "max_receive_message_length": max_message or limits.max_body_size,
        "max_send_message_length": max_message or -1,
        "max_metadata_size": limits.max_header_size,
        "absolute_max_metadata_size": limits.max_header_size + 1,
        "max_connection_idle_ms": int(1000 * limits.idle_timeout) + 1,
        # Beyond these numbers, gRPC would cancel calls that the dispatcher has yet to see.
        "server.max_pending_requests": limits.max_connections,
        "server.max_pending_requests_hard_limit": limits.max_connections + _SPARE_STREAMS,
    }
    return [(f"grpc.{key}", min(value, _MAX_INT32)) for key, value in options.items()]
