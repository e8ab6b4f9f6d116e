"""Records: a model's outputs split into one for each row, and results that are objects."""

import dataclasses
from collections.abc import Mapping
from datetime import date, time
from enum import Enum
from typing import Any

import numpy as np

from cortex.lib.errors import InputError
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


def to_records(outputs: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """A row has no batch dimension, and a row of one element is a scalar."""
    columns = []
    for name, value in outputs.items():
        has_rows = isinstance(value, list) or getattr(value, "ndim", 0) > 0
        if not has_rows or len(value) != count:
            raise InputError(
                f"output {quote(name)} does not have one row for each record; "
                "send an object of columns instead of a list of records"
            )
        is_column = isinstance(value, np.ndarray) and value.size == count
        columns.append(value.reshape(count) if is_column else value)
    return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
