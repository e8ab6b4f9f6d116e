"""A model's outputs, split into one record per row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.wording import quote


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
