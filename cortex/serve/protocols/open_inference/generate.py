"""The generate extension's own bodies, in which tensors are plain members of a JSON object."""

from contextlib import suppress
from typing import Any

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import TEXT, ConversionError, inferred_array, to_array
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import TensorReader, read_json, write_json
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.wire.open_inference import STRINGS, InferBody, InferReply, InferRequest, Input
from cortex.lib.wording import quote
from cortex.serve.protocols.open_inference.bodies import not_text_error

TEXT_INPUT, TEXT_OUTPUT = "text_input", "text_output"


class GenerateBody(InferBody):
    """Gives a model the text, and as further tensors the parameters that it has inputs for."""

    __slots__ = ()

    def tensors(self, reader: TensorReader) -> RequestTensors:
        parameters, declared = dict(self.request.parameters or {}), reader.inputs
        values: dict[str, Any] = {}
        for name in (x.name for x in declared if parameters.get(x.name) is not None):
            values[name] = parameters.pop(name)
        for name, value in () if declared else parameters.items():
            with suppress(ConversionError):  # it has no tensor form
                values[name] = inferred_array(value)
        texts = [x.name for x in declared if x.type.name == "string" and x.name not in values]
        name = texts[0] if len(texts) == 1 else TEXT_INPUT
        values[name] = self.request.inputs[0].data[0]
        return RequestTensors(values, _read, parameters=parameters)


def read_generate(data: bytes) -> InferRequest | None:
    """Return the request in a `{"text_input": ...}` body, or None if the body has another form."""
    given = read_json(data) if TEXT_INPUT.encode() in data else None
    if not isinstance(given, dict) or TEXT_INPUT not in given or "inputs" in given:
        return None
    text, name, parameters = (given.pop(key, None) for key in (TEXT_INPUT, "id", "parameters"))
    if not isinstance(text, str):
        raise InputError(f"{TEXT_INPUT}: expected text, got {quote(text)}")
    if not isinstance(name, str | None):
        raise InputError(f"id: expected text, got {quote(name)}")
    if not isinstance(parameters, dict | None):
        raise InputError(f"parameters: expected an object, got {quote(parameters)}")
    for key in given.keys() & (parameters or {}).keys():
        raise InputError(f"the parameter {quote(key)} is given twice")
    text_input = Input(TEXT_INPUT, STRINGS.name, [1], [text])
    return InferRequest([text_input], name, given | (parameters or {}) or None)


def write_generated(reply: InferReply) -> bytes:
    """Write each output as a member of the reply. The only one of text is `text_output`."""
    body: dict[str, Any] = {"id": reply.id, "model_name": reply.model_name}
    body["model_version"] = reply.model_version or ""
    texts = [each.name for each in reply.outputs if each.datatype == STRINGS.name]
    outputs = {}
    for each in reply.outputs:
        try:
            flat = to_array(each.array(), TEXT) if each.name in texts else each.array()
        except ConversionError:
            raise not_text_error(each.name) from None
        is_renamed = texts == [each.name] and all(x.name != TEXT_OUTPUT for x in reply.outputs)
        outputs[TEXT_OUTPUT if is_renamed else each.name] = flat[0] if len(flat) == 1 else flat
    return write_json(body | outputs)


def _read(value: Any, kind: TensorType | None, fill: object) -> Array:
    """Make a single value a tensor of one element, unless the model declares a scalar."""
    array = inferred_array(value) if kind is None else to_array(value, kind.dtype, fill)
    return array if kind and kind.shape == () else np.atleast_1d(array)
