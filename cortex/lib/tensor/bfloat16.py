"""bfloat16, which NumPy lacks, travels as float32. Its bits are a float32's upper half."""

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote


def to_bits(name: str, array: Array) -> Array:
    """Rounds the float32 input `name` to the nearest, ties to even."""
    bits = array.ravel().view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    halves = np.where(np.isnan(array).ravel(), 0x7FC0, rounded).astype(np.uint16)
    if ((halves & 0x7FFF == 0x7F80) & np.isfinite(array).ravel()).any():
        raise InputError(f"input {quote(name)}: a value is too large for bfloat16")
    return halves.reshape(array.shape)


def from_bits(bits: Array) -> Array:
    return (bits.ravel().astype(np.uint32) << 16).view(np.float32).reshape(bits.shape)
