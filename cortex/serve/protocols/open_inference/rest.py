"""Translates the REST routes."""

import re
import zlib
from collections.abc import Callable, Generator
from functools import lru_cache, partial
from typing import Any

from werkzeug.http import parse_accept_header

from cortex.core.api import Api
from cortex.lib.call import Streamed
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.json_codec import read_json, write_json
from cortex.lib.wire.open_inference import InferBody
from cortex.serve.protocols.calls import bounded_json, inflated, set_call
from cortex.serve.protocols.http import error_reply, sendable
from cortex.serve.protocols.open_inference.bodies import (
    JSON_LENGTH,
    binary_outputs,
    read_request,
    write_reply,
)
from cortex.serve.protocols.open_inference.generate import (
    GenerateBody,
    read_generate,
    write_generated,
)
from cortex.serve.protocols.open_inference.plane import (
    Asked,
    begin,
    index,
    is_ready,
    server_metadata,
    stream_operation,
    worded,
)
from cortex.serve.request import JSON, HttpRequest, Reply

_GENERATE = ("/generate", "/generate_stream")
_EVENTS = "text/event-stream; charset=utf-8"
_UNBUFFERED = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))
_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_WORTH_COMPRESSING = 500


def decode(http: HttpRequest, api: Api) -> None:
    route, spec, headers = http.route, api.spec, http.headers
    assert route.model is not None
    predictor = api.predictor(route.model, route.version)
    data, json_length = inflated(http, spec), headers.get("inference-header-content-length")
    may_be_text = json_length is None and http.path.endswith(_GENERATE)
    text = read_generate(bounded_json(data, spec)) if may_be_text else None
    given = text or read_request(data, json_length, spec)
    asked, is_binary = begin(route.model, given, predictor), binary_outputs(given)
    kind = GenerateBody if text else InferBody
    body = kind(given, spec.limits.max_tensor_elements, predictor.declared)
    chosen = route.model, route.version, asked.served
    if route.action == "stream":
        event = partial(_event, asked, text is not None)
        set_call(
            *(http, spec, body, partial(_events, event), *chosen),
            operation=stream_operation(predictor),
            serialise_chunk=event,
        )
        return
    codings = headers.get("accept-encoding") if spec.protocols.compresses else None

    def serialise(value: Any) -> Reply:
        inferred = asked.reply(value)
        parts = [write_generated(inferred)] if text else write_reply(inferred, is_binary)
        reply = Reply(200, b"".join(parts), JSON, sendable(inferred.headers))
        if len(parts) > 1:
            reply.content_type = "application/octet-stream"
            reply.headers.append((JSON_LENGTH, str(len(parts[0]))))
        return _compressed(reply, codings) if codings else reply

    set_call(http, spec, body, serialise, *chosen)


def answer(http: HttpRequest, api: Api) -> Reply:
    route, name = http.route, http.route.model or ""
    if route.kind == "admin":
        api.admin.switch(name, route.action == "load")
        return Reply(200, b"")
    if route.action == "ready":
        ready = is_ready(api, name, route.version)
        return Reply(200 if ready else 400, write_json({"name": name, "ready": ready}))
    if route.action == "metadata":
        return Reply(200, write_json(api.directory.describe(name, route.version).metadata()))
    if route.action == "server":
        return Reply(200, write_json(server_metadata(api)))
    data = bounded_json(inflated(http, api.spec), api.spec)
    given = read_json(data) if data.strip() else {}
    if not isinstance(given, dict) or given.get("ready") not in (None, True, False):
        raise InputError('expected no body, or {"ready": true}')
    return Reply(200, write_json(index(api, bool(given.get("ready")))))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return error_reply(worded(error, http.route))


def _event(asked: Asked, is_text: bool, value: Any) -> bytes:
    reply = asked.reply(value)
    if reply.headers:  # an event has no other place for them
        reply.parameters = (reply.parameters or {}) | {"headers": reply.headers}
    return b"data: %s\n\n" % (write_generated(reply) if is_text else write_reply(reply, None)[0])


def _events(event: Callable[[Any], bytes], value: Any) -> Reply:
    if type(value) is Streamed:
        return Reply(200, b"", _EVENTS, list(_UNBUFFERED), _with_failure(value.chunks))
    return Reply(200, event(value), _EVENTS, list(_UNBUFFERED))


def _with_failure(chunks: Generator[bytes]) -> Generator[bytes]:
    try:
        yield from chunks
    except HTTPError as error:
        yield b"event: error\ndata: %s\n\n" % error_reply(error).body
        raise


def _compressed(reply: Reply, accepted: str) -> Reply:
    """Most libraries list several codings unasked. Their callers get it only where it pays."""
    coding, is_insisted = _coding(accepted[:200])
    pays = reply.content_type == JSON and len(reply.body) >= _WORTH_COMPRESSING
    if coding and (is_insisted or pays):
        compressor = zlib.compressobj(1, wbits=_WINDOWS[coding])
        reply.body = compressor.compress(reply.body) + compressor.flush()
        reply.headers += [("Content-Encoding", coding), ("Vary", "Accept-Encoding")]
    return reply


@lru_cache(maxsize=64)
def _coding(accepted: str) -> tuple[str | None, bool]:
    best = parse_accept_header(accepted.lower()).best_match(_WINDOWS)
    return best, not re.search(r"[,*]", accepted) or "q=" in accepted
