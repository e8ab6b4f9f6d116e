"""A generator's chunks as server-sent events or JSON lines."""

from collections.abc import Callable, Generator
from functools import lru_cache, partial

from werkzeug.datastructures import MIMEAccept
from werkzeug.http import parse_accept_header

from cortex.core.api import Api
from cortex.core.bodies import NPY, HttpBody, counted
from cortex.core.context import RawResponse, Streamed
from cortex.core.http import (
    HOP_BY_HOP,
    JSON,
    HttpRequest,
    Reply,
    error_body,
    error_headers,
    error_reply,
    set_call,
)
from cortex.lib.errors import HTTPError, InputError, PredictorError, ServerFault
from cortex.lib.tensor.binary import write_npy
from cortex.lib.tensor.json_codec import MalformedJson, write_json
from cortex.lib.wording import redact

_EVENTS = "text/event-stream"
_TYPES = ["application/x-ndjson", "application/jsonl", _EVENTS]
# The second keeps nginx from holding chunks back.
_HEADERS = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))


@lru_cache(maxsize=64)
def _media_type(accept: str) -> str:
    return parse_accept_header(accept, MIMEAccept).best_match(_TYPES, _TYPES[0])


def write_chunk(accept: str, value: object) -> bytes:
    """JSON has no line break in it, so no value can end its event or forge another."""
    return (b"data: %s\n\n" if _media_type(accept) == _EVENTS else b"%s\n") % write_json(value)


def stream_reply(accept: str, chunks: Generator[bytes]) -> Reply:
    kind = _media_type(accept)
    label = f"{kind}; charset=utf-8" if kind == _EVENTS else kind
    return Reply(200, b"", label, list(_HEADERS), _with_failure(kind, chunks))


def _with_failure(kind: str, chunks: Generator[bytes]) -> Generator[bytes]:
    try:
        yield from chunks
    except HTTPError as error:
        layout = b"event: error\ndata: %s\n\n" if kind == _EVENTS else b"%s\n"
        yield layout % error_reply(error).body
        raise


# Translates `/predict` requests, results and errors.

_Writer = Callable[[object], object]

_UTF8_TEXT = "text/plain; charset=utf-8"
_MAX_MESSAGE = 2000
_STATES = {"ready": "serving", "loading": "loading", "unavailable": "unavailable"}


def decode(http: HttpRequest, api: Api) -> None:
    spec, headers = api.spec, http.headers
    serialise, chunk = _writers(
        spec.http.str_is_text, spec.http.sorted_json, headers.get("accept", "")
    )
    body = HttpBody(http.data, headers, spec)
    counted(http, body.raw)
    set_call(http, spec, body, serialise, serialise_chunk=chunk, wants_tensors=False)
    if http.query_string and spec.http.query_chooses_model:
        http.model, http.version = http.query.get("model"), http.query.get("version")


@lru_cache(maxsize=64)
def _writers(str_is_text: bool, sort: bool, accept: str) -> tuple[_Writer, _Writer]:
    """Of a result, and of a stream's chunk."""
    as_npy = _prefers_npy(accept)

    def serialise(value: object) -> Reply:
        if type(value) is RawResponse:
            return _as_given(value)
        if type(value) is Streamed:
            return stream_reply(accept, value.chunks)
        if as_npy:
            return Reply(200, write_npy(value), NPY)
        if type(value) is not dict:
            if isinstance(value, bytes):
                return Reply(200, value, "application/octet-stream")
            if str_is_text and isinstance(value, str):
                return _text(200, value)
        return Reply(200, write_json(value, sort=sort))

    return serialise, partial(write_chunk, accept)


def _as_given(response: RawResponse) -> Reply:
    """A stream keeps the length that it declares. Any other is counted afresh."""
    headers = [header for header in response.headers if header[0] not in HOP_BY_HOP]
    body = b"" if response.status in (204, 304) else response.body
    if isinstance(body, bytes):
        return Reply(response.status, body, None, [x for x in headers if x[0] != "content-length"])
    headers = [(k, v) for k, v in headers if k != "content-length" or v.isdecimal()]
    return Reply(response.status, b"", None, headers, body)


def _text(status: int, text: str) -> Reply:
    return Reply(status, text.encode(errors="replace"), _UTF8_TEXT)


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    options = api.spec.http
    if isinstance(error, PredictorError) and options.failure:
        status, template = options.failure
        message = redact(str(error.cause)[:_MAX_MESSAGE])
        return _text(status, template.format(place=error.place, message=message))
    if isinstance(error, ServerFault) and options.fault_text:
        return _text(500, options.fault_text)
    if isinstance(error, MalformedJson):
        if options.malformed_json_text:
            return _text(error.status, options.malformed_json_text)
    elif isinstance(error, InputError) and options.bad_body_is_text:
        return _text(error.status, error.message)
    body = error_body(error)
    cause = error.cause if isinstance(error, PredictorError) else error
    if isinstance(cause, InputError) and (example := api.predictor().example()) is not None:
        body["example"] = example
    return Reply(error.status, write_json(body), JSON, error_headers(error))


def _prefers_npy(accept: str) -> bool:
    if NPY not in accept.lower():
        return False
    return parse_accept_header(accept, MIMEAccept).best_match([NPY, JSON]) == NPY
