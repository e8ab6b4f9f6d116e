"""Reads the text of CSV cells as values for a model's inputs."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from cortex.lib.errors import BadInput, InputError
from cortex.lib.table.cells import (
    MISSING,
    BadCell,
    CellType,
    ColumnStats,
    decimal_mark,
    read_column,
)
from cortex.lib.table.csv_body import CsvTable, without_flags
from cortex.lib.tensor.arrays import ANY
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.tensor.signature import TensorType
from cortex.lib.tensor.untyped import TAKES_RECORDS, Untyped
from cortex.lib.wording import quote

_CELL_TYPES: dict[str, CellType] = {"f": "number", "i": "integer", "u": "integer", "b": "boolean"}


def declared_cell_type(kind: TensorType) -> CellType | None:
    """Return the type in which an input's cells are read, or None if the cells must show it."""
    return None if kind.name == Untyped.ANY else _CELL_TYPES.get(kind.dtype.kind, "text")


def read_cells(
    cells: Sequence[str], cell_type: CellType, kind: TensorType, decimal: str
) -> list[Any]:
    """Return a column's values for an input, with None for a gap and a BadCell for a misfit.

    A list, an object, or a row of a tensor is written in its cell as JSON. Text that the model
    does not know becomes the category that looks the same, if there is one, or a gap if it is like
    NA. An encoder that ignores unknown categories would otherwise give a wrong answer in silence.
    """
    values = read_column(cells, cell_type, decimal)
    if kind.categories and (unknown := set(values) - kind.categories - {None}):
        meanings = {cell: _meaning_of_unknown(cell, kind.categories) for cell in unknown}
        return [meanings.get(x, x) for x in values]
    if kind.name == Untyped.LIST:
        return [x and _read_json(x, "list") for x in values]
    if kind.name in TAKES_RECORDS:
        return [x and _read_json(x, "object") for x in values]
    if kind.dtype is not ANY and BadCell in set(map(type, values)):
        return [
            _read_json(cell, "list") if type(x) is BadCell and cell.lstrip()[:1] == "[" else x
            for x, cell in zip(values, cells, strict=True)
        ]
    return values


def _meaning_of_unknown(cell: str, categories: frozenset[str]) -> str | None:
    """Return the category that a cell looks like, or None if it is a gap, or else the cell."""
    as_it_is = None if _is_gap(cell) else cell
    return _by_plain_spelling(categories).get(_plain_spelling(cell), as_it_is)


def _plain_spelling(text: str) -> str:
    """Return text without spaces around it, and with each accent joined to its letter."""
    return unicodedata.normalize("NFC", text.strip())


@lru_cache(maxsize=1024)
def _by_plain_spelling(categories: frozenset[str]) -> dict[str, str]:
    """Return each category by its plain spelling, unless another has the same.

    Codes of one length are also there without their leading zeros, which a spreadsheet drops.
    """
    counts = Counter(map(_plain_spelling, categories))
    codes = list(filter(str.isdecimal, categories))
    unpadded = {x.lstrip("0") or "0": x for x in codes} if len(set(map(len, codes))) == 1 else {}
    return unpadded | {plain: x for x in categories if counts[plain := _plain_spelling(x)] == 1}


def _is_gap(text: str) -> bool:
    return (word := text.strip().lower()) in MISSING or word == "nan"


def typed_rows(table: CsvTable, kinds: Sequence[TensorType | None]) -> list[list[Any]]:
    """Return a request's rows, with each column read for its input. Raises InputError.

    `kinds` has None for a column that the model does not use, which stays text.
    """
    columns: list[Sequence[Any]] = list(zip(*table.rows, strict=True))
    used = {at: kind for at, kind in enumerate(kinds) if kind}
    numbers = (at for at, kind in used.items() if declared_cell_type(kind) != "text")
    try:
        decimal = decimal_mark((cell for at in numbers for cell in columns[at]), table.delimiter)
    except BadInput as error:
        advice = "write it with commas between cells, and a point before a fraction"
        raise InputError(f"the CSV: {without_flags(str(error))}; {advice}") from None
    for at, kind in used.items():
        if (cell_type := declared_cell_type(kind)) is None:
            columns[at] = _read_untyped(columns[at], decimal)
            continue
        columns[at] = values = read_cells(columns[at], cell_type, kind, decimal)
        if BadCell in map(type, values):
            row = list(map(type, values)).index(BadCell)
            name, problem = table.names[at] if table.names else at, values[row].problem
            raise InputError(f"row {row}, column {quote(name)}: {without_flags(problem)}")
    return list(map(list, zip(*columns, strict=True)))


def _read_untyped(cells: Sequence[str], decimal: str) -> list[Any]:
    """Read a column as numbers or booleans if all its cells are such, and otherwise as text."""
    stats = ColumnStats()
    stats.add(cells, decimal)
    cell_type, doubt = stats.infer_type()
    values = read_column(cells, cell_type, decimal)
    if doubt or BadCell in map(type, values):
        return read_column(cells, "text", decimal)
    return [None] * len(cells) if MISSING.issuperset(map(str.lower, cells)) else values


def _read_json(cell: str, kind: Literal["list", "object"]) -> object:
    try:
        value = read_json(cell.encode())
    except InputError:
        return BadCell(cell, kind)
    return value if isinstance(value, list if kind == "list" else dict) else BadCell(cell, kind)
