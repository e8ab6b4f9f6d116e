"""One function per input, made at load, that turns a caller's value into the model's."""

from collections.abc import Callable, Mapping
from typing import Any

from cortex.lib.tensor import shapes
from cortex.lib.tensor.arrays import Misfit, to_array
from cortex.lib.tensor.column_order import ColumnOrder
from cortex.lib.tensor.signature import MapType, SequenceType, TensorType, ValueType
from cortex.lib.wording import quote

Converter = Callable[[Any], Any]


def converter(
    kind: ValueType, fill: object, *, rows: bool = False, fold: bool = False
) -> Converter:
    """The function raises Misfit. `rows` and `fold` are as in `shapes.fit`."""
    if isinstance(kind, TensorType):
        return _tensor(kind, fill, rows, fold)
    if isinstance(kind, SequenceType):
        return _sequence(converter(kind.item, fill))
    if isinstance(kind, MapType):
        return _map(kind, fill)
    return lambda value: value


def _tensor(kind: TensorType, fill: object, rows: bool, fold: bool) -> Converter:
    dtype, declared, order = kind.dtype, kind.shape, ColumnOrder(kind.shape)
    as_it_is: shapes.Sizes | None = None  # the last that needed no change

    def convert(value: object) -> object:
        array = to_array(value, dtype, fill)
        if hasattr(value[0] if type(value) is list and value else value, "iloc"):  # pandas
            order.check(value)
        nonlocal as_it_is
        if declared is None or (given := array.shape) == as_it_is:
            return array
        shape = shapes.fit(given, declared, rows=rows, fold=fold)
        if shape is None:
            raise Misfit(shapes.mismatch(array.shape, declared))
        if shape == given:
            as_it_is = given
        return array.reshape(shape)

    return convert


def _at(place: object, convert: Converter, value: object) -> Any:
    try:
        return convert(value)
    except Misfit as misfit:
        raise Misfit(misfit.problem, (place, *misfit.index)) from None


def _sequence(item: Converter) -> Converter:
    def convert(value: Any) -> object:
        if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
            raise Misfit(f"expected a list, got {quote(value)}")
        return [_at(index, item, each) for index, each in enumerate(value)]

    return convert


def _map(kind: MapType, fill: object) -> Converter:
    def scalar(of: TensorType, fill: object) -> Converter:
        def convert(value: object) -> object:
            array = to_array(value, of.dtype, fill)
            if array.ndim:
                raise Misfit(f"expected a single value, got {quote(value)}")
            return array.item()

        return convert

    read_key, read_value = scalar(kind.key, None), scalar(kind.value, fill)

    def convert(value: object) -> object:
        if not isinstance(value, Mapping) or not value:  # ONNX Runtime takes no empty map
            raise Misfit(f"expected one object with at least one entry, got {quote(value)}")
        read = {_at(key, read_key, key): _at(key, read_value, item) for key, item in value.items()}
        if len(read) < len(value):
            raise Misfit("has two keys that are the same number")
        return read

    return convert
