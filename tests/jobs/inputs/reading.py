"""Reads files as a job does, in this process."""

import io

import pyarrow
import pytest
from msgspec.structs import replace
from pyarrow import parquet

from cortex.jobs.inputs.listing import as_inputs
from cortex.jobs.inputs.reader import InputReader
from cortex.jobs.inputs.rows import rows_of
from cortex.jobs.state.records import BatchHeader, JobBatch, JobOptions, ReadOptions
from cortex.lib.errors import BadInput, InputError
from cortex.lib.storage.stores import Stores


class Failed(str):
    """Holds the error of a row, in place of its payload."""

    def __repr__(self):
        return f"Failed({str.__repr__(self)})"


class Files:
    """Writes files into a folder, and reads them as a job's input."""

    def __init__(self, folder, named, keep=(), columns=(), **reading):
        self.folder = folder
        self.options = JobOptions(reading=ReadOptions(**reading), keep=keep, columns=columns)
        for name, data in named.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        stores, urls = Stores(), [str(folder / name) for name in named]
        entries = as_inputs(
            replace(stores.of(url).stat(url), name=name)
            for name, url in zip(named, urls, strict=True)
        )
        self.input = InputReader(stores, entries, self.options)

    def batches(self, size=100, has_code=True):
        """Yield each batch as a runner decodes it, with the positions of its rows."""
        self.input.check_start()
        for batch in self.input.batches(size, self.input.column_types(), has_code=has_code):
            header = BatchHeader("api", "job", 0, 0, 0, batch.count, batch.table)
            yield rows_of(JobBatch(header, batch.encoded()), self.options), range(batch.count)

    def payloads(self):
        return [_payload(rows, at) for rows, positions in self.batches() for at in positions]

    def fault(self, name, has_code=True):
        with pytest.raises(BadInput) as caught:
            list(self.batches(has_code=has_code))
        place, message = str(self.folder / name), str(caught.value)
        assert message.startswith(place), message
        return message.removeprefix(place).lstrip(": ")


def _payload(rows, at):
    try:
        return rows.payload(at)
    except InputError as error:
        return Failed(error.message)


def exactly(got, wanted):
    """Assert equality by repr, as == confuses 1, 1.0 and True, and never matches NaN."""
    assert repr(got) == repr(wanted)


def parquet_of(columns, **options):
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), buffer, **options)
    return buffer.getvalue()
