"""Runs a session with inputs or outputs in float types that NumPy lacks, as float32."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from cortex.lib.client.onnx.runtime import ort
from cortex.lib.tensor import arrays as bfloat16
from cortex.lib.tensor.signature import Array, Field, Signature

_BFLOAT16 = 16  # TensorProto.BFLOAT16


def has_narrow_floats(signature: Signature) -> bool:
    fields = (*signature.inputs, *signature.outputs)
    return any(field.type.name in _DECODERS for field in fields)


def run_with_narrow_floats(
    session: Any, signature: Signature, feed: Mapping[str, Any]
) -> list[Any]:
    narrow = {field.name for field in signature.inputs if field.type.name == "bfloat16"}
    feed = {name: _to_bfloat16(name, v) if name in narrow else v for name, v in feed.items()}
    if not any(field.type.name in _DECODERS for field in signature.outputs):
        return list(session.run(None, feed))
    outputs = session.run_with_ort_values(None, {k: _wrapped(v) for k, v in feed.items()})
    return list(map(_unwrapped, signature.outputs, outputs))


def _to_bfloat16(name: str, array: Array) -> Any:
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
        bfloat16.to_bfloat16_bits(name, array), _BFLOAT16
    )


def _wrapped(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
    return value


def _unwrapped(field: Field, value: Any) -> Any:
    if field.type.name not in _DECODERS:
        return value.numpy()
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return _DECODERS[field.type.name](data).reshape(value.shape())


def _from_bfloat16(data: bytes) -> Array:
    return bfloat16.from_bfloat16_bits(np.frombuffer(data, np.uint16))


def _from_float8(data: bytes) -> Array:
    """A sign, 4 bits of exponent and 3 of fraction. There is no infinity."""
    bits = np.frombuffer(data, np.uint8)
    exponent, fraction = (bits >> 3 & 15).astype(np.int32), (bits & 7) / 8
    size = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - 7)
    size = np.where(bits & 0x7F == 0x7F, np.nan, size)
    return np.where(bits >> 7, -size, size).astype(np.float32)


_DECODERS = {"bfloat16": _from_bfloat16, "float8e4m3fn": _from_float8}
