"""A message as the body of a predictor that is not written for Seldon."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.compat.seldon.messages import (
    EXACT_DOUBLES,
    FEEDBACK,
    HEALTH,
    TRANSFORMS,
    Envelope,
    Message,
    array_message,
    made_up_names,
    merged_meta,
    value_message,
)
from cortex.compat.seldon.settings import SeldonSettings
from cortex.core.api import Api
from cortex.core.context import PREDICT, Body, Native, RawResponse, call
from cortex.core.http import HttpRequest, Reply, set_call
from cortex.lib.errors import (
    HTTPError,
    InputError,
    PredictorError,
    UnknownOperation,
    UnwritableResult,
)
from cortex.lib.tensor.arrays import ConversionError, as_text, to_array
from cortex.lib.tensor.binding import match_keys
from cortex.lib.tensor.declared import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import RequestTensors, require_distinct
from cortex.lib.tensor.json_codec import TensorReader, text_or_base64
from cortex.lib.tensor.results import ModelOutputs, no_rows_error, to_row_tensors, to_tensors
from cortex.lib.tensor.signature import Array, Field, Signature, TensorType
from cortex.lib.wording import listing, redact


def body_of(message: Message, declared: DeclaredSignature) -> Body:
    return _ArrayBody(message, declared) if message.has_array else _ValueBody(message.value)


class _ValueBody(Struct):
    value: Any

    def payload(self) -> Any:
        return self.value

    def tensors(self, reader: TensorReader) -> Any:
        return self.value


class _ArrayBody(TensorBody):
    __slots__ = ("_message", "declared")

    def __init__(self, message: Message, declared: DeclaredSignature) -> None:
        self._message, self.declared = message, declared

    def tensors(self, reader: TensorReader) -> RequestTensors:
        message, inputs = self._message, reader.inputs
        if len([each for each in inputs if each.required] or inputs) > 1:
            return RequestTensors(
                _columns(message, [each.name for each in inputs]), _read, "", True
            )
        array = message.value
        if message.form == "tftensor" and array.dtype == object and not inputs:
            array = as_text(array)
        return RequestTensors({"": array}, _read, keeps_bytes=True)  # text may lie beside numbers


def _columns(message: Message, inputs: list[str]) -> dict[str, Array]:
    table, names = np.atleast_2d(message.value), list(map(str, message.names or ()))
    if not names or table.shape[1] != len(names):
        raise InputError(
            f"there are the inputs {listing(inputs)}; send a column for each, and its name in "
            f"data.names, or send jsonData. Got {len(names)} names for {table.shape[1]} columns"
        )
    require_distinct(names, "column")
    try:
        renamed = {key: name for name, key in match_keys(names, inputs).items()}
    except ConversionError as misfit:
        raise InputError(f"data.names: {misfit.problem}") from None
    return {renamed.get(key, key): table[:, at] for at, key in enumerate(names)}


def _read(array: Array, kind: TensorType | None, fill: object) -> Array:
    if kind is None:
        return array
    is_narrowed = kind.dtype.kind in "iu" and array.dtype.kind == "f"
    if is_narrowed and (np.abs(array) >= np.float64(EXACT_DOUBLES)).any():
        return to_array(array.tolist(), kind.dtype)  # which refuses what may have lost digits
    return to_array(array, kind.dtype, fill)


# What the three transports do alike. Only a Seldon class makes its own replies.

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
                return write(_reply_message(_table_columns(value, declared), asked, ()))
            return write(_reply_message(value, asked, declared.outputs))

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


def _reply_message(value: Any, asked: Message, declared: tuple[Field, ...]) -> Message:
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
