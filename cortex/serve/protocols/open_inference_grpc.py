"""An inference's gRPC messages."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from cortex.core.api import Api
from cortex.core.context import PREDICT, Streamed
from cortex.core.grpc import (
    GRPC,
    GrpcMethod,
    grpc_error_reply,
    grpc_method,
    message_reply,
    stream_reply,
)
from cortex.core.http import HttpRequest, Kind, Reply, sendable, set_call
from cortex.core.open_inference import (
    DATATYPES,
    MAX_TENSORS,
    STRINGS,
    InferBody,
    InferReply,
    InferRequest,
    Input,
    Parameters,
    Wanted,
    model_metadata,
)
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.protos import messages as fields
from cortex.lib.protos.messages import message, parse
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.wording import quote
from cortex.serve.protocols.open_inference import (
    begin,
    index,
    is_ready,
    server_metadata,
    stream_operation,
    worded,
)

_REQUEST, _RESPONSE = (message(f"inference.ModelInfer{x}") for x in ("Request", "Response"))
_RAW_INPUTS, _RAW_OUTPUTS = 7, 6
_PACKED_FLOATS = {"FP32": 6, "FP64": 7}  # their fields in `contents`, which hold the raw form
_SHORT = 256


def read_message(data: bytes) -> tuple[Any, list[memoryview]]:
    """The message, and its raw tensors where they lie."""
    if len(data) >= fields.LEAST_BYTES:
        with suppress(fields.UnsupportedEncoding):
            rest, raw = fields.split(memoryview(data), _RAW_INPUTS)
            return parse(_REQUEST, rest), raw
    given = parse(_REQUEST, data)
    return given, [memoryview(each) for each in given.raw_input_contents]


def read_proto_request(given: Any, raw: list[memoryview]) -> InferRequest:
    if len(given.inputs) + len(given.outputs) > MAX_TENSORS:
        raise InputError(f"a request names at most {MAX_TENSORS:,} tensors")
    if raw and len(raw) != len(given.inputs):
        problem = f"has {len(raw)} entries for {len(given.inputs)} inputs"
        raise InputError(f"raw_input_contents {problem}; send one for each")
    inputs = []
    for at, each in enumerate(given.inputs):
        read = Input(each.name, each.datatype, each.shape[:], None, _parameters(each.parameters))
        if raw and each.contents.ByteSize():
            raise InputError(f"input {quote(each.name)}: give contents or raw contents, not both")
        read.data = raw[at] if raw else _contents(each.contents, read)
        inputs.append(read)
    outputs = [Wanted(each.name, _parameters(each.parameters)) for each in given.outputs]
    return InferRequest(inputs, given.id, _parameters(given.parameters), outputs or None)


def write_proto_reply(reply: InferReply, is_raw: bool) -> bytes:
    """An output that has no typed field makes all of them raw."""
    is_raw = is_raw or any(DATATYPES[each.datatype].field is None for each in reply.outputs)
    written = _RESPONSE(model_name=reply.model_name, model_version=reply.model_version, id=reply.id)
    if reply.parameters:
        write_parameters(written.parameters, reply.parameters)
    raw: list[bytes | memoryview] = []
    for each in reply.outputs:
        tensor = written.outputs.add(name=each.name, datatype=each.datatype, shape=each.shape)
        if each.parameters:
            write_parameters(tensor.parameters, each.parameters)
        if is_raw:
            content = each.raw()
            raw += [fields.opening(_RAW_OUTPUTS, len(content)), content]
        elif number := _PACKED_FLOATS.get(each.datatype):
            tensor.contents.MergeFromString(fields.sized(number, each.raw()))
        else:
            tensor.contents.SetInParent()
            field = getattr(tensor.contents, str(DATATYPES[each.datatype].field))
            field.extend(each.array().tolist())
    return b"".join([written.SerializeToString(), *raw])


def write_parameters(target: Any, parameters: Mapping[str, Any]) -> None:
    for key, value in parameters.items():
        if isinstance(value, bool):
            target[key].bool_param = value
        elif isinstance(value, int) and -(2**63) <= value < 2**64:
            setattr(target[key], "int64_param" if value < 2**63 else "uint64_param", value)
        elif isinstance(value, float):
            target[key].double_param = value
        elif value is not None:
            target[key].string_param = value if isinstance(value, str) else write_json(value)


def _parameters(given: Any) -> Parameters | None:
    if not given:
        return None
    chosen = ((key, each, each.WhichOneof("parameter_choice")) for key, each in given.items())
    return {key: getattr(each, field) for key, each, field in chosen if field}


def _contents(contents: Any, read: Input) -> Any:
    if (kind := read.kind).field is None:
        raise InputError(f"input {quote(read.name)}: {kind.name} needs raw_input_contents")
    values = getattr(contents, kind.field)
    if not values and len(others := contents.ListFields()) == 1:  # MLServer takes any field
        return others[0][1][:]
    if len(values) <= _SHORT or kind is STRINGS:
        return values[:]
    return np.array(values, kind.dtype if kind.dtype.itemsize >= 4 else np.int64)


# Translates the gRPC services.

_STREAM = "ModelStreamInfer"
_WRAPPED_REPLY = 2


def _message(name: str) -> Any:
    return message(f"inference.{name}")


def _method(name: str, kind: Kind, **more: Any) -> GrpcMethod:
    return grpc_method("cortex.serve.protocols.open_inference_grpc", name, kind, **more)


def _live(problem: str | None) -> Reply:
    return message_reply(_message("ServerLiveResponse")(live=True))


def _ready(problem: str | None) -> Reply:
    return message_reply(_message("ServerReadyResponse")(ready=problem is None))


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


def decode(http: HttpRequest, api: Api) -> None:
    spec, call, (given, raw) = api.spec, http.call, read_message(http.data)
    name, version = _choose(http, given.model_name, given.model_version, given.id)
    predictor, request = api.predictor(name, version), read_proto_request(given, raw)
    is_stream, is_raw = http.route.action == _STREAM, bool(raw)
    is_wrapped = is_stream and spec.protocols.stream_replies == "wrapped"
    if is_stream and not is_wrapped:
        request.id = call.first_id or request.id
    asked = begin(name, request, predictor)
    call.first_id = request.id

    def write(value: Any) -> bytes:
        reply = asked.reply(value)
        if reply.headers:
            call.trailers = sendable(reply.headers)
        written = write_proto_reply(reply, is_raw)
        return fields.sized(_WRAPPED_REPLY, written) if is_wrapped else written

    def serialise(value: Any) -> Reply:
        return (
            stream_reply(value.chunks)
            if type(value) is Streamed
            else Reply(200, write(value), GRPC)
        )

    operation = stream_operation(predictor) if is_stream else PREDICT
    more = _requests(call.messages) if operation != PREDICT and not is_wrapped else None
    body = InferBody(request, spec.limits.max_tensor_elements, predictor.declared, more)
    set_call(
        *(http, spec, body, serialise, name, version, asked.served),
        operation=operation,
        serialise_chunk=write if is_stream else None,
    )


def answer(http: HttpRequest, api: Api) -> Reply:
    action = http.route.action
    given, reply = parse(_message(f"{action}Request"), http.data), _message(f"{action}Response")
    if http.route.kind == "admin":
        name, _ = _choose(http, given.model_name or given.repository_name, "")
        api.admin.switch(name, action == "RepositoryModelLoad")
        return message_reply(reply())
    if action == "RepositoryIndex":
        return message_reply(reply(models=index(api, given.ready)))
    if action == "ServerMetadata":
        return message_reply(reply(**server_metadata(api)))
    name, version = _choose(http, given.name, given.version)
    if action == "ModelReady":
        return message_reply(reply(ready=is_ready(api, name, version)))
    return message_reply(_metadata(reply, model_metadata(api.repository.describe(name, version))))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    route = http.route
    error = worded(error, route)
    if route.action != _STREAM or api.spec.protocols.stream_replies != "wrapped":
        return grpc_error_reply(error)
    text = error.message.encode(errors="replace")  # and the stream goes on, as Triton's does
    wrapped = _message("ModelStreamInferResponse")(error_message=text)
    wrapped.infer_response.id = route.label or ""
    return Reply(error.status, wrapped.SerializeToString(), GRPC)


def _choose(http: HttpRequest, name: str, version: str, id: str = "") -> tuple[str, str | None]:
    """Notes them on the route, for an error to name. The id goes as its label."""
    http.route = replace(http.route, model=name, version=version or None, label=id)
    if not name:
        raise InputError("the request names no model")
    return name, version or None


def _requests(messages: Iterator[bytes]) -> Iterator[InferRequest]:
    return (read_proto_request(*read_message(data)) for data in messages)


def _metadata(kind: Any, metadata: dict[str, Any]) -> Any:
    reply = kind(**{key: metadata.get(key) for key in ("name", "versions", "platform")})
    write_parameters(reply.parameters, metadata.get("parameters") or {})
    for side in ("inputs", "outputs"):
        for each in metadata.get(side) or ():
            keys = {key: each.get(key) for key in ("name", "datatype", "shape")}
            tensor = getattr(reply, side).add(**keys)
            write_parameters(tensor.parameters, each.get("parameters") or {})
    return reply
