"""Reads a job's Parquet file, as rows of plain values or as columns of Arrow.

An index of pandas is a column if it has a name, and is otherwise left out.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import tee
from typing import Any

import pyarrow
from pyarrow import parquet

from cortex.jobs.inputs.files import OpenFile
from cortex.jobs.inputs.parquet_notes import decoded, decoders_of, extension_of
from cortex.jobs.inputs.parquet_values import values_of
from cortex.jobs.state.records import TableSchema
from cortex.lib.errors import BadInput
from cortex.lib.table.cells import CellType, cell_type_of

_READ_ERRORS = (pyarrow.ArrowException, OSError, ValueError, OverflowError, LookupError, TypeError)
_VALUES_AT_ONCE, _BYTES_AT_ONCE = 50_000, 4 * 1024**2
_PANDAS_INDEX = re.compile("__index_level_[0-9]+__")


class ParquetInput:
    """Reads one file, a few rows at a time. Each method raises BadInput."""

    def __init__(self, source: OpenFile) -> None:
        self._source = source
        with _read_errors():
            self._file = file = self._open("ns")
            names = ["" if _PANDAS_INDEX.fullmatch(x) else x for x in file.schema_arrow.names]
            pandas = file.schema_arrow.pandas_metadata or {}
            self._ranges = _range_indexes(pandas, file.metadata.num_rows, names)
            stored = [x for x in pandas.get("index_columns", ()) if x in names]
            self._decoders, self.pandas_types = decoders_of(file), _pandas_types(pandas)
        implied = (*stored, *self._ranges)  # an index is not among a model's features
        self.table = TableSchema((*names, *self._ranges), is_text=False, implied=implied)

    def rows(self) -> Iterator[Sequence[Any]]:
        """Yield each row's values, in the order of the table's columns."""
        at = 0
        with _read_errors():
            for batch, coarse in self._batches("ms"):
                columns = list(map(values_of, batch.columns, coarse.columns))
                for place, decoder in enumerate(self._decoders):
                    if decoder:
                        columns[place] = [decoded(decoder, x) for x in columns[place]]
                numbers = (index[at : at + len(batch)] for index in self._ranges.values())
                yield from zip(*columns, *numbers, strict=True)
                at += len(batch)

    def copyable_fields(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the Arrow field of each of these columns whose type says all about its values."""
        schema = self._open("us").schema_arrow
        places = {name: at for name in names if (at := self._place(name)) is not None}
        return {
            name: schema.field(at).with_name(name)
            for name, at in places.items()
            if not self._decoders[at] or extension_of(schema.field(at))[0]
        }

    def arrays(self, names: Sequence[str]) -> Iterator[list[Any]]:
        """Yield an array for each of these columns, for a few rows at a time.

        INT96 timestamps are in microseconds, as in Spark. If they are finer, the array is None.
        """
        own = [self.table.columns[at] for at in map(self._place, names) if at is not None]
        with _read_errors():
            for batch, coarse in self._batches("us", own):
                yield [_if_exact(coarse[name], batch[name]) for name in own]

    def _place(self, name: str) -> int | None:
        """Return the position of the stored column of this name, in another case if need be."""
        names = self._file.schema_arrow.names
        if name not in names:
            name, names = name.casefold(), list(map(str.casefold, names))
        return names.index(name) if names.count(name) == 1 else None

    def _open(self, int96_unit: str) -> Any:
        return parquet.ParquetFile(
            self._source.stream, buffer_size=1024**2, coerce_int96_timestamp_unit=int96_unit
        )

    def _batches(self, unit: str, columns: list[str] | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield each batch twice: with any INT96 timestamps in nanoseconds, and in `unit`."""
        fine, coarse = self._file, self._open(unit)

        def batches(file: Any) -> Iterator[Any]:
            for at in range(file.num_row_groups):  # one at a time, or it would read far ahead
                size = _rows_at_once(file.metadata.row_group(at), columns)
                yield from file.iter_batches(size, [at], columns, use_threads=False)

        is_same = fine.schema_arrow == coarse.schema_arrow
        first, second = tee(batches(fine)) if is_same else (batches(fine), batches(coarse))
        return zip(first, second, strict=True)


@contextmanager
def _read_errors() -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise BadInput(f"malformed Parquet: {error}") from None


def _rows_at_once(group: Any, columns: list[str] | None) -> int:
    """Return how many rows of a row group to read together. One cell may hold a long list."""
    starts = ("",) if columns is None else tuple(f"{name}." for name in columns)
    every = map(group.column, range(group.num_columns))
    chunks = [x for x in every if f"{x.path_in_schema}.".startswith(starts)]
    values, size = sum(x.num_values for x in chunks), sum(x.total_uncompressed_size for x in chunks)
    parts = max(values / _VALUES_AT_ONCE, size / _BYTES_AT_ONCE, 1)
    return max(int(group.num_rows / parts), 1)


def _if_exact(coarse: Any, fine: Any) -> Any:
    """Return the coarse array if it has lost nothing. The cast overflows just as `fine` has."""
    with suppress(pyarrow.ArrowException):
        if coarse.type == fine.type or coarse.cast(fine.type, safe=False).equals(fine):
            return coarse
    return None


def _range_indexes(pandas: dict[str, Any], count: int, names: list[str]) -> dict[str, range]:
    """Return each named index that counts up evenly, which pandas stores only as its bounds."""
    found = {}
    for index in pandas.get("index_columns", ()):
        if isinstance(index, dict) and index["name"] and str(index["name"]) not in names:
            found[str(index["name"])] = range(index["start"], index["stop"], index["step"])
    return {name: numbers for name, numbers in found.items() if len(numbers) == count}


def _pandas_types(pandas: dict[str, Any]) -> dict[str, CellType]:
    """Return the column types that pandas has noted in the file."""
    found_types = {}
    for column in pandas.get("columns", ()):
        kind = column["pandas_type"]
        if found := cell_type_of(column["numpy_type"] if kind == "object" else kind):
            found_types[column["name"]] = found
    return found_types
