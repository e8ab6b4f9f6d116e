"""Translates the gRPC services."""

from functools import partial
from typing import Any

from cortex.compat.seldon import protocol as plane
from cortex.compat.seldon.messages import (
    AGGREGATE,
    FEEDBACK,
    METADATA,
    ROUTE,
    Envelope,
    Message,
    Whole,
)
from cortex.compat.seldon.proto_codec import (
    ProtoReader,
    request_type,
    result_from_json,
    write_message,
)
from cortex.core.api import Api
from cortex.core.context import PREDICT
from cortex.core.grpc import grpc_error_reply, grpc_method, message_reply
from cortex.core.http import HttpRequest, Reply
from cortex.lib.errors import HTTPError
from cortex.lib.protos.messages import message, parse

_SERVICES = {
    "Predict": (PREDICT, "Model", "Seldon"),
    "SendFeedback": (FEEDBACK, "Model", "Seldon", "Generic", "Router"),
    "TransformInput": ("transform_input", "Generic", "Transformer"),
    "TransformOutput": ("transform_output", "Generic", "OutputTransformer"),
    "Route": (ROUTE, "Generic", "Router"),
    "Aggregate": (AGGREGATE, "Generic", "Combiner"),
    "Metadata": (METADATA, "Model"),
    "ModelMetadata": (METADATA, "Seldon"),
}
METHODS = {
    f"/seldon.protos.{service}/{name}": grpc_method(
        "cortex.compat.seldon.grpc",
        operation,
        "query" if operation == METADATA else "call",
    )
    for name, (operation, *services) in _SERVICES.items()
    for service in services
}


def decode(http: HttpRequest, api: Api) -> Reply | None:
    operation = http.route.action
    given = parse(message(request_type(operation)), http.data)
    envelope = Envelope("grpc", given, partial(ProtoReader(api.spec.limits).read, operation, given))
    return plane.decode(http, api, envelope, _write, _chosen(http))


def answer(http: HttpRequest, api: Api) -> Reply:
    """The name in a request for metadata is that of a graph's node, and not of a model."""
    return plane.look_up(http, api, _write_metadata, _chosen(http))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return plane.explained(error, api, grpc_error_reply)


def _chosen(http: HttpRequest) -> plane.Chosen:
    return plane.Chosen(http.headers.get("x-model"), http.headers.get("x-model-version"))


def _write(reply: Message | Whole) -> Reply:
    return message_reply(write_message(reply))


def _write_metadata(metadata: dict[str, Any]) -> Reply:
    return message_reply(result_from_json("seldon.protos.SeldonModelMetadata", metadata))
