"""Converts values to NumPy arrays, of a declared type or of an inferred one.

No conversion loses anything but the precision of a float. A value that would be altered raises
ConversionError instead.
"""

import base64
import math
import re
import sys
from collections.abc import Iterable, Sequence, Set
from decimal import Decimal
from itertools import chain
from typing import Any, cast

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

MAX_RANK = 32
# The dtypes that declare strings: of text, or of any bytes. Arrays of both hold Python objects.
TEXT = np.dtype(object)
BYTES = np.dtype("S")
# The dtype that declares cells which reach the model as the caller sent them, lists and objects
# too. Its arrays hold Python objects. The module `untyped` has the kinds of such input.
ANY = np.dtype("V")
# As a fill, this keeps a value missing: as NaN among floats, and otherwise as None among objects.
KEEP_MISSING: Any = object()
# From this size up, a float no longer tells which whole number was written.
_MAX_EXACT_FLOAT = 2**53
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,4})?")
_NON_FINITE = re.compile(r"(?i)[-+]?(nan|inf|infinity)")
_MAX_NUMBER_LENGTH = 100
_CHUNK_SIZE = 65_536
_NO_SPACES = str.maketrans("", "", " \t\n\r\f\v")

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_SHORT_ROW, _NEAR_FLOAT32_MAX = 256, 1e38
_LISTS = frozenset({list, tuple})
_NUMBERS = frozenset({float, int, bool})
_SCALARS = _NUMBERS | {str, type(None)}
_PYTHON_SCALARS = frozenset({float, int, bool, str, bytes})

# For each dtype: the Python types that it takes with no check but that of its bounds, and those.
_PLAIN_CELLS: dict[np.dtype[Any], tuple[Set[type], float, float]] = {
    _FLOAT64: (_NUMBERS, -sys.float_info.max, sys.float_info.max),
    _FLOAT32: (_NUMBERS, -_NEAR_FLOAT32_MAX, _NEAR_FLOAT32_MAX),
    np.dtype(bool): ({bool}, 0, 1),
    TEXT: ({str}, 0, 0),
    ANY: (_NUMBERS | {str}, 0, 0),
    **{np.dtype(x): ({int}, np.iinfo(x).min, np.iinfo(x).max) for x in np.typecodes["AllInteger"]},
}
_NO_PLAIN_CELLS: tuple[Set[type], float, float] = (set(), 0, 0)


class ConversionError(Exception):
    """A value does not fit its type. `index` is the position of the bad cell, or empty."""

    def __init__(self, problem: str, index: tuple[object, ...] = ()) -> None:
        self.problem = problem
        self.index = index

    def in_input(self, name: str) -> InputError:
        """Return the error to give the caller, naming the input."""
        label = f"input {quote(name)}" if name else "the input"
        return InputError(f"{label}{at_index(self.index)}: {self.problem}")


def at_index(index: tuple[object, ...]) -> str:
    """Return a position as a part of a message, such as " at [0, 2]"."""
    return f" at [{', '.join(map(quote, index))}]" if index else ""


def to_array(value: Any, dtype: np.dtype[Any], fill: object = None) -> Array:
    """Return a value as an array of that type, in its own shape.

    `fill` replaces None, which is refused if there is no fill.
    """
    if type(value) is list and len(value) == 1 and (cell := one_cell(value[0], dtype)) is not None:
        return cell
    if dtype is ANY:
        return _as_cells(value, fill)
    # The fast conversions come first. Only the last, cell by cell, can say which cell is bad.
    if type(value) is list and dtype is _FLOAT32 and (row := _short_row(value)) is not None:
        return row
    if type(value) is np.ndarray and dtype is _FLOAT32 and value.dtype is _FLOAT64:
        if (converted := _cast_floats(value, dtype)) is not None:
            return converted
    elif type(value) is not list and hasattr(value, "__array__"):
        value = as_array(value)
    elif type(value) is list and value and type(value[0]) is np.ndarray and _are_alike(value):
        value = np.stack(value)
    if type(value) is np.ndarray:
        if (converted := _cast(value, dtype)) is not None:
            return converted
        if dtype is TEXT and value.dtype == TEXT:
            allowed = {str, type(None)} if fill is KEEP_MISSING else {str}
            if allowed.issuperset(map(type, value.ravel().tolist())):
                return value
        if not value.size:
            return np.empty(value.shape, _storage_dtype(dtype))
        if value.size > _CHUNK_SIZE and value.dtype.kind in "biufUS" and fill is not KEEP_MISSING:
            return _convert_in_chunks(value, dtype, fill)
    shape, cells, kinds = flatten(value)
    array = _from_plain_cells(cells, kinds, dtype)
    if array is None and fill is KEEP_MISSING:
        array = _keeping_missing(cells, shape, dtype)
    elif array is None:
        array = _from_each_cell(cells, shape, dtype, fill)
    return array.reshape(shape)


def one_cell(cell: Any, dtype: np.dtype[Any], rank: int = 1) -> Array | None:
    """Return a plain value as an array of one element, or None if it needs a closer look.

    A request with one record needs this for each column, and it is many times quicker than the
    general way.
    """
    types, low, high = _PLAIN_CELLS.get(dtype, _NO_PLAIN_CELLS)
    if type(cell) not in types:
        return None
    if dtype.kind in "OV":  # text and untyped cells have no bounds
        return np.array(cell, TEXT, ndmin=rank)
    return np.array(cell, dtype, ndmin=rank) if low <= cell <= high else None


def object_array(value: object) -> Array:
    """Return nested lists as an array of objects, with each cell as it is."""
    shape, cells, _ = flatten(value)
    return object_column(cells).reshape(shape)


def object_column(cells: Sequence[Any]) -> Array:
    """Return cells as a flat array of objects, with any lists among them left whole."""
    return np.fromiter(cells, object, len(cells))


def inferred_array(value: Any) -> Array:
    """Return a value as an array, when nothing declares its type.

    Whole numbers become int64 and other numbers float64. Strings become objects.
    """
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
    return to_array(cells, _infer_dtype(cells, kinds)).reshape(shape)


def as_text(strings: Array) -> Array:
    """Return an array of strings with `str` elements if all are UTF-8, and otherwise `bytes`."""
    try:
        return to_array(strings, TEXT)
    except ConversionError:
        return to_array(strings, BYTES)


def as_array(value: Any) -> Array:
    """Return a pandas, PyTorch or masked array as a NumPy array, without importing its library.

    Where one NumPy type would alter some cell, the array holds objects, with None for a missing
    value.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        if not np.ma.is_masked(value):
            return np.asarray(value)
        cells = _with_nulls(np.asarray(value).flat, np.ma.getmaskarray(value).flat)
        return cells.reshape(value.shape)
    if hasattr(value, "isna"):
        return _from_pandas(value)
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype).endswith("bfloat16") else value).numpy()
    return np.asarray(value)


def flatten(value: object) -> tuple[tuple[int, ...], list[Any], set[type]]:
    """Return the shape of nested lists, their cells in row order, and the cells' types."""
    if type(value) is np.ndarray and value.ndim > 1:  # a list for each row could fill memory
        cells: Any = _to_python(value.ravel())
        if (kinds := set(map(type, cells))) - {bytes} <= _SCALARS:
            return value.shape, cells, kinds
    shape: tuple[int, ...] = ()
    level: list[Any] = [value]
    while True:
        kinds = set(map(type, level))
        if kinds <= _SCALARS:
            return shape, level, kinds
        if not kinds <= _LISTS:
            level = [_to_python(item) for item in level]
            kinds = set(map(type, level))
            if kinds.isdisjoint(_LISTS):
                return shape, level, kinds
        if not kinds <= _LISTS or len(set(map(len, level))) > 1:
            raise _ragged_error(level, shape)
        shape += (len(level[0]),)
        if len(shape) > MAX_RANK:
            raise ConversionError(f"has more than {MAX_RANK} dimensions")
        level = list(chain.from_iterable(level))


def to_bfloat16_bits(name: str, array: Array) -> Array:
    """Round the float32 input `name` to bfloat16, ties to even, and return the bits as uint16.

    NumPy lacks bfloat16. Its bits are the upper half of a float32's.
    """
    bits = array.ravel().view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    halves = np.where(np.isnan(array).ravel(), 0x7FC0, rounded).astype(np.uint16)
    if ((halves & 0x7FFF == 0x7F80) & np.isfinite(array).ravel()).any():
        raise InputError(f"input {quote(name)}: a value is too large for bfloat16")
    return halves.reshape(array.shape)


def from_bfloat16_bits(bits: Array) -> Array:
    """Return the float32 values of bfloat16 bits."""
    return (bits.ravel().astype(np.uint32) << 16).view(np.float32).reshape(bits.shape)


def _from_pandas(value: Any) -> Array:
    """Convert a series or a frame. pandas would make floats of integers beside a float or a gap."""
    if value.ndim == 1:
        if isinstance(value.dtype, np.dtype):
            return np.asarray(value)
        return _with_nulls(getattr(value, "array", value), value.isna())
    columns = [_from_pandas(column) for _, column in value.items()]
    if len({column.dtype for column in columns}) > 1:
        columns = [np.fromiter(column, object) for column in columns]
    return np.stack(columns, axis=1) if columns else np.asarray(value)


def _with_nulls(cells: Iterable[object], gaps: Iterable[object]) -> Array:
    return np.fromiter((None if gap else x for x, gap in zip(cells, gaps, strict=True)), object)


def _convert_in_chunks(value: Array, dtype: np.dtype[Any], fill: object) -> Array:
    """Convert a large array a piece at a time, as Python's lists take many times its memory."""
    flat, array = value.ravel(), np.empty(value.size, _storage_dtype(dtype))
    for start in range(0, value.size, _CHUNK_SIZE):
        try:
            array[start : start + _CHUNK_SIZE] = to_array(
                flat[start : start + _CHUNK_SIZE], dtype, fill
            )
        except ConversionError as error:
            at = start + cast(int, error.index[0])
            raise ConversionError(error.problem, _position(at, value.shape)) from None
    return array.reshape(value.shape)


def _short_row(value: list[Any]) -> Array | None:
    """Convert one short row of numbers to float32 quickly, or return None.

    This is the commonest request, and the general way takes longer than a small model does.
    """
    cells = value[0] if len(value) == 1 and type(value[0]) is list else value
    if len(cells) > _SHORT_ROW or not _NUMBERS.issuperset(map(type, cells)):
        return None
    try:
        return np.array(value, _FLOAT32) if math.hypot(*cells) < _NEAR_FLOAT32_MAX else None
    except (FloatingPointError, OverflowError):
        return None


def _storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return TEXT if dtype.kind == "S" else dtype


def _are_alike(arrays: list[Any]) -> bool:
    first = arrays[0]
    return all(
        type(each) is np.ndarray and (each.dtype, each.shape) == (first.dtype, first.shape)
        for each in arrays
    )


def _cast(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Cast an array of numbers as a whole, or return None if it must be read cell by cell."""
    if array.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf") or dtype.kind in "OS":
        return None
    if array.dtype == dtype:
        return array
    if dtype.kind in "fc":
        return _cast_floats(array, dtype)
    if array.size:
        low, high = _bounds(dtype)
        if not low <= array.min().item() <= array.max().item() <= high:
            return None
        if array.dtype.kind == "f" and (array != np.floor(array)).any():
            return None
    return array.astype(dtype)


def _cast_floats(values: object, dtype: np.dtype[Any]) -> Array | None:
    """Return the values in a float type, or None if one is too large for it."""
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return np.array(values, dtype)
    except (FloatingPointError, OverflowError):
        return None


def _bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _to_python(item: Any) -> object:
    if hasattr(item, "__array__"):
        array = as_array(item)
        if array.dtype.kind in "mMV":  # tolist() would give plain counts of nanoseconds
            raise ConversionError(f"expected numbers or text, got values of type {array.dtype}")
        return array.tolist()
    if isinstance(item, Sequence) and not isinstance(item, str | bytes | bytearray):
        return list(item)
    return item


def _ragged_error(level: list[Any], shape: tuple[int, ...]) -> ConversionError:
    forms = [f"a list of {len(x)}" if type(x) in _LISTS else "a single value" for x in level]
    at = next(index for index, form in enumerate(forms) if form != forms[0])
    problem = f"is {forms[at]} where the first is {forms[0]}; all rows must be of one length"
    return ConversionError(problem, _position(at, shape))


def _position(at: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(at, shape)))


def _from_plain_cells(cells: list[Any], kinds: set[type], dtype: np.dtype[Any]) -> Array | None:
    """Convert all cells at once, or return None if some need a check of their own."""
    if dtype.kind == "f":
        return _cast_floats(cells, dtype) if kinds <= _NUMBERS else None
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
    """Convert the cells one by one, so that an error can say which does not fit."""
    read = _CELL_READERS.get(dtype.kind, _read_integer)
    array = np.empty(len(cells), _storage_dtype(dtype))
    with np.errstate(over="raise", under="ignore"):
        for at, cell in enumerate(cells):
            try:
                if cell is None and fill is None:
                    raise ConversionError(_null_problem(dtype))
                array[at] = read(fill if cell is None else cell, dtype)
            except (FloatingPointError, OverflowError):
                raise ConversionError(
                    f"{quote(cell)} is too large for {dtype}", _position(at, shape)
                ) from None
            except ConversionError as error:
                raise ConversionError(error.problem, _position(at, shape)) from None
    return array


def _keeping_missing(cells: list[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Convert cells of which some may be None or NaN, and keep those missing."""
    if dtype.kind == "f":
        numbers = [math.nan if x is None else x for x in cells]
        array = _from_plain_cells(numbers, set(map(type, numbers)), dtype)
        return _from_each_cell(numbers, shape, dtype, None) if array is None else array
    present = [at for at, x in enumerate(cells) if x is not None and x == x]
    try:
        values = to_array([cells[at] for at in present], dtype) if present else None
    except ConversionError as error:
        at = present[cast(int, error.index[0])]
        raise ConversionError(error.problem, _position(at, shape)) from None
    if values is not None and len(present) == len(cells):
        return values
    array = np.full(len(cells), None, object if cells else _storage_dtype(dtype))
    if values is not None:
        array[present] = values.astype(object)
    return array


def _as_cells(value: Any, fill: object) -> Array:
    """Return the items of a list as an array of objects, with any lists among them left whole.

    An array keeps its shape, and any other value is one cell.
    """
    if hasattr(value, "__array__"):
        array = as_array(value)
        shape, cells = array.shape, list(array.flat) if array.dtype.kind in "mM" else None
        cells = cells or array.ravel().tolist()
    elif isinstance(value, list | tuple):
        shape, cells = (len(value),), list(value)
    else:
        shape, cells = (), [value]
    if fill is not KEEP_MISSING and type(None) in map(type, cells):
        if fill is None:
            at = list(map(type, cells)).index(type(None))
            raise ConversionError(_null_problem(ANY), _position(at, shape))
        cells = [fill if x is None else x for x in cells]
    return object_column(cells).reshape(shape)


def _null_problem(dtype: np.dtype[Any]) -> str:
    choice = "nan or to a fill" if dtype.kind == "f" else "a fill"
    return f"is null; send a value, or set predictor.missing_values to {choice} in a cortex.yaml"


def _read_number(cell: object) -> int | float | Decimal:
    if isinstance(cell, int | float | Decimal):
        return cell
    if isinstance(cell, str) and len(cell) <= _MAX_NUMBER_LENGTH:
        text = cell.strip()
        if _DECIMAL.fullmatch(text) or _NON_FINITE.fullmatch(text):
            return Decimal(text)
    raise ConversionError(f"expected a number, got {quote(cell)}")


def _read_float(cell: object, dtype: np.dtype[Any]) -> float:
    number = _read_number(cell)
    value = float(number)
    if math.isinf(value) and value != number:
        raise OverflowError
    return value


def _read_complex(cell: object, dtype: np.dtype[Any]) -> complex:
    return cell if isinstance(cell, complex) else _read_float(cell, dtype)


def _read_integer(cell: object, dtype: np.dtype[Any]) -> int:
    number = _read_number(cell)
    low, high = _bounds(dtype)
    if number == number and not low <= number <= high:
        raise ConversionError(f"{quote(cell)} does not fit {dtype}, which holds {low} to {high}")
    if number != number or number != int(number):
        raise ConversionError(f"expected a whole number ({dtype}), got {quote(cell)}")
    if isinstance(number, float) and abs(number) >= _MAX_EXACT_FLOAT:
        raise ConversionError(
            f"{quote(cell)} may have lost digits; write it with no point or exponent"
        )
    return int(number)


def _read_boolean(cell: object, dtype: np.dtype[Any]) -> bool:
    if isinstance(cell, int | float) and cell in (0, 1):
        return bool(cell)
    raise ConversionError(f"expected true or false, got {quote(cell)}")


def _read_text(cell: object, dtype: np.dtype[Any]) -> str:
    if isinstance(cell, str):
        return str.__str__(cell)
    if isinstance(cell, bytes | bytearray):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise ConversionError(
                f"expected text, got bytes that are not UTF-8: {quote(cell)}"
            ) from None
    raise ConversionError(f"expected text, got {quote(cell)}")


def _read_bytes(cell: object, dtype: np.dtype[Any]) -> bytes:
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    try:
        if isinstance(cell, str):
            return cell.encode()
        if isinstance(cell, dict) and cell.keys() == {"b64"}:  # as in TF Serving's JSON
            return base64.b64decode(cell["b64"].translate(_NO_SPACES), validate=True)
    except (ValueError, AttributeError, TypeError):
        pass
    raise ConversionError(f'expected text, bytes or {{"b64": base64 text}}, got {quote(cell)}')


_CELL_READERS = {  # by the dtype's kind
    "f": _read_float,
    "c": _read_complex,
    "O": _read_text,
    "S": _read_bytes,
    "b": _read_boolean,
}


def _shared_dtype(level: Any) -> np.dtype[Any] | None:
    """Return the numeric dtype of the NumPy values in nested lists, if all have the same."""
    for _ in range(MAX_RANK):
        if not level or not isinstance(level[0], list | tuple):
            break
        level = [x for each in level for x in (each if isinstance(each, list | tuple) else [each])]
    if not level or type(level[0]) in _PYTHON_SCALARS:
        return None
    dtypes = {as_array(x).dtype if hasattr(x, "__array__") else TEXT for x in level}
    return dtypes.pop() if len(dtypes) == 1 and next(iter(dtypes)).kind in "biufc" else None


def _infer_dtype(cells: list[Any], kinds: set[type]) -> np.dtype[Any]:
    """Return the dtype that holds every cell unaltered. `kinds` are the cells' types."""

    def all_are(*bases: type) -> bool:
        return all(issubclass(kind, bases) for kind in kinds)

    if not cells:
        return np.dtype(np.float64)
    if all_are(bool):
        return np.dtype(bool)
    if all_are(int):
        return np.dtype(np.uint64 if max(cells) >= 2**63 else np.int64)
    if all_are(float):
        return np.dtype(np.float64)
    if all_are(int, float):
        for cell in cells:
            if isinstance(cell, int) and abs(cell) > _MAX_EXACT_FLOAT:
                raise ConversionError(
                    f"{quote(cell)} lies among floats, and as one would lose digits"
                )
        return np.dtype(np.float64)
    if all_are(str):
        return TEXT
    if all_are(str, bytes, bytearray, dict) and all(map(_is_string, cells)):
        return BYTES
    is_number = isinstance(cells[0], int | float)
    other = next(
        x for x in cells if not (isinstance(x, int | float) if is_number else _is_string(x))
    )
    raise ConversionError(f"expected only numbers or only text, got {quote(other)}")


def _is_string(cell: object) -> bool:
    return cell.keys() == {"b64"} if isinstance(cell, dict) else isinstance(cell, str | bytes)
