"""Converts our requests to MLServer's `InferenceRequest`, and its responses to our replies."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from mlserver.types import InferenceRequest, InferenceResponse
from msgspec.structs import replace

from cortex.core.context import Body
from cortex.core.open_inference import (
    BF16,
    BY_TYPE,
    DATATYPES,
    MAX_TENSORS,
    STRINGS,
    TOO_MANY_TENSORS,
    InferInput,
    InferOutput,
    InferReply,
    InferRequest,
    Parameters,
    RequestedOutput,
    raw_strings,
)
from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError, as_text, flatten, inferred_array, to_array
from cortex.lib.tensor.binding import TensorBody, declared_field
from cortex.lib.tensor.signature import Array, Field, Signature
from cortex.lib.wording import listing, one_line, quote

_DEFAULT_INPUT = "input-1"  # the name that MLServer's request codecs use
_NUMBERS = {int, float, bool, type(None)}


def to_inference_request(
    request: InferRequest, limit: int, headers: Mapping[str, str]
) -> InferenceRequest:
    """Check an Open Inference request, and return it as MLServer's. Raises HTTPError."""
    request.check(limit, open_sizes=True)
    given: dict[str, Any] = {
        "id": request.id,
        "parameters": (request.parameters or {}) | {"headers": dict(headers)},
        "inputs": [
            _named(x) | {"datatype": x.datatype, "shape": x.shape, "data": _input_data(x)}
            for x in request.inputs
        ],
    }
    if request.outputs is not None:
        given["outputs"] = list(map(_named, request.outputs))
    try:
        return InferenceRequest.model_validate(given)
    except ValueError as error:
        raise InputError(first_problem(error)[1]) from None


def first_problem(error: Any) -> tuple[tuple[str | int, ...], str]:
    """Return the path to the first fault in one of pydantic's errors, and a line about it."""
    if not hasattr(error, "errors"):
        return (), one_line(str(error))
    first = error.errors()[0]
    place, text = first["loc"], first["msg"].removeprefix("Input ")
    dotted = ".".join(map(str, place))[:200]
    if first["type"] == "missing":
        return place[:-1], f"the key {quote(dotted)} is required"
    return place, f"{dotted}: {text}, got {quote(first['input'])}"


def _named(tensor: InferInput | RequestedOutput) -> dict[str, Any]:
    parameters = {} if tensor.parameters is None else {"parameters": tensor.parameters}
    return {"name": tensor.name, **parameters}


def _input_data(given: InferInput) -> Any:
    """Return data as MLServer gives it to a model: JSON as it came, and the rest as a flat list."""
    kind, data = given.kind, given.values()
    try:
        if kind is BF16:
            raise ConversionError("MLServer's models take no BF16; send FP32")
        if kind is STRINGS:  # unchecked: the shape counts strings or bytes, according to the codec
            return list(raw_strings(data)) if type(data) is memoryview else data
        is_open = -1 in given.shape
        if type(data) is memoryview:
            shape = [len(data) // kind.packed.itemsize] if is_open else given.shape
            return replace(given, shape=shape).array().ravel().tolist()
        data = data.tolist() if type(data) is np.ndarray else data
        if not is_open:
            _, cells, kinds = flatten(data)
            if len(cells) != (count := math.prod(given.shape)):
                raise ConversionError(
                    f"its data has {len(cells)} values, and its shape {given.shape} needs {count}"
                )
            if not kinds <= _NUMBERS:
                to_array(cells, np.dtype(np.float64), math.nan)  # raises for a wrong cell
    except ConversionError as error:
        raise error.in_input(given.name) from None
    return data


def from_inference_response(response: InferenceResponse) -> InferReply:
    """Return a model's response as our reply. Raises UnwritableResult.

    The response is not changed, since those of one batch share their parameters.
    """
    if not isinstance(response, InferenceResponse):
        raise UnwritableResult(f"the model gave {type(response).__name__}, not InferenceResponse")
    parameters = _as_dict(response.parameters) or {}
    headers = {str(name): str(x) for name, x in (parameters.pop("headers", None) or {}).items()}
    outputs = list(map(_output, response.outputs))
    return InferReply(response.model_name, response.model_version, "", outputs, parameters, headers)


def _output(given: Any) -> InferOutput:
    datatype = getattr(given.datatype, "value", given.datatype)
    if datatype not in DATATYPES:
        raise UnwritableResult(f"the output {quote(given.name)} has the datatype {quote(datatype)}")
    data = getattr(given.data, "root", given.data)
    if datatype == STRINGS.name:
        data = data.tolist() if isinstance(data, np.ndarray) else data
        try:
            data = _decoded(data)
        except UnicodeDecodeError:  # keep the bytes, which only gRPC and binary tensors can carry
            data = np.fromiter(flatten(data)[1], object)
    elif isinstance(data, list | np.ndarray):
        data = data.copy()  # the model's next call may run before this one is written
    shape = [int(size) for size in given.shape]
    return InferOutput(given.name, datatype, shape, data, _as_dict(given.parameters))


def _decoded(value: Any) -> Any:
    """Return nested values with all bytes decoded as UTF-8. Raises UnicodeDecodeError."""
    if isinstance(value, list | tuple):
        return [_decoded(each) for each in value]
    if isinstance(value, dict):
        return {key: _decoded(each) for key, each in value.items()}
    return value.decode() if isinstance(value, bytes) else value


def _as_dict(parameters: Any) -> Parameters | None:
    if parameters is None:
        return None
    return dict(parameters if isinstance(parameters, dict) else parameters.model_dump())


def request_from(
    body: Body, datatypes: Mapping[str, str | None]
) -> tuple[InferRequest, int | None]:
    """Return another protocol's body as an Open Inference request, given the declared inputs.

    If the body is a list of records, also return their number.
    """
    given = body.arrays() if isinstance(body, TensorBody) else body.payload()
    records = None
    if isinstance(given, list) and given and isinstance(first := given[0], dict):
        for row, record in enumerate(given):
            if not isinstance(record, dict) or record.keys() != first.keys():
                raise InputError(f"row {row}: expected {listing(first)}, got {quote(record)}")
        given, records = {key: [each[key] for each in given] for key in first}, len(given)
    named = given if isinstance(given, Mapping) else {"": given}
    if len(named) > MAX_TENSORS:
        raise InputError(TOO_MANY_TENSORS)
    if named.keys() == {""}:
        named = {next(iter(datatypes)) if len(datatypes) == 1 else _DEFAULT_INPUT: named[""]}
    return InferRequest([_input(key, x, datatypes.get(key)) for key, x in named.items()]), records


def _input(name: str, value: Any, datatype: str | None) -> InferInput:
    kind = DATATYPES.get(datatype or "")
    try:
        if kind is None or kind is STRINGS:
            array = inferred_array(value)
            kind = STRINGS if array.dtype == object else BY_TYPE.get(array.dtype.name)
            if kind is None:
                raise ConversionError(f"MLServer's models take no {array.dtype}")
        else:
            array = to_array(value, kind.dtype, math.nan if kind.dtype.kind == "f" else None)
    except ConversionError as error:
        raise error.in_input(name) from None
    return InferInput(name, kind.name, list(array.shape) or [1], array.ravel().tolist())


def arrays_of(reply: InferReply) -> dict[str, Array]:
    """Return a reply's outputs as arrays, for another protocol. Raises UnwritableResult."""
    arrays = {}
    for each in reply.outputs:
        array = each.array()
        with suppress(ValueError):  # MLServer does not hold a model to the shape that it states
            array = array.reshape(each.shape)
        arrays[each.name] = as_text(array) if array.dtype == object else array
    return arrays


def signature_of(metadata: Mapping[str, Any]) -> Signature:
    """Return the signature that a model's metadata declares."""

    def field(tensor: dict[str, Any]) -> Field:
        shape = tuple(None if size < 0 else size for size in tensor["shape"])
        return declared_field(tensor["name"], DATATYPES[tensor["datatype"]].type, shape)

    inputs, outputs = (tuple(map(field, metadata.get(x) or ())) for x in ("inputs", "outputs"))
    return Signature(inputs, outputs)
