"""Cuts a job's files into batches. The same files always give the same batches."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.jobs.inputs.cells import Evidence
from cortex.jobs.inputs.csv_rows import csv_rows
from cortex.jobs.inputs.files import Attempt, Source
from cortex.jobs.inputs.json_rows import json_rows
from cortex.jobs.inputs.parquet_rows import parquet_rows
from cortex.jobs.state.notes import Table
from cortex.jobs.state.records import CellType, InputFile, Order
from cortex.lib.errors import BadInput
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import listing, quote, suggest

MAX_BATCH_BYTES = 16 * 1024**2  # a batch ends with the row that takes it past this
_SAMPLE_ROWS = 100


class Rows(Struct, frozen=True):
    table: Table | None
    rows: list[Any]  # each is JSON text, or the cells of a row of CSV

    def encoded(self) -> bytes:
        if self.table is None:
            return "\n".join(self.rows).encode(errors="surrogateescape")
        if self.table.is_text:
            return msgspec.json.encode(self.rows)
        return f"[{','.join(self.rows)}]".encode()


class Input:
    """Each method raises BadInput or StorageError."""

    def __init__(
        self, stores: Stores, files: Sequence[InputFile], order: Order, attempt: Attempt
    ) -> None:
        self._stores, self._files, self._order, self._attempt = stores, files, order, attempt

    def batches(self, size: int, types: Mapping[str, CellType] | None = None) -> Iterator[Rows]:
        """One may span files that have the same columns. A bare model has no `types`."""
        batch, weight = Rows(None, []), 0
        first: tuple[str, ...] = ()
        for file in self._files:
            with _named(file):
                table, rows = self._open(file)
                if table:
                    table, rows = _in_order(table, rows, first := first or table.columns)
                    if types is None and not self._order.columns:
                        _require_alike(table.columns, first)
                if table and table.is_text and types is not None:
                    table = replace(table, types=tuple(types[name] for name in table.columns))
                if table != batch.table:
                    yield from [batch] if batch.rows else ()
                    batch, weight = Rows(table, []), 0
                is_cells, gathered = bool(table and table.is_text), batch.rows
                for row in rows:
                    gathered.append(row)
                    weight += len("".join(row) if is_cells else row)
                    if len(gathered) == size or weight > MAX_BATCH_BYTES:
                        yield batch
                        batch, weight = Rows(table, gathered := []), 0
        if batch.rows:
            yield batch

    def first_look(self) -> float:
        """Finds the faults that show at the start. Gives the bytes of a usual row."""
        for file in self._files:
            with _named(file):
                table, rows = self._open(file)
                if not (sample := list(islice(rows, _SAMPLE_ROWS))):
                    continue
                if table is None:
                    self._check_keys(sample)
                if self._order.reading.types and not (table and table.is_text):
                    raise BadInput("its values have their own types; --type is for CSV")
                return len(Rows(table, sample).encoded()) / len(sample)
        files = self._files
        what = urls.shown(files[0].url) if len(files) == 1 else "the input"
        raise BadInput(f"{what} has no rows")

    def column_types(self) -> dict[str, CellType]:
        """From every row of CSV, as the last may be the first to start with a zero."""
        evidence, given = defaultdict[str, Evidence](Evidence), self._order.reading.types
        for file in self._files:
            with _named(file):
                table, rows = self._open(file)
                if table is None or not table.is_text:
                    continue
                width, seen = len(table.columns), [evidence[name] for name in table.columns]
                while some := list(islice(rows, 1 + 20_000 // (width or 1))):
                    columns = zip(*(row for row in some if len(row) == width), strict=True)
                    for each, cells in zip(seen, columns, strict=False):
                        each.add(cells, table.decimal)
        return {name: given.get(name) or each.verdict() for name, each in evidence.items()}

    def _open(self, file: InputFile) -> tuple[Table | None, Iterator[Any]]:
        order = self._order
        source = Source(self._stores, file, order.reading, self._attempt)
        if source.format not in ("csv", "parquet"):
            return None, json_rows(source)
        is_csv = source.format == "csv"
        table, rows = csv_rows(source, order.reading) if is_csv else parquet_rows(source)
        for name, count in Counter(table.columns).items():
            if count > 1 and name:
                raise BadInput(f"two columns are named {quote(name)}; rename one")
        if table.columns:
            if not any(table.columns):
                raise BadInput("none of its columns has a name")
            wanted = (*order.keep, *order.columns, *order.reading.types)
            table = replace(table, columns=_spelled(table.columns, wanted))
            _require(wanted, table.columns, "column")
        return table, rows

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
    table: Table, rows: Iterator[Any], first: Sequence[str]
) -> tuple[Table, Iterator[Any]]:
    """That of the first file's columns, as a model with one input takes them by their places."""
    ranks = {name: at for at, name in enumerate(first) if name}
    names = _spelled(table.columns, ranks)
    if (known := [ranks[x] for x in names if x in ranks]) == sorted(known):
        return table, rows
    places = sorted(range(len(names)), key=lambda at: ranks.get(names[at], len(first)))

    def moved(row: Sequence[Any]) -> Sequence[Any]:
        return [row[at] for at in places] if len(row) == len(places) else row

    rows = map(moved, rows) if table.is_text else (json.dumps(moved(json.loads(x))) for x in rows)
    return replace(table, columns=tuple(moved(table.columns))), rows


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
    except UnicodeError as error:
        raise BadInput(f"{urls.shown(file.url)}: {error}; save it as UTF-8") from None
