"""The tensors of a gRPC Predict."""

from contextlib import suppress
from typing import Any

from cortex.config.spec import Limits
from cortex.lib.protos import messages as fields
from cortex.lib.protos.messages import message, parse
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.binary import DATA_TYPES, read_tensor, require_within
from cortex.lib.tensor.declared import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE, RequestTensors
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.signature import Array, TensorType

_REQUEST = message("tensorflow.serving.PredictRequest")
_INPUTS, _ENTRY_VALUE, _CONTENT = 2, 2, 4


def read_predict(data: bytes) -> tuple[Any, dict[str, memoryview]]:
    """The message, less the large `tensor_content`s, which stay where they lie."""
    if len(data) >= fields.LEAST_BYTES:
        with suppress(fields.UnsupportedEncoding):
            return _without_contents(memoryview(data))
    return parse(_REQUEST, data), {}


class ProtoBody(TensorBody):
    __slots__ = ("_contents", "_limits", "_request", "declared")

    def __init__(
        self,
        request: Any,
        contents: dict[str, memoryview],
        limits: Limits,
        declared: DeclaredSignature,
    ) -> None:
        self._request, self._contents = request, contents
        self._limits, self.declared = limits, declared

    def tensors(self, reader: TensorReader) -> RequestTensors:
        protos, key = self._request.inputs, self._request.model_spec.signature_name
        require_within(protos, self._limits)
        values = {name: (proto, self._contents.get(name)) for name, proto in protos.items()}
        return RequestTensors(values, _read, key or DEFAULT_SIGNATURE, False, True)


def _read(value: tuple[Any, memoryview | None], kind: TensorType | None, fill: object) -> Array:
    proto, content = value
    if kind and (given := DATA_TYPES.get(proto.dtype)) and given.name != kind.name:
        raise ConversionError(f"expected {kind.name}, got {given.name}")
    try:
        return read_tensor(proto, content)
    except ValueError as error:
        raise ConversionError(str(error)) from None


def _without_contents(data: memoryview) -> tuple[Any, dict[str, memoryview]]:
    rest, entries = fields.split(data, _INPUTS)
    request, contents = parse(_REQUEST, rest), {}
    for entry in entries:
        key, values = fields.split(entry, _ENTRY_VALUE)
        if len(values) != 1:
            raise fields.UnsupportedEncoding
        tensor, content = fields.split(values[0], _CONTENT)
        lighter = parse(_REQUEST, fields.sized(_INPUTS, key + fields.sized(_ENTRY_VALUE, tensor)))
        for name, proto in lighter.inputs.items():
            request.inputs[name].CopyFrom(proto)
            contents[name] = content[-1] if content else memoryview(b"")
    return request, contents
