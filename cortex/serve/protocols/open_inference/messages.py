"""An inference's gRPC messages."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.protos import messages as fields
from cortex.lib.protos.messages import message, parse
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.wire.open_inference import (
    DATATYPES,
    MAX_TENSORS,
    STRINGS,
    InferReply,
    InferRequest,
    Input,
    Parameters,
    Wanted,
)
from cortex.lib.wording import quote

_REQUEST, _RESPONSE = (message(f"inference.ModelInfer{x}") for x in ("Request", "Response"))
_RAW_INPUTS, _RAW_OUTPUTS = 7, 6
_PACKED_FLOATS = {"FP32": 6, "FP64": 7}  # their fields in `contents`, which hold the raw form
_SHORT = 256


def read_message(data: bytes) -> tuple[Any, list[memoryview]]:
    """The message, and its raw tensors where they lie."""
    if len(data) >= fields.LEAST_BYTES:
        with suppress(fields.UnsupportedEncoding):
            rest, raw = fields.split(memoryview(data), _RAW_INPUTS)
            return parse(_REQUEST, rest), raw
    given = parse(_REQUEST, data)
    return given, [memoryview(each) for each in given.raw_input_contents]


def read_request(given: Any, raw: list[memoryview]) -> InferRequest:
    if len(given.inputs) + len(given.outputs) > MAX_TENSORS:
        raise InputError(f"a request names at most {MAX_TENSORS:,} tensors")
    if raw and len(raw) != len(given.inputs):
        problem = f"has {len(raw)} entries for {len(given.inputs)} inputs"
        raise InputError(f"raw_input_contents {problem}; send one for each")
    inputs = []
    for at, each in enumerate(given.inputs):
        read = Input(each.name, each.datatype, each.shape[:], None, _parameters(each.parameters))
        if raw and each.contents.ByteSize():
            raise InputError(f"input {quote(each.name)}: give contents or raw contents, not both")
        read.data = raw[at] if raw else _contents(each.contents, read)
        inputs.append(read)
    outputs = [Wanted(each.name, _parameters(each.parameters)) for each in given.outputs]
    return InferRequest(inputs, given.id, _parameters(given.parameters), outputs or None)


def write_reply(reply: InferReply, is_raw: bool) -> bytes:
    """An output that has no typed field makes all of them raw."""
    is_raw = is_raw or any(DATATYPES[each.datatype].field is None for each in reply.outputs)
    written = _RESPONSE(model_name=reply.model_name, model_version=reply.model_version, id=reply.id)
    if reply.parameters:
        write_parameters(written.parameters, reply.parameters)
    raw: list[bytes | memoryview] = []
    for each in reply.outputs:
        tensor = written.outputs.add(name=each.name, datatype=each.datatype, shape=each.shape)
        if each.parameters:
            write_parameters(tensor.parameters, each.parameters)
        if is_raw:
            content = each.raw()
            raw += [fields.opening(_RAW_OUTPUTS, len(content)), content]
        elif number := _PACKED_FLOATS.get(each.datatype):
            tensor.contents.MergeFromString(fields.sized(number, each.raw()))
        else:
            tensor.contents.SetInParent()
            field = getattr(tensor.contents, str(DATATYPES[each.datatype].field))
            field.extend(each.array().tolist())
    return b"".join([written.SerializeToString(), *raw])


def write_parameters(target: Any, parameters: Mapping[str, Any]) -> None:
    for key, value in parameters.items():
        if isinstance(value, bool):
            target[key].bool_param = value
        elif isinstance(value, int) and -(2**63) <= value < 2**64:
            setattr(target[key], "int64_param" if value < 2**63 else "uint64_param", value)
        elif isinstance(value, float):
            target[key].double_param = value
        elif value is not None:
            target[key].string_param = value if isinstance(value, str) else write_json(value)


def _parameters(given: Any) -> Parameters | None:
    if not given:
        return None
    chosen = ((key, each, each.WhichOneof("parameter_choice")) for key, each in given.items())
    return {key: getattr(each, field) for key, each, field in chosen if field}


def _contents(contents: Any, read: Input) -> Any:
    if (kind := read.kind).field is None:
        raise InputError(f"input {quote(read.name)}: {kind.name} needs raw_input_contents")
    values = getattr(contents, kind.field)
    if not values and len(others := contents.ListFields()) == 1:  # MLServer takes any field
        return others[0][1][:]
    if len(values) <= _SHORT or kind is STRINGS:
        return values[:]
    return np.array(values, kind.dtype if kind.dtype.itemsize >= 4 else np.int64)
