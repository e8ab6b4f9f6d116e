"""Translates the method that a project's `protobuf_path` declares: its messages go as they are."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message_factory import GetMessageClass

from cortex.core.api import Api
from cortex.core.context import PREDICT_MESSAGE, Streamed
from cortex.core.grpc import GRPC, GrpcCall, GrpcMethod, grpc_error_reply, grpc_method, stream_reply
from cortex.core.http import HttpRequest, Reply, set_call
from cortex.lib.errors import HTTPError, PredictorError, ServerFault, UnwritableResult
from cortex.lib.protos.messages import parse
from cortex.lib.tensor.json_codec import TensorReader


class _Messages:
    """A `Body`."""

    def __init__(self, declared: Any, data: bytes, call: GrpcCall) -> None:
        self.context = call.context
        kind = GetMessageClass(declared.input_type)
        self._payload: Iterator[Any] | Any = (
            (parse(kind, each) for each in call.messages)
            if declared.client_streaming
            else parse(kind, data)
        )

    def payload(self) -> Any:
        return self._payload

    def tensors(self, reader: TensorReader) -> Any:
        return self._payload


def methods(module: Any) -> dict[str, GrpcMethod]:
    declared = _declared(module)
    route = grpc_method("cortex.serve.protocols.project_grpc", declared.name, "call").route
    takes = "all" if declared.client_streaming else "one"
    path = f"/{declared.containing_service.full_name}/{declared.name}"
    return {path: GrpcMethod(route, takes, declared.server_streaming, has_context=True)}


def decode(http: HttpRequest, api: Api) -> None:
    declared = _declared(api.predictor().proto_module)
    wanted = declared.output_type.full_name

    def write(value: Any) -> bytes:
        if getattr(getattr(value, "DESCRIPTOR", None), "full_name", None) != wanted:
            raise UnwritableResult(f"predict must give a {wanted}, not a {type(value).__name__}")
        return bytes(value.SerializeToString())

    def serialise(value: Any) -> Reply:
        if type(value) is Streamed:
            return stream_reply(value.chunks)
        if declared.server_streaming and not hasattr(value, "DESCRIPTOR"):  # a list, perhaps
            return stream_reply(each for each in list(map(write, value)))
        return Reply(200, write(value), GRPC)

    body, chunk = _Messages(declared, http.data, http.call), declared.server_streaming and write
    set_call(
        http, api.spec, body, serialise, operation=PREDICT_MESSAGE, serialise_chunk=chunk or None
    )


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    is_fault = isinstance(error, PredictorError | ServerFault) and error.status == 500
    return grpc_error_reply(ServerFault("internal server error") if is_fault else error)


def _declared(module: Any) -> Any:
    return next(x for each in module.DESCRIPTOR.services_by_name.values() for x in each.methods)
