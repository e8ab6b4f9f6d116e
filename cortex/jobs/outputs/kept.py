"""Saves what a job's input says about its kept columns, for results in Parquet.

The lines of results hold kept values as JSON, which has lost their types. The worker that joins
those lines may not be able to read the input, so the one that reads it stores two files:

    kept.json       KeptTypes
    kept.parquet    the kept columns of a Parquet input, with a row for each of the job's rows
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from cortex.jobs.inputs.csv_rows import csv_rows
from cortex.jobs.inputs.files import Attempt, OpenFile
from cortex.jobs.inputs.parquet import ParquetInput
from cortex.jobs.state.jobs import Job
from cortex.jobs.state.records import InputFile, KeptTypes, ReadOptions
from cortex.lib.errors import JobError
from cortex.lib.log import logger
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import quote

_COPY = "kept.parquet"


class _DoesNotFit(Exception):
    """The column that it names has a value which its type cannot hold."""


def save_kept_types(job: Job, files: Sequence[InputFile], attempt: Attempt) -> None:
    """Store the types of the kept columns. Raises BadInput or StorageError."""
    reading = job.options.reading

    def sources() -> Iterator[OpenFile]:
        return (OpenFile(job.folder.stores, file, reading, attempt) for file in files)

    formats, decimals, fields = set(), set(), []
    for source in sources():
        formats.add(source.format)
        if source.format == "csv" and (table := csv_rows(source, reading, None)[0]).columns:
            decimals.add(table.decimal)
        elif source.format == "parquet":
            fields.append(ParquetInput(source).copyable_fields(job.options.keep))
    found = KeptTypes()
    if formats == {"csv"}:
        found = KeptTypes(decimals=tuple(sorted(decimals)))
    elif formats == {"parquet"}:
        found = KeptTypes(copied=_copy(job, sources, _common_fields(fields)))
    job.folder.put("kept.json", found)


def _common_fields(of_files: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a field for each column that every file has, with a type that fits them all."""
    common = {}
    for name in of_files[0]:
        with suppress(KeyError, pyarrow.ArrowException):
            schemas = [pyarrow.schema([each[name]]) for each in of_files]
            common[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0)
    return common


def _copy(
    job: Job, sources: Callable[[], Iterator[OpenFile]], fields: dict[str, Any]
) -> tuple[str, ...]:
    """Copy into the job's state those columns whose values all fit. Return their names."""
    with translate_os_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        local = Path(folder, _COPY)
        while fields:
            try:
                _write(local, sources(), pyarrow.schema(fields.values()))
            except _DoesNotFit as error:
                logger.info("the values of the column %s do not fit one type", quote(str(error)))
                del fields[str(error)]
            else:
                job.folder.stores.writable(job.folder.url).upload(job.folder.url_of(_COPY), local)
                break
    return tuple(fields)


def _write(path: Path, sources: Iterator[OpenFile], schema: Any) -> None:
    with parquet.ParquetWriter(path, schema) as writer:
        for source in sources:
            for arrays in ParquetInput(source).arrays(schema.names):
                writer.write_batch(
                    pyarrow.record_batch(list(map(_cast, arrays, schema)), schema=schema)
                )


def _cast(array: Any, field: Any) -> Any:
    """Return an array with the field's type. Raises _DoesNotFit if a value would change."""
    if array is not None:
        with suppress(pyarrow.ArrowException):
            if array.type == field.type:
                return array
            cast = array.cast(field.type)
            if array.null_count == len(array) or cast.cast(array.type).equals(array):
                return cast
    raise _DoesNotFit(field.name)


class CopiedColumns:
    """Reads the kept columns that were copied from a Parquet input."""

    def __init__(self, job: Job) -> None:
        stores, url = job.folder.stores, job.folder.url_of(_COPY)
        if not job.folder.has(_COPY):
            raise JobError(f"{url} has been removed")
        entry = stores.of(url).stat(url)
        source = OpenFile(
            stores, InputFile(url, entry.size, entry.tag), ReadOptions(), lambda read: read()
        )
        file = parquet.ParquetFile(source.stream)
        self._groups = (
            file.read_row_group(x, use_threads=False) for x in range(file.num_row_groups)
        )
        self.schema = file.schema_arrow
        self._left = pyarrow.Table.from_batches([], self.schema)

    def take(self, count: int) -> Any:
        """Return a table of the next rows."""
        tables, found = [self._left], len(self._left)
        while found < count:
            tables.append(next(self._groups))
            found += len(tables[-1])
        rows = pyarrow.concat_tables(tables)
        self._left = rows.slice(count)
        return rows.slice(0, count)
