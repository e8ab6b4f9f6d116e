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
from cortex.lib.tensor.converters import pairs_as_dict, refused_cells
from cortex.lib.tensor.csv_cells import declared_cell_type, read_cells
from cortex.lib.tensor.json_codec import write_each
from cortex.lib.tensor.signature import Array, TensorType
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
        if kind.name == "binary":
            return [x.get("b64", x) if type(x) is dict else x for x in cells]
        if kind.name == "object":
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

    def _split(self) -> list[list[Any]]:
        rows, width = self.rows, len(self.rows.table.columns)
        split = _arrow_cells().split_columns if _arrow_cells() else lambda *_: None
        is_all = len(self.positions) == rows.header.count
        self._arrow: Any = split(rows.data, width) if is_all else None
        if self._arrow:
            return []
        whole = super()._split()
        if self.problems or not is_all:
            self._arrow = split(msgspec.json.encode(whole), width)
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
        """Convert plain numbers at once, and each other distinct cell once. None is for lists."""
        arrow, decimal = _arrow_cells(), self.rows.table.decimal
        cell_type = self._cell_type(name, kind)
        column, array = self._arrow[self.rows.column_index[name]], None
        is_left = np.ones(len(column), bool)
        if cell_type in ("integer", "number"):
            numbers = arrow.plain_numbers(column, cell_type, decimal)
            numbers = np.where(is_left := ~np.isfinite(numbers), 0, numbers)
            array = to_array(numbers.astype(int if cell_type == "integer" else float), kind.dtype)
            if not is_left.any():
                return TypedColumn(array)
        cells, indexes = arrow.distinct_cells(column, is_left)
        if list in set(map(type, cells := read_cells(cells, cell_type, kind, decimal))):
            return None
        rest, rows = to_column(cells, kind, fill), np.flatnonzero(is_left)
        is_bad = np.isin(indexes, list(rest.problems))
        bad = zip(rows[is_bad].tolist(), indexes[is_bad].tolist(), strict=True)
        if array is None:
            array = np.empty(len(column), object)
        if isinstance(rest.values, np.ndarray):  # or all are bad
            # It holds objects if a whole number may be missing.
            array = array.astype(rest.values.dtype)
            array[rows] = rest.values[indexes]
        return TypedColumn(array, {row: rest.problems[index] for row, index in bad})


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
    expected, refused = refused_cells(kind)
    if (types := set(map(type, cells))) & {BadCell, *refused}:
        for cell in cells:
            if type(cell) is BadCell or (type(cell) in refused and cell == cell):
                raise ConversionError(f"expected {expected}, got {quote(cell)}")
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
