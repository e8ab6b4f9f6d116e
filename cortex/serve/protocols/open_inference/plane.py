"""What REST and gRPC both say: metadata, the index, errors, and a result as a reply."""

from typing import Any

from msgspec import Struct

import cortex
from cortex.core.api import Api
from cortex.core.predictor.base import Predictor
from cortex.lib.call import PREDICT, PREDICT_STREAM, Native, Served
from cortex.lib.errors import HTTPError, InputError, ModelNotReady, UnknownModel
from cortex.lib.tensor.results import select_outputs, to_tensors
from cortex.lib.tensor.signature import Field
from cortex.lib.wire.open_inference import InferReply, InferRequest, output_of
from cortex.serve.protocols.http import new_uuid
from cortex.serve.request import Route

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
        api.directory.resolve(name, version)
    except UnknownModel:
        if not any(version in (None, each.version) for each in api.directory.entries(name)):
            raise
        return False
    return api.ready


def index(api: Api, only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": x.name}
        | ({} if x.version is None else {"version": x.version})
        | {"state": x.state.upper(), "reason": x.reason}
        for x in api.directory.entries()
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
