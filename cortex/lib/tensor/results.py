"""Turns a result into the named tensors that protocols write, or into a record for each row."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from enum import Enum
from typing import Any, Literal

import numpy as np
from msgspec import Struct, json
from msgspec.structs import replace

from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor.arrays import ANY, ConversionError, inferred_array, to_array
from cortex.lib.tensor.inputs import require_distinct
from cortex.lib.tensor.signature import (
    JSON_ROWS,
    Array,
    Dimension,
    Field,
    MapType,
    SequenceType,
    Shape,
    Signature,
    Sizes,
    TensorType,
)
from cortex.lib.tensor.times import times_as_text
from cortex.lib.wording import listing, quote, suggest

DEFAULT_OUTPUT = "output"  # the name of a result that is one value
CLASSES_SUFFIX = "_classes"  # ends the name of the tensor that has a map's keys

# What a model's own `predict` returns: its first output, a record for each row, or outputs by name.
ResultForm = Literal["first", "records", "named"]


class Tensor(Struct):
    """One named output, ready for a protocol to write."""

    name: str
    type: str  # TensorType.name; `array` holds bfloat16 as float32, and strings as str or bytes
    array: Array
    lacks_rows: bool = False  # `to_row_tensors` looked for its rows, and could not find them


class MapRows(Struct):
    """Holds a list of maps that share their keys, such as a classifier's probabilities."""

    keys: list[Any]
    values: Array  # a row for each map, and a column for each key

    def to_list(self) -> list[dict[Any, Any]]:
        """Return a dict for each row."""
        return [dict(zip(self.keys, row, strict=True)) for row in self.values.tolist()]


class ModelOutputs(dict[str, Any]):
    """Holds the outputs of a model with no code, by name, as its runtime returned them."""

    __slots__ = ("form", "signature")
    signature: Signature
    form: ResultForm | None

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.signature.outputs


def to_tensors(result: Any, declared: tuple[Field, ...] = ()) -> list[Tensor]:
    """Return a result as tensors, of the declared types if any. Raises UnwritableResult."""
    if type(result) is ModelOutputs:
        return [each for field in result.fields for each in _from_field(field, result[field.name])]
    named = _values_by_name(result, declared[0].name if len(declared) == 1 else DEFAULT_OUTPUT)
    if missing := [field.name for field in declared if field.name not in named]:
        raise UnwritableResult(
            f"the result has {listing(named)}, and lacks its signature's {listing(missing)}"
        )
    kinds = {field.name: field.type for field in declared} or dict.fromkeys(named)
    tensors = []
    for name, kind in kinds.items():
        if kind is None and _is_maps(named[name]):
            tensors += _from_maps(name, named[name], None)
        else:
            tensors.append(_tensor(name, named[name], kind))
    return tensors


def to_row_tensors(
    result: Any, declared: Signature, count: int, inputs: Iterable[Any] = ()
) -> list[Tensor]:
    """Return a result's tensors with their `count` rows first, or else marked `lacks_rows`."""
    tensors = []
    if type(result) is ModelOutputs:
        for field in result.fields:
            rows = _move_rows_first(field.name, result[field.name], result.signature, count, inputs)
            found = _from_field(field, result[field.name] if rows is None else rows)
            tensors += [replace(each, lacks_rows=rows is None) for each in found]
        return tensors
    for each in to_tensors(result, declared.outputs):
        rows = _move_rows_first(each.name, each.array, declared, count, inputs)
        tensors.append(
            replace(each, lacks_rows=True) if rows is None else replace(each, array=rows)
        )
    return tensors


def select_outputs(tensors: list[Tensor], names: Sequence[str]) -> list[Tensor]:
    """Return the tensors that the caller has named, in that order, or all if none is named."""
    if not names:
        return tensors
    require_distinct(names, "output")
    known = {each.name: each for each in tensors}
    for name in names:
        if name not in known:
            raise InputError(f"no output {quote(name)}; {suggest(name, known)}")
    return [known[name] for name in names]


def as_tensor_fields(fields: tuple[Field, ...], *, outputs: bool) -> list[tuple[str, TensorType]]:
    """Return the name and type of each tensor that fields become. Some have no tensor form.

    An untyped one is shown as strings, the only type of tensor that can hold any value.
    """
    found = []
    for field in fields:
        kind, rows = field.type, isinstance(field.type, SequenceType)
        kind = kind.item if isinstance(kind, SequenceType) else kind
        if isinstance(kind, TensorType):
            kind = replace(kind, name="string") if kind.dtype is ANY else kind
            found.append((field.name, replace(kind, shape=None) if rows else kind))
        elif isinstance(kind, MapType) and outputs:
            shape = (None, None) if rows else (None,)
            found.append((field.name, replace(kind.value, shape=shape)))
            found.append((field.name + CLASSES_SUFFIX, replace(kind.key, shape=shape)))
    return found


def to_records(
    outputs: Mapping[str, Any], signature: Signature, count: int, inputs: Iterable[Any] = ()
) -> list[dict[str, Any]]:
    """Cut outputs into one record for each row. A row of one element becomes a scalar."""
    columns = []
    for name, output in outputs.items():
        if (value := _move_rows_first(name, output, signature, count, inputs)) is None:
            advice = "send an object of columns instead of a list of records"
            raise no_rows_error(name, output, count, advice)
        is_column = isinstance(value, np.ndarray) and value.size == count
        columns.append(value.reshape(count) if is_column else value)
    return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]


def as_mapping(value: Any) -> Any:
    """Return the fields of a dataclass or a Pydantic model, and any other value as it is."""
    if type(value) is dict or isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: getattr(value, name) for name in names if not name.startswith("_")}
    elif hasattr(value, "model_dump"):
        fields = value.model_dump()
    elif hasattr(value, "__fields_set__"):  # Pydantic 1
        fields = value.dict()
    else:
        return value
    return (
        {name: _json_form(x) for name, x in fields.items()} if isinstance(fields, dict) else fields
    )


def by_name(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """Return a result's values by their keys as text, or raise an error if two are alike."""
    named: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key)) in named:
            raise repeated_key_error("the result", name)
        named[name] = value
    return named


def repeated_key_error(place: str, key: object) -> UnwritableResult:
    """Return the error for two keys of a result, such as 1 and "1", that are written alike."""
    return UnwritableResult(f"{place} has two keys that are both written {quote(key)}; rename one")


def has_rows_first(name: str, value: Any, signature: Signature, count: int) -> bool:
    """Return whether a batch's output has its `count` rows first, as far as its shapes tell."""
    sizes = _sizes_of(value)
    declared = _declared_shape(name, signature.outputs, sizes)
    if sizes[:1] != (count,) or declared is None:
        return sizes[:1] == (count,)
    return _row_axis(sizes, declared, replace(signature, has_rows_first=True), count) == 0


def no_rows_error(name: str, value: Any, count: int, advice: str) -> InputError:
    """Return the error for an output whose rows could not be found."""
    return InputError(
        f"output {quote(name)} has the shape {list(_sizes_of(value))}, and no axis of it is known "
        f"to have one row for each of the {count} sent; {advice}"
    )


def _move_rows_first(
    name: str, value: Any, signature: Signature, count: int, inputs: Iterable[Any] = ()
) -> Any | None:
    """Return an output with its `count` rows on the first axis, or None if they cannot be found.

    Length alone cannot tell: an output of [2 targets, 2 rows, 3 classes] has two axes of length 2.
    `inputs` are the values that the output was computed from.
    """
    sizes = _sizes_of(value)
    declared = _declared_shape(name, signature.outputs, sizes)
    axis = _row_axis(sizes, declared, signature, count)
    if axis is None:
        # An output that nothing describes, of the very shape of an input, is laid out like it.
        is_like_input = declared is None and sizes in map(_sizes_of, inputs)
        return value if is_like_input and sizes[:1] == (count,) else None
    return np.moveaxis(value, axis, 0) if axis else value


def _sizes_of(value: Any) -> Sizes:
    """Return the shape of an array, or that of nested lists as their first items show it."""
    if isinstance(value, list):
        return (len(value), *_sizes_of(value[0])) if value else (0,)
    return getattr(value, "shape", ())


def _declared_shape(name: str, fields: tuple[Field, ...], sizes: Sizes) -> Shape | None:
    """Return an output's declared shape, unless its real shape shows that to be wrong."""
    kind = next((field.type for field in fields if field.name == name), None)
    if not isinstance(kind, TensorType) or kind.shape is None or len(kind.shape) != len(sizes):
        return None
    pairs = zip(kind.shape, sizes, strict=True)
    return None if any(isinstance(x, int) and x != size for x, size in pairs) else kind.shape


def _row_axis(sizes: Sizes, declared: Shape | None, signature: Signature, count: int) -> int | None:
    """Return the axis on which an output has its rows, if its shape and the signature show one."""
    shapes = [x.type.shape for x in signature.inputs if x.required and type(x.type) is TensorType]
    row_dimensions = {shape[0] for shape in shapes if shape}
    other_dimensions = {each for shape in shapes if shape for each in shape[1:]}

    def may_be_rows(dimension: Dimension) -> bool:
        if dimension is None or dimension in row_dimensions:
            return True
        return isinstance(dimension, str) and dimension not in other_dimensions

    dimensions = declared or (None,) * len(sizes)
    axes = [at for at, size in enumerate(sizes) if size == count and may_be_rows(dimensions[at])]
    named = [
        at for at in axes if isinstance(dimensions[at], str) and dimensions[at] in row_dimensions
    ]
    if len(named) == 1:
        return named[0]
    if named[:1] == [0] or (count == 1 and sizes[:1] == (1,)):
        return 0
    if axes[:1] != [0]:
        return None
    if not signature.has_rows_first:
        return 0 if len(axes) == 1 else None
    # Rows usually come first, but scikit-learn stacks a matrix of probabilities for each target.
    may_be_stacked = declared is None and len(sizes) > 2 and 1 in axes
    return None if may_be_stacked else 0


def _json_form(value: Any) -> Any:
    """Return an enum, a date or a time as JSON would have it."""
    if isinstance(value, Enum):
        return value.value
    return value.isoformat() if isinstance(value, date | time) else value


def _values_by_name(result: Any, unnamed: str) -> Mapping[str, Any]:
    """Return a mapping, a frame or records as columns. Any other result is named `unnamed`."""
    if isinstance(result, list) and result and as_mapping(result[0]) is not result[0]:
        result = list(map(as_mapping, result))
    result = as_mapping(result)
    if isinstance(result, Mapping) or hasattr(result, "columns"):  # or a pandas frame
        return by_name(result.items())
    if isinstance(result, list) and result and isinstance(first := result[0], Mapping):
        if not all(isinstance(row, Mapping) and row.keys() == first.keys() for row in result):
            raise UnwritableResult("the result's records must all have the same keys")
        return by_name((name, [row[name] for row in result]) for name in first)
    return {unnamed: result}


def _tensor(name: str, value: Any, kind: object) -> Tensor:
    with suppress(ConversionError):
        return _plain_tensor(name, value, kind)
    try:
        return _plain_tensor(name, times_as_text(value), kind)
    except ConversionError as error:
        problem = f"the result {quote(name)} has no tensor form: {error.problem}"
        raise UnwritableResult(problem) from None


def _plain_tensor(name: str, value: Any, kind: object) -> Tensor:
    if isinstance(kind, TensorType):
        return Tensor(name, kind.name, to_array(value, kind.dtype))
    array = inferred_array(value)
    return Tensor(name, "string" if array.dtype == object else array.dtype.name, array)


def _is_maps(value: Any) -> bool:
    """Return whether a value is one or more maps of floats, like a classifier's probabilities."""
    rows = value if isinstance(value, list) else [value]
    return bool(rows) and all(
        isinstance(row, Mapping)
        and set(map(type, row)) in ({str}, {int})
        and all(isinstance(x, float | np.floating) for x in row.values())
        for row in rows
    )


def _from_field(field: Field, value: Any) -> list[Tensor]:
    """Return one output of a model as a tensor, or as two if it holds maps."""
    if type(field.type) is TensorType:
        return [Tensor(field.name, field.type.name, value)]
    kind = field.type.item if isinstance(field.type, SequenceType) else field.type
    if isinstance(kind, MapType):
        return _from_maps(field.name, value, kind)
    if kind == JSON_ROWS:
        value = [json.encode(row, enc_hook=np.generic.item).decode() for row in value]
    return [_tensor(field.name, value, kind)]


def _from_maps(name: str, value: Any, kind: MapType | None) -> list[Tensor]:
    """Return maps as two tensors, of their values and of their keys, in the keys' sorted order."""
    rows = [value] if isinstance(value, Mapping) else value
    keys = sorted(rows[0]) if rows else []
    if any(row.keys() != rows[0].keys() for row in rows):
        raise UnwritableResult(f"the maps of {quote(name)} do not all have the same keys")
    shape = (len(rows), len(keys)) if rows is value else (len(keys),)
    values = _tensor(name, [row[key] for row in rows for key in keys], kind and kind.value)
    labels = _tensor(name + CLASSES_SUFFIX, keys * len(rows), kind and kind.key)
    return [replace(each, array=each.array.reshape(shape)) for each in (values, labels)]
