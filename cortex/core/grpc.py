"""Describes gRPC calls to the protocols, as an `HttpRequest` and a `Reply` that hold messages."""

from collections.abc import Generator, Iterator
from typing import Any

from msgspec import Struct

from cortex.core.http import Kind, Reply, Route
from cortex.lib.errors import HTTPError, UnknownSignature

GRPC = "application/grpc"
STATUS = "grpc-status"  # a reply with this header ends its call with that code

_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    413: "RESOURCE_EXHAUSTED",
    422: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_MAX_DETAILS = 2000  # bytes. Escaping may triple them, and clients refuse more than 8 KiB


class GrpcCall(Struct):
    """Holds what the requests of one gRPC call share."""

    context: Any  # for the predictor, if its method has one
    messages: Iterator[bytes]  # the unread messages; reading blocks, and may raise HTTPError
    first_id: str | None = None  # the id in a stream's first message, which later replies repeat
    trailers: list[tuple[str, str]] = []  # from the predictor's latest message


class GrpcMethod(Struct, frozen=True):
    """Describes one method of a gRPC service."""

    route: Route
    # "one": the caller sends a single message. "each": it sends a stream, and every message is a
    # request. "all": it sends a stream, and one request has all of its messages.
    takes: str = "one"
    gives_stream: bool = False
    has_context: bool = False  # the predictor gets gRPC's context


def grpc_method(protocol: str, action: str, kind: Kind, **more: Any) -> GrpcMethod:
    """Return a method with one request and one reply. The arguments are those of its `Route`."""
    return GrpcMethod(Route(protocol, action, kind, refusal=grpc_error_reply, **more))


def message_reply(message: Any) -> Reply:
    """Return the reply that carries a protobuf."""
    return Reply(200, message.SerializeToString(), GRPC)


def stream_reply(messages: Generator[bytes]) -> Reply:
    """Return a stream of messages. `body` holds none of them, since a message may be empty."""

    def rest() -> Generator[bytes]:
        try:
            yield b""
            yield from messages
        finally:
            messages.close()

    return Reply(200, b"", GRPC, [], rest())


def status_for(code: str) -> int:
    """Return the HTTP status under which the metrics count a gRPC code."""
    usual = 400 if code in ("INVALID_ARGUMENT", "OUT_OF_RANGE", "ALREADY_EXISTS") else 500
    return max((status for status, name in _CODES.items() if name == code), default=usual)


def grpc_error_reply(error: HTTPError) -> Reply:
    """Return the reply that ends a call with the gRPC code nearest to an error's status."""
    code = _CODES.get(error.status) or ("INTERNAL" if error.status >= 500 else "INVALID_ARGUMENT")
    code = "FAILED_PRECONDITION" if isinstance(error, UnknownSignature) else code
    text = error.message.encode(errors="replace")[:_MAX_DETAILS]
    return Reply(error.status, text, GRPC, [(STATUS, code)])
