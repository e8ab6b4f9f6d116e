"""Converts Arrow arrays to plain values, with every digit of each time and decimal.

timestamp, in any unit or INT96   ISO 8601 text, with the offset if it has a zone
date, time, duration              2024-01-31, 10:00:00, P1DT2H0M0S
decimal                           a number
binary                            {"b64": "..."}
list, struct, map                 a list, an object, a list of pairs
"""

import base64
from datetime import datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any

import pyarrow
from pyarrow import types

from cortex.lib.durations import iso_duration, iso_fraction

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime(1970, 1, 1)
_DAY = 86_400
_CYCLE = 146_097 * _DAY  # 400 years, after which the calendar repeats
_FIRST, _LAST = -719_161 * _DAY, 2_932_895 * _DAY  # a day inside the years that Python has


def values_of(array: Any, coarse: Any) -> list[Any]:
    """Return the array's values as lists, dicts, text, numbers, decimals and None.

    `coarse` is the same column with any INT96 timestamps read in milliseconds. In nanoseconds,
    they overflow before 1677 and after 2262.
    """
    kind = array.type
    if _is_plain(kind):
        return list(array.to_pylist())
    if types.is_dictionary(kind):
        return values_of(array.dictionary_decode(), coarse.dictionary_decode())
    if isinstance(kind, pyarrow.BaseExtensionType):
        if kind.extension_name == "arrow.bool8":
            return list(array.to_pylist())
        if kind.extension_name != "arrow.uuid":
            return values_of(array.storage, coarse.storage)
    if types.is_struct(kind):
        names = [field.name for field in kind]
        rows = zip(*map(values_of, array.flatten(), coarse.flatten()), strict=True)
        present = zip(rows, array.is_valid().to_pylist(), strict=True)
        return [dict(zip(names, row, strict=True)) if is_set else None for row, is_set in present]
    if kind.num_fields:  # any kind of list, or a map
        pairs = zip(array, coarse, strict=True)
        lists = [values_of(x.values, y.values) if x.is_valid else None for x, y in pairs]
        if types.is_map(kind):
            return [entries and [list(x.values()) for x in entries] for entries in lists]
        return lists
    if types.is_temporal(kind):
        return _times(array, coarse)
    return [None if x is None else _scalar(x) for x in array.to_pylist()]


def _is_plain(kind: Any) -> bool:
    if kind.num_fields:
        return all(_is_plain(kind.field(at).type) for at in range(kind.num_fields))
    tests = (types.is_integer, types.is_float32, types.is_float64, types.is_boolean)
    return any(test(kind) for test in (*tests, types.is_string, types.is_large_string))


def _scalar(value: Any) -> object:
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, Decimal):
        if value == value.to_integral():
            return int(value)
        return number if Decimal(repr(number := float(value))) == value else value
    return float(value) if hasattr(value, "__float__") else str(value)


def _times(array: Any, coarse: Any) -> list[str | None]:
    kind, counts = array.type, _nanoseconds(array)
    if coarse.type != kind:
        pairs = zip(counts, _nanoseconds(coarse), strict=True)
        counts = [None if x is None or y is None else _int96(x, y) for x, y in pairs]
    if types.is_duration(kind):
        return [None if x is None else iso_duration(x) for x in counts]
    zone = pyarrow.scalar(0, kind).as_py().tzinfo if getattr(kind, "tz", None) else None
    texts = [None if x is None else _timestamp(x, zone) for x in counts]
    if types.is_timestamp(kind):
        return texts
    return [x and x.partition("T")[0 if types.is_date(kind) else 2] for x in texts]


def _int96(wrapped: int, coarse: int) -> int:
    """Return nanoseconds since 1970, from a reading that may have overflowed and a coarse one."""
    count = coarse + (wrapped - coarse) % 2**64
    # pyarrow 15 writes a negative time of day before 1970, which reads as 2**64 ns too late.
    # That shows, as a time beyond the range of nanoseconds was written in whole microseconds.
    is_shifted = abs(count) >= 2**63 and count < 2**64 and count % 1000
    return count - 2**64 if is_shifted else count


def _nanoseconds(array: Any) -> list[int | None]:
    kind = array.type
    unit = _DAY * 10**9 if types.is_date32(kind) else _NANOSECONDS[getattr(kind, "unit", "ms")]
    counts = array.view(f"int{kind.bit_width}").to_pylist()
    return [None if x is None else x * unit for x in counts]


def _timestamp(nanoseconds: int, zone: tzinfo | None) -> str:
    """Return a time since 1970 in ISO 8601. A year outside 0 to 9999 has a sign."""
    seconds, rest = divmod(nanoseconds, 10**9)
    cycles = max((seconds - _LAST) // _CYCLE + 1, 0) + min((seconds - _FIRST) // _CYCLE, 0)
    time = _EPOCH + timedelta(seconds=seconds - cycles * _CYCLE)
    if zone:
        time = time.replace(tzinfo=timezone.utc).astimezone(zone)
    year, text = time.year + 400 * cycles, time.isoformat()
    start = f"{year:04d}" if 0 <= year <= 9999 else f"{year:+05d}"
    return f"{start}{text[4:19]}{iso_fraction(rest)}{text[19:]}"
