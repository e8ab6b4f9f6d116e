"""Reads the tracked class or value out of a prediction."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cortex.config.spec import TrackerSpec
from cortex.lib.tensor.arrays import as_array
from cortex.lib.tensor.results import as_mapping
from cortex.lib.wording import quote

MAX_ROWS = 10_000
MAX_CLASS_BYTES = 180  # its base64 must do as a file name


class Untrackable(Exception):
    """The prediction does not hold what the tracker was told to expect."""


def tracked_values(prediction: Any, spec: TrackerSpec, *, rows: bool) -> list[str] | list[float]:
    """One class or finite number per row. Without `rows`, a prediction holds a single one."""
    classify = spec.model_type == "classification"
    if classify and type(prediction) is dict and type(label := prediction.get(spec.key)) is str:
        return [_class_name(label)]  # the commonest case, without the checks below
    if rows and spec.key and type(prediction) is list:
        values = [_single(_entry(record, spec.key)) for record in prediction[:MAX_ROWS]]
    else:
        entry = _entry(prediction, spec.key)
        if hasattr(entry, "__array__"):
            entry = as_array(entry)
        has_rows = rows and (isinstance(entry, list | tuple) or getattr(entry, "ndim", 0) > 0)
        values = list(map(_single, entry[:MAX_ROWS])) if has_rows else [_single(entry)]
    for value in values:
        if isinstance(value, bool) or not isinstance(value, str | int if classify else int | float):
            expected = "a str or an int" if classify else "a number"
            hint = "; set tracker.key" if isinstance(value, Mapping) and not spec.key else ""
            raise Untrackable(f"expected {expected} for each row, got {quote(value)}{hint}")
    if classify:
        return [_class_name(value) for value in values]
    return [value for value in values if math.isfinite(value)]


def _entry(record: Any, key: str | None) -> Any:
    if key is None:
        return record
    record = as_mapping(record)
    if not isinstance(record, Mapping) or record.get(key) is None:
        raise Untrackable(f"the prediction has no entry {quote(key)}: {quote(record)}")
    return record[key]


def _single(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.size != 1:
        return value
    # Through text, so that the float32 0.1 is sent as 0.1.
    return float(str(value.flat[0])) if value.dtype.kind == "f" else value.item()


def _class_name(value: str | int) -> str:
    name = str.__str__(value) if isinstance(value, str) else str(int(value))
    data = name[:MAX_CLASS_BYTES].encode(errors="replace")[:MAX_CLASS_BYTES]
    return data.decode(errors="ignore") or "_"
