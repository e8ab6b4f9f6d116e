"""Writes a predictor's result as strict JSON."""

import base64
import datetime
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from functools import cache
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
import orjson

from cortex.lib.errors import UnwritableResult
from cortex.lib.tensor.array_likes import as_array
from cortex.lib.tensor.records import as_mapping, repeated_key_error
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

MAX_DEPTH = 254  # orjson's own

_NATIVE = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64")))
_BREAK = orjson.Fragment(b"\n")  # which no JSON of ours holds
_SCALARS = frozenset({str, int, float, bool, bytes, type(None), orjson.Fragment})
_KEY_TYPES: tuple[set[type], ...] = ({str}, {int}, set())
_SORTED = orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE


def write_json(value: object, *, sort: bool = False) -> bytes:
    """`sort` also ends the text with a newline: together, Flask's form."""
    options = _SORTED if sort else 0
    try:
        return orjson.dumps(value, _simpler, options)
    except orjson.JSONEncodeError:
        pass  # most often for a key that is not text
    try:
        text = orjson.dumps(value, _simpler, options | orjson.OPT_NON_STR_KEYS)
        if has_keys_of_one_type(value):
            return text
    except orjson.JSONEncodeError:
        pass
    return orjson.dumps(_rebuilt(value, "result", 0), option=options)


def has_keys_of_one_type(value: Any) -> bool:
    """Tell quickly that no two keys in a value can be written alike. False means "not sure"."""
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


def write_each(values: Iterable[object]) -> list[bytes]:
    """In one go: orjson leaves each text in a buffer of 4 KB, however short it is."""
    spaced = [each for value in values for each in (value, _BREAK)]
    return write_json(spaced)[1:].replace(b",\n]", b",\n,").split(b",\n,")[:-1]


def exact_numbers(array: Array, nan: bytes = b"NaN") -> orjson.Fragment:
    """For a protocol whose clients read the bare words that strict JSON lacks."""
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
    """As in TF Serving's JSON, what is not text is marked, so that callers can tell."""

    def cell(data: bytes | str) -> object:
        try:
            if not name.endswith("_bytes"):
                return data if isinstance(data, str) else data.decode()
        except UnicodeDecodeError:
            pass
        return {"b64": base64.b64encode(data.encode() if isinstance(data, str) else data).decode()}

    return np.fromiter(map(cell, strings.flat), object, strings.size).reshape(strings.shape)


def _simpler(value: Any) -> object:
    """One step towards JSON, for a type that orjson does not know."""
    if (
        type(value) is np.ndarray
        and value.dtype in _NATIVE
        and value.ndim
        and value.flags.c_contiguous
    ):
        return orjson.Fragment(orjson.dumps(value, None, orjson.OPT_SERIALIZE_NUMPY))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return _numpy(value)
    if hasattr(value, "__array__"):
        return _numpy(as_array(value))
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas's missing values
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value)) if value.is_finite() else None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, str):
        return list(value)
    if (fields := as_mapping(value)) is not value:
        return fields
    raise TypeError


def _numpy(value: Any) -> object:
    dtype = value.dtype
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        array = np.ascontiguousarray(value, None if dtype.isnative else dtype.newbyteorder("="))
        if array.dtype == np.float16:
            array = _short_halves()[array.view(np.uint16)]
        text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
        return orjson.Fragment(text if value.ndim else text[1:-1])
    if dtype.kind == "f" or dtype.name.startswith(("bfloat", "float8")):
        return _numpy(value.astype(np.float64 if dtype.itemsize > 4 else np.float32))
    if dtype.kind == "M":
        return np.where(np.isnat(value), np.array(None), np.datetime_as_string(value)).tolist()
    if dtype.kind in "OUST":
        return value.tolist()
    raise TypeError


@cache
def _short_halves() -> Array:
    """For each float16, the float32 that is written with the float16's shortest digits."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(str).astype(np.float32)


def _rebuilt(value: Any, place: str, depth: int) -> object:
    """The slow way, which takes NumPy keys and huge integers, and can say where it fails."""
    if depth > MAX_DEPTH:
        raise UnwritableResult(f"the result holds itself, or is more than {MAX_DEPTH} levels deep")
    if isinstance(value := as_mapping(value), dict):
        members = {}
        for key, item in value.items():
            if (text := _key(key, place)) in members:
                raise repeated_key_error(place, text)
            members[text] = _rebuilt(item, f"{place}[{quote(key)}]", depth + 1)
        return members
    if isinstance(value, list | tuple):
        return [_rebuilt(item, f"{place}[{at}]", depth + 1) for at, item in enumerate(value)]
    try:
        return orjson.Fragment(str(value) if type(value) is int else orjson.dumps(value))
    except (orjson.JSONEncodeError, ValueError):
        pass
    try:
        simpler = _simpler(value)
    except (TypeError, ValueError, RuntimeError):
        raise _no_form(place, "a value", value) from None
    return _rebuilt(simpler, place, depth + 1)


def _key(key: object, place: str) -> str:
    if isinstance(key, str) and not any("\ud800" <= letter <= "\udfff" for letter in key):
        return str.__str__(key)
    text = orjson.dumps(_rebuilt(key, f"a key of {place}", 0))
    if text.startswith((b"[", b"{")):
        raise _no_form(place, "a key", key)
    return str(orjson.loads(text)) if text.startswith(b'"') else text.decode()


def _no_form(place: str, what: str, value: object) -> UnwritableResult:
    if isinstance(value, str):
        return UnwritableResult(f"{place} has {what} that is not valid Unicode: {value[:50]!a}")
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        kind += f" of {value.dtype}"
    return UnwritableResult(f"{place} has {what} of type {kind}, which has no JSON form")
