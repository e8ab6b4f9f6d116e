"""Makes the function that converts a caller's value to the type and shape of one model input."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cortex.lib.client.settings import MissingValues
from cortex.lib.errors import InputError, SpecError
from cortex.lib.tensor.arrays import (
    ANY,
    KEEP_MISSING,
    TEXT,
    ConversionError,
    object_array,
    one_cell,
    to_array,
)
from cortex.lib.tensor.inputs import as_lists, require_few_lists
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.tensor.names import match_keys
from cortex.lib.tensor.signature import (
    Array,
    Field,
    MapType,
    SequenceType,
    Shape,
    Sizes,
    TensorType,
    ValueType,
    fit_shape,
    fits,
    shape_mismatch,
)
from cortex.lib.tensor.untyped import CELL_RULES, MAY_HOLD_LISTS, Untyped
from cortex.lib.wording import listing, quote, suggest

_MAX_COLUMN_ORDERS = 1024  # sets of column names that are remembered for one input

Converter = Callable[[Any], Any]


def cell_type(kind: ValueType) -> TensorType | None:
    """Return the type of the innermost values of a tensor, a sequence or a map."""
    if isinstance(kind, SequenceType):
        return cell_type(kind.item)
    if isinstance(kind, MapType):
        return kind.value
    return kind if isinstance(kind, TensorType) else None


def fills_of(inputs: tuple[Field, ...], missing: MissingValues) -> dict[str, object]:
    """Return what null means in each input, with None where it is refused."""
    cells = {field.name: cell_type(field.type) for field in inputs}
    fills: dict[str, object] = dict.fromkeys(cells)
    if missing == "nan":
        fills |= {name: math.nan for name, cell in cells.items() if cell and cell.dtype.kind == "f"}
    if missing != "refuse":
        fills |= {field.name: KEEP_MISSING for field in inputs if field.nullable}
    if not isinstance(missing, Mapping):
        return fills
    try:
        names = {key: name for name, key in match_keys(missing, cells).items()}
        for key, fill in missing.items():
            if key not in names:
                raise ConversionError(f"the model has no input {quote(key)}; {suggest(key, cells)}")
            fills[names[key]] = _checked_fill(key, fill, cells[names[key]])
    except ConversionError as error:
        raise SpecError(f"predictor.missing_values: {error.problem}") from None
    return fills


def _checked_fill(key: str, fill: object, cell: TensorType | None) -> object:
    try:
        if cell is None or fill is None or to_array(fill, cell.dtype).ndim:
            raise ConversionError(f"expected a single value of the input's type, got {quote(fill)}")
    except ConversionError as error:
        raise ConversionError(f"the fill for {quote(key)}: {error.problem}") from None
    return fill


def converters(
    inputs: tuple[Field, ...], fills: Mapping[str, object], **options: bool
) -> dict[str, Converter]:
    """Return the converter of each input, by its name. `options` are those of `fit_shape`."""
    return {field.name: _converter(field.type, fills[field.name], **options) for field in inputs}


def _converter(
    kind: ValueType, fill: object, *, rows: bool = False, fold: bool = False
) -> Converter:
    """Return the function that turns a caller's value into one of that type.

    The function raises ConversionError. `rows` and `fold` are as in `fit_shape`.
    """
    if isinstance(kind, TensorType) and kind.dtype is ANY:
        return _untyped_converter(kind, fill, rows)
    if isinstance(kind, TensorType):
        return _tensor_converter(kind, fill, rows, fold)
    if isinstance(kind, SequenceType):
        return _sequence_converter(_converter(kind.item, fill))
    if isinstance(kind, MapType):
        return _map_converter(kind, fill)
    return lambda value: value


def _tensor_converter(kind: TensorType, fill: object, rows: bool, fold: bool) -> Converter:
    dtype, declared, order = kind.dtype, kind.shape, _ColumnOrder(kind.shape)
    last_fitting: Sizes | None = None  # the last shape that needed no change
    rank = len(declared) if declared and not rows and fits((1,) * len(declared), declared) else 0

    def convert(value: object) -> object:
        nonlocal last_fitting
        if rank and (array := one_cell(value, dtype, rank)) is not None:
            return array
        array = to_array(value, dtype, fill)
        if hasattr(value[0] if type(value) is list and value else value, "iloc"):  # pandas
            order.check(value)
        if declared is None or (given := array.shape) == last_fitting:
            return array
        shape = fit_shape(given, declared, rows=rows, fold=fold)
        if shape is None:
            raise ConversionError(shape_mismatch(array.shape, declared))
        if shape == given:
            last_fitting = given
        return array.reshape(shape)

    return convert


def _untyped_converter(kind: TensorType, fill: object, rows: bool) -> Converter:
    """Return the converter for an input whose cells reach the model as the caller sent them."""
    convert_cells = _tensor_converter(kind, fill, rows, False)
    if len(kind.shape or ()) > 1:
        return lambda value: convert_cells(object_array(value))
    rule = CELL_RULES[kind.name]
    takes_scalars = str not in rule.refused

    def convert(value: Any) -> object:
        if takes_scalars and (array := one_cell(value, ANY, 1)) is not None:
            return array
        array = convert_cells(_column_cells(value, kind.name, rows))
        if not rule.refused.isdisjoint(map(type, array.flat)):
            for at, cell in enumerate(array.flat):
                if type(cell) in rule.refused and cell == cell:  # NaN is a missing value
                    raise ConversionError(f"expected {rule.expected}, got {quote(cell)}", (at,))
        return array

    return convert


def _column_cells(value: Any, type_name: str, rows: bool) -> Any:
    """Return the value of an untyped column with one item for each row.

    A column may come with the shape [N, 1]. But a list is a cell if the column holds lists, or if
    it holds anything and the caller has sent `rows`.
    """
    may_hold_lists = type_name in MAY_HOLD_LISTS
    if isinstance(value, np.ndarray):
        is_wide = value.ndim > 1 and (type_name == Untyped.LIST or value.shape[1:] != (1,))
        return as_lists(value) if may_hold_lists and is_wide else value
    if type(value) is not list or (rows and may_hold_lists):
        return value
    if type_name == Untyped.LIST:
        return value if list in map(type, value) else [value]
    return without_inner_axis(value)


def without_inner_axis(column: list[Any]) -> list[Any]:
    """Return the cells of a list that has the shape [N, 1], and any other list as it is."""
    is_nested = all(type(cell) is list and len(cell) == 1 for cell in column)
    return [cell for (cell,) in column] if is_nested else column


def decode_strings(strings: Array, kind: TensorType) -> Array:
    """Return the cells for an untyped input, from a tensor that may hold bytes.

    Bytes become text, unless the input is binary. For lists and objects, the text is JSON.
    """
    if strings.dtype != object or kind.name == Untyped.BINARY:
        return strings
    if kind.name in (Untyped.LIST, Untyped.OBJECT) and strings.shape[1:] in ((), (1,)):
        return decode_json_cells(strings)
    cells = (to_array(x, TEXT).item() if type(x) is bytes else x for x in strings.flat)
    return np.fromiter(cells, object, strings.size).reshape(strings.shape)


def decode_json_cells(strings: Array) -> Array:
    """Return the values of a tensor whose strings are JSON. A column loses its second axis."""
    texts = [cell.encode() if isinstance(cell, str) else cell for cell in strings.flat]
    require_few_lists(sum(x.count(b"[") + x.count(b"{") for x in texts if isinstance(x, bytes)))
    cells = np.empty(strings.size, object)
    for at, text in enumerate(texts):
        try:
            cells[at] = read_json(text) if isinstance(text, bytes) else text
        except InputError:
            raise ConversionError(f"expected JSON, got {quote(strings.flat[at])}", (at,)) from None
    return cells if strings.shape[1:] == (1,) else cells.reshape(strings.shape)


def _sequence_converter(item: Converter) -> Converter:
    def convert(value: Any) -> object:
        if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
            raise ConversionError(f"expected a list, got {quote(value)}")
        return [convert_at(index, item, each) for index, each in enumerate(value)]

    return convert


def _map_converter(kind: MapType, fill: object) -> Converter:
    def scalar(of: TensorType, fill: object) -> Converter:
        def convert(value: object) -> object:
            array = to_array(value, of.dtype, fill)
            if array.ndim:
                raise ConversionError(f"expected a single value, got {quote(value)}")
            return array.item()

        return convert

    read_key, read_value = scalar(kind.key, None), scalar(kind.value, fill)

    def convert(value: object) -> object:
        if not isinstance(value, Mapping) or not value:  # ONNX Runtime takes no empty map
            raise ConversionError(
                f"expected one object with at least one entry, got {quote(value)}"
            )
        read = {
            convert_at(key, read_key, key): convert_at(key, read_value, item)
            for key, item in value.items()
        }
        if len(read) < len(value):
            raise ConversionError("has two keys that are the same number")
        return read

    return convert


def convert_at(place: object, convert: Callable[..., Any], *arguments: object) -> Any:
    """Convert an item of a list or an object. A ConversionError gets its index or key, `place`."""
    try:
        return convert(*arguments)
    except ConversionError as error:
        raise ConversionError(error.problem, (place, *error.index)) from None


class _ColumnOrder:
    """Remembers the order in which named columns first came, and refuses any other.

    A tensor has no names, so a frame feeds it by position. A frame made from a request has its
    columns in the order of the caller's keys, which must not change the answer.
    """

    def __init__(self, shape: Shape | None) -> None:
        self._width = shape[-1] if shape else None
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}  # setdefault needs no lock

    def check(self, value: Any) -> None:
        """Raise ConversionError if a pandas value, or one in a list, has a new column order."""
        for each in value if type(value) is list else (value,):
            if len(names := self._names(each)) > 1:
                has_room = len(self._orders) < _MAX_COLUMN_ORDERS
                look_up = self._orders.setdefault if has_room else self._orders.get
                if (first := look_up(frozenset(names), names)) != names:
                    raise ConversionError(
                        f"its columns are {listing(names)}, and earlier were {listing(first)}; "
                        "the model takes them by position, so the predictor must put them in the "
                        "model's order, as frame[COLUMNS] does"
                    )

    def _names(self, value: Any) -> tuple[str, ...]:
        """Return the names of a frame's columns, or those of a series that is one row."""
        if not hasattr(value, "iloc") or (value.ndim == 1 and len(value) != self._width):
            return ()
        names = tuple(value.keys())
        return names if all(isinstance(name, str) for name in names) else ()


def pairs_as_dict(value: object) -> object:
    """Return a list of keys with their values, as Parquet has a map, as a dict. Leave all else."""
    if type(value) is list and all(
        type(each) in (list, tuple) and len(each) == 2 and type(each[0]) is str for each in value
    ):
        return dict(value)
    return value
