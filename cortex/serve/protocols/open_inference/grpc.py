"""Translates the gRPC services."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from cortex.core.api import Api
from cortex.lib.call import PREDICT, Streamed
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.protos import messages as fields
from cortex.lib.protos.messages import message, parse
from cortex.lib.wire.open_inference import InferBody, InferRequest
from cortex.serve.protocols.calls import set_call
from cortex.serve.protocols.grpc import GRPC, Method, failure, message_reply, method, stream_reply
from cortex.serve.protocols.http import sendable
from cortex.serve.protocols.open_inference.messages import (
    read_message,
    read_request,
    write_parameters,
    write_reply,
)
from cortex.serve.protocols.open_inference.plane import (
    begin,
    index,
    is_ready,
    server_metadata,
    stream_operation,
    worded,
)
from cortex.serve.request import HttpRequest, Kind, Reply

_STREAM = "ModelStreamInfer"
_WRAPPED_REPLY = 2


def _message(name: str) -> Any:
    return message(f"inference.{name}")


def _method(name: str, kind: Kind, **more: Any) -> Method:
    return method("cortex.serve.protocols.open_inference.grpc", name, kind, **more)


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
    predictor, request = api.predictor(name, version), read_request(given, raw)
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
        written = write_reply(reply, is_raw)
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
    return message_reply(_metadata(reply, api.directory.describe(name, version).metadata()))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    route = http.route
    error = worded(error, route)
    if route.action != _STREAM or api.spec.protocols.stream_replies != "wrapped":
        return failure(error)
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
    return (read_request(*read_message(data)) for data in messages)


def _metadata(kind: Any, metadata: dict[str, Any]) -> Any:
    reply = kind(**{key: metadata.get(key) for key in ("name", "versions", "platform")})
    write_parameters(reply.parameters, metadata.get("parameters") or {})
    for side in ("inputs", "outputs"):
        for each in metadata.get(side) or ():
            keys = {key: each.get(key) for key in ("name", "datatype", "shape")}
            tensor = getattr(reply, side).add(**keys)
            write_parameters(tensor.parameters, each.get("parameters") or {})
    return reply
