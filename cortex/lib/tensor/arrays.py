"""Values to arrays of a declared type. Nothing but float precision is ever lost."""

import base64
import math
import re
import typing
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.tensor.array_likes import as_array
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

MAX_RANK = 32
# Declares strings of any bytes, where `object` declares text. Both are held as objects.
BYTES = np.dtype("S")
# From here up a float no longer tells which whole number was written.
_EXACT_FLOATS = 2**53
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,4})?")
_NON_FINITE = re.compile(r"(?i)[-+]?(nan|inf|infinity)")
_MAX_NUMBER_LENGTH = 100
_PIECE = 65_536
_NO_SPACES = str.maketrans("", "", " \t\n\r\f\v")

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_SHORT, _LARGE = 256, 1e38
_LISTS = frozenset({list, tuple})
_NUMBERS = frozenset({float, int, bool})
_SCALARS = _NUMBERS | {str, type(None)}


class Misfit(Exception):
    """A value does not fit. `index` says where in the input, if at one place."""

    def __init__(self, problem: str, index: tuple[object, ...] = ()) -> None:
        self.problem = problem
        self.index = index

    def in_input(self, name: str) -> InputError:
        label = f"input {quote(name)}" if name else "the input"
        return InputError(f"{label}{at_index(self.index)}: {self.problem}")


def at_index(index: tuple[object, ...]) -> str:
    return f" at [{', '.join(map(quote, index))}]" if index else ""


def to_array(value: Any, dtype: np.dtype[Any], fill: object = None) -> Array:
    """The value in its own shape. `fill` stands in for None, which is refused without one."""
    if type(value) is list and dtype is _FLOAT32 and (row := _short_row(value)) is not None:
        return row
    if type(value) is np.ndarray and dtype is _FLOAT32 and value.dtype is _FLOAT64:
        if (cast := _narrow(value, dtype)) is not None:
            return cast
    elif type(value) is not list and hasattr(value, "__array__"):
        value = as_array(value)
    elif type(value) is list and value and type(value[0]) is np.ndarray and _are_alike(value):
        value = np.stack(value)
    if type(value) is np.ndarray:
        if (cast := _cast(value, dtype)) is not None:
            return cast
        if not value.size:
            return np.empty(value.shape, _holder(dtype))
        if value.size > _PIECE and value.dtype.kind in "biufUS":
            return _in_pieces(value, dtype, fill)
    shape, cells, kinds = flatten(value)
    array = _from_plain_cells(cells, kinds, dtype)
    if array is None:
        array = _from_each_cell(cells, shape, dtype, fill)
    return array.reshape(shape)


def _in_pieces(value: Array, dtype: np.dtype[Any], fill: object) -> Array:
    """Convert a large array a piece at a time, as Python's lists take many times its memory."""
    flat, array = value.ravel(), np.empty(value.size, _holder(dtype))
    for start in range(0, value.size, _PIECE):
        try:
            array[start : start + _PIECE] = to_array(flat[start : start + _PIECE], dtype, fill)
        except Misfit as misfit:
            at = start + typing.cast(int, misfit.index[0])
            raise Misfit(misfit.problem, _index(at, value.shape)) from None
    return array.reshape(value.shape)


def _short_row(value: list[Any]) -> Array | None:
    """The commonest request, for which the general way would take longer than a small model."""
    cells = value[0] if len(value) == 1 and type(value[0]) is list else value
    if len(cells) > _SHORT or not _NUMBERS.issuperset(map(type, cells)):
        return None
    try:
        return np.array(value, _FLOAT32) if math.hypot(*cells) < _LARGE else None
    except (FloatingPointError, OverflowError):
        return None


def _holder(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(object) if dtype.kind == "S" else dtype


def _are_alike(arrays: list[Any]) -> bool:
    first = arrays[0]
    return all(
        type(each) is np.ndarray and (each.dtype, each.shape) == (first.dtype, first.shape)
        for each in arrays
    )


def _cast(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """A whole array of numbers at once; None leaves it to be read cell by cell."""
    if array.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf") or dtype.kind in "OS":
        return None
    if array.dtype == dtype:
        return array
    if dtype.kind in "fc":
        return _narrow(array, dtype)
    if array.size:
        low, high = _bounds(dtype)
        if not low <= array.min().item() <= array.max().item() <= high:
            return None
        if array.dtype.kind == "f" and (array != np.floor(array)).any():
            return None
    return array.astype(dtype)


def _narrow(values: object, dtype: np.dtype[Any]) -> Array | None:
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return np.array(values, dtype)
    except (FloatingPointError, OverflowError):
        return None


def _bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def flatten(value: object) -> tuple[tuple[int, ...], list[Any], set[type]]:
    """The shape, the cells in row order, and their types. Takes a level at a time."""
    shape: tuple[int, ...] = ()
    level: list[Any] = [value]
    while True:
        kinds = set(map(type, level))
        if kinds <= _SCALARS:
            return shape, level, kinds
        if not kinds <= _LISTS:
            level = [_plain(item) for item in level]
            kinds = set(map(type, level))
            if kinds.isdisjoint(_LISTS):
                return shape, level, kinds
        if not kinds <= _LISTS or len(set(map(len, level))) > 1:
            raise _ragged(level, shape)
        shape += (len(level[0]),)
        if len(shape) > MAX_RANK:
            raise Misfit(f"has more than {MAX_RANK} dimensions")
        level = list(chain.from_iterable(level))


def _plain(item: Any) -> object:
    if hasattr(item, "__array__"):
        array = as_array(item)
        if array.dtype.kind in "mMV":  # tolist() would give bare counts of nanoseconds
            raise Misfit(f"expected numbers or text, got values of type {array.dtype}")
        return array.tolist()
    if isinstance(item, Sequence) and not isinstance(item, str | bytes | bytearray):
        return list(item)
    return item


def _ragged(level: list[Any], shape: tuple[int, ...]) -> Misfit:
    forms = [f"a list of {len(x)}" if type(x) in _LISTS else "a single value" for x in level]
    at = next(index for index, form in enumerate(forms) if form != forms[0])
    problem = f"is {forms[at]} where the first is {forms[0]}; all rows must be of one length"
    return Misfit(problem, _index(at, shape))


def _index(at: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(at, shape)))


def _from_plain_cells(cells: list[Any], kinds: set[type], dtype: np.dtype[Any]) -> Array | None:
    """The usual case, in which no cell needs a look of its own."""
    if dtype.kind == "f":
        return _narrow(cells, dtype) if kinds <= _NUMBERS else None
    if dtype.kind == "O":
        return np.array(cells, dtype) if kinds == {str} else None
    if dtype.kind in "Sc":
        return None
    if cells and kinds <= {int, bool}:
        low, high = _bounds(dtype)
        if low <= min(cells) and max(cells) <= high:
            return np.array(cells, dtype)
    return None


def _from_each_cell(
    cells: list[Any], shape: tuple[int, ...], dtype: np.dtype[Any], fill: object
) -> Array:
    readers = {"f": _float, "c": _complex, "O": _text, "S": _bytes, "b": _boolean}
    read = readers.get(dtype.kind, _integer)
    array = np.empty(len(cells), _holder(dtype))
    with np.errstate(over="raise", under="ignore"):
        for at, cell in enumerate(cells):
            try:
                if cell is None and fill is None:
                    raise Misfit(_null_problem(dtype))
                array[at] = read(fill if cell is None else cell, dtype)
            except (FloatingPointError, OverflowError):
                raise Misfit(f"{quote(cell)} is too large for {dtype}", _index(at, shape)) from None
            except Misfit as misfit:
                raise Misfit(misfit.problem, _index(at, shape)) from None
    return array


def _null_problem(dtype: np.dtype[Any]) -> str:
    choice = "nan or to a fill" if dtype.kind == "f" else "a fill"
    return f"is null; send a value, or set predictor.missing_values to {choice} in a cortex.yaml"


def _number(cell: object) -> int | float | Decimal:
    if isinstance(cell, int | float | Decimal):
        return cell
    if isinstance(cell, str) and len(cell) <= _MAX_NUMBER_LENGTH:
        text = cell.strip()
        if _DECIMAL.fullmatch(text) or _NON_FINITE.fullmatch(text):
            return Decimal(text)
    raise Misfit(f"expected a number, got {quote(cell)}")


def _float(cell: object, dtype: np.dtype[Any]) -> float:
    number = _number(cell)
    value = float(number)
    if math.isinf(value) and value != number:
        raise OverflowError
    return value


def _complex(cell: object, dtype: np.dtype[Any]) -> complex:
    return cell if isinstance(cell, complex) else _float(cell, dtype)


def _integer(cell: object, dtype: np.dtype[Any]) -> int:
    number = _number(cell)
    low, high = _bounds(dtype)
    if number == number and not low <= number <= high:
        raise Misfit(f"{quote(cell)} does not fit {dtype}, which holds {low} to {high}")
    if number != number or number != int(number):
        raise Misfit(f"expected a whole number ({dtype}), got {quote(cell)}")
    if isinstance(number, float) and abs(number) >= _EXACT_FLOATS:
        raise Misfit(f"{quote(cell)} may have lost digits; write it with no point or exponent")
    return int(number)


def _boolean(cell: object, dtype: np.dtype[Any]) -> bool:
    if isinstance(cell, int | float) and cell in (0, 1):
        return bool(cell)
    raise Misfit(f"expected true or false, got {quote(cell)}")


def _text(cell: object, dtype: np.dtype[Any]) -> str:
    if isinstance(cell, str):
        return str.__str__(cell)
    if isinstance(cell, bytes | bytearray):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise Misfit(f"expected text, got bytes that are not UTF-8: {quote(cell)}") from None
    raise Misfit(f"expected text, got {quote(cell)}")


def _bytes(cell: object, dtype: np.dtype[Any]) -> bytes:
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    try:
        if isinstance(cell, str):
            return cell.encode()
        if isinstance(cell, dict) and cell.keys() == {"b64"}:  # as in TF Serving's JSON
            return base64.b64decode(cell["b64"].translate(_NO_SPACES), validate=True)
    except (ValueError, AttributeError, TypeError):
        pass
    raise Misfit(f'expected text, bytes or {{"b64": base64 text}}, got {quote(cell)}')
