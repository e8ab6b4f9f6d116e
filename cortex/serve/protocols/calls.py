"""What every protocol does alike on the way to `Api.submit`."""

from collections.abc import Callable
from typing import Any, Protocol

from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.lib.call import PREDICT, Body, Served
from cortex.lib.errors import HTTPError
from cortex.lib.tensor.inputs import check_json
from cortex.serve.protocols.http import inflate, parse_fields
from cortex.serve.request import HttpRequest, Reply


class Translator(Protocol):
    """A module that a `Route` names. It has those of these that its routes need."""

    def decode(self, http: HttpRequest, api: Api) -> Reply | None:
        """Ready a call for `Api.submit` with `set_call`, or answer it without the predictor.

        Raises HTTPError.
        """

    def answer(self, http: HttpRequest, api: Api) -> Reply:
        """Answer any other route. It may wait. Raises HTTPError."""

    def encode_error(self, error: HTTPError, http: HttpRequest, api: Api) -> Reply:
        """Return the reply for an error."""


def set_call(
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
) -> None:
    """Fill in what a request asks of the predictor, and how its result becomes a reply."""
    http.body, http.operation, http.model, http.version = body, operation, model, version
    http.serialise, http.serialise_chunk = serialise, serialise_chunk
    http.served, http.wants_tensors = served, wants_tensors
    if http.query_string:
        http.query = parse_fields(http.query_string)
        http.debug = spec.debug and http.query.get("debug", "").lower() == "true"
        http.shows_timings = http.debug


def inflated(http: HttpRequest, spec: ApiSpec) -> bytes:
    if encoding := http.headers.get("content-encoding"):
        return counted(http, inflate(http.data, encoding, spec.limits.max_body_size))
    return http.data


def counted(http: HttpRequest, data: bytes) -> bytes:
    """Count an inflated body against `limits.max_queued_bytes`, and return it."""
    if len(data) > len(http.data) and http.resize:
        http.resize(http, len(data))
    return data


def bounded_json(data: bytes, spec: ApiSpec) -> bytes:
    check_json(data, spec.limits)
    return data
