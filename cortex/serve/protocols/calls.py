"""What every protocol does alike on the way to `Api.call`, and back."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from time import monotonic
from typing import Any, Protocol, cast

from cortex.lib.api import Api
from cortex.lib.call import PREDICT, Body, Request, Result, Served, Timings
from cortex.lib.errors import HTTPError
from cortex.lib.multi_values import NO_VALUES
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.tensor.bounds import check_json
from cortex.serve.head import Head
from cortex.serve.protocols.http import HttpRequest, Reply, inflate, parse_fields


class Translator(Protocol):
    """A module that a `Route` names. It has those of these that its routes need."""

    def decode(self, http: HttpRequest, api: Api) -> Request | Reply:
        """For a call. The request's `serialise` makes the `Reply`, unless the protocol can answer
        without the predictor. Raises HTTPError.
        """

    def answer(self, http: HttpRequest, api: Api) -> Reply:
        """For any other route. It may wait. Raises HTTPError."""

    def encode_error(self, error: HTTPError, head: Head, api: Api) -> Reply: ...


@cache
def translator(name: str) -> Translator:
    """Imported on first use, as some need protobuf."""
    return cast(Translator, import_module(f"cortex.serve.protocols.{name}"))


def request_for(
    http: HttpRequest,
    spec: ApiSpec,
    body: Body,
    serialise: Callable[[Any], Any],
    model: str | None = None,
    version: str | None = None,
    served: Served | None = None,
    *,
    operation: str = PREDICT,
    serialise_chunk: Callable[[Any], Any] | None = None,
    wants_tensors: bool = True,
) -> Request:
    head, query, debug = http.head, NO_VALUES, False
    assert head.ticket is not None
    if http.query_string:
        query = parse_fields(http.query_string)
        debug = spec.debug and query.get("debug", "").lower() == "true"
    timings = Timings(monotonic() - http.taken, http.taken - (head.received or head.arrived))
    return Request(
        *(body, head.id, operation, model, version, http.headers, query, head.deadline, debug),
        *(serialise, serialise_chunk, timings, head.ticket, None, wants_tensors, served),
    )


def encode(result: Result) -> Reply:
    reply: Reply = result.value
    if reply.rest is not None:  # a stream that fails at once can still get an error's status
        reply.body = next(reply.rest, b"")
    if result.version is not None and result.version.isascii() and result.version.isprintable():
        reply.headers.append(("X-Model-Version", result.version))
    return reply


def inflated(http: HttpRequest, spec: ApiSpec) -> bytes:
    if encoding := http.headers.get("content-encoding"):
        return counted(http, inflate(http.data, encoding, spec.limits.max_body_size))
    return http.data


def counted(http: HttpRequest, data: bytes) -> bytes:
    """Count an inflated body against `limits.max_queued_bytes`, and return it."""
    if len(data) > len(http.data) and http.head.ticket:
        http.head.ticket.resize(len(data))
    return data


def bounded_json(data: bytes, spec: ApiSpec) -> bytes:
    check_json(data, spec.limits)
    return data
