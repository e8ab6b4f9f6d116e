"""Makes cells comparable, samples a column's cells, and finds the predictions in a result."""

import math
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any, cast

import numpy as np

from cortex.lib.table.cells import MISSING, TRUTHS
from cortex.lib.tensor.results import as_mapping

PREDICTION = "prediction"
MAX_SCORES = 100  # in a row of scores, whose highest is then the prediction
NO_CELL: Any = object()  # stands for a list, an object or anything else that has no bin
ABSENT: Any = object()  # stands for a column that a record lacks

# A number as a float32, which is what many models get; a text; or None for a missing value.
Key = float | str | None

MAX_TEXT = 200  # characters of a text that its key has
_TEXTS = (str, bytes)


def keys_of(cells: Sequence[Any], categories: Container[str] = ()) -> list[Key]:
    """Return each cell's key, or NO_CELL. A value has one key, whether it is typed or is text.

    A word such as "NA" is a missing value, unless it is among the `categories`.
    """
    with np.errstate(over="ignore"):
        if {float, int, bool, type(None)}.issuperset(map(type, cells)):
            with suppress(OverflowError):
                return [x if x == x else None for x in np.array(cells, np.float32).tolist()]
        return [_key_of(cell, categories) for cell in cells]


def _key_of(cell: Any, categories: Container[str]) -> Key:
    if isinstance(cell, bytes):
        cell = cell[:MAX_TEXT].decode(errors="replace")
    if isinstance(cell, str):
        cell = cell[:MAX_TEXT]
        if (word := cell.strip().lower()) in MISSING:
            return str(cell) if cell in categories else None
        try:
            cell = TRUTHS[word] if word in TRUTHS else float(word)
        except ValueError:
            return str(cell)
    if isinstance(cell, Number | np.bool_):
        with suppress(OverflowError, TypeError):
            number = float(np.float32(cast(float, cell)))
            return None if math.isnan(number) else number
    return None if cell is None else NO_CELL


def words_for_gaps(cells: Sequence[Any]) -> set[str]:
    """Return the words among the cells that may stand for a missing value, such as "NA"."""
    return {x for x in cells if isinstance(x, str) and x.strip() and x.strip().lower() in MISSING}


def compact(cell: Any) -> Any:
    """Return a cell to keep: a text is cut short, and a list or an object becomes NO_CELL."""
    if isinstance(cell, _TEXTS):
        return cell[:MAX_TEXT]
    return (
        cell if cell is None or cell is ABSENT or isinstance(cell, Number | np.bool_) else NO_CELL
    )


def is_list(value: object) -> bool:
    """Tell whether a value is a list or an array with an axis."""
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def sample(rows: Any, most: int) -> list[Any]:
    """Return a list's or an array's rows, or `most` of them from all over it."""
    if len(rows) > most:  # An even step could fall in with a pattern in the rows.
        chosen = np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))
        rows = rows[chosen] if isinstance(rows, np.ndarray) else [rows[at] for at in chosen]
    return rows.tolist() if isinstance(rows, np.ndarray) else list(rows)


def column_cells(value: Any, most: int) -> list[Any]:
    """Return the cells of a column, which may be one value, or a list with a list for each."""
    if not is_list(value):
        return [value.item() if isinstance(value, np.ndarray) else value]
    return [x[0] if type(x) is list and len(x) == 1 else x for x in sample(value, most)]


def predicted_cells(result: Any, key: str, most: int) -> list[Any]:
    """Return a result's prediction for each row: its entry `key`, or else its only value."""
    if is_list(result := _entry(result, key)) and len(result) and not is_list(result[0]):
        cells = [_entry(record, key) for record in sample(result, most)]
    else:
        cells = column_cells(result, most)
    return [compact(one_prediction(cell)) for cell in cells]


def _entry(result: Any, key: str) -> Any:
    if not isinstance(record := as_mapping(result), Mapping):
        return result
    return next(iter(record.values())) if len(record) == 1 else record.get(key, NO_CELL)


def one_prediction(cell: Any) -> Any:
    """Return a row's prediction. For a row of scores, that is the position of the highest."""
    if not is_list(cell):
        return cell
    if len(cell) == 1:
        return one_prediction(cell[0])
    are_scores = 0 < len(cell) <= MAX_SCORES and all(isinstance(x, Number) for x in cell)
    return int(np.argmax(cell)) if are_scores else NO_CELL
