"""Reads and writes JSON, with arrays going straight to and from NumPy where that is safe.

Three libraries each do the case at which they were measured fastest. simdjson reads small bodies
and tensors, msgspec reads other large bodies, and orjson writes. The standard library reads what
those refuse, and explains errors.
"""

import base64
import datetime
import json
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from functools import cache
from itertools import chain
from pathlib import PurePath
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import orjson
import simdjson

from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor.arrays import MAX_RANK, as_array
from cortex.lib.tensor.inputs import MAX_READ_DEPTH
from cortex.lib.tensor.results import as_mapping, repeated_key_error
from cortex.lib.tensor.signature import Array, Field, TensorType
from cortex.lib.tensor.times import times_as_text
from cortex.lib.wording import quote

# In a smaller body, building lists costs less than checking that they are regular.
_MIN_BYTES_FOR_BUFFERS = 2048
# simdjson turns no more text than this into Python values. It holds 24 bytes of its own for each
# value meanwhile, and may crash the process if memory runs out then.
_LARGE_BYTES = 1024**2
# simdjson counts a list's items in 24 bits, and its Python binding cuts a longer list short.
_MAX_BUFFERED_ITEMS = 16_000_000
_MAX_KEYS = 1000

RawJson = orjson.Fragment  # text that is JSON already, which `write_json` copies as it is
T = TypeVar("T")
BufferType = Literal["d", "i", "u"]
_BUFFER_TYPES: dict[str, BufferType] = {"f": "d", "i": "i", "u": "u"}
_BUFFER_DTYPES = {"d": np.float64, "i": np.int64, "u": np.uint64}

MAX_WRITE_DEPTH = 254  # orjson's own limit

_COMMON_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64")))
_LINE_BREAK = orjson.Fragment(b"\n")  # a separator, as compact JSON never has a line break
_SCALARS = frozenset({str, int, float, bool, bytes, type(None), orjson.Fragment})
_KEY_TYPES: tuple[set[type], ...] = ({str}, {int}, set())
_SORTED = orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE


class MalformedJson(InputError):
    """The body is not JSON."""


class _ParserPool:
    """Reuses simdjson's parsers, each of which reserves 14 bytes for each byte of text.

    A new parser for every large body would cost page faults, and leave a copy in each thread's
    heap. So those bodies take turns at one parser. Parsing holds the GIL, so the turns cost
    nothing.
    """

    _SHARED_SIZES = range(64 * 1024, 16 * 1024**2)

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards _shared
        self._spare: deque[simdjson.Parser] = deque(maxlen=1)  # for small bodies
        self._shared: simdjson.Parser | None = None

    def run(self, data: bytes, read: Callable[[simdjson.Parser, bytes], T]) -> T:
        """Return `read(parser, data)`, which must not point into the parser's memory."""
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
            # The parser is kept only after a success, as a traceback may still point into it.
            parser, self._shared = self._shared or simdjson.Parser(), None
            value = read(parser, data)
            self._shared = parser
            return value


_parse = _ParserPool().run


def read_json(data: bytes) -> Any:
    """Return the Python value of JSON text. Raises MalformedJson."""
    try:
        return _parse(data, _read_values) if len(data) < _LARGE_BYTES else msgspec.json.decode(data)
    except (ValueError, RuntimeError, msgspec.DecodeError):
        pass  # the traceback holds the parser's memory until this block ends
    return _read_leniently(data)


class TensorReader:
    """Reads JSON as `read_json` does, but gives arrays for a model's numeric inputs if it can."""

    takes_file = False  # a body that is not JSON is a file for the model, such as an image

    def __init__(self, inputs: tuple[Field, ...]) -> None:
        self.inputs = inputs
        self._types = {
            field.name: _BUFFER_TYPES[field.type.dtype.kind]
            for field in inputs
            if isinstance(field.type, TensorType) and field.type.dtype.kind in _BUFFER_TYPES
        }
        required = [field.name for field in inputs if field.required]
        self._sole_type = self._types.get(required[0]) if len(required) == 1 else None

    def read(self, data: bytes) -> Any:
        """Return the value of a request's body. Raises MalformedJson."""
        if len(data) >= _MIN_BYTES_FOR_BUFFERS and self._types and not _has_too_many_items(data):
            try:
                return _parse(data, self._read_buffers)
            except (ValueError, TypeError, RuntimeError):
                pass  # for nulls, text, ragged rows and the like, which the binder handles in lists
        return read_json(data)

    def _read_buffers(self, parser: simdjson.Parser, data: bytes) -> Any:
        """Read numeric inputs straight into arrays, or raise an error if they are not regular."""
        document = parser.parse(data)
        if isinstance(document, simdjson.Object):
            value, lists = _convert_object(document, self._types, len(data) >= _LARGE_BYTES)
        elif isinstance(document, simdjson.Array) and self._sole_type:
            value, lists = _convert_array(document, self._sole_type)
        else:
            raise TypeError
        # A buffer flattens whatever is nested in it. If the text opens no more lists than the
        # shapes account for, none is hidden among the numbers.
        if _opens_more_lists(data, lists):
            raise ValueError
        return value


def read_array(data: bytes, dtype: np.dtype[Any]) -> Any:
    """Read JSON text that is the value of one input of that type."""
    return _reader_of(dtype).read(data)


def write_json(value: object, *, sort: bool = False) -> bytes:
    """Return a value as strict JSON, with null for NaN and infinity. Raises UnwritableResult.

    `sort` sorts the keys and ends the text with a newline, as Flask does.
    """
    options = _SORTED if sort else 0
    try:
        return orjson.dumps(value, _simplify, options)
    except orjson.JSONEncodeError:
        pass  # most often for a key that is not text
    try:
        text = orjson.dumps(value, _simplify, options | orjson.OPT_NON_STR_KEYS)
        if has_keys_of_one_type(value):  # or two keys, such as 1 and "1", may be written alike
            return text
    except orjson.JSONEncodeError:
        pass
    return orjson.dumps(_rebuild(value, "result", 0), option=options)


def write_each(values: Iterable[object]) -> list[bytes]:
    """Return the JSON of each value.

    They are written in one call, because orjson gives each text a buffer of at least 4 KB.
    """
    spaced = [each for value in values for each in (value, _LINE_BREAK)]
    return write_json(spaced)[1:].replace(b",\n]", b",\n,").split(b",\n,")[:-1]


def exact_numbers(array: Array, nan: bytes = b"NaN") -> orjson.Fragment:
    """Return an array for `write_json` to write with NaN and Infinity, which strict JSON lacks."""
    text = write_json(array)
    if array.dtype.kind == "f" and b"null" in text:
        words = (
            nan if x != x else b"Infinity" if x > 0 else b"-Infinity"
            for x in array[~np.isfinite(array)].tolist()
        )
        first, *pieces = text.split(b"null")
        text = first + b"".join(map(bytes.__add__, words, pieces))
    return orjson.Fragment(text)


def text_or_base64(name: str, strings: Array) -> Array:
    """Return the output `name` as text, with {"b64": ...} for each string that is not text.

    As in TF Serving's JSON, no string is text if the name ends in "_bytes".
    """

    def cell(data: bytes | str) -> object:
        try:
            if not name.endswith("_bytes"):
                return data if isinstance(data, str) else data.decode()
        except UnicodeDecodeError:
            pass
        return {"b64": base64.b64encode(data.encode() if isinstance(data, str) else data).decode()}

    return np.fromiter(map(cell, strings.flat), object, strings.size).reshape(strings.shape)


def has_keys_of_one_type(value: Any) -> bool:
    """Return whether each mapping in a value is sure to have only str, or only int, keys."""
    kind = type(value)
    if kind is dict:
        if set(map(type, value)) not in _KEY_TYPES:
            return False
        value = value.values()
    elif kind is list and len(value) > 1 and set(map(type, value)) == {dict}:
        if set(map(type, chain.from_iterable(value))) in _KEY_TYPES:  # a classifier's rows, at once
            value = list(chain.from_iterable(map(dict.values, value)))
    elif kind is np.ndarray:
        value = value.ravel() if value.dtype.hasobject else ()
    elif kind is not list and kind is not tuple:
        return kind in _SCALARS or isinstance(value, np.generic)
    return _SCALARS.issuperset(map(type, value)) or all(map(has_keys_of_one_type, value))


def _read_values(parser: simdjson.Parser, data: bytes) -> Any:
    return parser.parse(data, True)


def _read_leniently(data: bytes) -> Any:
    """Read what simdjson refuses: NaN, Infinity, integers beyond 64 bits, and UTF-16."""
    try:
        value = json.loads(data, parse_float=_finite_float)
        _check_like_simdjson(value)
    except json.JSONDecodeError as error:
        raise MalformedJson(
            f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg.lower()}"
        ) from None
    except UnicodeError:
        raise MalformedJson("malformed JSON: the text is not valid UTF-8") from None
    except RecursionError:
        raise MalformedJson(
            f"the JSON is nested too deeply; the limit is {MAX_READ_DEPTH}"
        ) from None
    except ValueError:
        raise MalformedJson("a number in the JSON is too large to read") from None
    return value


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError
    return number


def _check_like_simdjson(value: object) -> None:
    """Raise an error if a value is too deep, or has half of a surrogate pair, as simdjson does."""
    level = [value]
    for _ in range(MAX_READ_DEPTH + 1):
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


@cache
def _reader_of(dtype: np.dtype[Any]) -> TensorReader:
    return TensorReader((Field("", TensorType(dtype.name, dtype, None)),))


def _has_too_many_items(data: bytes) -> bool:
    return len(data) > 2 * _MAX_BUFFERED_ITEMS and data.count(b",") > _MAX_BUFFERED_ITEMS


def _convert_object(
    document: simdjson.Object, types: Mapping[str, BufferType], is_large: bool
) -> tuple[Any, int]:
    """Return an object's values, and the number of lists that their shapes account for."""
    values: dict[str, object] = {}
    total = other_bytes = 0
    if len(document) > _MAX_KEYS:  # simdjson looks up each key by a linear search
        raise ValueError
    for key in document:
        # simdjson finds the first of a repeated key, where others take the last, and stops at NUL.
        if key in values or "\0" in key:
            raise ValueError
        item = document[key]
        is_tensor = key in types and isinstance(item, simdjson.Array)
        if is_large and not is_tensor and isinstance(item, simdjson.Array | simdjson.Object):
            other_bytes += len(item.mini)
            if other_bytes >= _LARGE_BYTES:
                raise ValueError
        if isinstance(item, simdjson.Array):
            values[key], lists = _convert_array(item, types.get(key))
            total += lists
        else:
            values[key] = item.as_dict() if isinstance(item, simdjson.Object) else item
    return values, total


def _convert_array(array: simdjson.Array, of_type: BufferType | None) -> tuple[Any, int]:
    """Return an array's value, and the number of lists that its shape accounts for."""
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
    """Return whether the text has over `count` "[". Finding each is faster than `bytes.count`."""
    at = -1
    return all((at := data.find(b"[", at + 1)) >= 0 for _ in range(count + 1))


def _simplify(value: Any) -> object:
    """Return a value that is one step nearer to JSON, for a type that orjson does not know."""
    if (
        type(value) is np.ndarray
        and value.dtype in _COMMON_DTYPES
        and value.ndim
        and value.flags.c_contiguous
    ):
        return orjson.Fragment(orjson.dumps(value, None, orjson.OPT_SERIALIZE_NUMPY))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return _simplify_numpy(value)
    if hasattr(value, "__array__"):
        return _simplify_numpy(as_array(value))
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas's missing values
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value)) if value.is_finite() else None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return times_as_text(value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, str):
        return list(value)
    if (fields := as_mapping(value)) is not value:
        return fields
    raise TypeError


def _simplify_numpy(value: Any) -> object:
    dtype = value.dtype
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        array = np.ascontiguousarray(value, None if dtype.isnative else dtype.newbyteorder("="))
        if array.dtype == np.float16:
            array = _shortest_float16s()[array.view(np.uint16)]
        text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
        return orjson.Fragment(text if value.ndim else text[1:-1])
    if dtype.kind == "f" or dtype.name.startswith(("bfloat", "float8")):
        return _simplify_numpy(value.astype(np.float64 if dtype.itemsize > 4 else np.float32))
    if dtype.kind in "mM":
        return times_as_text(value)
    if dtype.kind in "OUST":
        return value.tolist()
    raise TypeError


@cache
def _shortest_float16s() -> Array:
    """Return, for each float16, the float32 that is written with the float16's shortest digits."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(str).astype(np.float32)


def _rebuild(value: Any, place: str, depth: int) -> object:
    """Return a copy that orjson can write, or raise an error that says where it cannot.

    This is the slow way, which also takes NumPy keys and huge integers.
    """
    if depth > MAX_WRITE_DEPTH:
        raise UnwritableResult(
            f"the result holds itself, or is more than {MAX_WRITE_DEPTH} levels deep"
        )
    if isinstance(value := as_mapping(value), dict):
        members = {}
        for key, item in value.items():
            if (text := _key_text(key, place)) in members:
                raise repeated_key_error(place, text)
            members[text] = _rebuild(item, f"{place}[{quote(key)}]", depth + 1)
        return members
    if isinstance(value, list | tuple):
        return [_rebuild(item, f"{place}[{at}]", depth + 1) for at, item in enumerate(value)]
    try:
        return orjson.Fragment(str(value) if type(value) is int else orjson.dumps(value))
    except (orjson.JSONEncodeError, ValueError):
        pass
    try:
        simpler = _simplify(value)
    except (TypeError, ValueError, RuntimeError):
        raise _no_json_form_error(place, "a value", value) from None
    return _rebuild(simpler, place, depth + 1)


def _key_text(key: object, place: str) -> str:
    if isinstance(key, str) and not any("\ud800" <= letter <= "\udfff" for letter in key):
        return str.__str__(key)
    text = orjson.dumps(_rebuild(key, f"a key of {place}", 0))
    if text.startswith((b"[", b"{")):
        raise _no_json_form_error(place, "a key", key)
    return str(orjson.loads(text)) if text.startswith(b'"') else text.decode()


def _no_json_form_error(place: str, what: str, value: object) -> UnwritableResult:
    if isinstance(value, str):
        return UnwritableResult(f"{place} has {what} that is not valid Unicode: {value[:50]!a}")
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        kind += f" of {value.dtype}"
    return UnwritableResult(f"{place} has {what} of type {kind}, which has no JSON form")
