"""Translates Open Inference (V2) over REST, with its binary tensor and generate extensions."""

import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from werkzeug.http import parse_accept_header

from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import bounded_json, inflated
from cortex.core.context import PREDICT, PREDICT_STREAM, Native, Served, Streamed
from cortex.core.http import (
    EVENT_STREAM,
    JSON,
    STREAM_HEADERS,
    HttpRequest,
    Reply,
    Route,
    error_reply,
    new_uuid,
    sendable,
    set_call,
    text_stream_reply,
)
from cortex.core.open_inference import (
    STRINGS,
    InferBody,
    InferInput,
    InferReply,
    InferRequest,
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
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.wording import quote
from cortex.version import __version__

JSON_LENGTH = "Inference-Header-Content-Length"  # raw tensors follow that many bytes of JSON

_EXTENSIONS = ("binary_tensor_data", "model_repository")
_RAW_SIZE = "binary_data_size"
_TEXT_INPUT, _TEXT_OUTPUT = "text_input", "text_output"
_MAX_ID = 1024
_LONG_BYTES = 4096  # from this size on, JSON's numbers are parsed straight into arrays
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_MIN_COMPRESSED_BYTES = 500


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call for `infer`, `generate` or one of their streams."""
    route, spec, headers = http.route, api.spec, http.headers
    assert route.model is not None
    predictor = api.predictor(route.model, route.version)
    data, json_length = inflated(http, spec), headers.get("inference-header-content-length")
    may_be_text = json_length is None and http.path.endswith(("/generate", "/generate_stream"))
    text_request = _read_generate(bounded_json(data, spec)) if may_be_text else None
    is_text = text_request is not None
    request = text_request or read_request(data, json_length, spec)
    replies, is_binary = ReplyBuilder(route.model, request, predictor), _binary_outputs(request)
    body_class = _GenerateBody if is_text else InferBody
    body = body_class(request, spec.limits.max_tensor_elements, predictor.declared)
    if route.action == "stream":
        event = partial(_event, replies, is_text)
        to_stream = partial(_event_stream, event)
        set_call(http, spec, body, to_stream, route.model, route.version, replies.served)
        http.operation, http.serialise_chunk = stream_operation(predictor), event
        return
    codings = headers.get("accept-encoding") if spec.protocols.compresses else None

    def serialise(value: Any) -> Reply:
        result = replies.build(value)
        parts = [_write_generated(result)] if is_text else write_reply(result, is_binary)
        reply = Reply(200, b"".join(parts), JSON, sendable(result.headers))
        if len(parts) > 1:
            reply.content_type = "application/octet-stream"
            reply.headers.append((JSON_LENGTH, str(len(parts[0]))))
        return _compress(reply, codings) if codings else reply

    set_call(http, spec, body, serialise, route.model, route.version, replies.served)


def answer(http: HttpRequest, api: Api) -> Reply:
    """Answer a request for metadata, readiness or the index, or load or unload a model."""
    route, name = http.route, http.route.model or ""
    if route.kind == "admin":
        api.admin.switch(name, route.action == "load")
        return Reply(200, b"")
    if route.action == "ready":
        ready = is_model_ready(api, name, route.version)
        return Reply(200 if ready else 400, write_json({"name": name, "ready": ready}))
    if route.action == "metadata":
        return Reply(200, write_json(model_metadata(api.repository.describe(name, route.version))))
    if route.action == "server":
        return Reply(200, write_json(server_metadata(api)))
    data = bounded_json(inflated(http, api.spec), api.spec)
    given = read_json(data) if data.strip() else {}
    if not isinstance(given, dict) or given.get("ready") not in (None, True, False):
        raise InputError('expected no body, or {"ready": true}')
    return Reply(200, write_json(repository_index(api.visible_to(http), bool(given.get("ready")))))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the reply for an error."""
    return error_reply(reword_error(error, http.route))


class ReplyBuilder:
    """Builds the replies to one inference request. It gives the request an id if it has none."""

    __slots__ = ("_model", "_outputs", "_request", "served")

    def __init__(self, model: str, request: InferRequest, predictor: Predictor) -> None:
        if not request.id:
            request.id = new_uuid()
        elif len(request.id) > _MAX_ID:
            raise InputError(f"the id is over {_MAX_ID:,} characters")
        self._model, self._request, self._outputs = model, request, predictor.declared.outputs
        self.served = Served()

    def build(self, value: Any) -> InferReply:
        """Return the reply for a predictor's result, or for one chunk of its stream."""
        assert self._request.id is not None
        if type(value) is Native:
            reply: InferReply = value.message
            reply.id = self._request.id
            return reply
        tensors = to_tensors(value, self._outputs)
        if wanted := self._request.outputs:
            tensors = select_outputs(tensors, [each.name for each in wanted])
        outputs = list(map(output_of, tensors))
        return InferReply(self._model, self.served.version, self._request.id, outputs)


def stream_operation(predictor: Predictor) -> str:
    """Return the operation that answers a stream's route."""
    return PREDICT_STREAM if PREDICT_STREAM in predictor.handlers else PREDICT


def server_metadata(api: Api) -> dict[str, Any]:
    """Return the server's name, version and extensions."""
    given = api.spec.protocols
    return {
        "name": given.server_name,
        "version": given.server_version or __version__,
        "extensions": list(dict.fromkeys([*_EXTENSIONS, *given.extensions])),
    }


def is_model_ready(api: Api, name: str, version: str | None) -> bool:
    """Tell whether a model serves. Raise UnknownModel if it is not in the index at all."""
    try:
        api.repository.resolve(name, version)
    except UnknownModel:
        if not any(version in (None, each.version) for each in api.repository.entries(name)):
            raise
        return False
    return api.ready


def repository_index(apis: Sequence[Api], only_ready: bool) -> list[dict[str, str]]:
    """Return the state of each version of each model."""
    return [
        {"name": x.name}
        | ({} if x.version is None else {"version": x.version})
        | {"state": x.state.upper(), "reason": x.reason}
        for api in apis
        for x in api.repository.entries()
        if x.state == "ready" or not only_ready
    ]


def reword_error(error: HTTPError, route: Route) -> HTTPError:
    """Reword an unknown model as other V2 servers do, since callers match the text."""
    if not isinstance(error, UnknownModel) or route.model is None:
        return error
    model = f"Model {route.model[:200]}"
    model += f" with version {route.version[:200]}" if route.version else ""
    if isinstance(error, ModelNotReady):
        return InputError(f"{model} is not ready yet.")
    return UnknownModel(f"{model} not found")


class _UnparsedInput(InferInput):
    """Keeps an input's data as JSON text, which is later parsed straight into an array."""

    data: Raw = Raw()


class _UnparsedRequest(InferRequest):
    """Holds a long request, whose inputs keep their data as JSON text."""

    inputs: list[_UnparsedInput]  # type: ignore[assignment]


_decode_short = msgspec.json.Decoder(InferRequest).decode
_decode_long = msgspec.json.Decoder(_UnparsedRequest).decode


def read_request(data: bytes, json_length: str | None, spec: ApiSpec) -> InferRequest:
    """Return the request in a body: JSON, then any raw tensors. Raises HTTPError."""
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
        if each.parameters and (size := each.parameters.pop(_RAW_SIZE, None)) is not None:
            if type(size) is not int or not 0 <= size <= len(tensors):
                problem = f"{_RAW_SIZE} is {quote(size)}, and {len(tensors)} bytes are left for it"
                raise InputError(f"input {quote(each.name)}: {problem}; see {JSON_LENGTH}")
            if each.data is not None:
                raise InputError(f'input {quote(each.name)}: give "data" or {_RAW_SIZE}, not both')
            each.data, tensors = tensors[:size], tensors[size:]
        elif each.data is None:
            raise InputError(f'input {quote(each.name)}: it has no "data"')
    if left := len(tensors):
        raise InputError(f"the body has {left} bytes that no input's {_RAW_SIZE} accounts for")
    return request


def _read_json(data: bytes) -> InferRequest:
    if not data:
        raise MalformedJson('the body is empty; send JSON with "inputs"')
    try:
        if len(data) < _LONG_BYTES:
            return _decode_short(data)
        request: InferRequest = _decode_long(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        # The slower reader accepts NaN, a byte order mark and 2.0 as a size, and has better errors.
        try:
            return msgspec.convert(read_json(data), InferRequest, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`", '"').replace("$.", "").lower()
            raise InputError(f"this is not an inference request: {problem}") from None
    for each in request.inputs:
        if not len(each.data) or each.data == Raw(b"null"):
            each.data = None
    return request


def _binary_outputs(request: InferRequest) -> Callable[[str], bool] | None:
    """Return a test of whether an output is wanted in the raw form, or None if none can be."""
    if not request.parameters and not request.outputs:
        return None
    default = _pop_flag(request.parameters, "binary_data_output", False)
    flags = {x.name: _pop_flag(x.parameters, "binary_data", default) for x in request.outputs or ()}
    return lambda name: flags.get(name, default)


def _pop_flag(parameters: Parameters | None, key: str, default: bool) -> bool:
    value = parameters.pop(key, None) if parameters else None
    if value is not None and type(value) is not bool:
        raise InputError(f"the parameter {key} is true or false, not {quote(value)}")
    return default if value is None else value


def write_reply(
    reply: InferReply, is_binary: Callable[[str], bool] | None
) -> list[bytes | memoryview]:
    """Return a reply's JSON, followed by each raw tensor."""
    outputs, raw = [], []
    for each in reply.outputs:
        entry: dict[str, Any] = {"name": each.name, "shape": each.shape, "datatype": each.datatype}
        if is_binary and is_binary(each.name):
            raw.append(each.raw())
            entry["parameters"] = (each.parameters or {}) | {_RAW_SIZE: len(raw[-1])}
        else:
            if each.parameters is not None:
                entry["parameters"] = each.parameters
            if type(data := each.data) is np.ndarray:
                # NaN is written as null. An infinity is not, as it would be read back as NaN.
                data, is_text = data.ravel(), data.dtype == object
                data = _as_text(each.name, data) if is_text else exact_numbers(data, b"null")
            entry["data"] = data
        outputs.append(entry)
    body: dict[str, Any] = {"model_name": reply.model_name}
    if reply.model_version is not None:
        body["model_version"] = reply.model_version
    body["id"] = reply.id
    if reply.parameters is not None:
        body["parameters"] = reply.parameters
    body["outputs"] = outputs
    return [write_json(body), *raw]


def _as_text(output: str, cells: Array) -> Array:
    try:
        return to_array(cells, TEXT)
    except ConversionError:
        raise NotAcceptable(
            f"the output {quote(output)} is not UTF-8, which JSON cannot carry; "
            "ask for it with the parameter binary_data"
        ) from None


def _event(replies: ReplyBuilder, is_text: bool, value: Any) -> bytes:
    reply = replies.build(value)
    if reply.headers:  # an event has no other place for them
        reply.parameters = (reply.parameters or {}) | {"headers": reply.headers}
    return b"data: %s\n\n" % (_write_generated(reply) if is_text else write_reply(reply, None)[0])


def _event_stream(event: Callable[[Any], bytes], value: Any) -> Reply:
    """Return a stream of server-sent events. A result that is not a stream becomes one event."""
    if type(value) is Streamed:
        return text_stream_reply(EVENT_STREAM, value.chunks)
    return Reply(200, event(value), EVENT_STREAM, list(STREAM_HEADERS))


def _compress(reply: Reply, accepted: str) -> Reply:
    coding, is_chosen = _best_coding(accepted[:200])
    is_long_json = reply.content_type == JSON and len(reply.body) >= _MIN_COMPRESSED_BYTES
    if coding and (is_chosen or is_long_json):
        reply.body = zlib.compress(reply.body, 1, wbits=_WINDOW_BITS[coding])
        reply.headers += [("Content-Encoding", coding), ("Vary", "Accept-Encoding")]
    return reply


@lru_cache(maxsize=64)
def _best_coding(accepted: str) -> tuple[str | None, bool]:
    """Return the best coding in an Accept-Encoding, and whether the caller chose it on purpose.

    Most HTTP libraries send a plain list of codings by default, which shows no preference.
    """
    best = parse_accept_header(accepted.lower()).best_match(_WINDOW_BITS)
    return best, not re.search(r"[,*]", accepted) or "q=" in accepted


def _read_generate(data: bytes) -> InferRequest | None:
    """Return the request in a `{"text_input": ...}` body, or None if the body has another form."""
    given = read_json(data) if _TEXT_INPUT.encode() in data else None
    if not isinstance(given, dict) or _TEXT_INPUT not in given or "inputs" in given:
        return None
    text, id, parameters = (given.pop(key, None) for key in (_TEXT_INPUT, "id", "parameters"))
    if not isinstance(text, str):
        raise InputError(f"{_TEXT_INPUT}: expected text, got {quote(text)}")
    if not isinstance(id, str | None):
        raise InputError(f"id: expected text, got {quote(id)}")
    if not isinstance(parameters, dict | None):
        raise InputError(f"parameters: expected an object, got {quote(parameters)}")
    if repeated := given.keys() & (parameters or {}).keys():
        raise InputError(f"the parameter {quote(repeated.pop())} is given twice")
    text_input = InferInput(_TEXT_INPUT, STRINGS.name, [1], [text])
    return InferRequest([text_input], id, given | (parameters or {}) or None)


class _GenerateBody(InferBody):
    """Gives a model the text, and as further tensors the parameters that it has inputs for."""

    __slots__ = ()

    def tensors(self, reader: TensorReader) -> RequestTensors:
        parameters, declared = dict(self.request.parameters or {}), reader.inputs
        values: dict[str, Any] = {}
        if declared:
            for each in declared:
                if parameters.get(each.name) is not None:
                    values[each.name] = parameters.pop(each.name)
        else:
            for name, value in parameters.items():
                with suppress(ConversionError):  # the value has no tensor form
                    values[name] = inferred_array(value)
        texts = [x.name for x in declared if x.type.name == "string" and x.name not in values]
        values[texts[0] if len(texts) == 1 else _TEXT_INPUT] = self.request.inputs[0].data[0]
        return RequestTensors(values, _generate_tensor, parameters=parameters)


def _generate_tensor(value: Any, kind: TensorType | None, fill: object) -> Array:
    """Make a single value a tensor of one element, unless the model declares a scalar."""
    array = inferred_array(value) if kind is None else to_array(value, kind.dtype, fill)
    return array if kind and kind.shape == () else np.atleast_1d(array)


def _write_generated(reply: InferReply) -> bytes:
    """Return the JSON of a `generate` reply. If just one output is text, it is `text_output`."""
    body = {
        "id": reply.id,
        "model_name": reply.model_name,
        "model_version": reply.model_version or "",
    }
    texts = [each.name for each in reply.outputs if each.datatype == STRINGS.name]
    outputs = {}
    for each in reply.outputs:
        flat = _as_text(each.name, each.array()) if each.name in texts else each.array()
        is_renamed = texts == [each.name] and all(x.name != _TEXT_OUTPUT for x in reply.outputs)
        outputs[_TEXT_OUTPUT if is_renamed else each.name] = flat[0] if len(flat) == 1 else flat
    return write_json(body | outputs)
