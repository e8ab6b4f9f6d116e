"""What a model takes and gives."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Array = NDArray[Any]
# A size, the name of an open dimension, or None for an open one with no name.
Dimension = int | str | None
Shape = tuple[Dimension, ...]


class TensorType(Struct, frozen=True):
    name: str  # "float32", "string" ...
    dtype: np.dtype[Any]  # what holds it in NumPy: object for text; see arrays.BYTES
    shape: Shape | None  # None: any rank


class SequenceType(Struct, frozen=True):
    name: str
    item: "ValueType"


class MapType(Struct, frozen=True):
    name: str
    key: TensorType
    value: TensorType


class OpaqueType(Struct, frozen=True):
    """A type with no form in NumPy or JSON."""

    name: str


ValueType = TensorType | SequenceType | MapType | OpaqueType


class Field(Struct, frozen=True):
    name: str
    type: ValueType
    required: bool = True


class Signature(Struct, frozen=True):
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    # Whether convention puts rows on an output's first axis. A graph's may be on any.
    has_rows_first: bool = True

    def described(self) -> dict[str, object]:
        return {"inputs": describe(self.inputs), "outputs": describe(self.outputs)}


def describe(fields: tuple[Field, ...]) -> dict[str, dict[str, object]]:
    """`{"x": {"shape": ["N", 4], "type": "float32"}}`."""
    described: dict[str, dict[str, object]] = {}
    for field in fields:
        shape = field.type.shape if isinstance(field.type, TensorType) else None
        described[field.name] = {"shape": list(shape or ()), "type": field.type.name}
        if not field.required:
            described[field.name]["optional"] = True
    return described


# Which shape an input is given. Axes are added, but values never move between axes.


Sizes = tuple[int, ...]


def fits(got: Sizes, declared: Shape) -> bool:
    return len(got) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(got, declared, strict=True)
    )


@lru_cache(maxsize=1024)
def fit_shape(
    got: Sizes, declared: Shape, *, rows: bool = False, fold: bool = False
) -> Sizes | None:
    """The shape to feed, or None.

    `rows` says that the first axis counts records, so that it stays first. `fold` lets a flat
    list fill a shape with at most one size left to infer, as Cortex did.
    """
    ones = (1,) * (len(declared) - len(got))
    candidates = [(got[0], *ones, *got[1:]) if rows else ones + got]
    if len(got) == 1 and declared[1:] == (1,):
        candidates.append((*got, 1))  # a column
    if got[-1:] == (0,) and ones:
        # JSON cannot say what lies inside an empty list.
        inner = tuple(size if isinstance(size, int) else 0 for size in declared[len(got) :])
        candidates.insert(0, got + inner)
    if fold and len(got) == 1 and not rows:
        candidates.extend(_folded(got[0], declared))
    return next((shape for shape in candidates if fits(shape, declared)), None)


def _folded(count: int, declared: Shape) -> list[Sizes]:
    fixed = math.prod(size for size in declared if isinstance(size, int))
    if not fixed or count % fixed:
        return []
    if count > fixed and sum(not isinstance(size, int) for size in declared) != 1:
        return []
    return [tuple(size if isinstance(size, int) else count // fixed for size in declared)]


def shape_mismatch(got: Sizes, declared: Shape) -> str:
    hint = ""
    if len(got) >= 3:
        if fit_shape((*got[:-3], got[-1], *got[-3:-1]), declared):
            hint = "; the channels may need to come first"
        elif fit_shape((*got[:-3], *got[-2:], got[-3]), declared):
            hint = "; the channels may need to come last"
    return f"expected shape {format_shape(declared)}, got {format_shape(got)}{hint}"


def format_shape(shape: Shape) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"


# A made-up request that fits a signature.


MAX_VALUES = 256

_CELLS: dict[str, object] = {"f": 0.0, "b": False, "O": "text", "S": "text"}


def example_request(inputs: tuple[Field, ...], limit: int = MAX_VALUES) -> dict[str, object] | None:
    """None if it would have more values than that."""
    required = [field for field in inputs if field.required] or list(inputs)
    if sum(_count(field.type) for field in required) > limit:
        return None
    if len(required) > 1 and all(_is_column(field.type) for field in required):
        return {field.name: _value(field.type, bare=True) for field in required}
    return {field.name: _value(field.type) for field in required}


def _sizes(kind: TensorType) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in kind.shape or ()]


def _count(kind: ValueType) -> float:
    if isinstance(kind, TensorType):
        return math.prod(max(size, 1) for size in _sizes(kind))
    if isinstance(kind, SequenceType):
        return _count(kind.item)
    return 1 if isinstance(kind, MapType) else math.inf


def _is_column(kind: ValueType) -> bool:
    return isinstance(kind, TensorType) and (kind.shape or ())[1:] == (1,) and _sizes(kind)[0] == 1


def _value(kind: ValueType, bare: bool = False) -> object:
    if isinstance(kind, SequenceType):
        return [_value(kind.item)]
    if isinstance(kind, MapType):
        return {str(_value(kind.key)): _value(kind.value)}
    assert isinstance(kind, TensorType)
    value = _CELLS.get(kind.dtype.kind, 0)
    for size in () if bare else reversed(_sizes(kind)):
        value = [value] * size
    return value
