"""Arrays from values that nothing declares a type for. No value is altered on the way."""

from typing import Any

import numpy as np

from cortex.lib.tensor.array_likes import as_array
from cortex.lib.tensor.arrays import BYTES, MAX_RANK, Misfit, flatten, to_array
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

TEXT = np.dtype(object)
_PLAIN = frozenset({float, int, bool, str, bytes})


def inferred_array(value: Any) -> Array:
    """Whole numbers are int64, and others float64. Strings are objects. Raises Misfit."""
    if hasattr(value, "__array__"):
        array = as_array(value)
        if array.dtype.kind in "biufc":
            return array
        if array.dtype.name.startswith(("bfloat", "float8")):
            return array.astype(np.float32)
        if not array.size:
            return np.empty(array.shape, TEXT)
        value = array
    elif isinstance(value, list | tuple) and (dtype := _shared_dtype(value)) is not None:
        return to_array(value, dtype)
    shape, cells, kinds = flatten(value)
    return to_array(cells, _dtype(cells, kinds)).reshape(shape)


def as_text(strings: Array) -> Array:
    """With `str` elements if all are UTF-8, so that every wire form gives user code the same."""
    try:
        return to_array(strings, TEXT)
    except Misfit:
        return to_array(strings, BYTES)


def _shared_dtype(level: Any) -> np.dtype[Any] | None:
    """That of NumPy's scalars or arrays in nested lists, if they all have the same."""
    for _ in range(MAX_RANK):
        if not level or not isinstance(level[0], list | tuple):
            break
        level = [x for each in level for x in (each if isinstance(each, list | tuple) else [each])]
    if not level or type(level[0]) in _PLAIN:
        return None
    dtypes = {as_array(x).dtype if hasattr(x, "__array__") else TEXT for x in level}
    return dtypes.pop() if len(dtypes) == 1 and next(iter(dtypes)).kind in "biufc" else None


def _dtype(cells: list[Any], kinds: set[type]) -> np.dtype[Any]:
    def are(*bases: type) -> bool:
        return all(issubclass(kind, bases) for kind in kinds)

    if not cells:
        return np.dtype(np.float64)
    if are(bool):
        return np.dtype(bool)
    if are(int):
        return np.dtype(np.uint64 if max(cells) >= 2**63 else np.int64)
    if are(int, float):
        for cell in () if are(float) else cells:
            if isinstance(cell, int) and abs(cell) > 2**53:
                raise Misfit(f"{quote(cell)} lies among floats, and as one would lose digits")
        return np.dtype(np.float64)
    if are(str):
        return TEXT
    if are(str, bytes, bytearray, dict) and all(map(_is_string, cells)):
        return BYTES
    is_number = isinstance(cells[0], int | float)
    odd = next(x for x in cells if not (isinstance(x, int | float) if is_number else _is_string(x)))
    raise Misfit(f"expected only numbers or only text, got {quote(odd)}")


def _is_string(cell: object) -> bool:
    return cell.keys() == {"b64"} if isinstance(cell, dict) else isinstance(cell, str | bytes)
