"""Turns the dates, times and lengths of time in a result into ISO 8601 text."""

from datetime import date, time, timedelta
from typing import Any

import numpy as np

from cortex.lib.durations import iso_duration
from cortex.lib.tensor.arrays import MAX_RANK, as_array

_MONTHS = {"Y": 12, "M": 1}
_SECONDS = {"W": 604_800, "D": 86_400, "h": 3600, "m": 60, "s": 1}
_NANOSECONDS = {unit: x * 10**9 for unit, x in _SECONDS.items()} | {
    "ms": 10**6,
    "us": 1000,
    "ns": 1,
}


def times_as_text(value: Any, depth: int = 0) -> Any:
    """Return a value with text for each time of Python, pandas or NumPy in it, and None for NaT.

    It looks inside lists, and inside arrays, which become lists if they may hold times.
    """
    if isinstance(value, timedelta):  # that of pandas also has nanoseconds
        microseconds = (value.days * 86_400 + value.seconds) * 10**6 + value.microseconds
        return iso_duration(microseconds * 1000 + getattr(value, "nanoseconds", 0))
    if isinstance(value, date | time):
        return value.isoformat() if value == value else None
    if hasattr(value, "__array__"):
        if (array := as_array(value)).dtype.kind in "mM":
            return np.where(np.isnat(array), np.array(None), _texts(array)).tolist()
        value = array.tolist() if array.dtype == object else value
    if isinstance(value, list | tuple) and depth < MAX_RANK:
        return [times_as_text(item, depth + 1) for item in value]
    return value


def _texts(array: Any) -> Any:
    if array.dtype.kind == "M":
        return np.datetime_as_string(array)
    unit, step = np.datetime_data(array.dtype)
    if unit not in _MONTHS and unit not in _NANOSECONDS:  # it has no unit, or a finer one
        return _texts(array.astype("timedelta64[ns]"))
    nanoseconds, months = _NANOSECONDS.get(unit, 0) * step, _MONTHS.get(unit, 0) * step
    texts = [
        iso_duration(x * nanoseconds, x * months) for x in array.astype(np.int64).ravel().tolist()
    ]
    return np.array(texts, object).reshape(array.shape)
