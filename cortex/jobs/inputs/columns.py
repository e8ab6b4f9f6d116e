"""Takes a batch's rows apart into columns, and converts each column to an array of one type.

A row is known here by its index among the rows that were asked for. A bad row keeps its place in
every column, with a stand-in for its value, and has a problem noted under its index.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from cortex.jobs.inputs.rows import UNALTERED, Rows, TableRows
from cortex.lib.table.cells import BadCell, CellType
from cortex.lib.tensor.arrays import ANY, ConversionError, object_array, to_array
from cortex.lib.tensor.converters import pairs_as_dict
from cortex.lib.tensor.csv_cells import declared_cell_type, read_cells
from cortex.lib.tensor.json_codec import write_each
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.tensor.untyped import CELL_RULES, Untyped
from cortex.lib.wording import quote

# By the kind of an input's dtype.
_USUAL_CELLS: dict[str, set[type]] = {
    "f": {float, int},
    "b": {bool},
    "O": {str},
    "S": {str},
    "V": {float, int, str},
}


class TypedColumn(Struct):
    """Holds one value for each row, and what is wrong with each bad cell."""

    values: Array | list[Any]  # a list if the cells differ in shape, and so make no one array
    problems: dict[int, str] = {}


class Columns:
    """Holds some rows of a batch as columns of cells that have their own types, as in JSON."""

    def __init__(
        self,
        rows: Rows,
        positions: Sequence[int],
        cells: Mapping[str, list[Any]] = {},
        problems: Mapping[int, str] = {},
    ) -> None:
        self.rows, self.positions, self._cells = rows, positions, cells
        self.problems = dict(problems)  # of the rows that could not be taken apart

    def cells(self, name: str) -> list[Any]:
        """Return a column as the input has it."""
        return self._cells[name]

    def values(self, name: str, kind: TensorType) -> list[Any]:
        """Return a column as values for an input of this type."""
        return self.cells(name)

    def typed(self, name: str, kind: TensorType, fill: object) -> TypedColumn:
        """Convert a column for an input. `fill` is what null means, as in `to_array`."""
        return to_column(self.values(name, kind), kind, fill)

    def kept(self) -> list[list[Any]]:
        """Return the columns of `--keep`, for msgspec to write."""
        rows = map(self.rows.kept, self.positions) if self.rows.options.keep else ()
        return [list(map(msgspec.Raw, write_each(each))) for each in zip(*rows, strict=True)]


class TableColumns(Columns):
    """Holds some rows of a table, such as a Parquet file, as columns."""

    rows: TableRows

    def __init__(self, rows: TableRows, positions: Sequence[int]) -> None:
        super().__init__(rows, positions)
        self._whole = self._split()

    def _split(self) -> list[list[Any]]:
        """Return the rows, with empty cells in place of those that have the wrong width."""
        rows, width = self.rows, len(self.rows.table.columns)
        whole = list(map(rows.cells.__getitem__, self.positions))
        if set(map(len, whole)) != {width}:
            for index in [index for index, row in enumerate(whole) if len(row) != width]:
                self.problems[index] = rows.width_problem(self.positions[index])
                whole[index] = [""] * width
        return whole

    def cells(self, name: str) -> list[Any]:
        at = self.rows.column_index[name]
        return [row[at] for row in self._whole]

    def values(self, name: str, kind: TensorType) -> list[Any]:
        cells = self.cells(name)
        if kind.name == Untyped.BINARY:
            return [x.get("b64", x) if type(x) is dict else x for x in cells]
        if kind.name == Untyped.OBJECT:
            return list(map(pairs_as_dict, cells))
        is_implied = name.casefold() in map(str.casefold, self.rows.table.implied)
        if is_implied and kind.dtype.kind in "OS":  # from a folder such as zip=10115
            return [str(x) if type(x) is int else x for x in cells]
        return cells

    def kept(self) -> list[list[Any]]:
        columns = list(map(self.cells, self.rows.options.keep))
        are_exact = all(UNALTERED.issuperset(map(type, each)) for each in columns)
        return columns if are_exact else super().kept()


class CsvColumns(TableColumns):
    """Holds some rows of CSV as columns of text. It is quicker if pyarrow is installed."""

    _arrow: Any = None  # a list of Arrow's columns, if it could split the rows

    def _split(self) -> list[list[Any]]:
        if not (arrow := _arrow_cells()):
            return super()._split()
        rows, width = self.rows, len(self.rows.table.columns)
        is_whole_batch = len(self.positions) == rows.header.count
        if is_whole_batch and (columns := arrow.split_columns(rows.data, width)):
            self._arrow = columns
            return []  # which saves decoding the rows
        whole = super()._split()
        if self.problems or not is_whole_batch:  # or it has just failed on the same rows
            self._arrow = arrow.split_columns(msgspec.json.encode(whole), width)
        return whole

    def cells(self, name: str) -> list[Any]:
        if self._arrow:
            return list(self._arrow[self.rows.column_index[name]].to_pylist())
        return super().cells(name)

    def values(self, name: str, kind: TensorType) -> list[Any]:
        cell_type = self._cell_type(name, kind)
        return read_cells(self.cells(name), cell_type, kind, self.rows.table.decimal)

    def typed(self, name: str, kind: TensorType, fill: object) -> TypedColumn:
        if self._arrow:
            with suppress(ConversionError):  # a number does not fit the input's type
                if found := self._typed_by_arrow(name, kind, fill):
                    return found
        return super().typed(name, kind, fill)

    def _cell_type(self, name: str, kind: TensorType) -> CellType:
        return declared_cell_type(kind) or self.rows.inferred_type(name)

    def _typed_by_arrow(self, name: str, kind: TensorType, fill: object) -> TypedColumn | None:
        """Convert plain numbers at once, and each other distinct cell once.

        Return None if the cells make no flat array, as when some are lists.
        """
        arrow, decimal = _arrow_cells(), self.rows.table.decimal
        cell_type, column = self._cell_type(name, kind), self._arrow[self.rows.column_index[name]]
        if cell_type in ("integer", "number"):
            numbers = arrow.plain_numbers(column, cell_type, decimal)
            is_other = ~np.isfinite(numbers)
            plain = np.where(is_other, 0, numbers).astype(int if cell_type == "integer" else float)
            array = to_array(plain, kind.dtype)
            if not is_other.any():
                return TypedColumn(array)
        else:
            array, is_other = np.empty(len(column), object), np.ones(len(column), bool)
        texts, indexes = arrow.distinct_cells(column, is_other)
        if list in set(map(type, cells := read_cells(texts, cell_type, kind, decimal))):
            return None
        distinct, rows = to_column(cells, kind, fill), np.flatnonzero(is_other)
        if isinstance(distinct.values, np.ndarray):
            array = array.astype(distinct.values.dtype)  # objects, if an integer may be missing
            array[rows] = distinct.values[indexes]
        elif len(distinct.problems) < len(cells):
            return None
        is_bad = np.isin(indexes, list(distinct.problems))
        bad = zip(rows[is_bad].tolist(), indexes[is_bad].tolist(), strict=True)
        return TypedColumn(array, {row: distinct.problems[index] for row, index in bad})


@cache
def _arrow_cells() -> Any:
    """Return the module `arrow_cells`, or None if pyarrow is not installed."""
    try:
        from cortex.jobs.inputs import arrow_cells
    except ImportError:
        return None
    return arrow_cells


def to_column(cells: list[Any], kind: TensorType, fill: object) -> TypedColumn:
    """Convert cells for an input, but note each one that does not fit, and go on."""
    with suppress(ConversionError):
        return TypedColumn(cells_to_array(cells, kind, fill))
    # A bad cell is nearly always of an unusual type, so the others are checked only if need be.
    usual = _USUAL_CELLS.get(kind.dtype.kind, {int})
    problems: dict[int, str] = {}
    of_null = _problem(None, kind, fill)
    for are_usual in (False, True):
        for at in [at for at, x in enumerate(cells) if (type(x) in usual) is are_usual]:
            if problem := of_null if cells[at] is None else _problem(cells[at], kind, fill):
                problems[at] = problem
        if len(problems) == len(cells):
            return TypedColumn(cells, problems)
        good, stand_in = cells.copy(), next(x for at, x in enumerate(cells) if at not in problems)
        for at in problems:
            good[at] = stand_in
        with suppress(ConversionError):
            return TypedColumn(cells_to_array(good, kind, fill), problems)
    return TypedColumn(good, problems)


def cells_to_array(cells: list[Any], kind: TensorType, fill: object) -> Array:
    """Return cells as an array of an input's type, a row for each. Raises ConversionError."""
    if kind.dtype is not ANY:
        return to_array(cells, kind.dtype, fill)
    rule = CELL_RULES[kind.name]
    if (types := set(map(type, cells))) & {BadCell, *rule.refused}:
        for cell in cells:
            if type(cell) is BadCell or (type(cell) in rule.refused and cell == cell):
                raise ConversionError(f"expected {rule.expected}, got {quote(cell)}")
    is_matrix = list in types and len(kind.shape or ()) > 1
    return to_array(object_array(cells) if is_matrix else cells, ANY, fill)


def _problem(cell: object, kind: TensorType, fill: object) -> str | None:
    if type(cell) is BadCell:
        return cell.problem
    try:
        cells_to_array([cell], kind, fill)
    except ConversionError as error:
        return error.problem
    return None
