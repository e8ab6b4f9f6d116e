"""A gRPC call as protocols see it: an `HttpRequest` and a `Reply` whose bodies are messages."""

from collections.abc import Generator, Iterator
from typing import Any

from msgspec import Struct

from cortex.core.http import Kind, Reply, Route
from cortex.lib.errors import HTTPError, UnknownSignature

GRPC = "application/grpc"
STATUS = "grpc-status"  # the header of a reply that ends its call with that code, and a text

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
_MAX_DETAILS = 2000  # bytes, each of which may be sent as three. Clients refuse over 8 KiB


class GrpcCall(Struct):
    """What the requests of one gRPC call share."""

    context: Any  # for the predictor, if its method has one
    messages: Iterator[bytes]  # that have not been read. It waits, and raises HTTPError
    first_id: str | None = None  # for a protocol whose stream repeats that
    trailers: list[tuple[str, str]] = []  # from the predictor's latest message


class GrpcMethod(Struct, frozen=True):
    route: Route
    # "each": every message of the caller's stream is a request. "all": one request has them all.
    takes: str = "one"
    gives_stream: bool = False
    has_context: bool = False


def grpc_method(protocol: str, action: str, kind: Kind, **more: Any) -> GrpcMethod:
    return GrpcMethod(Route(protocol, action, kind, refusal=grpc_error_reply, **more))


def message_reply(message: Any) -> Reply:
    return Reply(200, message.SerializeToString(), GRPC)


def stream_reply(messages: Generator[bytes]) -> Reply:
    """Its `body` is no message, as an empty one could not be told from none."""

    def rest() -> Generator[bytes]:
        try:
            yield b""
            yield from messages
        finally:
            messages.close()

    return Reply(200, b"", GRPC, [], rest())


def status_for(code: str) -> int:
    """Under which the metrics count it."""
    usual = 400 if code in ("INVALID_ARGUMENT", "OUT_OF_RANGE", "ALREADY_EXISTS") else 500
    return max((status for status, name in _CODES.items() if name == code), default=usual)


def grpc_error_reply(error: HTTPError) -> Reply:
    code = _CODES.get(error.status) or ("INTERNAL" if error.status >= 500 else "INVALID_ARGUMENT")
    code = "FAILED_PRECONDITION" if isinstance(error, UnknownSignature) else code
    text = error.message.encode(errors="replace")[:_MAX_DETAILS]
    return Reply(error.status, text, GRPC, [(STATUS, code)])
