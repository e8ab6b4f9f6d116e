"""Translates the gRPC method that a project's `protobuf_path` declares.

The predictor takes and returns the project's own messages.
"""

from functools import partial
from typing import Any

from google.protobuf.message_factory import GetMessageClass

from cortex.core.api import Api
from cortex.core.bodies import ValueBody
from cortex.core.context import PREDICT_MESSAGE, Streamed
from cortex.core.grpc import GRPC, GrpcMethod, grpc_error_reply, grpc_method, stream_reply
from cortex.core.http import HttpRequest, Reply, set_call
from cortex.lib.errors import HTTPError, PredictorError, ServerFault, UnwritableResult
from cortex.lib.protos.messages import parse


def methods(module: Any) -> dict[str, GrpcMethod]:
    """Return the method that a compiled `.proto` file declares, by its path."""
    declared = _declared_method(module)
    route = grpc_method(__name__, declared.name, "call").route
    takes = "all" if declared.client_streaming else "one"
    path = f"/{declared.containing_service.full_name}/{declared.name}"
    return {path: GrpcMethod(route, takes, declared.server_streaming, has_context=True)}


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call of the method."""
    declared = _declared_method(api.predictor().proto_module)
    read = partial(parse, GetMessageClass(declared.input_type))
    wanted = declared.output_type.full_name

    def write(value: Any) -> bytes:
        if getattr(getattr(value, "DESCRIPTOR", None), "full_name", None) != wanted:
            raise UnwritableResult(f"predict must give a {wanted}, not a {type(value).__name__}")
        return bytes(value.SerializeToString())

    def serialise(value: Any) -> Reply:
        if type(value) is Streamed:
            return stream_reply(value.chunks)
        if declared.server_streaming and not hasattr(value, "DESCRIPTOR"):  # such as a list
            messages = list(map(write, value))  # now, so that an error comes before the stream
            return stream_reply(each for each in messages)
        return Reply(200, write(value), GRPC)

    if declared.client_streaming:
        payload = (read(each) for each in http.call.messages)
    else:
        payload = read(http.data)
    set_call(http, api.spec, _MessageBody(payload, http.call.context), serialise)
    http.operation = PREDICT_MESSAGE
    http.serialise_chunk = write if declared.server_streaming else None


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the gRPC status for an error. The cause of a 500 goes only to the log."""
    is_fault = isinstance(error, PredictorError | ServerFault) and error.status == 500
    return grpc_error_reply(ServerFault("internal server error") if is_fault else error)


class _MessageBody(ValueBody):
    """Gives a predictor the message, or an iterator of them, and the call's gRPC context."""

    context: Any


def _declared_method(module: Any) -> Any:
    return next(x for each in module.DESCRIPTOR.services_by_name.values() for x in each.methods)
