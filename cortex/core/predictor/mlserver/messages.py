"""Between our V2 requests and replies and MLServer's objects."""

import math
from typing import Any

import numpy as np
from mlserver.types import InferenceRequest, InferenceResponse
from msgspec.structs import replace

from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError, flatten, to_array
from cortex.lib.wire.open_inference import (
    BF16,
    DATATYPES,
    STRINGS,
    InferReply,
    InferRequest,
    Input,
    Output,
    Parameters,
    raw_strings,
)
from cortex.lib.wording import one_line, quote

_NUMBERS = {int, float, bool, type(None)}


def their_request(request: InferRequest, limit: int, headers: dict[str, str]) -> InferenceRequest:
    """Raises HTTPError."""
    request.check(limit, open_sizes=True)
    given: dict[str, Any] = {
        "id": request.id,
        "parameters": (request.parameters or {}) | {"headers": dict(headers)},
        "inputs": [
            _tensor(x.name, x.parameters)
            | {"datatype": x.datatype, "shape": x.shape, "data": _data(x)}
            for x in request.inputs
        ],
    }
    if request.outputs is not None:
        given["outputs"] = [_tensor(each.name, each.parameters) for each in request.outputs]
    try:
        return InferenceRequest.model_validate(given)
    except ValueError as error:
        raise InputError(first_problem(error)[1]) from None


def our_reply(response: InferenceResponse) -> InferReply:
    """It leaves the response as it is, since a batch's responses share their parameters."""
    if not isinstance(response, InferenceResponse):
        raise UnwritableResult(f"the model gave {type(response).__name__}, not InferenceResponse")
    parameters = _dumped(response.parameters) or {}
    headers = {str(name): str(x) for name, x in (parameters.pop("headers", None) or {}).items()}
    outputs = list(map(_output, response.outputs))
    return InferReply(response.model_name, response.model_version, "", outputs, parameters, headers)


def first_problem(error: Any) -> tuple[tuple[str | int, ...], str]:
    """Where it lies, and a line for it, from one of pydantic's errors."""
    if not hasattr(error, "errors"):
        return (), one_line(str(error))
    first = error.errors()[0]
    place, text = first["loc"], first["msg"].removeprefix("Input ")
    dotted = ".".join(map(str, place))[:200]
    if first["type"] == "missing":
        return place[:-1], f"the key {quote(dotted)} is required"
    return place, f"{dotted}: {text}, got {quote(first['input'])}"


def _tensor(name: str, parameters: Parameters | None) -> dict[str, Any]:
    return {"name": name} if parameters is None else {"name": name, "parameters": parameters}


def _data(given: Input) -> Any:
    """As MLServer would hand it over: JSON as it came, and anything else as a flat list."""
    kind, data = given.kind, given.values()
    try:
        if kind is BF16:
            raise ConversionError("MLServer's models take no BF16; send FP32")
        if kind is STRINGS:  # their shapes count strings for one codec, and bytes for another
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
                to_array(cells, np.dtype(np.float64), math.nan)
    except ConversionError as misfit:
        raise misfit.in_input(given.name) from None
    return data


def _output(given: Any) -> Output:
    datatype, data = getattr(given.datatype, "value", given.datatype), given.data
    if datatype not in DATATYPES:
        raise UnwritableResult(f"the output {quote(given.name)} has the datatype {quote(datatype)}")
    data = getattr(data, "root", data)
    if datatype == STRINGS.name:
        data = _strings(data.tolist() if isinstance(data, np.ndarray) else data)
    elif isinstance(data, list | np.ndarray):
        data = data.copy()  # the model's next call may run before this one is written
    shape = [int(size) for size in given.shape]
    return Output(given.name, datatype, shape, data, _dumped(given.parameters))


def _strings(data: Any) -> Any:
    """Text, for JSON. What is not UTF-8 becomes an array, which only the binary forms carry."""
    try:
        return _text(data)
    except UnicodeDecodeError:
        cells = flatten(data)[1]
        return np.fromiter(cells, object, len(cells))


def _text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_text(each) for each in value]
    if isinstance(value, dict):
        return {key: _text(each) for key, each in value.items()}
    return value.decode() if isinstance(value, bytes) else value


def _dumped(parameters: Any) -> Parameters | None:
    """A model may have assigned a plain dict."""
    if parameters is None:
        return None
    return dict(parameters if isinstance(parameters, dict) else parameters.model_dump())
