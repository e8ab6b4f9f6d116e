"""A predictor's result as named tensors: the one form that every tensor protocol writes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor.arrays import Misfit, to_array
from cortex.lib.tensor.given import require_distinct
from cortex.lib.tensor.inference import inferred_array
from cortex.lib.tensor.records import as_mapping, by_name
from cortex.lib.tensor.row_axis import rows_first
from cortex.lib.tensor.signature import Array, Field, MapType, SequenceType, Signature, TensorType
from cortex.lib.wording import listing, quote, suggest

UNNAMED = "output"
CLASSES = "_classes"  # ends the name of the tensor that has a map's keys


class Tensor(Struct):
    name: str
    type: str  # as in TensorType. bfloat16 is held as float32; strings as objects, str or bytes
    array: Array
    lacks_rows: bool = False  # `to_row_tensors` looked for its rows, and could not find them


class ModelOutputs(dict[str, Any]):
    """A bare model's, as its runtime gave them."""

    __slots__ = ("signature",)
    signature: Signature

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.signature.outputs


def to_tensors(result: Any, declared: tuple[Field, ...] = ()) -> list[Tensor]:
    """Raises UnwritableResult."""
    if type(result) is ModelOutputs:
        return [each for field in result.fields for each in _from_field(field, result[field.name])]
    named = _named(result, declared[0].name if len(declared) == 1 else UNNAMED)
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
            rows = rows_first(field.name, result[field.name], result.signature, count, inputs)
            found = _from_field(field, result[field.name] if rows is None else rows)
            tensors += [replace(each, lacks_rows=rows is None) for each in found]
        return tensors
    for each in to_tensors(result, declared.outputs):
        rows = rows_first(each.name, each.array, declared, count, inputs)
        tensors.append(
            replace(each, lacks_rows=True) if rows is None else replace(each, array=rows)
        )
    return tensors


def choose(tensors: list[Tensor], names: Sequence[str]) -> list[Tensor]:
    """Those that the caller has asked for, in that order. With no names, all."""
    if not names:
        return tensors
    require_distinct(names, "output")
    known = {each.name: each for each in tensors}
    for name in names:
        if name not in known:
            raise InputError(f"no output {quote(name)}; {suggest(name, known)}")
    return [known[name] for name in names]


def as_tensor_fields(fields: tuple[Field, ...], *, outputs: bool) -> list[tuple[str, TensorType]]:
    """For metadata. What has no tensor form is left out."""
    found = []
    for field in fields:
        kind, rows = field.type, isinstance(field.type, SequenceType)
        kind = kind.item if isinstance(kind, SequenceType) else kind
        if isinstance(kind, TensorType):
            found.append((field.name, replace(kind, shape=None) if rows else kind))
        elif isinstance(kind, MapType) and outputs:
            shape = (None, None) if rows else (None,)
            found.append((field.name, replace(kind.value, shape=shape)))
            found.append((field.name + CLASSES, replace(kind.key, shape=shape)))
    return found


def _named(result: Any, unnamed: str) -> Mapping[str, Any]:
    if isinstance(result, list) and result and as_mapping(result[0]) is not result[0]:
        result = list(map(as_mapping, result))
    if isinstance(result := as_mapping(result), Mapping) or hasattr(
        result, "columns"
    ):  # or a pandas frame
        return by_name(result.items())
    if isinstance(result, list) and result and isinstance(first := result[0], Mapping):
        if not all(isinstance(row, Mapping) and row.keys() == first.keys() for row in result):
            raise UnwritableResult("the result's records must all have the same keys")
        return by_name((name, [row[name] for row in result]) for name in first)
    return {unnamed: result}


def _tensor(name: str, value: Any, kind: object) -> Tensor:
    try:
        if isinstance(kind, TensorType):
            return Tensor(name, kind.name, to_array(value, kind.dtype))
        array = inferred_array(value)
    except Misfit as misfit:
        problem = f"the result {quote(name)} has no tensor form: {misfit.problem}"
        raise UnwritableResult(problem) from None
    return Tensor(name, "string" if array.dtype == object else array.dtype.name, array)


def _is_maps(value: Any) -> bool:
    """Of numbers, as a classifier gives its probabilities."""
    rows = value if isinstance(value, list) else [value]
    return bool(rows) and all(
        isinstance(row, Mapping)
        and set(map(type, row)) in ({str}, {int})
        and all(isinstance(x, float | np.floating) for x in row.values())
        for row in rows
    )


def _from_field(field: Field, value: Any) -> list[Tensor]:
    if type(field.type) is TensorType:
        return [Tensor(field.name, field.type.name, value)]
    kind = field.type.item if isinstance(field.type, SequenceType) else field.type
    if isinstance(kind, MapType):
        return _from_maps(field.name, value, kind)
    return [_tensor(field.name, value, kind)]


def _from_maps(name: str, value: Any, kind: MapType | None) -> list[Tensor]:
    """A classifier's maps become a column for each key, in sorted order, and the keys likewise."""
    rows = [value] if isinstance(value, Mapping) else value
    keys = sorted(rows[0]) if rows else []
    if any(row.keys() != rows[0].keys() for row in rows):
        raise UnwritableResult(f"the maps of {quote(name)} do not all have the same keys")
    shape = (len(rows), len(keys)) if rows is value else (len(keys),)
    values = _tensor(name, [row[key] for row in rows for key in keys], kind and kind.value)
    labels = _tensor(name + CLASSES, keys * len(rows), kind and kind.key)
    return [replace(each, array=each.array.reshape(shape)) for each in (values, labels)]
