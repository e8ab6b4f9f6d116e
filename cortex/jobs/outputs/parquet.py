"""Writes a job's results as Parquet, one row group at a time."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from cortex.jobs.outputs.arrow_values import CsvColumn, JsonColumn
from cortex.jobs.outputs.chunks import ResultChunk, ResultReader, column_names
from cortex.jobs.outputs.kept import CopiedColumns
from cortex.jobs.outputs.values import ColumnKey
from cortex.jobs.state.jobs import Job
from cortex.jobs.state.records import KeptTypes

_GROUP_ROWS, _GROUP_BYTES = 100_000, 32 * 1024**2  # a row group ends when it reaches either


class ParquetWriter:
    """Implements `TableWriter` for Parquet. A list stays one column, unless its items are mixed."""

    def __init__(self, job: Job, batches: int) -> None:
        self.reader, self._job = ResultReader(job, batches, typed=True), job
        noted = job.folder.get("kept.json", KeptTypes) or KeptTypes()
        given = {name.casefold(): kind for name, kind in job.options.reading.types.items()}
        self._copied = noted.copied
        self._columns = defaultdict[ColumnKey, JsonColumn](JsonColumn)
        for name in job.options.keep if noted.decimals else ():
            self._columns[name] = CsvColumn(given.get(name.casefold()), noted.decimals)

    def layout(self, chunk: ResultChunk) -> dict[ColumnKey, Any]:
        for key, values in chunk.columns.items():
            if key not in self._copied:
                self._columns[key].add(values)
        return self._types()

    def _types(self) -> dict[ColumnKey, Any]:
        return {key: column.arrow_type() for key, column in self._columns.items()}

    def write(self, path: Path, chunks: Iterable[ResultChunk]) -> None:
        keep, paths, types = self._job.options.keep, self.reader.paths, self._types()
        keys: list[ColumnKey] = [*keep, *paths]
        copies = CopiedColumns(self._job) if self._copied else None
        names = column_names(keep, paths, str.casefold)  # Spark and DuckDB ignore case
        fields = [
            copies.schema.field(key) if copies and key in self._copied else (name, types[key])
            for key, name in zip(keys, names[1:-1], strict=True)
        ]
        schema = pyarrow.schema([("row", pyarrow.int64()), *fields, ("error", pyarrow.string())])

        def table_of(chunk: ResultChunk) -> Any:
            copied = copies.take(len(chunk.rows)) if copies else {}
            arrays = (
                self._columns[x].array(chunk.column(x), types[x]) if x in types else copied[x]
                for x in keys
            )
            return pyarrow.table([chunk.rows, *arrays, chunk.errors], schema=schema)

        with parquet.ParquetWriter(path, schema) as writer:
            group, rows, size = [], 0, 0
            for chunk in chunks:
                group.append(table_of(chunk))
                rows, size = rows + len(chunk.rows), size + chunk.size
                if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                    writer.write_table(pyarrow.concat_tables(group))
                    group, rows, size = [], 0, 0
            if group:
                writer.write_table(pyarrow.concat_tables(group))
