"""Turns a Seldon request of any transport into a call, and the call's result into a reply.

A Seldon class reads the request and builds the reply itself. For any other predictor, both are
converted here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cortex.compat.seldon.messages import (
    EXACT_DOUBLES,
    FEEDBACK,
    HEALTH,
    MAX_ERROR_TEXT,
    TRANSFORMS,
    SeldonBody,
    SeldonMessage,
    array_message,
    default_names,
    merged_meta,
    value_message,
)
from cortex.compat.seldon.settings import SeldonSettings
from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import ValueBody
from cortex.core.context import PREDICT, RawResponse, call
from cortex.core.http import HttpRequest, Reply, set_call
from cortex.core.open_inference import model_metadata
from cortex.lib.errors import (
    HTTPError,
    InputError,
    PredictorError,
    UnknownOperation,
    UnwritableResult,
)
from cortex.lib.tensor.arrays import ANY, as_text, to_array
from cortex.lib.tensor.binding import DeclaredSignature, TensorBody
from cortex.lib.tensor.converters import decode_strings
from cortex.lib.tensor.inputs import RequestTensors, require_distinct
from cortex.lib.tensor.json_codec import TensorReader, text_or_base64
from cortex.lib.tensor.names import match_request_keys
from cortex.lib.tensor.results import ModelOutputs, no_rows_error, to_row_tensors, to_tensors
from cortex.lib.tensor.signature import Array, Field, Signature, TensorType
from cortex.lib.tensor.tables import is_column, takes_objects
from cortex.lib.wording import redact

Write = Callable[[Any], Reply]  # a transport's encoder of a SeldonMessage or a RawMessage


def settings_of(spec: ApiSpec) -> SeldonSettings | None:
    """Return the settings of the API's Seldon class, or None if its predictor is not one."""
    convention = spec.predictor.convention
    return convention if isinstance(convention, SeldonSettings) else None


def addressed_name(http: HttpRequest, spec: ApiSpec, apis: Sequence[Api]) -> str:
    """Return the API in the header "seldon", by which Seldon's gateway finds a deployment."""
    return http.headers.get("seldon", "")


def prepare_call(
    http: HttpRequest,
    api: Api,
    body: SeldonBody,
    write: Write,
    model: str | None = None,
    version: str | None = None,
) -> Reply | None:
    """Prepare a request for `Api.submit`, or return its reply if it needs no predictor."""
    operation, declared = http.route.action, api.predictor_for(model, version).declared
    if settings_of(api.spec):
        set_call(http, api.spec, body, lambda native: write(native.message), model, version)
        http.operation = operation
        return None
    if operation != PREDICT:
        return write(_default_reply(operation, body))
    request = body.parse()

    def serialise(value: Any) -> Reply:
        if body.transport == "flatbuffers" and isinstance(value, Mapping) and len(value) > 1:
            return write(_result_message(_rows_first(value, declared.signature), request, ()))
        return write(_result_message(value, request, declared.outputs))

    given = _ArrayBody(request, declared) if request.has_array else ValueBody(request.value)
    set_call(http, api.spec, given, serialise, model, version)
    return None


def answer_query(
    http: HttpRequest, api: Api, write: Write, model: str | None, version: str | None
) -> Reply:
    """Answer a request for health or metadata. For metadata, `write` gets a dict."""
    if settings_of(api.spec):
        body = SeldonBody({}, "rest", SeldonMessage)
        prepare_call(child := http.child(), api, body, write, model, version)
        reply: Reply = call(api.submit, child).value
        return reply
    if http.route.action == HEALTH:
        return write(SeldonMessage("strData", "healthy", None, {}))
    if not model:
        names = {each.name for each in api.repository.entries()}
        model = names.pop() if len(names) == 1 else api.spec.name
    described = model_metadata(api.repository.describe(model, version))
    metadata = {key: described.get(key) or "" for key in ("name", "platform")}
    for side in ("inputs", "outputs"):
        tensors = described.get(side) or ()
        metadata[side] = [{x: each[x] for x in ("name", "datatype", "shape")} for each in tensors]
    return write(metadata | {"versions": described.get("versions") or [""], "custom": {}})


def with_cause(error: HTTPError, api: Api) -> HTTPError:
    """Put the text of a Seldon class's exception into its error, as Seldon's server did."""
    if not (isinstance(error, PredictorError) and settings_of(api.spec)):
        return error
    text = redact(str(error.cause)[:MAX_ERROR_TEXT])
    return HTTPError(error.status, text or type(error.cause).__name__)


class _ArrayBody(TensorBody):
    """Gives a predictor the array of a message, or a column of it for each of several inputs."""

    __slots__ = ("_message", "declared")

    def __init__(self, message: SeldonMessage, declared: DeclaredSignature) -> None:
        self._message, self.declared = message, declared

    def tensors(self, reader: TensorReader) -> RequestTensors:
        message, inputs = self._message, reader.inputs
        names = list(map(str, message.names or ()))
        if names and _takes_by_name(inputs, names):
            return RequestTensors(_columns(message.value, names), _cast, is_frame=True)
        array = message.value
        if message.form == "tftensor" and array.dtype == object and not inputs:
            array = as_text(array)
        return RequestTensors({"": array}, _cast, keeps_bytes=True)  # it may mix text and numbers


def _takes_by_name(inputs: tuple[Field, ...], names: list[str]) -> bool:
    """Tell whether a message's columns go to the inputs of their names, and not all to one."""
    main = [each for each in inputs if each.required] or inputs
    if len(main) != 1 or takes_objects(inputs):
        return bool(main)
    return is_column(main[0].type) and bool(match_request_keys(names, [main[0].name]))


def _columns(array: Array, names: list[str]) -> dict[str, Array]:
    """Split a message's table into its columns, by their names."""
    is_one_column = array.ndim == len(names) == 1
    table = array[:, None] if is_one_column else np.atleast_2d(array)
    if table.shape[1] != len(names):
        raise InputError(f"data.names has {len(names)} names for {table.shape[1]} columns")
    require_distinct(names, "column")
    return {name: table[:, at] for at, name in enumerate(names)}


def _cast(array: Array, kind: TensorType | None, fill: object) -> Array:
    if kind is None:
        return array
    is_narrowed = kind.dtype.kind in "iuV" and array.dtype.kind == "f"
    if is_narrowed and (np.abs(array) >= np.float64(EXACT_DOUBLES)).any():
        array = array.astype(object)  # cell by cell, what may have lost digits is refused
    return decode_strings(array, kind) if kind.dtype is ANY else to_array(array, kind.dtype, fill)


def _default_reply(operation: str, body: SeldonBody) -> SeldonMessage:
    """Answer for a predictor with no hooks: drop feedback, and echo the input of a transform."""
    if operation == FEEDBACK:
        request = body.parse().request
        reply = array_message([], request)
        reply.meta = merged_meta(request)
        return reply
    if operation not in TRANSFORMS:
        raise UnknownOperation(f"the predictor cannot {operation}: only a Seldon class can")
    request = body.parse()
    reply = array_message(request.value, request) if request.has_array else request
    reply.names, reply.meta = request.names or [], merged_meta(request, request.meta)
    return reply


def _rows_first(result: Mapping[str, Any], declared: Signature) -> dict[str, Any]:
    """Return outputs with their rows first, since FlatBuffers lays them side by side."""
    numbers = [x.array for x in to_tensors(result, declared.outputs) if x.type != "string"]
    count = len(np.atleast_1d(numbers[0])) if numbers else 0
    tensors = to_row_tensors(result, declared, count)
    for each in tensors:
        if each.lacks_rows and each.type != "string" and each.array.shape[:1] == (count,):
            raise no_rows_error(each.name, each.array, count, "ask over REST or gRPC")
    return {each.name: each.array for each in tensors}


def _result_message(
    value: Any, request: SeldonMessage, outputs: tuple[Field, ...]
) -> SeldonMessage:
    """Return the reply for the result of a predictor that is not a Seldon class."""
    if type(value) is RawResponse:
        raise UnwritableResult("the predictor's own HTTP response has no form in Seldon's protocol")
    if type(value) is ModelOutputs or (outputs and not isinstance(value, str | bytes)):
        value = {
            x.name: text_or_base64(x.name, x.array) if x.type == "string" else x.array
            for x in to_tensors(value, outputs)
        }
    if isinstance(value, Mapping) and len(value) == 1:
        (only,) = value.values()
        value = only if isinstance(only, np.ndarray) else value
    if (reply := value_message(value)) is None:
        if isinstance(value, list | tuple | int | float) or hasattr(value, "__array__"):
            reply = array_message(value, request)
            reply.value = np.atleast_1d(reply.value)
            reply.names = default_names(reply.value)
        else:
            reply = SeldonMessage("jsonData", value)
    reply.meta = merged_meta(request, request.meta)
    return reply
