"""Turns what a BatchAPI's `predict` returns into one result for each row of the batch."""

from collections.abc import Mapping, Sequence, ValuesView
from contextlib import suppress
from typing import Any

from cortex.jobs.inputs.rows import RowError, RowResult
from cortex.lib.errors import UnwritableResult
from cortex.lib.tensor.json_codec import MAX_DEPTH, write_each, write_json
from cortex.lib.tensor.results import as_mapping
from cortex.lib.wording import quote

MAX_SHARED_BYTES = 4096  # of a value that is copied into the result of every row
_ADVICE = "return a list with one item for each row, a dict of such lists, or None"


class _CannotSplit(Exception):
    """The value cannot be divided among the rows."""


def row_results(value: Any, count: int, *, is_model_outputs: bool = False) -> list[RowResult]:
    """Return the result of each of `count` rows. A value that does not fit fails those rows.

    Raises UnwritableResult if rows cannot be told from columns, so that the batch is halved.
    """
    try:
        if is_model_outputs or _is_tuple_of_columns(value, count):
            columns = [_split_by_row(x, count, f"result[{at}]", 1) for at, x in enumerate(value)]
            rows: Sequence[Any] = list(zip(*columns, strict=True))
        else:
            rows = _split_by_row(value, count, "result", 0)
    except _CannotSplit as error:
        return [RowError(f"{error}; {_ADVICE}")] * count
    with suppress(UnwritableResult):
        return [*write_each(rows)]
    return list(map(_write_row, rows))


def _is_tuple_of_columns(value: Any, count: int) -> bool:
    """Tell `return labels, scores` from a tuple that has an item for each row."""
    if not (isinstance(value, tuple) and value and all(_length(x) == count for x in value)):
        return False
    if len(value) == count > 1:
        raise UnwritableResult("the tuple may hold rows or columns")
    return len(value) != count


def _length(value: Any) -> int | None:
    """Return the number of items in a list, array or table, and None for any other value."""
    if isinstance(shape := getattr(value, "shape", None), Sequence):
        return int(shape[0]) if shape else None
    if isinstance(value, str | bytes | bytearray):
        return None
    return len(value) if isinstance(value, Sequence | ValuesView) else None


def _split_by_row(value: Any, count: int, place: str, depth: int) -> Sequence[Any]:
    """Return each row's part of the value. A single value is shared by all rows."""
    length, fields = _length(value), as_mapping(value)
    if length == count:
        return _items(value, place)
    if length or (length == 0 and not depth):
        raise _CannotSplit(f"{place} has {length} items, and the batch has {count} rows")
    if isinstance(fields, Mapping) and depth < MAX_DEPTH and _has_list(fields, depth):
        columns = (
            _split_by_row(x, count, f"{place}[{quote(k)}]", depth + 1) for k, x in fields.items()
        )
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(text := _write_row(value), RowError):
        raise _CannotSplit(text.error.replace("result", place, 1))
    if len(text) > MAX_SHARED_BYTES and count > 1:
        raise _CannotSplit(f"{place} is one value of over 4 KiB for a batch of {count} rows")
    return [value] * count


def _has_list(fields: Mapping[Any, Any], depth: int) -> bool:
    inner = (x for x in map(as_mapping, fields.values()) if isinstance(x, Mapping))
    is_here = any(map(_length, fields.values()))
    return is_here or (depth < MAX_DEPTH and any(_has_list(x, depth + 1) for x in inner))


def _items(value: Any, place: str) -> list[Any]:
    """Return the items of a list or array, or the records of a pandas, Arrow or Polars table."""
    if hasattr(value, "iterrows"):
        if not value.columns.is_unique:
            raise _CannotSplit(f"{place} has two columns of one name")
        index = [x for x in value.index.names if x is not None and x not in value.columns]
        return list((value.reset_index(index) if index else value).to_dict("records"))
    for method in ("to_pylist", "to_dicts"):
        if hasattr(value, method):
            return list(getattr(value, method)())
    return list(value)


def _write_row(row: Any) -> RowResult:
    try:
        return write_json(row)
    except UnwritableResult as error:
        return RowError(error.message)
