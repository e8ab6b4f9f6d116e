"""Open Inference (V2), over REST and gRPC."""

import re
import zlib
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct
from werkzeug.http import parse_accept_header

import cortex
from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import bounded_json, inflated
from cortex.core.context import PREDICT, PREDICT_STREAM, Native, Served, Streamed
from cortex.core.http import (
    JSON,
    HttpRequest,
    Reply,
    Route,
    error_reply,
    new_uuid,
    sendable,
    set_call,
)
from cortex.core.open_inference import (
    STRINGS,
    InferBody,
    InferReply,
    InferRequest,
    Input,
    Output,
    Parameters,
    model_metadata,
    output_of,
)
from cortex.core.predictor.base import Predictor
from cortex.lib.errors import HTTPError, InputError, ModelNotReady, NotAcceptable, UnknownModel
from cortex.lib.tensor.arrays import TEXT, ConversionError, inferred_array, to_array
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import (
    MalformedJson,
    TensorReader,
    exact_numbers,
    read_json,
    write_json,
)
from cortex.lib.tensor.results import select_outputs, to_tensors
from cortex.lib.tensor.signature import Array, Field, TensorType
from cortex.lib.wording import quote

# What REST and gRPC both say: metadata, the index, errors, and a result as a reply.

_EXTENSIONS = ("binary_tensor_data", "model_repository")
_MAX_ID = 1024


class Asked(Struct):
    """One inference, for as long as its reply has to be written."""

    model: str
    request: InferRequest
    outputs: tuple[Field, ...]  # that the predictor declares
    served: Served

    def reply(self, value: Any) -> InferReply:
        assert self.request.id is not None
        if type(value) is Native:
            reply: InferReply = value.message
            reply.id = self.request.id
            return reply
        tensors = to_tensors(value, self.outputs)
        if wanted := self.request.outputs:
            tensors = select_outputs(tensors, [each.name for each in wanted])
        outputs = list(map(output_of, tensors))
        return InferReply(self.model, self.served.version, self.request.id, outputs)


def begin(model: str, request: InferRequest, predictor: Predictor) -> Asked:
    if not request.id:
        request.id = new_uuid()
    elif len(request.id) > _MAX_ID:
        raise InputError(f"the id is over {_MAX_ID:,} characters")
    return Asked(model, request, predictor.declared.outputs, Served())


def stream_operation(predictor: Predictor) -> str:
    return PREDICT_STREAM if PREDICT_STREAM in predictor.handlers else PREDICT


def server_metadata(api: Api) -> dict[str, Any]:
    given = api.spec.protocols
    return {
        "name": given.server_name,
        "version": given.server_version or cortex.__version__,
        "extensions": list(dict.fromkeys([*_EXTENSIONS, *given.extensions])),
    }


def is_ready(api: Api, name: str, version: str | None) -> bool:
    """Raises UnknownModel."""
    try:
        api.repository.resolve(name, version)
    except UnknownModel:
        if not any(version in (None, each.version) for each in api.repository.entries(name)):
            raise
        return False
    return api.ready


def index(api: Api, only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": x.name}
        | ({} if x.version is None else {"version": x.version})
        | {"state": x.state.upper(), "reason": x.reason}
        for x in api.repository.entries()
        if x.state == "ready" or not only_ready
    ]


def worded(error: HTTPError, route: Route) -> HTTPError:
    """As MLServer has it, since callers match the text."""
    if not isinstance(error, UnknownModel) or route.model is None:
        return error
    model = f"Model {route.model[:200]}"
    model += f" with version {route.version[:200]}" if route.version else ""
    if isinstance(error, ModelNotReady):
        return InputError(f"{model} is not ready yet.")
    return UnknownModel(f"{model} not found")


# An inference's REST bodies: JSON, with raw tensors after it under the binary extension.

JSON_LENGTH = "Inference-Header-Content-Length"
_SIZE = "binary_data_size"
_LONG_BYTES = 4096  # from here on, numbers are not made into Python's first


class _LongInput(Input):
    data: Raw = Raw()


class _LongRequest(InferRequest):
    inputs: list[_LongInput]  # type: ignore[assignment]


_read_short = msgspec.json.Decoder(InferRequest).decode
_read_long = msgspec.json.Decoder(_LongRequest).decode


def read_request(data: bytes, json_length: str | None, spec: ApiSpec) -> InferRequest:
    if json_length is None:
        request, tensors = _read_json(bounded_json(data, spec)), memoryview(b"")
    else:
        text = json_length.strip()
        if not (text.isascii() and text.isdecimal() and len(text) < 20) or int(text) > len(data):
            problem = f"expected a number up to the body's {len(data)} bytes"
            raise InputError(f"{JSON_LENGTH}: {problem}, got {quote(json_length)}")
        request = _read_json(bounded_json(data[: int(text)], spec))
        tensors = memoryview(data)[int(text) :]
    for each in request.inputs:
        if each.parameters and (size := each.parameters.pop(_SIZE, None)) is not None:
            if type(size) is not int or not 0 <= size <= len(tensors):
                problem = f"{_SIZE} is {quote(size)}, and {len(tensors)} bytes are left for it"
                raise InputError(f"input {quote(each.name)}: {problem}; see {JSON_LENGTH}")
            if each.data is not None:
                raise InputError(f'input {quote(each.name)}: give "data" or {_SIZE}, not both')
            each.data, tensors = tensors[:size], tensors[size:]
        elif each.data is None:
            raise InputError(f'input {quote(each.name)}: it has no "data"')
    if len(tensors):
        raise InputError(f"the body has {len(tensors)} bytes that no input's {_SIZE} accounts for")
    return request


def write_reply(
    reply: InferReply, is_binary: Callable[[str], bool] | None
) -> list[bytes | memoryview]:
    """The JSON, and each raw tensor."""
    outputs, raw = [], []
    for each in reply.outputs:
        entry: dict[str, Any] = {"name": each.name, "shape": each.shape, "datatype": each.datatype}
        if is_binary and is_binary(each.name):
            raw.append(each.raw())
            entry["parameters"] = (each.parameters or {}) | {_SIZE: len(raw[-1])}
        else:
            if each.parameters is not None:
                entry["parameters"] = each.parameters
            entry["data"] = _json_data(each) if type(each.data) is np.ndarray else each.data
        outputs.append(entry)
    body: dict[str, Any] = {"model_name": reply.model_name}
    if reply.model_version is not None:
        body["model_version"] = reply.model_version
    body["id"] = reply.id
    if reply.parameters is not None:
        body["parameters"] = reply.parameters
    body["outputs"] = outputs
    return [write_json(body), *raw]


def binary_outputs(request: InferRequest) -> Callable[[str], bool] | None:
    """Which are to be raw, if any may be."""
    if not request.parameters and not request.outputs:
        return None
    default = _flag(request.parameters, "binary_data_output", False)
    chosen = {x.name: _flag(x.parameters, "binary_data", default) for x in request.outputs or ()}
    return lambda name: chosen.get(name, default)


def _flag(parameters: Parameters | None, key: str, default: bool) -> bool:
    value = parameters.pop(key, None) if parameters else None
    if value is not None and type(value) is not bool:
        raise InputError(f"the parameter {key} is true or false, not {quote(value)}")
    return default if value is None else value


def _read_json(data: bytes) -> InferRequest:
    if not data:
        raise MalformedJson('the body is empty; send JSON with "inputs"')
    try:
        if len(data) < _LONG_BYTES:
            return _read_short(data)
        request = _read_long(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        try:  # it may have NaN, a byte order mark or 2.0 for a size, and if not, this says where
            return msgspec.convert(read_json(data), InferRequest, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`", '"').replace("$.", "").lower()
            raise InputError(f"this is not an inference request: {problem}") from None
    for each in request.inputs:
        each.data = each.data if len(each.data) and each.data != Raw(b"null") else None  # type: ignore[assignment]
    return request


def _json_data(output: Output) -> object:
    """NaN is null, as in MLServer. An infinity must not be, or it would be read back as NaN."""
    flat = output.data.ravel()
    if flat.dtype != object:
        return exact_numbers(flat, b"null")
    try:
        return to_array(flat, TEXT)
    except ConversionError:
        raise not_text_error(output.name) from None


def not_text_error(output: str) -> NotAcceptable:
    """Return the error for an output of bytes that cannot be written as JSON."""
    return NotAcceptable(
        f"the output {quote(output)} is not UTF-8, which JSON cannot carry; "
        "ask for it with the parameter binary_data"
    )


# The generate extension's own bodies, in which tensors are plain members of a JSON object.

TEXT_INPUT, TEXT_OUTPUT = "text_input", "text_output"


class GenerateBody(InferBody):
    """Gives a model the text, and as further tensors the parameters that it has inputs for."""

    __slots__ = ()

    def tensors(self, reader: TensorReader) -> RequestTensors:
        parameters, declared = dict(self.request.parameters or {}), reader.inputs
        values: dict[str, Any] = {}
        for name in (x.name for x in declared if parameters.get(x.name) is not None):
            values[name] = parameters.pop(name)
        for name, value in () if declared else parameters.items():
            with suppress(ConversionError):  # it has no tensor form
                values[name] = inferred_array(value)
        texts = [x.name for x in declared if x.type.name == "string" and x.name not in values]
        name = texts[0] if len(texts) == 1 else TEXT_INPUT
        values[name] = self.request.inputs[0].data[0]
        return RequestTensors(values, _read, parameters=parameters)


def read_generate(data: bytes) -> InferRequest | None:
    """Return the request in a `{"text_input": ...}` body, or None if the body has another form."""
    given = read_json(data) if TEXT_INPUT.encode() in data else None
    if not isinstance(given, dict) or TEXT_INPUT not in given or "inputs" in given:
        return None
    text, name, parameters = (given.pop(key, None) for key in (TEXT_INPUT, "id", "parameters"))
    if not isinstance(text, str):
        raise InputError(f"{TEXT_INPUT}: expected text, got {quote(text)}")
    if not isinstance(name, str | None):
        raise InputError(f"id: expected text, got {quote(name)}")
    if not isinstance(parameters, dict | None):
        raise InputError(f"parameters: expected an object, got {quote(parameters)}")
    for key in given.keys() & (parameters or {}).keys():
        raise InputError(f"the parameter {quote(key)} is given twice")
    text_input = Input(TEXT_INPUT, STRINGS.name, [1], [text])
    return InferRequest([text_input], name, given | (parameters or {}) or None)


def write_generated(reply: InferReply) -> bytes:
    """Write each output as a member of the reply. The only one of text is `text_output`."""
    body: dict[str, Any] = {"id": reply.id, "model_name": reply.model_name}
    body["model_version"] = reply.model_version or ""
    texts = [each.name for each in reply.outputs if each.datatype == STRINGS.name]
    outputs = {}
    for each in reply.outputs:
        try:
            flat = to_array(each.array(), TEXT) if each.name in texts else each.array()
        except ConversionError:
            raise not_text_error(each.name) from None
        is_renamed = texts == [each.name] and all(x.name != TEXT_OUTPUT for x in reply.outputs)
        outputs[TEXT_OUTPUT if is_renamed else each.name] = flat[0] if len(flat) == 1 else flat
    return write_json(body | outputs)


def _read(value: Any, kind: TensorType | None, fill: object) -> Array:
    """Make a single value a tensor of one element, unless the model declares a scalar."""
    array = inferred_array(value) if kind is None else to_array(value, kind.dtype, fill)
    return array if kind and kind.shape == () else np.atleast_1d(array)


# Translates the REST routes.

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
        return Reply(200, write_json(model_metadata(api.repository.describe(name, route.version))))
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
