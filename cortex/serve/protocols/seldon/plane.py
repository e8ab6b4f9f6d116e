"""What the three transports do alike. Only a Seldon class makes its own replies."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.core.api import Api
from cortex.core.context import call
from cortex.lib.call import PREDICT, Body, Native, RawResponse
from cortex.lib.errors import HTTPError, PredictorError, UnknownOperation, UnwritableResult
from cortex.lib.spec.seldon.settings import SeldonSettings
from cortex.lib.tensor.json_codec import text_or_base64
from cortex.lib.tensor.results import ModelOutputs, no_rows_error, to_row_tensors, to_tensors
from cortex.lib.tensor.signature import Field, Signature
from cortex.lib.wire.seldon import FEEDBACK, HEALTH, TRANSFORMS, Envelope, Message
from cortex.lib.wire.seldon_replies import array_message, made_up_names, merged_meta, value_message
from cortex.lib.wording import redact
from cortex.serve.protocols.calls import set_call
from cortex.serve.protocols.seldon.bodies import body_of
from cortex.serve.request import HttpRequest, Reply

_MAX_INFO = 2000

Write = Callable[[Any], Reply]  # from a Message or a Whole


class Chosen(Struct, frozen=True):
    model: str | None = None
    version: str | None = None


def settings_of(api: Api) -> SeldonSettings | None:
    convention = api.spec.predictor.convention
    return convention if isinstance(convention, SeldonSettings) else None


def decode(
    http: HttpRequest, api: Api, envelope: Envelope, write: Write, chosen: Chosen
) -> Reply | None:
    operation, predictor = http.route.action, api.directory.predictor(chosen.model, chosen.version)
    body: Body = envelope
    if settings_of(api):

        def serialise(value: Any) -> Reply:
            assert type(value) is Native
            return write(value.message)

    elif operation == PREDICT:
        asked = envelope.open()
        body = body_of(asked, predictor.declared)

        def serialise(value: Any) -> Reply:
            declared = predictor.declared.signature
            if (
                envelope.transport == "flatbuffers"
                and isinstance(value, Mapping)
                and len(value) > 1
            ):
                return write(_reply(_table_columns(value, declared), asked, ()))
            return write(_reply(value, asked, declared.outputs))

    else:
        return write(_without_hook(operation, envelope))
    set_call(http, api.spec, body, serialise, chosen.model, chosen.version, operation=operation)
    return None


def look_up(http: HttpRequest, api: Api, write: Write, chosen: Chosen) -> Reply:
    """Health is written as a message, and metadata as a dict."""
    if settings_of(api):
        decode(child := http.child(), api, Envelope("rest", {}, Message), write, chosen)
        reply: Reply = call(api.submit, child).value
        return reply
    if http.route.action == HEALTH:
        return write(Message("strData", "healthy", None, {}))
    found = api.directory.describe(chosen.model or _only_model(api), chosen.version)
    described = found.metadata()
    metadata = {key: described.get(key) or "" for key in ("name", "platform")}
    for side in ("inputs", "outputs"):
        tensors = described.get(side) or ()
        metadata[side] = [{x: each[x] for x in ("name", "datatype", "shape")} for each in tensors]
    return write(metadata | {"versions": described.get("versions") or [""], "custom": {}})


def explained(error: HTTPError, api: Api, refuse: Callable[[HTTPError], Reply]) -> Reply:
    """The callers of a Seldon class are told what it raised, as they were by Seldon."""
    if isinstance(error, PredictorError) and settings_of(api):
        text = redact(str(error.cause)[:_MAX_INFO])
        error = HTTPError(error.status, text or type(error.cause).__name__)
    return refuse(error)


def _only_model(api: Api) -> str:
    names = {each.name for each in api.directory.entries()}
    return names.pop() if len(names) == 1 else api.spec.name


def _without_hook(operation: str, envelope: Envelope) -> Message:
    if operation == FEEDBACK:
        asked = envelope.open().request
        reply = array_message([], asked)
        reply.meta = merged_meta(asked, ())
        return reply
    if operation not in TRANSFORMS:
        raise UnknownOperation(f"the predictor cannot {operation}: only a Seldon class can")
    asked = envelope.open()
    reply = array_message(asked.value, asked) if asked.has_array else asked
    reply.names, reply.meta = asked.names or [], merged_meta(asked, [asked.meta])
    return reply


def _table_columns(result: Mapping[str, Any], declared: Signature) -> dict[str, Any]:
    """Return outputs with their rows first, since FlatBuffers lays them side by side."""
    numbers = [x.array for x in to_tensors(result, declared.outputs) if x.type != "string"]
    count = len(np.atleast_1d(numbers[0])) if numbers else 0
    tensors = to_row_tensors(result, declared, count)
    for each in tensors:
        if each.lacks_rows and each.type != "string" and each.array.shape[:1] == (count,):
            raise no_rows_error(each.name, each.array, count, "ask over REST or gRPC")
    return {each.name: each.array for each in tensors}


def _reply(value: Any, asked: Message, declared: tuple[Field, ...]) -> Message:
    if type(value) is RawResponse:
        raise UnwritableResult("the predictor's own HTTP response has no form in Seldon's protocol")
    if type(value) is ModelOutputs or (declared and not isinstance(value, str | bytes)):
        value = {
            x.name: text_or_base64(x.name, x.array) if x.type == "string" else x.array
            for x in to_tensors(value, declared)
        }
    if isinstance(value, Mapping) and len(value) == 1:
        (only,) = value.values()
        value = only if isinstance(only, np.ndarray) else value
    if (reply := value_message(value)) is None:
        if isinstance(value, list | tuple | int | float) or hasattr(value, "__array__"):
            reply = array_message(value, asked)
            reply.value = np.atleast_1d(reply.value)
            reply.names = made_up_names(reply.value)
        else:
            reply = Message("jsonData", value)
    reply.meta = merged_meta(asked, [asked.meta])
    return reply
