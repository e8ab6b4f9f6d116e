"""Reads JSON: into Python values, or with its tensors straight into arrays."""

import json
import math
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from itertools import chain
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import simdjson

from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import MAX_RANK
from cortex.lib.tensor.bounds import MAX_DEPTH
from cortex.lib.tensor.signature import Field, TensorType

# Below this, building lists costs less than proving that they are regular.
_MIN_BYTES_FOR_BUFFERS = 2048
# simdjson makes Python's values of no more text than this. It holds 24 bytes of its own for each
# meanwhile, and may crash the process if memory runs out then.
_LARGE_BYTES = 1024**2
# It counts a list's items in 24 bits, and its Python binding cuts a longer list short.
_MOST_BUFFERED = 16_000_000
_MOST_KEYS = 1000

T = TypeVar("T")
BufferType = Literal["d", "i", "u"]
_BUFFER_TYPES: dict[str, BufferType] = {"f": "d", "i": "i", "u": "u"}
_BUFFER_DTYPES = {"d": np.float64, "i": np.int64, "u": np.uint64}


class MalformedJson(InputError):
    """The body is not JSON."""


class _Parsers:
    """A parser reserves 14 bytes for each byte of text. A new one for every large body costs page
    faults and leaves a copy in each thread's heap, so those bodies take turns at one. Parsing
    holds the GIL, so the turns cost nothing.
    """

    _SHARED_SIZES = range(64 * 1024, 16 * 1024**2)

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards _shared
        self._spare: deque[simdjson.Parser] = deque(maxlen=1)  # for small bodies
        self._shared: simdjson.Parser | None = None

    def run(self, data: bytes, read: Callable[[simdjson.Parser, bytes], T]) -> T:
        """What `read` returns must not point into the parser."""
        if len(data) < self._SHARED_SIZES.start:
            try:
                spare = self._spare.pop()
            except IndexError:
                spare = simdjson.Parser()
            value = read(spare, data)
            self._spare.append(spare)
            return value
        if len(data) not in self._SHARED_SIZES:
            return read(simdjson.Parser(), data)
        with self._lock:
            # Kept only after a success: a traceback may still point into it.
            parser, self._shared = self._shared or simdjson.Parser(), None
            value = read(parser, data)
            self._shared = parser
            return value


_parse = _Parsers().run


def read_json(data: bytes) -> Any:
    try:
        return _parse(data, _read_values) if len(data) < _LARGE_BYTES else msgspec.json.decode(data)
    except (ValueError, RuntimeError, msgspec.DecodeError):
        pass  # the traceback holds the parser's memory until this block ends
    return _read_leniently(data)


def _read_values(parser: simdjson.Parser, data: bytes) -> Any:
    return parser.parse(data, True)


def _read_leniently(data: bytes) -> Any:
    """What simdjson will not take: NaN, Infinity, integers beyond 64 bits and UTF-16."""
    try:
        value = json.loads(data, parse_float=_finite)
        _check(value)
    except json.JSONDecodeError as error:
        raise MalformedJson(
            f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg.lower()}"
        ) from None
    except UnicodeError:
        raise MalformedJson("malformed JSON: the text is not valid UTF-8") from None
    except RecursionError:
        raise MalformedJson(f"the JSON is nested too deeply; the limit is {MAX_DEPTH}") from None
    except ValueError:
        raise MalformedJson("a number in the JSON is too large to read") from None
    return value


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError
    return number


def _check(value: object) -> None:
    """Holds the standard library to simdjson's limits: depth, and no half of a surrogate pair."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[object] = []
        for item in level:
            if type(item) is list:
                inner += item
            elif type(item) is dict:
                inner += (*item, *item.values())
            elif type(item) is str:
                item.encode()
        if not (level := inner):
            return
    raise RecursionError


class TensorReader:
    """Gives what `read_json` would, but with arrays for the numeric inputs where it safely can."""

    def __init__(self, inputs: tuple[Field, ...]) -> None:
        self.inputs = inputs
        self._types = {
            field.name: _BUFFER_TYPES[field.type.dtype.kind]
            for field in inputs
            if isinstance(field.type, TensorType) and field.type.dtype.kind in _BUFFER_TYPES
        }
        required = [field.name for field in inputs if field.required]
        self._lone_type = self._types.get(required[0]) if len(required) == 1 else None

    def read(self, data: bytes) -> Any:
        if len(data) >= _MIN_BYTES_FOR_BUFFERS and self._types and not _has_too_many(data):
            try:
                return _parse(data, self._read_buffers)
            except (ValueError, TypeError, RuntimeError):
                pass  # nulls, text, ragged rows ...: the lists will be read, or refused by name
        return read_json(data)

    def _read_buffers(self, parser: simdjson.Parser, data: bytes) -> Any:
        document = parser.parse(data)
        if isinstance(document, simdjson.Object):
            value, lists = _read_object(document, self._types, len(data) >= _LARGE_BYTES)
        elif isinstance(document, simdjson.Array) and self._lone_type:
            value, lists = _read_array(document, self._lone_type)
        else:
            raise TypeError
        # A buffer flattens whatever is nested in it. If the text opens no more lists than the
        # shapes account for, none is hidden among the numbers.
        if _opens_more_lists(data, lists):
            raise ValueError
        return value


def read_array(data: bytes, dtype: np.dtype[Any]) -> Any:
    """The value of one input of that type."""
    return _reader_of(dtype).read(data)


@cache
def _reader_of(dtype: np.dtype[Any]) -> TensorReader:
    return TensorReader((Field("", TensorType(dtype.name, dtype, None)),))


def _has_too_many(data: bytes) -> bool:
    return len(data) > 2 * _MOST_BUFFERED and data.count(b",") > _MOST_BUFFERED


def _read_object(
    document: simdjson.Object, types: Mapping[str, BufferType], is_large: bool
) -> tuple[Any, int]:
    values: dict[str, object] = {}
    total = other_bytes = 0
    if len(document) > _MOST_KEYS:  # each look-up goes through those before it
        raise ValueError
    for key in document:
        if key in values:  # simdjson would give the first, and every other reader the last
            raise ValueError
        item = document[key]
        is_tensor = key in types and isinstance(item, simdjson.Array)
        if is_large and not is_tensor and isinstance(item, simdjson.Array | simdjson.Object):
            other_bytes += len(item.mini)
            if other_bytes >= _LARGE_BYTES:
                raise ValueError
        if isinstance(item, simdjson.Array):
            values[key], lists = _read_array(item, types.get(key))
            total += lists
        else:
            values[key] = item.as_dict() if isinstance(item, simdjson.Object) else item
    return values, total


def _read_array(array: simdjson.Array, of_type: BufferType | None) -> tuple[Any, int]:
    """The array, and the number of lists that its shape stands for."""
    shape, lists = [len(array)], 1
    first: Any = array
    while shape[-1] and type(first := first[0]) is simdjson.Array:
        if (count := math.prod(shape)) > 1:
            level: Any = array
            for _ in shape[1:]:
                level = chain.from_iterable(level)  # lazily, as each row's proxy is large
            if len(set(map(simdjson.Array.__len__, level))) != 1:  # TypeError if one is no list
                raise ValueError
        shape.append(len(first))
        lists += count
        if len(shape) > MAX_RANK:
            raise ValueError
    if of_type is None:
        return array.as_list(), lists
    buffer = array.as_buffer(of_type=of_type)
    return np.frombuffer(buffer, _BUFFER_DTYPES[of_type]).reshape(shape), lists


def _opens_more_lists(data: bytes, count: int) -> bool:
    """`find` skips from bracket to bracket much faster than `count` goes through the text."""
    at = -1
    return all((at := data.find(b"[", at + 1)) >= 0 for _ in range(count + 1))
