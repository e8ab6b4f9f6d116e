"""Translates `POST /predict`, this server's own protocol: its requests, results and errors."""

from collections.abc import Callable
from functools import lru_cache

from werkzeug.datastructures import MIMEAccept
from werkzeug.http import parse_accept_header

from cortex.core.api import Api
from cortex.core.bodies import NPY, HttpBody, count_inflated
from cortex.core.context import RawResponse, Streamed
from cortex.core.http import (
    EVENT_STREAM,
    JSON,
    HttpRequest,
    Reply,
    error_body,
    error_headers,
    raw_reply,
    set_call,
    text_stream_reply,
)
from cortex.lib.errors import HTTPError, InputError, PredictorError, ServerFault
from cortex.lib.tensor.binary import write_npy
from cortex.lib.tensor.json_codec import MalformedJson, write_json
from cortex.lib.wording import redact

_Writer = Callable[[object], object]

_STREAM_TYPES = ["application/x-ndjson", "application/jsonl", "text/event-stream"]
_MAX_MESSAGE = 2000  # characters of an exception's text


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call of the predictor."""
    spec, headers, options = api.spec, http.headers, api.spec.http
    serialise, chunk = _writers(options.str_is_text, options.sorted_json, headers.get("accept", ""))
    body = HttpBody(http.data, headers, spec)
    count_inflated(http, body.raw)
    set_call(http, spec, body, serialise)
    http.serialise_chunk, http.wants_tensors = chunk, False
    if http.query_string and options.query_chooses_model:
        http.model, http.version = http.query.get("model"), http.query.get("version")


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the configured text, or `{"error": ...}` with an example if the input was bad."""
    options = api.spec.http
    if isinstance(error, PredictorError) and options.failure:
        status, template = options.failure
        message = redact(str(error.cause)[:_MAX_MESSAGE])
        return _text_reply(status, template.format(place=error.place, message=message))
    if isinstance(error, ServerFault) and options.fault_text:
        return _text_reply(500, options.fault_text)
    if isinstance(error, MalformedJson):
        if options.malformed_json_text:
            return _text_reply(error.status, options.malformed_json_text)
    elif isinstance(error, InputError) and options.bad_body_is_text:
        return _text_reply(error.status, error.message)
    body = error_body(error)
    cause = error.cause if isinstance(error, PredictorError) else error
    if isinstance(cause, InputError) and (example := api.predictor().example()) is not None:
        body["example"] = example
    return Reply(error.status, write_json(body), JSON, error_headers(error))


@lru_cache(maxsize=64)
def _writers(str_is_text: bool, sort: bool, accept: str) -> tuple[_Writer, _Writer]:
    """Return the functions that serialise a result and a stream's chunk, for an Accept header."""
    accepted = parse_accept_header(accept, MIMEAccept)
    as_npy = NPY in accept.lower() and accepted.best_match([NPY, JSON]) == NPY
    stream_type, layout = accepted.best_match(_STREAM_TYPES, _STREAM_TYPES[0]), b"%s\n"
    if stream_type == "text/event-stream":
        stream_type, layout = EVENT_STREAM, b"data: %s\n\n"

    def serialise(value: object) -> Reply:
        if type(value) is RawResponse:
            return raw_reply(value)
        if type(value) is Streamed:
            return text_stream_reply(stream_type, value.chunks)
        if as_npy:
            return Reply(200, write_npy(value), NPY)
        if type(value) is not dict:
            if isinstance(value, bytes):
                return Reply(200, value, "application/octet-stream")
            if str_is_text and isinstance(value, str):
                return _text_reply(200, value)
        return Reply(200, write_json(value, sort=sort))

    # Our JSON has no line break in it, so no value can end its event or forge another.
    return serialise, lambda chunk: layout % write_json(chunk)


def _text_reply(status: int, text: str) -> Reply:
    return Reply(status, text.encode(errors="replace"), "text/plain; charset=utf-8")
