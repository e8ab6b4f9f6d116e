"""An inference's REST bodies: JSON, with raw tensors after it under the binary extension."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from cortex.config.spec import ApiSpec
from cortex.lib.errors import InputError, NotAcceptable
from cortex.lib.tensor.arrays import TEXT, ConversionError, to_array
from cortex.lib.tensor.json_codec import MalformedJson, exact_numbers, read_json, write_json
from cortex.lib.wire.open_inference import InferReply, InferRequest, Input, Output, Parameters
from cortex.lib.wording import quote
from cortex.serve.protocols.calls import bounded_json

JSON_LENGTH = "Inference-Header-Content-Length"
_SIZE = "binary_data_size"
_LONG_BYTES = 4096  # from here on, numbers are not made into Python's first


class _LongInput(Input):
    data: Raw = Raw()


class _LongRequest(InferRequest):
    inputs: list[_LongInput]  # type: ignore[assignment]


_read_short = msgspec.json.Decoder(InferRequest).decode
_read_long = msgspec.json.Decoder(_LongRequest).decode


def read_request(data: bytes, json_length: str | None, spec: ApiSpec) -> InferRequest:
    if json_length is None:
        request, tensors = _read_json(bounded_json(data, spec)), memoryview(b"")
    else:
        text = json_length.strip()
        if not (text.isascii() and text.isdecimal() and len(text) < 20) or int(text) > len(data):
            problem = f"expected a number up to the body's {len(data)} bytes"
            raise InputError(f"{JSON_LENGTH}: {problem}, got {quote(json_length)}")
        request = _read_json(bounded_json(data[: int(text)], spec))
        tensors = memoryview(data)[int(text) :]
    for each in request.inputs:
        if each.parameters and (size := each.parameters.pop(_SIZE, None)) is not None:
            if type(size) is not int or not 0 <= size <= len(tensors):
                problem = f"{_SIZE} is {quote(size)}, and {len(tensors)} bytes are left for it"
                raise InputError(f"input {quote(each.name)}: {problem}; see {JSON_LENGTH}")
            if each.data is not None:
                raise InputError(f'input {quote(each.name)}: give "data" or {_SIZE}, not both')
            each.data, tensors = tensors[:size], tensors[size:]
        elif each.data is None:
            raise InputError(f'input {quote(each.name)}: it has no "data"')
    if len(tensors):
        raise InputError(f"the body has {len(tensors)} bytes that no input's {_SIZE} accounts for")
    return request


def write_reply(
    reply: InferReply, is_binary: Callable[[str], bool] | None
) -> list[bytes | memoryview]:
    """The JSON, and each raw tensor."""
    outputs, raw = [], []
    for each in reply.outputs:
        entry: dict[str, Any] = {"name": each.name, "shape": each.shape, "datatype": each.datatype}
        if is_binary and is_binary(each.name):
            raw.append(each.raw())
            entry["parameters"] = (each.parameters or {}) | {_SIZE: len(raw[-1])}
        else:
            if each.parameters is not None:
                entry["parameters"] = each.parameters
            entry["data"] = _json_data(each) if type(each.data) is np.ndarray else each.data
        outputs.append(entry)
    body: dict[str, Any] = {"model_name": reply.model_name}
    if reply.model_version is not None:
        body["model_version"] = reply.model_version
    body["id"] = reply.id
    if reply.parameters is not None:
        body["parameters"] = reply.parameters
    body["outputs"] = outputs
    return [write_json(body), *raw]


def binary_outputs(request: InferRequest) -> Callable[[str], bool] | None:
    """Which are to be raw, if any may be."""
    if not request.parameters and not request.outputs:
        return None
    default = _flag(request.parameters, "binary_data_output", False)
    chosen = {x.name: _flag(x.parameters, "binary_data", default) for x in request.outputs or ()}
    return lambda name: chosen.get(name, default)


def _flag(parameters: Parameters | None, key: str, default: bool) -> bool:
    value = parameters.pop(key, None) if parameters else None
    if value is not None and type(value) is not bool:
        raise InputError(f"the parameter {key} is true or false, not {quote(value)}")
    return default if value is None else value


def _read_json(data: bytes) -> InferRequest:
    if not data:
        raise MalformedJson('the body is empty; send JSON with "inputs"')
    try:
        if len(data) < _LONG_BYTES:
            return _read_short(data)
        request = _read_long(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        try:  # it may have NaN, a byte order mark or 2.0 for a size, and if not, this says where
            return msgspec.convert(read_json(data), InferRequest, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`", '"').replace("$.", "").lower()
            raise InputError(f"this is not an inference request: {problem}") from None
    for each in request.inputs:
        each.data = each.data if len(each.data) and each.data != Raw(b"null") else None  # type: ignore[assignment]
    return request


def _json_data(output: Output) -> object:
    """NaN is null, as in MLServer. An infinity must not be, or it would be read back as NaN."""
    flat = output.data.ravel()
    if flat.dtype != object:
        return exact_numbers(flat, b"null")
    try:
        return to_array(flat, TEXT)
    except ConversionError:
        raise not_text_error(output.name) from None


def not_text_error(output: str) -> NotAcceptable:
    """Return the error for an output of bytes that cannot be written as JSON."""
    return NotAcceptable(
        f"the output {quote(output)} is not UTF-8, which JSON cannot carry; "
        "ask for it with the parameter binary_data"
    )
