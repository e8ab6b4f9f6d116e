"""The JSON of `:predict`, in its row and column forms."""

from functools import cache
from typing import Any

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import BYTES, ConversionError, flatten, inferred_array, to_array
from cortex.lib.tensor.declared import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE, RequestTensors
from cortex.lib.tensor.json_codec import (
    MalformedJson,
    TensorReader,
    exact_numbers,
    read_json,
    text_or_base64,
    write_json,
)
from cortex.lib.tensor.results import Tensor, no_rows_error, to_row_tensors, to_tensors
from cortex.lib.tensor.signature import Array, Field, TensorType
from cortex.lib.wording import listing, quote

_FORMS = ("instances", "inputs")
_SEND_INPUTS = 'send "inputs" in place of "instances"'
# By the kind of NumPy's type: what JSON may have, and in words.
_ACCEPTED: dict[str, tuple[set[type], str]] = {
    "f": ({int, float}, "a number"),
    **dict.fromkeys("iu", ({int}, "a whole number with no point")),
    "b": ({bool}, "true or false"),
    **dict.fromkeys("OS", ({str, dict}, 'text or {"b64": ...}')),
}


class PredictBody(TensorBody):
    __slots__ = ("_data", "_instances", "declared")

    def __init__(self, data: bytes, declared: DeclaredSignature) -> None:
        self._data, self.declared = data, declared
        self._instances: dict[str, Any] | None = None  # as columns, once they have been read

    def tensors(self, reader: TensorReader) -> RequestTensors:
        body = read_object(self._data, _envelope(reader))
        forms = [form for form in _FORMS if form in body]
        if len(forms) != 1:
            raise InputError(f'expected one of "instances" and "inputs", got {listing(body)}')
        value, is_rows = body[forms[0]], forms[0] == "instances"
        values = _columns(value) if is_rows else value if _is_named(value) else {"": value}
        self._instances = values if is_rows else None
        return RequestTensors(values, _read, signature_in(body), not is_rows, True)

    def write(self, result: Any) -> bytes:
        if self._instances is not None:
            columns = self._instances.values()
            count = max(map(len, columns), default=0)
            tensors = to_row_tensors(result, self.declared.signature, count, columns)
            return write_json({"predictions": _rows(tensors, count)})
        named = {x.name: _json(x.name, x.array) for x in to_tensors(result, self.declared.outputs)}
        return write_json({"outputs": next(iter(named.values())) if len(named) == 1 else named})


def read_object(data: bytes, reader: TensorReader | None = None) -> dict[str, Any]:
    if not data:
        raise MalformedJson("the body is empty; send JSON")
    body = reader.read(data) if reader else read_json(data)
    if not isinstance(body, dict):
        raise InputError(f"expected a JSON object, got {quote(body)}")
    return body


def signature_in(body: dict[str, Any]) -> str:
    if not isinstance(name := body.get("signature_name", ""), str):
        raise InputError(f"signature_name is text, not {quote(name)}")
    return name or DEFAULT_SIGNATURE


def _envelope(reader: TensorReader) -> TensorReader | None:
    """What reads a lone input's numbers straight into an array."""
    kind = reader.inputs[0].type if len(reader.inputs) == 1 else None
    return _envelope_of(kind.dtype) if isinstance(kind, TensorType) else None


@cache
def _envelope_of(dtype: np.dtype[Any]) -> TensorReader:
    return TensorReader(tuple(Field(x, TensorType(dtype.name, dtype, None)) for x in _FORMS))


def _is_named(value: object) -> bool:
    return type(value) is dict and not (len(value) == 1 and isinstance(value.get("b64"), str))


def _columns(rows: Any) -> dict[str, Any]:
    if type(rows) not in (list, np.ndarray) or not len(rows):
        raise InputError(f'"instances" is a list with at least one row, not {quote(rows)}')
    if type(rows) is np.ndarray or not _is_named(first := rows[0]):
        return {"": rows}
    for at, row in enumerate(rows):
        if not _is_named(row) or row.keys() != first.keys():
            raise InputError(f"instance {at}: expected the keys {listing(first)}, got {quote(row)}")
    return {name: [row[name] for row in rows] for name in first}


def _read(value: Any, kind: TensorType | None, fill: object) -> Array:
    """Stricter than /predict, as TF Serving is."""
    if type(value) is np.ndarray:
        return value
    if kind is None:
        return inferred_array(value)
    if kind.dtype.kind not in _ACCEPTED:
        raise ConversionError(f"{kind.name} has no JSON form; use gRPC")
    (shape, cells, kinds), (accepted, words) = flatten(value), _ACCEPTED[kind.dtype.kind]
    if not kinds <= accepted:
        at = next(at for at, cell in enumerate(cells) if type(cell) not in accepted)
        index = tuple(map(int, np.unravel_index(at, shape)))
        raise ConversionError(f"expected {words} ({kind.name}), got {quote(cells[at])}", index)
    return to_array(cells, BYTES if kind.name == "string" else kind.dtype).reshape(shape)


def _json(name: str, array: Array) -> object:
    return text_or_base64(name, array).tolist() if array.dtype == object else exact_numbers(array)


def _rows(tensors: list[Tensor], count: int) -> object:
    """Return the predictions for `count` instances, or raise InputError if they may be mixed up."""
    # Outputs with no axis of that length cannot pass for one row to each instance, so they are
    # written along their first axis, as TF Serving does.
    for each in tensors:
        if each.lacks_rows and count in each.array.shape:
            raise no_rows_error(each.name, each.array, count, _SEND_INPUTS)
    counts = {each.array.shape[:1] for each in tensors}
    if len(counts) != 1 or () in counts:
        shapes = {each.name: list(each.array.shape) for each in tensors}
        raise InputError(
            f"the outputs {quote(shapes)} have no first axis in common; {_SEND_INPUTS}"
        )
    if len(tensors) == 1:
        return _json(tensors[0].name, tensors[0].array)
    rows = range(len(tensors[0].array))
    return [{each.name: _json(each.name, each.array[at, ...]) for each in tensors} for at in rows]
