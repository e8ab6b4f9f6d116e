"""For the protocols other than V2: their values as a V2 request, and its reply as arrays."""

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
    InferReply,
    InferRequest,
    Input,
    Output,
    Parameters,
    raw_strings,
)
from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError, as_text, flatten, inferred_array, to_array
from cortex.lib.tensor.declared import TensorBody
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing, one_line, quote

UNNAMED = "input-1"  # as MLServer's request codecs name it


def request_from(body: Body, declared: Mapping[str, str | None]) -> tuple[InferRequest, int | None]:
    """And how many records it was, if a list of them. `declared` has datatypes, by input."""
    given = body.arrays() if isinstance(body, TensorBody) else body.payload()
    records = None
    if isinstance(given, list) and given and isinstance(first := given[0], dict):
        for row, record in enumerate(given):
            if not isinstance(record, dict) or record.keys() != first.keys():
                raise InputError(f"row {row}: expected {listing(first)}, got {quote(record)}")
        given, records = {key: [each[key] for each in given] for key in first}, len(given)
    named = given if isinstance(given, Mapping) else {"": given}
    if len(named) > MAX_TENSORS:
        raise InputError(f"a request names at most {MAX_TENSORS:,} tensors")
    if named.keys() == {""}:
        named = {next(iter(declared)) if len(declared) == 1 else UNNAMED: named[""]}
    return InferRequest([_input(key, x, declared.get(key)) for key, x in named.items()]), records


def arrays_of(reply: InferReply) -> dict[str, Array]:
    """Raises UnwritableResult."""
    arrays = {}
    for each in reply.outputs:
        array = each.array()
        with suppress(ValueError):  # MLServer does not hold a model to the shape that it states
            array = array.reshape(each.shape)
        arrays[each.name] = as_text(array) if array.dtype == object else array
    return arrays


def _input(name: str, value: Any, datatype: str | None) -> Input:
    kind = DATATYPES.get(datatype or "")
    try:
        if kind is None or kind is STRINGS:
            array = inferred_array(value)
            kind = STRINGS if array.dtype == object else BY_TYPE.get(array.dtype.name)
            if kind is None:
                raise ConversionError(f"MLServer's models take no {array.dtype}")
        else:
            array = to_array(value, kind.dtype, math.nan if kind.dtype.kind == "f" else None)
    except ConversionError as misfit:
        raise misfit.in_input(name) from None
    return Input(name, kind.name, list(array.shape) or [1], array.ravel().tolist())


# Between our V2 requests and replies and MLServer's objects.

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
