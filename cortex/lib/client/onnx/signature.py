"""Reads a session's signature out of ONNX Runtime's type strings."""

from typing import Any

import numpy as np

from cortex.lib.tensor.signature import (
    Field,
    MapType,
    OpaqueType,
    SequenceType,
    Shape,
    Signature,
    TensorType,
    ValueType,
)

_RENAMED = {"float": "float32", "double": "float64"}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {name: name for name in ("bool", "float16", "float32", "float64", *_INTEGERS)}
_DTYPES["string"] = "object"
# NumPy lacks these, so they travel as float32. See narrow_floats.py.
_NARROW_INPUTS = {"bfloat16": "float32"}
_NARROW_OUTPUTS = {"bfloat16": "float32", "float8e4m3fn": "float32"}


def read_signature(session: Any, has_rows_first: bool) -> Signature:
    def fields(nodes: list[Any], narrow: dict[str, str], required: bool = True) -> list[Field]:
        return [
            Field(
                node.name,
                # ONNX Runtime gives [] for a scalar and for an unknown rank, and checks neither.
                _type(node.type, tuple(node.shape) or None, narrow),
                required and not node.type.startswith("optional("),
            )
            for node in nodes
        ]

    inputs = fields(session.get_inputs(), _NARROW_INPUTS)
    defaults = fields(session.get_overridable_initializers(), _NARROW_INPUTS, required=False)
    outputs = fields(session.get_outputs(), _NARROW_OUTPUTS)
    return Signature((*inputs, *defaults), tuple(outputs), has_rows_first)


def _type(text: str, shape: Shape | None, narrow: dict[str, str]) -> ValueType:
    outer, _, inner = text.removesuffix(")").partition("(")
    if outer == "optional":
        return _type(inner, shape, narrow)
    if outer == "tensor":
        name = _RENAMED.get(inner, inner)
        if dtype := _DTYPES.get(name) or narrow.get(name):
            return TensorType(name, np.dtype(dtype), shape)
    elif outer == "seq":
        if not isinstance(item := _type(inner, None, {}), OpaqueType):
            return SequenceType(text, item)
    elif outer == "map":
        key_text, _, value_text = inner.partition(",")
        key, value = _type(f"tensor({key_text})", None, {}), _type(value_text, None, {})
        if isinstance(key, TensorType) and isinstance(value, TensorType):
            return MapType(text, key, value)
    return OpaqueType(text)
