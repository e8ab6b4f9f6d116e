"""Decodes a batch's rows into payloads, and writes their results as lines of JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.jobs.state.records import JobBatch, JobOptions, TableSchema
from cortex.jobs.state.results import error_line, result_line
from cortex.lib.errors import InputError, JobError
from cortex.lib.table.cells import BadCell, CellType, read_column
from cortex.lib.tensor.json_codec import MalformedJson, RawJson, read_json, write_each
from cortex.lib.wording import listing, quote


class RowError(Struct, frozen=True):
    """Says why a row has failed."""

    error: str


UNALTERED = frozenset({str, int, bool, type(None)})  # types that `read_json` reads exactly

RowResult = bytes | RowError  # bytes are JSON


def read_exact(data: bytes, constant: Callable[[str], object] = RawJson) -> Any:
    """Read valid JSON so that `write_json` gives each number back with the digits that it had.

    `constant` makes the value for NaN, Infinity or -Infinity.
    """
    return json.loads(data, parse_float=RawJson, parse_constant=constant)


def _kept_constant(word: str) -> str | None:
    """Return NaN as null and an infinity as text, as the results are strict JSON."""
    return None if word == "NaN" else word


class Rows(ABC):
    """Holds the rows of one batch. `at` is a row's position in the batch."""

    def __init__(self, batch: JobBatch, options: JobOptions) -> None:
        self.header, self.options = batch.header, options

    @abstractmethod
    def payload(self, at: int) -> Any:
        """Return a new copy of a row, as a failed try may have changed it. Raises InputError."""

    @abstractmethod
    def as_given(self, at: int) -> Any:
        """Return the row as the input has it, for `write_json`."""

    @abstractmethod
    def kept(self, at: int) -> list[Any]:
        """Return a row's values for the columns of `--keep`, with every digit."""

    def request_id(self, at: int) -> str:
        """Return the id under which a row is submitted and logged."""
        return f"{self.header.job}-row-{self.header.first + at}"

    def lines(self, positions: Sequence[int], results: Sequence[RowResult]) -> bytes:
        """Return the lines of the results file for these rows."""
        first, keep = self.header.first, self.options.keep
        kept = [b""] * len(positions)
        if keep:
            objects = write_each(dict(zip(keep, self.kept(at), strict=True)) for at in positions)
            kept = [b"," + each[1:-1] for each in objects]
        return b"".join(
            [
                result_line(first + at, members, result)
                if isinstance(result, bytes)
                else error_line(first + at, members, result.error)
                for at, members, result in zip(positions, kept, results, strict=True)
            ]
        )


class JsonRows(Rows):
    """Holds rows that are each a line of JSON."""

    def __init__(self, batch: JobBatch, options: JobOptions) -> None:
        super().__init__(batch, options)
        self._lines = batch.rows.split(b"\n")

    def payload(self, at: int) -> Any:
        try:
            value = read_json(self._lines[at])
        except MalformedJson as error:  # the row says which line it is
            raise MalformedJson(error.message.replace("line 1, ", "", 1)) from None
        if not (names := self.options.columns):
            return value
        if missing := [x for x in names if not isinstance(value, dict) or x not in value]:
            raise InputError(f"missing key {listing(missing)}")
        return {name: value[name] for name in names}

    def as_given(self, at: int) -> Any:
        try:
            read_json(self._lines[at])
            return RawJson(self._lines[at])
        except InputError:
            return self._lines[at].decode(errors="replace")

    def kept(self, at: int) -> list[Any]:
        line, keep = self._lines[at], self.options.keep
        with suppress(InputError):
            if isinstance(value := read_json(line), dict):
                if not UNALTERED.issuperset(type(value.get(name)) for name in keep):
                    value = read_exact(line, _kept_constant)
                return list(map(value.get, keep))
        return [None] * len(keep)


class TableRows(Rows):
    """Holds rows of cells, from CSV, Parquet or a table from pandas."""

    def __init__(
        self, batch: JobBatch, options: JobOptions, table: TableSchema, as_text: Set[str]
    ) -> None:
        super().__init__(batch, options)
        self._as_text = as_text
        self.table, self.data = table, batch.rows
        self.column_index = {name: at for at, name in enumerate(table.columns)}
        self._kept = [self.column_index[name] for name in options.keep]
        # The payload's columns. One with no name holds the row numbers of pandas or R.
        self.names = options.columns or tuple(filter(None, table.columns))
        # Partition columns have no position in the file, so matching by position skips them.
        implied = set() if options.columns else {name.casefold() for name in table.implied}
        self.implied = {name for name in self.names if name.casefold() in implied}
        if not table.has_header:
            self.names = tuple(name for name in self.names if name not in self.implied)

    @cached_property
    def cells(self) -> list[list[Any]]:
        """Return each row as a list of its cells."""
        rows: list[list[Any]] = (msgspec.json.decode if self.table.is_text else read_json)(
            self.data
        )
        return rows

    def width_problem(self, at: int) -> str:
        """Return the error for a row that has too few or too many cells."""
        count, width = len(self.cells[at]), len(self.table.columns)
        return f"the row has {count} cells, and the table has {width} columns"

    def inferred_type(self, name: str) -> CellType:
        """Return the type that a CSV column has in the whole input. Raises JobError if unclear."""
        kind = self.table.types[self.column_index[name]] if self.table.types else "text"
        if doubt := self.table.doubts.get(name):
            raise JobError(
                f"column {quote(name)}: {doubt}; "
                f"say --type {quote(f'{name}=text')} or --type {quote(f'{name}={kind}')}"
            )
        return kind

    def column(self, name: str, positions: Sequence[int]) -> list[Any]:
        """Return a column's cells in these rows, as they were sent."""
        cells, index = self.cells, self.column_index[name]
        return [cells[at][index] for at in positions]

    @cached_property
    def _typed(self) -> dict[int, tuple[Any, ...]]:
        """Convert all rows of CSV that have the right width. Whole columns convert faster."""
        table, width = self.table, len(self.table.columns)
        whole = [at for at, row in enumerate(self.cells) if len(row) == width]
        columns = (
            read_column(self.column(x, whole), table.types[self.column_index[x]], table.decimal)
            for x in self.names
        )
        return dict(zip(whole, zip(*columns, strict=True), strict=True))

    @cached_property
    def _records(self) -> dict[int, dict[str, Any]]:
        """Return the payloads of CSV with a header, all at once, if no cell is bad."""
        if not (self.table.is_text and self.table.has_header):
            return {}
        if BadCell in set(map(type, chain.from_iterable(self._typed.values()))):
            return {}
        pairs = map(zip, repeat(self.names), self._typed.values())
        return dict(zip(self._typed, map(dict, pairs), strict=True))

    @cached_property
    def _digits(self) -> Any:
        return json.loads(self.data, parse_float=str, parse_int=str, parse_constant=str)

    @cached_property
    def _exact(self) -> Any:
        return read_exact(self.data)

    @cached_property
    def _exact_to_keep(self) -> Any:
        return read_exact(self.data, _kept_constant)

    def _cell(self, at: int, index: int) -> Any:
        """Return a cell that has its own type. A number in a column of text becomes its digits."""
        cell = self.cells[at][index]
        is_text = self.table.columns[index] in self._as_text
        return self._digits[at][index] if is_text and type(cell) in (int, float) else cell

    def payload(self, at: int) -> Any:
        if record := self._records.get(at):
            return record.copy()
        if len(self.cells[at]) != len(self.table.columns):
            raise InputError(self.width_problem(at))
        if self.table.is_text:
            values = self._typed[at]
        else:
            cells = (self._cell(at, self.column_index[name]) for name in self.names)
            values = tuple(deepcopy(x) if isinstance(x, list | dict) else x for x in cells)
        if BadCell in map(type, values):
            bad = list(map(type, values)).index(BadCell)
            name, problem = quote(self.names[bad]), values[bad].problem
            raise InputError(f"column {name}: {problem}; or set its type with --type")
        return dict(zip(self.names, values, strict=True)) if self.table.has_header else list(values)

    def as_given(self, at: int) -> Any:
        row, table = (self.cells if self.table.is_text else self._exact)[at], self.table
        is_record = table.has_header and len(row) == len(table.columns)
        return dict(zip(table.columns, row, strict=True)) if is_record else row

    def kept(self, at: int) -> list[Any]:
        row = self.cells[at]
        if any(type(row[each]) not in UNALTERED for each in self._kept if each < len(row)):
            row = self._exact_to_keep[at]
        return [row[each] if each < len(row) else None for each in self._kept]


def rows_of(batch: JobBatch, options: JobOptions, annotated: Mapping[str, CellType] = {}) -> Rows:
    """Decode a batch. `annotated` has a typed payload's types, which beat the inferred ones."""
    if (table := batch.header.table) is None:
        return JsonRows(batch, options)
    if table.types:
        types = tuple(map(annotated.get, table.columns, table.types))
        table = replace(table, types=types)
    as_text = {name for name, x in {**annotated, **options.reading.types}.items() if x == "text"}
    return TableRows(batch, options, table, as_text)
