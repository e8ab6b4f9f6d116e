"""Translates the gRPC services of Open Inference (V2)."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.context import PREDICT, Streamed
from cortex.core.grpc import GRPC, grpc_error_reply, grpc_method, message_reply, stream_reply
from cortex.core.http import HttpRequest, Reply, sendable, set_call
from cortex.core.open_inference import (
    DATATYPES,
    MAX_TENSORS,
    STRINGS,
    TOO_MANY_TENSORS,
    InferBody,
    InferInput,
    InferReply,
    InferRequest,
    Parameters,
    RequestedOutput,
    model_metadata,
)
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.protos.messages import message, parse
from cortex.lib.protos.wire import (
    MIN_SPLIT_BYTES,
    UnsupportedEncoding,
    encode_field,
    field_header,
    split_field,
)
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.wording import quote
from cortex.serve.protocols.open_inference import (
    ReplyBuilder,
    is_model_ready,
    repository_index,
    reword_error,
    server_metadata,
    stream_operation,
)

_STREAM = "ModelStreamInfer"
_REQUEST, _RESPONSE = (message(f"inference.ModelInfer{x}") for x in ("Request", "Response"))
# The numbers of the fields that are read or written as bytes, to avoid copies of large tensors.
_RAW_INPUTS, _RAW_OUTPUTS, _WRAPPED_REPLY = 7, 6, 2
_PACKED_FLOATS = {"FP32": 6, "FP64": 7}  # in `contents`; their packed bytes equal the raw form
_MAX_LIST = 256  # more values than this are read into an array


def _live(problem: str | None) -> Reply:
    return message_reply(message("inference.ServerLiveResponse")(live=True))


def _ready(problem: str | None) -> Reply:
    return message_reply(message("inference.ServerReadyResponse")(ready=problem is None))


_method = partial(grpc_method, __name__)
_REPOSITORY = (
    _method("RepositoryIndex", "query"),
    _method("RepositoryModelLoad", "admin"),
    _method("RepositoryModelUnload", "admin"),
)
_INFERENCE = (
    _method("ServerLive", "probe", probe=_live),
    _method("ServerReady", "probe", probe=_ready),
    *(_method(name, "query") for name in ("ModelReady", "ServerMetadata", "ModelMetadata")),
    _method("ModelInfer", "call"),
    replace(_method(_STREAM, "call"), takes="each", gives_stream=True),
    *_REPOSITORY,
)
METHODS = {f"/inference.GRPCInferenceService/{x.route.action}": x for x in _INFERENCE} | {
    f"/inference.model_repository.ModelRepositoryService/{x.route.action}": x for x in _REPOSITORY
}


def addressed_name(http: HttpRequest, spec: ApiSpec, apis: Sequence[Api]) -> str | None:
    """Return the model that a message names. Raises InputError."""
    if (action := http.route.action) in ("ServerMetadata", "RepositoryIndex"):
        return None
    if http.route.kind == "admin":
        given = parse(message(f"inference.{action}Request"), http.data)
        return _set_model(http, given.model_name or given.repository_name, "")[0]
    # Every other request starts with the same two fields, so its tensors need not be parsed.
    given = parse(message("inference.ModelReadyRequest"), http.data)
    return _set_model(http, given.name, given.version)[0]


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call for `ModelInfer`, or for one message of `ModelStreamInfer`."""
    spec, call = api.spec, http.call
    given, raw = parse_request(http.data)
    name, version = _set_model(http, given.model_name, given.model_version, given.id)
    predictor, request = api.predictor(name, version), read_request(given, raw)
    is_stream, is_raw = http.route.action == _STREAM, bool(raw)
    # Triton wraps each reply of a stream in a ModelStreamInferResponse. Without that wrapper,
    # the stream is one call, whose replies all have the id of its first request.
    is_wrapped = is_stream and spec.protocols.stream_replies == "wrapped"
    if is_stream and not is_wrapped:
        request.id = call.first_id or request.id
    replies = ReplyBuilder(name, request, predictor)
    call.first_id = request.id

    def write(value: Any) -> bytes:
        reply = replies.build(value)
        if reply.headers:
            call.trailers = sendable(reply.headers)
        written = write_reply(reply, is_raw)
        return encode_field(_WRAPPED_REPLY, written) if is_wrapped else written

    def serialise(value: Any) -> Reply:
        if type(value) is Streamed:
            return stream_reply(value.chunks)
        return Reply(200, write(value), GRPC)

    body = InferBody(request, spec.limits.max_tensor_elements, predictor.declared)
    set_call(http, spec, body, serialise, name, version, replies.served)
    if is_stream:
        http.operation, http.serialise_chunk = stream_operation(predictor), write
        if http.operation != PREDICT and not is_wrapped:
            body.more = (read_request(*parse_request(data)) for data in call.messages)


def answer(http: HttpRequest, api: Api) -> Reply:
    """Answer a request for metadata, readiness or the index, or load or unload a model."""
    action = http.route.action
    given = parse(message(f"inference.{action}Request"), http.data)
    response = message(f"inference.{action}Response")
    if http.route.kind == "admin":
        name, _ = _set_model(http, given.model_name or given.repository_name, "")
        api.admin.switch(name, action == "RepositoryModelLoad")
        return message_reply(response())
    if action == "RepositoryIndex":
        return message_reply(response(models=repository_index(api.visible_to(http), given.ready)))
    if action == "ServerMetadata":
        return message_reply(response(**server_metadata(api)))
    name, version = _set_model(http, given.name, given.version)
    if action == "ModelReady":
        return message_reply(response(ready=is_model_ready(api, name, version)))
    metadata = model_metadata(api.repository.describe(name, version))
    reply = response(**{key: metadata.get(key) for key in ("name", "versions", "platform")})
    _write_parameters(reply.parameters, metadata.get("parameters") or {})
    for side in ("inputs", "outputs"):
        for each in metadata.get(side) or ():
            fields = {key: each.get(key) for key in ("name", "datatype", "shape")}
            tensor = getattr(reply, side).add(**fields)
            _write_parameters(tensor.parameters, each.get("parameters") or {})
    return message_reply(reply)


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return an error's gRPC status. A wrapped stream gets an error message, and stays open."""
    route, error = http.route, reword_error(error, http.route)
    if route.action != _STREAM or api.spec.protocols.stream_replies != "wrapped":
        return grpc_error_reply(error)
    text = error.message.encode(errors="replace")
    wrapped = message("inference.ModelStreamInferResponse")(error_message=text)
    wrapped.infer_response.id = route.label or ""
    return Reply(error.status, wrapped.SerializeToString(), GRPC)


def _set_model(http: HttpRequest, name: str, version: str, id: str = "") -> tuple[str, str | None]:
    """Note the model and version on the route for `encode_error`, with the id as the label."""
    http.route = replace(http.route, model=name, version=version or None, label=id)
    if not name:
        raise InputError("the request names no model")
    return name, version or None


def parse_request(data: bytes) -> tuple[Any, list[memoryview]]:
    """Return a ModelInferRequest and its raw tensors. Large ones are views of `data`."""
    if len(data) >= MIN_SPLIT_BYTES:
        with suppress(UnsupportedEncoding):
            rest, raw = split_field(memoryview(data), _RAW_INPUTS)
            return parse(_REQUEST, rest), raw
    given = parse(_REQUEST, data)
    return given, [memoryview(each) for each in given.raw_input_contents]


def read_request(given: Any, raw: list[memoryview]) -> InferRequest:
    """Return the request in a parsed message and its raw tensors. Raises InputError."""
    if len(given.inputs) + len(given.outputs) > MAX_TENSORS:
        raise InputError(TOO_MANY_TENSORS)
    if raw and len(raw) != len(given.inputs):
        problem = f"has {len(raw)} entries for {len(given.inputs)} inputs"
        raise InputError(f"raw_input_contents {problem}; send one for each")
    inputs = []
    for at, x in enumerate(given.inputs):
        tensor = InferInput(x.name, x.datatype, x.shape[:], None, _parameters(x.parameters))
        if raw and x.contents.ByteSize():
            raise InputError(f"input {quote(x.name)}: give contents or raw contents, not both")
        tensor.data = raw[at] if raw else _contents(x.contents, tensor)
        inputs.append(tensor)
    outputs = [RequestedOutput(each.name, _parameters(each.parameters)) for each in given.outputs]
    return InferRequest(inputs, given.id, _parameters(given.parameters), outputs or None)


def _parameters(given: Any) -> Parameters | None:
    if not given:
        return None
    chosen = ((key, each, each.WhichOneof("parameter_choice")) for key, each in given.items())
    return {key: getattr(each, field) for key, each, field in chosen if field}


def _contents(contents: Any, tensor: InferInput) -> Any:
    """Return the values in an input's typed `contents`, as a list or an array."""
    if (kind := tensor.kind).field is None:
        raise InputError(f"input {quote(tensor.name)}: {kind.name} needs raw_input_contents")
    values = getattr(contents, kind.field)
    if not values and len(others := contents.ListFields()) == 1:  # other servers take any field
        return others[0][1][:]
    if len(values) <= _MAX_LIST or kind is STRINGS:
        return values[:]
    return np.array(values, kind.dtype if kind.dtype.itemsize >= 4 else np.int64)


def write_reply(reply: InferReply, is_raw: bool) -> bytes:
    """Return a ModelInferResponse's bytes. One output with no typed field makes them all raw."""
    is_raw = is_raw or any(DATATYPES[each.datatype].field is None for each in reply.outputs)
    written = _RESPONSE(model_name=reply.model_name, model_version=reply.model_version, id=reply.id)
    if reply.parameters:
        _write_parameters(written.parameters, reply.parameters)
    raw: list[bytes | memoryview] = []
    for each in reply.outputs:
        tensor = written.outputs.add(name=each.name, datatype=each.datatype, shape=each.shape)
        if each.parameters:
            _write_parameters(tensor.parameters, each.parameters)
        if is_raw:
            content = each.raw()
            raw += [field_header(_RAW_OUTPUTS, len(content)), content]
        elif number := _PACKED_FLOATS.get(each.datatype):
            tensor.contents.MergeFromString(encode_field(number, each.raw()))
        else:
            tensor.contents.SetInParent()
            field = getattr(tensor.contents, str(DATATYPES[each.datatype].field))
            field.extend(each.array().tolist())
    return b"".join([written.SerializeToString(), *raw])


def _write_parameters(target: Any, parameters: Mapping[str, Any]) -> None:
    for key, value in parameters.items():
        if isinstance(value, bool):
            target[key].bool_param = value
        elif isinstance(value, int) and -(2**63) <= value < 2**64:
            setattr(target[key], "int64_param" if value < 2**63 else "uint64_param", value)
        elif isinstance(value, float):
            target[key].double_param = value
        elif value is not None:
            target[key].string_param = value if isinstance(value, str) else write_json(value)
