"""Describes what a model takes and returns, fits shapes to that, and makes example requests."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cortex.lib.tensor.untyped import CELL_RULES

Array = NDArray[Any]
# A size, the name of an open dimension, or None for an open one with no name.
Dimension = int | str | None
Shape = tuple[Dimension, ...]

Sizes = tuple[int, ...]  # the shape of a real array

MAX_EXAMPLE_VALUES = 256
_EXAMPLE_CELLS: dict[str, object] = {"f": 0.0, "b": False, "O": "text", "S": "text"}


class TensorType(Struct, frozen=True):
    """The type of an array."""

    name: str  # "float32", "string" ..., or one of `Untyped`
    dtype: np.dtype[Any]  # for objects, arrays.TEXT, arrays.BYTES or arrays.ANY
    shape: Shape | None  # None: any rank
    categories: frozenset[str] = frozenset()  # the texts that the model knows, if it has a list


class SequenceType(Struct, frozen=True):
    """The type of a list whose items all have one type."""

    name: str
    item: "ValueType"


class MapType(Struct, frozen=True):
    """The type of a mapping from scalars to scalars."""

    name: str
    key: TensorType
    value: TensorType


class OpaqueType(Struct, frozen=True):
    """A type that has no form in NumPy or JSON."""

    name: str


JSON_ROWS = OpaqueType("objects")  # an output with a list of objects for each row


ValueType = TensorType | SequenceType | MapType | OpaqueType


class Field(Struct, frozen=True):
    """One input or output of a model."""

    name: str
    type: ValueType
    required: bool = True
    nullable: bool = False  # the model handles a missing value in this input


class Signature(Struct, frozen=True):
    """The inputs and outputs of a model, in order."""

    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    # Whether outputs can be assumed to have their rows first. A graph may put them on any axis.
    has_rows_first: bool = True

    def described(self) -> dict[str, object]:
        """Return the signature as values that JSON can hold."""
        return {"inputs": describe(self.inputs), "outputs": describe(self.outputs)}


def describe(fields: tuple[Field, ...]) -> dict[str, dict[str, object]]:
    """Return fields in the form `{"x": {"shape": ["N", 4], "type": "float32"}}`."""
    described: dict[str, dict[str, object]] = {}
    for field in fields:
        shape = field.type.shape if isinstance(field.type, TensorType) else None
        described[field.name] = {"shape": list(shape or ()), "type": field.type.name}
        if not field.required:
            described[field.name]["optional"] = True
        if field.nullable:
            described[field.name]["nullable"] = True
    return described


@lru_cache(maxsize=1024)
def fit_shape(
    got: Sizes, declared: Shape, *, rows: bool = False, fold: bool = False
) -> Sizes | None:
    """Return the shape that makes an array fit a declared one, or None if none does.

    Axes of size 1 are added, and a column may lose its second axis, but values never move between
    axes. `rows` says that the first axis counts records, so it must stay first. `fold` lets a flat
    list fill a shape that has at most one open size.
    """
    ones = (1,) * (len(declared) - len(got))
    candidates = [(got[0], *ones, *got[1:]) if rows else ones + got]
    if len(got) == 1 and declared[1:] == (1,):
        candidates.append((*got, 1))  # a column
    if got[1:] == (1,) and len(declared) == 1 and not isinstance(declared[0], int):
        candidates.append(got[:1])
    if got[-1:] == (0,) and ones:
        # JSON cannot say what lies inside an empty list.
        inner = tuple(size if isinstance(size, int) else 0 for size in declared[len(got) :])
        candidates.insert(0, got + inner)
    if fold and len(got) == 1 and not rows:
        candidates.extend(_folded_shapes(got[0], declared))
    return next((shape for shape in candidates if fits(shape, declared)), None)


def fits(got: Sizes, declared: Shape) -> bool:
    """Return whether an array's shape has the declared rank and all the declared sizes."""
    return len(got) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(got, declared, strict=True)
    )


def _folded_shapes(count: int, declared: Shape) -> list[Sizes]:
    """Return the shape, if there is one, in which `count` values fill the declared one."""
    fixed = math.prod(size for size in declared if isinstance(size, int))
    if not fixed or count % fixed:
        return []
    if count > fixed and sum(not isinstance(size, int) for size in declared) != 1:
        return []
    return [tuple(size if isinstance(size, int) else count // fixed for size in declared)]


def shape_mismatch(got: Sizes, declared: Shape) -> str:
    """Return the message for a wrong shape, with a hint if an image's channels seem misplaced."""
    hint = ""
    if len(got) >= 3:
        if fit_shape((*got[:-3], got[-1], *got[-3:-1]), declared):
            hint = "; the channels may need to come first"
        elif fit_shape((*got[:-3], *got[-2:], got[-3]), declared):
            hint = "; the channels may need to come last"
    return f"expected shape {format_shape(declared)}, got {format_shape(got)}{hint}"


def format_shape(shape: Shape) -> str:
    """Return a shape as messages show it: `[any, 4]`."""
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"


def example_request(
    inputs: tuple[Field, ...], limit: int = MAX_EXAMPLE_VALUES
) -> dict[str, object] | None:
    """Return a request that fits the inputs, or None if it would have over `limit` values."""
    required = [field for field in inputs if field.required] or list(inputs)
    if sum(_count_values(field.type) for field in required) > limit:
        return None
    if len(required) > 1 and all(_has_one_cell_a_row(field.type) for field in required):
        return {field.name: _example_value(field.type, as_scalar=True) for field in required}
    return {field.name: _example_value(field.type) for field in required}


def _example_sizes(kind: TensorType) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in kind.shape or ()]


def _count_values(kind: ValueType) -> float:
    if isinstance(kind, TensorType):
        return math.prod(max(size, 1) for size in _example_sizes(kind))
    if isinstance(kind, SequenceType):
        return _count_values(kind.item)
    return 1 if isinstance(kind, MapType) else math.inf


def _has_one_cell_a_row(kind: ValueType) -> bool:
    return (
        isinstance(kind, TensorType)
        and (kind.shape or ())[1:] == (1,)
        and _example_sizes(kind)[0] == 1
    )


def _example_value(kind: ValueType, as_scalar: bool = False) -> object:
    if isinstance(kind, SequenceType):
        return [_example_value(kind.item)]
    if isinstance(kind, MapType):
        return {str(_example_value(kind.key)): _example_value(kind.value)}
    assert isinstance(kind, TensorType)
    rule = CELL_RULES.get(kind.name)
    value = rule.example if rule else _EXAMPLE_CELLS.get(kind.dtype.kind, 0)
    if not as_scalar:
        for size in reversed(_example_sizes(kind)):
            value = [value] * size
    return value
