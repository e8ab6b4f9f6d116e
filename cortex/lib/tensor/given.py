"""A request's tensors as a protocol hands them over, before they meet a signature."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import MAX_RANK, Misfit
from cortex.lib.tensor.bounds import too_many_elements
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.wording import quote

DEFAULT_SIGNATURE = "serving_default"

# From a value, the type that is wanted if that is known, and what null stands for. Raises Misfit.
Read = Callable[[Any, TensorType | None, object], Array]


class Given(Struct):
    """No axis is put in front of these: their first counts the caller's rows."""

    values: Mapping[str, Any]  # with the one key "", if the caller has named no input
    read: Read
    signature: str = ""  # of a TensorFlow model; "" is the one that /predict uses
    ignores_extras: bool = False
    keeps_shapes: bool = False  # for a TensorFlow model, whose operations then check them
    keeps_bytes: bool = False  # its strings are not text, even where they could be read so
    parameters: Mapping[str, Any] | None = None  # of a V2 request, for a model that declares some

    @property
    def is_named(self) -> bool:
        return "" not in self.values or len(self.values) > 1

    def array(self, key: str, kind: TensorType | None = None, fill: object = None) -> Array:
        try:
            return self.read(self.values[key], kind, fill)
        except Misfit as misfit:
            raise misfit.in_input(key) from None


def count_elements(shape: Sequence[int], limit: int) -> int:
    """Of a declared shape, before anything is allocated for it. Raises Misfit or TooLarge."""
    if len(shape) > MAX_RANK:
        raise Misfit(f"has more than {MAX_RANK} dimensions")
    if min(shape, default=0) < 0:
        raise Misfit(f"its shape {quote(list(shape))} has a negative size")
    # With a zero among them, the other sizes still count: JSON would write a list for each.
    if math.prod(filter(None, shape)) > limit:
        raise too_many_elements(limit)
    return math.prod(shape)


def require_distinct(names: Sequence[str], noun: str) -> None:
    if len(names) > 1 and len(set(names)) < len(names):
        seen: set[str] = set()
        for name in names:
            if name in seen:
                raise InputError(f"the {noun} {quote(name)} is given twice")
            seen.add(name)


class _Writable:
    def __init__(self, array: Array) -> None:
        self.owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def writable(array: Array) -> Array:
    """For user code. A large view of the body is not copied, as nothing else reads the body."""
    if array.flags.writeable:
        return array
    return array.copy() if array.nbytes < 4096 else np.asarray(_Writable(array))
