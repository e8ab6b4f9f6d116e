"""A message as the body of a predictor that is not written for Seldon."""

from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.call import Body
from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import ConversionError, as_text, to_array
from cortex.lib.tensor.binding import match_keys
from cortex.lib.tensor.declared import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import RequestTensors, require_distinct
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.wire.seldon import Message
from cortex.lib.wire.seldon_replies import EXACT_DOUBLES
from cortex.lib.wording import listing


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
