"""What a model takes and gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# A size, the name of an open dimension, or None for an open one with no name.
Dimension = int | str | None
Shape = tuple[Dimension, ...]


@dataclass(frozen=True)
class TensorType:
    name: str  # "float32", "string" ...
    dtype: np.dtype[Any]  # what holds it in NumPy: object for strings
    shape: Shape | None  # None: any rank


@dataclass(frozen=True)
class SequenceType:
    name: str
    item: "ValueType"


@dataclass(frozen=True)
class MapType:
    name: str
    key: TensorType
    value: TensorType


@dataclass(frozen=True)
class OpaqueType:
    """A type with no form in NumPy or JSON."""

    name: str


ValueType = TensorType | SequenceType | MapType | OpaqueType


@dataclass(frozen=True)
class Field:
    name: str
    type: ValueType
    required: bool = True


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]


def describe(fields: tuple[Field, ...]) -> dict[str, dict[str, object]]:
    """`{"x": {"shape": ["N", 4], "type": "float32"}}`."""
    described: dict[str, dict[str, object]] = {}
    for field in fields:
        shape = field.type.shape if isinstance(field.type, TensorType) else None
        described[field.name] = {"shape": list(shape or ()), "type": field.type.name}
        if not field.required:
            described[field.name]["optional"] = True
    return described
