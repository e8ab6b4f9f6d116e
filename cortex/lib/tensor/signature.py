"""What a model takes and gives."""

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
