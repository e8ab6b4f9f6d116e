"""Writes a job's results as one file, `results.csv` or `results.parquet`."""

import csv
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from cortex.jobs.inputs.files import NEEDS_PYARROW
from cortex.jobs.outputs.chunks import ResultChunk, ResultReader, column_names
from cortex.jobs.outputs.values import ColumnKey, as_text
from cortex.jobs.state.jobs import Job
from cortex.lib.errors import JobError
from cortex.lib.storage.local import translate_os_errors


class TableWriter(Protocol):
    """Writes one format. The columns must be known before the first row is written."""

    reader: ResultReader

    def layout(self, chunk: ResultChunk) -> object:
        """Take note of a chunk, and return the columns that fit all chunks so far."""

    def write(self, path: Path, chunks: Iterable[ResultChunk]) -> None:
        """Write a file of these chunks, with the columns that `layout` has last returned."""


def write_table(job: Job, batches: int) -> None:
    """Join the batches' results, and replace the output file. Raises JobError or StorageError."""
    format = job.options.output_format
    writer = (_CsvWriter if format == "csv" else parquet_writer())(job, batches)
    with translate_os_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        local = Path(folder, f"results.{format}")
        _write(writer, local)
        job.output.stores.writable(job.output.url).upload(job.output.url_of(local.name), local)


def parquet_writer() -> Callable[[Job, int], TableWriter]:
    """Import the class that writes Parquet. Raises JobError if pyarrow is not installed."""
    try:
        from cortex.jobs.outputs.parquet import ParquetWriter  # imports pyarrow
    except ImportError:
        raise JobError(NEEDS_PYARROW) from None
    return ParquetWriter


def _write(writer: TableWriter, path: Path) -> None:
    """Write with the columns of the first rows, and start again if later rows need others."""
    chunks, is_whole = writer.reader.chunks(), True
    first = next(chunks)
    layout = writer.layout(first)

    def while_they_fit() -> Iterator[ResultChunk]:
        nonlocal is_whole
        for chunk in chunks:
            if is_whole := writer.layout(chunk) == layout and is_whole:
                yield chunk

    writer.write(path, chain([first], while_they_fit()))
    if not is_whole:
        writer.write(path, writer.reader.chunks())


class _CsvWriter:
    """Implements `TableWriter` for CSV, where every short list has a column for each item."""

    def __init__(self, job: Job, batches: int) -> None:
        self.reader, self._keep = ResultReader(job, batches, typed=False), job.options.keep

    def layout(self, chunk: ResultChunk) -> object:
        return len(self.reader.paths)

    def write(self, path: Path, chunks: Iterable[ResultChunk]) -> None:
        keys: list[ColumnKey] = [*self._keep, *self.reader.paths]
        with path.open("w", encoding="utf-8", newline="") as file:
            (table := csv.writer(file)).writerow(column_names(self._keep, self.reader.paths))
            for chunk in chunks:
                columns = [as_text(x) for x in (chunk.rows, *map(chunk.column, keys))]
                if not any(chunk.errors) and (text := _unquoted(columns)):
                    file.write(text)
                else:
                    table.writerows(zip(*columns, chunk.errors, strict=True))


def _unquoted(columns: list[list[Any]]) -> str | None:
    """Return rows with no error as CSV, quickly, unless some cell is None or needs quotes."""
    with suppress(TypeError):
        cells = "".join(map("".join, columns))
        if not any(mark in cells for mark in ',"\r\n'):
            return ",\r\n".join(map(",".join, zip(*columns, strict=True))) + ",\r\n"
    return None
