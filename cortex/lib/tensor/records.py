"""Records: a model's outputs split into one for each row, and results that are objects."""

import dataclasses
from collections.abc import Iterable, Mapping
from datetime import date, time
from enum import Enum
from typing import Any

import numpy as np

from cortex.lib.errors import UnwritableResult
from cortex.lib.tensor.row_axis import no_rows_error, rows_first
from cortex.lib.tensor.signature import Signature
from cortex.lib.wording import quote


def as_mapping(value: Any) -> Any:
    """The fields of a dataclass or a Pydantic model. Anything else stays as it is."""
    if type(value) is dict or isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: getattr(value, name) for name in names if not name.startswith("_")}
    elif hasattr(value, "model_dump"):
        fields = value.model_dump()
    elif hasattr(value, "__fields_set__"):  # Pydantic 1
        fields = value.dict()
    else:
        return value
    return {name: _plain(x) for name, x in fields.items()} if isinstance(fields, dict) else fields


def _plain(value: Any) -> Any:
    """As JSON has it."""
    if isinstance(value, Enum):
        return value.value
    return value.isoformat() if isinstance(value, date | time) else value


def by_name(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """Return a result's values by their keys as text, or raise an error if two are alike."""
    named: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key)) in named:
            raise repeated_key_error("the result", name)
        named[name] = value
    return named


def repeated_key_error(place: str, key: object) -> UnwritableResult:
    """Return the error for two keys of a result, such as 1 and "1", that are written alike."""
    return UnwritableResult(f"{place} has two keys that are both written {quote(key)}; rename one")


def to_records(
    outputs: Mapping[str, Any], signature: Signature, count: int, inputs: Iterable[Any] = ()
) -> list[dict[str, Any]]:
    """Cut outputs into one record for each row. A row of one element becomes a scalar."""
    columns = []
    for name, output in outputs.items():
        if (value := rows_first(name, output, signature, count, inputs)) is None:
            way_out = "send an object of columns instead of a list of records"
            raise no_rows_error(name, output, count, way_out)
        is_column = isinstance(value, np.ndarray) and value.size == count
        columns.append(value.reshape(count) if is_column else value)
    return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
