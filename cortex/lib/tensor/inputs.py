"""Holds a request's tensors as a protocol hands them over, and checks bodies against limits.

The checks come before anything is built from a body, as a small one can ask for much memory.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from cortex.lib.errors import InputError, TooLarge, UnknownSignature
from cortex.lib.tensor.arrays import MAX_RANK, ConversionError
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.wording import quote

MAX_READ_DEPTH = 1024  # levels of JSON; simdjson enforces this itself
# The most strings in a binary body. Each becomes a Python object, many times a short one's size.
MAX_STRINGS = 4_000_000
MAX_LISTS = 1_000_000  # the most lists and objects that are made from one tensor

_CHUNK_BYTES = 1024**2
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1

DEFAULT_SIGNATURE = "serving_default"

# Makes an array from a value, the wanted type if it is known, and the fill for null.
Read = Callable[[Any, TensorType | None, object], Array]


class RequestTensors(Struct):
    """Holds the tensors of a request, before they are bound to a signature.

    Their first axis counts the caller's rows, so binding never puts an axis in front of it.
    """

    values: Mapping[str, Any]  # with the one key "", if the caller has named no input
    read: Read
    signature: str = ""  # a SavedModel's signature key; "" is the one that /predict uses
    ignores_extras: bool = False  # a tensor that is no input of the model is not an error
    keeps_shapes: bool = False  # for a TensorFlow model, whose operations then check them
    keeps_bytes: bool = False  # its strings are not text, even where they could be read so
    parameters: Mapping[str, Any] | None = None  # from an Open Inference request, for MLflow
    is_frame: bool = False  # they are the columns of a table, in its order

    @property
    def is_named(self) -> bool:
        return "" not in self.values or len(self.values) > 1

    def array(self, key: str, kind: TensorType | None = None, fill: object = None) -> Array:
        """Return one tensor as an array, of that type if one is given. Raises InputError."""
        try:
            return self.read(self.values[key], kind, fill)
        except ConversionError as error:
            raise error.in_input(key) from None


def require_default_signature(key: str) -> None:
    """Raise UnknownSignature if a caller names a signature of a model that has only one."""
    if key not in ("", DEFAULT_SIGNATURE):
        raise UnknownSignature(
            f"no signature {quote(key)}; there is only {quote(DEFAULT_SIGNATURE)}"
        )


def require_distinct(names: Sequence[str], noun: str) -> None:
    """Raise InputError if a name is given twice. `noun` says what the names are of."""
    if len(names) > 1 and len(set(names)) < len(names):
        seen: set[str] = set()
        for name in names:
            if name in seen:
                raise InputError(f"the {noun} {quote(name)} is given twice")
            seen.add(name)


def writable(array: Array) -> Array:
    """Return an array that user code may write to.

    A large view of the body is not copied, because nothing else reads the body.
    """
    if array.flags.writeable:
        return array
    return array.copy() if array.nbytes < 4096 else np.asarray(_Writable(array))


class _Writable:
    """Presents the memory of a read-only array to NumPy as writable, and keeps it alive."""

    def __init__(self, array: Array) -> None:
        self.owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


class BodyLimits(Protocol):
    """Holds the settings under `limits` that bound what a request's body may hold."""

    @property
    def max_body_size(self) -> int: ...
    @property
    def max_json_depth(self) -> int: ...
    @property
    def max_json_objects(self) -> int: ...
    @property
    def max_tensor_elements(self) -> int: ...


def check_json(data: bytes, limits: BodyLimits) -> None:
    """Raise HTTPError if JSON text is too deep, or holds too many values or objects.

    An empty list or object counts as a value. What is not JSON is left for the parser.
    """
    max_depth, max_elements = limits.max_json_depth, limits.max_tensor_elements
    may_be_deep = max_depth < min(MAX_READ_DEPTH, len(data))
    # A value takes at least two bytes with its comma, and so does an object or a string.
    may_have_many = len(data) > 2 * max_elements
    if not (may_be_deep or may_have_many or len(data) > 2 * limits.max_json_objects):
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    if not data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"[", b"{")):
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # With escapes gone, keep only brackets, quotes and commas, and count those outside strings.
    ignored = _NOT_STRUCTURE if may_have_many else _NOT_STRUCTURE + b","
    quotes, depth, values, opened = 0, 0, 1, 0
    for at in range(0, len(data), _CHUNK_BYTES):
        marks = np.frombuffer(data[at : at + _CHUNK_BYTES].translate(None, ignored), np.uint8)
        is_quote = marks == ord('"')
        outside = marks[(quotes + is_quote.cumsum()) % 2 == 0]
        steps = _DEPTH_STEPS[outside]
        depths = depth + steps.cumsum()
        opened += int((steps > 0).sum())
        quotes += int(is_quote.sum())
        values += int((outside == ord(",")).sum())
        if depths.max(initial=0) > max_depth:
            raise InputError(
                f"the JSON is nested too deeply; the limit is {max_depth} (limits.max_json_depth)"
            )
        if values > max_elements:
            raise too_many_elements(max_elements)
        if opened + quotes // 2 > limits.max_json_objects:
            raise TooLarge(
                f"the JSON holds more than {limits.max_json_objects} lists, objects, keys and "
                "strings (limits.max_json_objects); send fewer rows, or binary tensors"
            )
        depth = int(depths[-1]) if depths.size else depth


def count_elements(shape: Sequence[int], limit: int) -> int:
    """Return how many elements a caller's shape has. Raises ConversionError or TooLarge."""
    if len(shape) > MAX_RANK:
        raise ConversionError(f"has more than {MAX_RANK} dimensions")
    if min(shape, default=0) < 0:
        raise ConversionError(f"its shape {quote(list(shape))} has a negative size")
    # If one size is zero, the others still count: JSON would write a list for each.
    if math.prod(filter(None, shape)) > limit:
        raise too_many_elements(limit)
    return math.prod(shape)


def require_few_strings(count: int) -> None:
    """Raise TooLarge if a body's tensors have more strings than MAX_STRINGS."""
    if count > MAX_STRINGS:
        raise TooLarge(f"the tensors hold {count:,} strings; send at most {MAX_STRINGS:,} at once")


def require_few_lists(count: int) -> None:
    """Raise TooLarge if more than MAX_LISTS lists and objects would be made from a tensor."""
    if count > MAX_LISTS:
        raise TooLarge(f"a tensor holds more than {MAX_LISTS:,} lists or objects; send fewer rows")


def as_lists(array: Array) -> Any:
    """Return an array as nested lists. Raises TooLarge, as even an empty one may make many."""
    require_few_lists(sum(accumulate(array.shape[:-1], mul)))
    return array.tolist()


def too_many_elements(limit: int) -> TooLarge:
    """Return the error for a body that is over limits.max_tensor_elements."""
    return TooLarge(f"the body holds more than {limit} values (limits.max_tensor_elements)")
