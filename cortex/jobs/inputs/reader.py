"""Cuts a job's files into batches. The same files give the same batches, so a job can resume."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain, groupby, islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.jobs.inputs.csv_rows import PlainLines, csv_rows
from cortex.jobs.inputs.files import NEEDS_PYARROW, Attempt, OpenFile
from cortex.jobs.inputs.json_rows import (
    has_several_values,
    json_rows,
    refuse_whole_table,
    table_rows,
)
from cortex.jobs.inputs.table_json import rows_as_json
from cortex.jobs.state.records import InputFile, InputFormat, JobOptions, TableSchema
from cortex.lib.errors import BadInput
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores
from cortex.lib.table.cells import BadCell, CellType, ColumnStats, read_column
from cortex.lib.wording import listing, quote, suggest

MAX_BATCH_BYTES = 16 * 1024**2  # a batch ends with the row that takes it past this
_SAMPLE_ROWS = 100
_PARTITION_FORMS: dict[CellType, re.Pattern[str]] = {
    "integer": re.compile("0|-?[1-9][0-9]{0,99}"),
    "number": re.compile(r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]{0,16}[1-9])?"),
    "boolean": re.compile("(?i)true|false"),
}


class InputBatch:
    """Gathers the rows of one batch. `table` has their columns, if they are from a table."""

    def __init__(self, table: TableSchema | None, max_rows: int) -> None:
        self.table, self._max_rows = table, max_rows
        self.count = self._size = 0
        self._rows: list[Any] = []  # each is JSON text, the cells of a row of CSV, or PlainLines

    @property
    def is_full(self) -> bool:
        return self.count == self._max_rows or self._size > MAX_BATCH_BYTES

    def fill(self, rows: Iterator[Any]) -> list[PlainLines]:
        """Take rows until it is full or they run out. Return any lines that were left over."""
        for row in rows:
            if type(row) is PlainLines:
                if rest := self._add_lines(row):
                    return [rest]
            else:
                self._rows.append(row)
                self.count += 1
                self._size += len(row if type(row) is str else "".join(row))
            if self.is_full:
                break
        return []

    def _add_lines(self, lines: PlainLines) -> PlainLines | None:
        """Take lines until it is full, and return the others."""
        while not self.is_full:
            is_near_limit = self._size + len(lines.data) > MAX_BATCH_BYTES
            room = 1 if is_near_limit else self._max_rows - self.count
            taken, rest = lines.cut(room) if lines.count > room else (lines, None)
            self._rows.append(taken)
            self.count, self._size = self.count + taken.count, self._size + taken.size()
            if rest is None:
                return None
            lines = rest
        return lines

    def encoded(self) -> bytes:
        """Return the rows as a message carries them: JSON lines, or a table's array of arrays."""
        if self.table is None:
            return "\n".join(self._rows).encode(errors="surrogateescape")
        if not self.table.is_text:
            return f"[{','.join(self._rows)}]".encode()
        parts: list[bytes] = []
        for kind, some in groupby(self._rows, type):
            if kind is PlainLines:
                parts += [each.encoded() for each in some]
            else:
                parts.append(msgspec.json.encode(list(some))[1:-1])
        return b"[%b]" % b",".join(parts)


class ColumnTypes(Struct, frozen=True):
    """Holds the type of each CSV column, and the reason for each type that is unclear."""

    types: dict[str, CellType]
    doubts: dict[str, str]


class InputReader:
    """Reads all of a job's files, in order. Each method raises BadInput or StorageError."""

    def __init__(
        self,
        stores: Stores,
        files: Sequence[InputFile],
        options: JobOptions,
        attempt: Attempt = lambda read: read(),
        stops_on_doubt: bool = True,
    ) -> None:
        self._stores, self._files, self._options, self._attempt = stores, files, options, attempt
        self._stops_on_doubt = stops_on_doubt
        self._wanted = (*options.keep, *options.columns, *options.reading.types)
        self._partitions = _Partitions(files, options.reading.types)

    def batches(
        self, size: int, columns: ColumnTypes | None = None, *, has_code: bool = False
    ) -> Iterator[InputBatch]:
        """Yield batches of `size` rows, which may span files that have the same columns.

        `columns` is None for a model with no code whose signature gives all the types.
        """
        batch = InputBatch(None, size)
        first: tuple[str, ...] = ()
        for file in self._files:
            with _errors_naming(file):
                table, rows = self._open(file, first, in_blocks=True)
                if table:
                    table, rows = _in_first_order(table, rows, first := first or table.columns)
                    if not has_code and not self._options.columns:
                        _require_same_names(table.columns, first)
                    if not table.is_text:
                        rows = rows_as_json(rows)
                if table and table.is_text and columns is not None:
                    kinds = tuple(columns.types[name] for name in table.columns)
                    table = replace(table, types=kinds, doubts=columns.doubts)
                if table != batch.table:
                    yield from [batch] if batch.count else ()
                    batch = InputBatch(table, size)
                left = batch.fill(rows)
                while batch.is_full:
                    yield batch
                    batch = InputBatch(table, size)
                    left = batch.fill(chain(left, rows))
        if batch.count:
            yield batch

    def check_start(self) -> float:
        """Check the options against the first rows, and return a row's average bytes."""
        for file in self._files:
            with _errors_naming(file):
                table, rows = self._open(file)
                if not (sample := list(islice(rows, _SAMPLE_ROWS))):
                    continue
                if table is None:
                    self._check_keys(sample)
                elif not table.is_text:
                    sample = list(rows_as_json(iter(sample)))
                self._check_types(table)
                (batch := InputBatch(table, _SAMPLE_ROWS)).fill(iter(sample))
                return len(batch.encoded()) / batch.count
        files = self._files
        what = urls.shown(files[0].url) if len(files) == 1 else "the input"
        raise BadInput(f"{what} has no rows")

    def column_types(self, skipped: Set[str] = frozenset()) -> ColumnTypes:
        """Infer the CSV columns' types from every row, as the last may be the first like 007.

        The columns in `skipped` are left as text.
        """
        stats, given = dict[str, ColumnStats](), self._options.reading.types
        first: tuple[str, ...] = ()
        for file in self._files:
            with _errors_naming(file):
                table, rows = self._open(file, first)
                first = first or (table.columns if table else ())
                if table is None or not table.is_text:
                    continue
                header = list(table.columns)
                stats |= {name: ColumnStats() for name in header if name not in stats}
                count = min(1 + 20_000 // (len(header) or 1), 250)  # more would start the GC
                while some := list(islice(rows, count)):
                    whole = (row for row in some if len(row) == len(header) and row != header)
                    for name, cells in zip(header, zip(*whole, strict=True), strict=False):
                        if name not in skipped:
                            stats[name].add(cells, table.decimal)
        types, doubts = {}, {}
        for name, each in stats.items():
            types[name], doubt = (given[name], None) if name in given else each.infer_type()
            if doubt and self._stops_on_doubt:
                doubts[name] = doubt
        return ColumnTypes(types, doubts)

    def _open(
        self, file: InputFile, first: Sequence[str] = (), *, in_blocks: bool = False
    ) -> tuple[TableSchema | None, Iterator[Any]]:
        """Return a file's table and rows of cells, or None and rows of JSON text.

        `first` has the columns of the first file that has any. `in_blocks` is as for `csv_rows`.
        """
        reading, wanted = self._options.reading, self._wanted
        source = OpenFile(self._stores, file, reading, self._attempt)
        rows: Iterator[Any]
        noted: dict[str, CellType] = {}
        if source.format == "parquet":
            table, rows, noted = _parquet_rows(source)
        elif source.format == "csv":
            known = {x.casefold() for x in (*wanted, *first)} if self._stops_on_doubt else None
            in_blocks &= not self._partitions.types
            table, rows = csv_rows(source, reading, known, in_blocks=in_blocks)
        elif reading.orient not in (None, "records", "values"):
            table, rows = table_rows(json_rows(source), reading.orient, wanted)
        else:
            rows = json_rows(source)
            if self._stops_on_doubt and not (reading.orient or reading.format == "jsonl"):
                rows = refuse_whole_table(source, rows, partial(self._is_shard, source.format))
            return None, self._partitions.add_to_objects(file, rows)
        for name, count in Counter(table.columns).items():
            if count > 1 and name:
                raise BadInput(f"two columns are named {quote(name)}; rename one")
        if table.columns:
            if not any(table.columns):
                raise BadInput("none of its columns has a name")
            table, rows = self._partitions.add_to_table(file, table, rows, noted)
            table = replace(table, columns=_match_case(table.columns, wanted))
            _require_present(wanted, table.columns, "column")
        return table, rows

    def _is_shard(self, format: InputFormat) -> bool:
        """Tell whether the largest file shows that, in this format, each JSON value is a row."""
        return format == self._multi_value_format

    @cached_property
    def _multi_value_format(self) -> InputFormat | None:
        """Return the format of the largest file, if that file has several JSON values."""
        file = max(self._files, key=lambda each: each.size)
        # Any error in that file is reported when the job comes to read it.
        with suppress(BadInput), _errors_naming(file):
            source = OpenFile(self._stores, file, self._options.reading, self._attempt)
            if source.format not in ("csv", "parquet") and has_several_values(source):
                return source.format
        return None

    def _check_types(self, table: TableSchema | None) -> None:
        """Refuse a `--type` that would do nothing."""
        partitions = {name.casefold() for name in self._partitions.types}
        for name, kind in self._options.reading.types.items():
            is_for_cells = table is not None and (table.is_text or kind == "text")
            if not (is_for_cells or name.casefold() in partitions):
                raise BadInput("its values have their own types; --type is for CSV")

    def _check_keys(self, sample: list[str]) -> None:
        """Refuse a name in `--keep` or `--columns` that none of these JSON rows has."""
        keys: set[str] = set()
        for row in sample if self._options.keep or self._options.columns else ():
            try:
                keys |= value.keys() if isinstance(value := json.loads(row), dict) else set()
            except (ValueError, RecursionError):
                continue
        _require_present((*self._options.keep, *self._options.columns), sorted(keys), "key")


class _Partitions:
    """Adds columns to rows from the names of their files' folders, such as `city=Paris`.

    A file's own column of that name wins. The type is that of `--type`, else the one that pandas
    noted in a Parquet file, else a number or boolean only if all values are plainly so. In CSV, the
    values are cells like any other. Each method raises BadInput.
    """

    def __init__(self, files: Sequence[InputFile], given: Mapping[str, CellType]) -> None:
        texts: dict[str, set[str | None]] = {}
        for file in files:
            for name, text in file.partition.items():
                texts.setdefault(name, set()).add(text)
        self.types = {name: _partition_type(each) for name, each in texts.items()}
        self._given = {name.casefold(): kind for name, kind in given.items()}

    def add_to_table(
        self,
        file: InputFile,
        table: TableSchema,
        rows: Iterator[Any],
        noted: Mapping[str, CellType],
    ) -> tuple[TableSchema, Iterator[Any]]:
        """Append the columns that the file lacks. `noted` has the types that the file records."""
        names, width = [x for x in self.types if x not in table.columns], len(table.columns)
        if not (names and width):
            return table, rows
        if table.is_text:
            cells = [file.partition.get(name) or "" for name in names]
        else:
            cells = [self._value(file, name, noted) for name in names]
        table = replace(table, columns=(*table.columns, *names), implied=(*table.implied, *names))
        return table, ([*row, *cells] if len(row) >= width else row for row in rows)

    def add_to_objects(self, file: InputFile, rows: Iterator[str]) -> Iterator[str]:
        """Add the keys to each row that is a JSON object. Its own key comes last, and wins."""
        if not self.types:
            return rows
        start = json.dumps({name: self._value(file, name, {}) for name in self.types})[:-1]

        def extended(row: str) -> str:
            return start + "," * (not row[1:].lstrip().startswith("}")) + row[1:]

        return (extended(row) if row.startswith("{") else row for row in rows)

    def _value(self, file: InputFile, name: str, noted: Mapping[str, CellType]) -> Any:
        kind = self._given.get(name.casefold()) or noted.get(name) or self.types[name]
        if (text := file.partition.get(name)) is None or kind == "text":
            return text
        if isinstance(value := read_column([text], kind, ".")[0], BadCell):
            raise BadInput(f"column {quote(name)}: {value.problem}; or set its type with --type")
        return value


def _partition_type(texts: set[str | None]) -> CellType:
    """Return the type in which every value is written as its folder has it, so 007 is text."""
    filled = [x for x in texts if x is not None]
    fitting = (kind for kind, form in _PARTITION_FORMS.items() if all(map(form.fullmatch, filled)))
    return next(fitting, "text")


def _parquet_rows(source: OpenFile) -> tuple[TableSchema, Iterator[Any], dict[str, CellType]]:
    """Return the table, its rows, and the types that pandas noted, also for partition columns."""
    try:
        from cortex.jobs.inputs.parquet import ParquetInput  # imports pyarrow
    except ImportError:
        raise BadInput(NEEDS_PYARROW) from None
    file = ParquetInput(source)
    return file.table, file.rows(), file.pandas_types


def _match_case(columns: Sequence[str], names: Iterable[str]) -> tuple[str, ...]:
    """Respell each column as the name that differs from it, and from no other, only in case."""
    counts, present = Counter(map(str.casefold, columns)), set(columns)
    absent = {x.casefold(): x for x in names if x not in present and counts[x.casefold()] == 1}
    return tuple(absent.get(x.casefold(), x) for x in columns)


def _in_first_order(
    table: TableSchema, rows: Iterator[Any], first: Sequence[str]
) -> tuple[TableSchema, Iterator[Any]]:
    """Put the columns in the first file's order, as a model may take them by position."""
    ranks = {name: at for at, name in enumerate(first) if name}
    names = _match_case(table.columns, ranks)
    if (known := [ranks[x] for x in names if x in ranks]) == sorted(known):
        return table, rows
    places = sorted(range(len(names)), key=lambda at: ranks.get(names[at], len(first)))

    def moved(row: Sequence[Any]) -> Sequence[Any]:
        return [row[at] for at in places] if len(row) == len(places) else row

    each = chain.from_iterable(x.rows() if type(x) is PlainLines else [x] for x in rows)
    return replace(table, columns=tuple(moved(table.columns))), map(moved, each)


def _require_same_names(columns: Sequence[str], first: Sequence[str]) -> None:
    """Refuse columns with other names than the first file's, which a model would not notice."""
    known, names = {x.casefold() for x in first if x}, list(filter(None, columns))
    if len(names) == len(known) and (odd := [x for x in names if x.casefold() not in known]):
        raise BadInput(
            f"its columns differ from the first file's, which has no {listing(odd)}; "
            "give them the same names, or name those that the model takes with --columns"
        )


def _require_present(wanted: Iterable[str], present: Sequence[str], noun: str) -> None:
    for name in wanted:
        if name not in present:
            hint = suggest(name, present) if present else "its rows are not objects"
            raise BadInput(f"it has no {noun} {quote(name)}; {hint}")


@contextmanager
def _errors_naming(file: InputFile) -> Iterator[None]:
    """Turn any error in reading a file into a BadInput that names the file."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{urls.shown(file.url)}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:  # errors of storage are StorageErrors
        raise BadInput(f"{urls.shown(file.url)}: it is not whole gzip data: {error}") from None
    except RecursionError:
        raise BadInput(f"{urls.shown(file.url)}: a value is nested too deeply") from None
    except UnicodeError as error:
        raise BadInput(f"{urls.shown(file.url)}: {error}; save it as UTF-8") from None
