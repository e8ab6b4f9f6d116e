"""Cuts a job's files into batches. The same files always give the same batches."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.jobs.inputs.cells import ColumnStats
from cortex.jobs.inputs.csv_rows import csv_rows
from cortex.jobs.inputs.files import Attempt, OpenFile
from cortex.jobs.inputs.json_rows import (
    has_several_values,
    json_rows,
    refuse_whole_table,
    table_rows,
)
from cortex.jobs.inputs.parquet_rows import parquet_rows
from cortex.jobs.inputs.partitions import Partitions
from cortex.jobs.state.records import CellType, InputFile, InputFormat, JobOptions, TableSchema
from cortex.lib.errors import BadInput
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import listing, quote, suggest

MAX_BATCH_BYTES = 16 * 1024**2  # a batch ends with the row that takes it past this
_SAMPLE_ROWS = 100
_encode = json.JSONEncoder(separators=(",", ":")).encode


class InputBatch(Struct, frozen=True):
    table: TableSchema | None
    rows: list[Any]  # each is JSON text, or the cells of a row of CSV

    def encoded(self) -> bytes:
        if self.table is None:
            return "\n".join(self.rows).encode(errors="surrogateescape")
        if self.table.is_text:
            return msgspec.json.encode(self.rows)
        return f"[{','.join(self.rows)}]".encode()


class ColumnTypes(Struct, frozen=True):
    """The type of each CSV column, and the reason for each type that is unclear."""

    types: dict[str, CellType]
    doubts: dict[str, str]


class InputReader:
    """Each method raises BadInput or StorageError."""

    def __init__(
        self,
        stores: Stores,
        files: Sequence[InputFile],
        order: JobOptions,
        attempt: Attempt = lambda read: read(),
        stops_on_doubt: bool = True,
    ) -> None:
        self._stores, self._files, self._order, self._attempt = stores, files, order, attempt
        self._stops_on_doubt = stops_on_doubt
        self._wanted = (*order.keep, *order.columns, *order.reading.types)
        self._partitions = Partitions(files, order.reading.types)

    def batches(self, size: int, columns: ColumnTypes | None = None) -> Iterator[InputBatch]:
        """Yield batches, which may span files of the same columns. A bare model gives no types."""
        batch, weight = InputBatch(None, []), 0
        first: tuple[str, ...] = ()
        for file in self._files:
            with _named(file):
                table, rows = self._open(file, first)
                if table:
                    table, rows = _in_order(table, rows, first := first or table.columns)
                    if columns is None and not self._order.columns:
                        _require_alike(table.columns, first)
                    if not table.is_text:
                        rows = map(_json_of, rows)
                if table and table.is_text and columns is not None:
                    kinds = tuple(columns.types[name] for name in table.columns)
                    table = replace(table, types=kinds, doubts=columns.doubts)
                if table != batch.table:
                    yield from [batch] if batch.rows else ()
                    batch, weight = InputBatch(table, []), 0
                is_cells, gathered = bool(table and table.is_text), batch.rows
                for row in rows:
                    gathered.append(row)
                    weight += len("".join(row) if is_cells else row)
                    if len(gathered) == size or weight > MAX_BATCH_BYTES:
                        yield batch
                        batch, weight = InputBatch(table, gathered := []), 0
        if batch.rows:
            yield batch

    def check_start(self) -> float:
        """Finds the faults that show at the start. Gives the bytes of a usual row."""
        for file in self._files:
            with _named(file):
                table, rows = self._open(file)
                if not (sample := list(islice(rows, _SAMPLE_ROWS))):
                    continue
                if table is None:
                    self._check_keys(sample)
                elif not table.is_text:
                    sample = list(map(_json_of, sample))
                self._check_types(table)
                return len(InputBatch(table, sample).encoded()) / len(sample)
        files = self._files
        what = urls.shown(files[0].url) if len(files) == 1 else "the input"
        raise BadInput(f"{what} has no rows")

    def column_types(self) -> ColumnTypes:
        """From every row of CSV, as the last may be the first to start with a zero."""
        evidence, given = defaultdict[str, ColumnStats](ColumnStats), self._order.reading.types
        first: tuple[str, ...] = ()
        for file in self._files:
            with _named(file):
                table, rows = self._open(file, first)
                first = first or (table.columns if table else ())
                if table is None or not table.is_text:
                    continue
                header, seen = list(table.columns), [evidence[name] for name in table.columns]
                while some := list(islice(rows, 1 + 20_000 // (len(header) or 1))):
                    whole = (row for row in some if len(row) == len(header) and row != header)
                    for each, cells in zip(seen, zip(*whole, strict=True), strict=False):
                        each.add(cells, table.decimal)
        types, doubts = {}, {}
        for name, each in evidence.items():
            types[name], doubt = (given[name], None) if name in given else each.verdict()
            if doubt and self._stops_on_doubt:
                doubts[name] = doubt
        return ColumnTypes(types, doubts)

    def _open(
        self, file: InputFile, first: Sequence[str] = ()
    ) -> tuple[TableSchema | None, Iterator[Any]]:
        """Return a file's table and rows of cells, or None and rows of JSON text.

        `first` has the columns of the first file that has any.
        """
        reading, wanted = self._order.reading, self._wanted
        source = OpenFile(self._stores, file, reading, self._attempt)
        rows: Iterator[Any]
        noted: dict[str, CellType] = {}
        if source.format == "parquet":
            table, rows, noted = parquet_rows(source)
        elif source.format == "csv":
            known = {x.casefold() for x in (*wanted, *first)} if self._stops_on_doubt else None
            table, rows = csv_rows(source, reading, known)
        elif reading.orient not in (None, "records", "values"):
            table, rows = table_rows(json_rows(source), reading.orient, wanted)
        else:
            rows = json_rows(source)
            if self._stops_on_doubt and not (reading.orient or reading.format == "jsonl"):
                rows = refuse_whole_table(source, rows, lambda: source.format == self._lines_format)
            return None, self._partitions.in_objects(file, rows)
        for name, count in Counter(table.columns).items():
            if count > 1 and name:
                raise BadInput(f"two columns are named {quote(name)}; rename one")
        if table.columns:
            if not any(table.columns):
                raise BadInput("none of its columns has a name")
            table, rows = self._partitions.in_table(file, table, rows, noted)
            table = replace(table, columns=_spelled(table.columns, wanted))
            _require(wanted, table.columns, "column")
        return table, rows

    @cached_property
    def _lines_format(self) -> InputFormat | None:
        """Return the format of the largest file, if that file has several JSON values."""
        file = max(self._files, key=lambda each: each.size)
        with suppress(BadInput), _named(file):  # its fault is reported when it is read in turn
            source = OpenFile(self._stores, file, self._order.reading, self._attempt)
            if source.format not in ("csv", "parquet") and has_several_values(source):
                return source.format
        return None

    def _check_types(self, table: TableSchema | None) -> None:
        """Refuse a `--type` that would do nothing."""
        partitions = {name.casefold() for name in self._partitions.types}
        for name, kind in self._order.reading.types.items():
            is_for_cells = table is not None and (table.is_text or kind == "text")
            if not (is_for_cells or name.casefold() in partitions):
                raise BadInput("its values have their own types; --type is for CSV")

    def _check_keys(self, sample: list[str]) -> None:
        keys: set[str] = set()
        for row in sample if self._order.keep or self._order.columns else ():
            try:
                keys |= value.keys() if isinstance(value := json.loads(row), dict) else set()
            except (ValueError, RecursionError):
                continue
        _require((*self._order.keep, *self._order.columns), sorted(keys), "key")


def _spelled(columns: Sequence[str], names: Iterable[str]) -> tuple[str, ...]:
    """A column takes the name that differs from it, and from no other, in letter case alone."""
    counts, present = Counter(map(str.casefold, columns)), set(columns)
    absent = {x.casefold(): x for x in names if x not in present and counts[x.casefold()] == 1}
    return tuple(absent.get(x.casefold(), x) for x in columns)


def _in_order(
    table: TableSchema, rows: Iterator[Any], first: Sequence[str]
) -> tuple[TableSchema, Iterator[Any]]:
    """That of the first file's columns, as a model with one input takes them by their places."""
    ranks = {name: at for at, name in enumerate(first) if name}
    names = _spelled(table.columns, ranks)
    if (known := [ranks[x] for x in names if x in ranks]) == sorted(known):
        return table, rows
    places = sorted(range(len(names)), key=lambda at: ranks.get(names[at], len(first)))

    def moved(row: Sequence[Any]) -> Sequence[Any]:
        return [row[at] for at in places] if len(row) == len(places) else row

    return replace(table, columns=tuple(moved(table.columns))), map(moved, rows)


def _json_of(value: Any) -> str:
    """Return a value as JSON, with NaN apart from null, and with every digit of a Decimal."""
    if isinstance(value, Decimal):
        return str(value)
    try:
        return _encode(value)
    except TypeError:  # it holds a Decimal
        if isinstance(value, dict):
            return "{" + ",".join(f"{_encode(k)}:{_json_of(x)}" for k, x in value.items()) + "}"
        return f"[{','.join(map(_json_of, value))}]"


def _require_alike(columns: Sequence[str], first: Sequence[str]) -> None:
    """A model that takes columns by their places would see no difference."""
    known, names = {x.casefold() for x in first if x}, list(filter(None, columns))
    if len(names) == len(known) and (odd := [x for x in names if x.casefold() not in known]):
        raise BadInput(
            f"its columns differ from the first file's, which has no {listing(odd)}; "
            "give them the same names, or name those that the model takes with --columns"
        )


def _require(wanted: Iterable[str], present: Sequence[str], noun: str) -> None:
    for name in wanted:
        if name not in present:
            hint = suggest(name, present) if present else "its rows are not objects"
            raise BadInput(f"it has no {noun} {quote(name)}; {hint}")


@contextmanager
def _named(file: InputFile) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{urls.shown(file.url)}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:  # storage's own are StorageErrors by now
        raise BadInput(f"{urls.shown(file.url)}: it is not whole gzip data: {error}") from None
    except RecursionError:
        raise BadInput(f"{urls.shown(file.url)}: a value is nested too deeply") from None
    except UnicodeError as error:
        raise BadInput(f"{urls.shown(file.url)}: {error}; save it as UTF-8") from None
