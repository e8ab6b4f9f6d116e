"""Writes and reads a job's result files.

Each batch has a `results-NNNNNNNNN.jsonl`, numbered by its index, with a line for each row:

    {"row":0,"id":"00123","result":{"species":"setosa"}}
    {"row":1,"id":"00124","error":"..."}

For CSV and Parquet, these files stay in the job's state, and `outputs` joins them into one file.
"""

import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from cortex.jobs.state.jobs import Job
from cortex.jobs.state.records import storable

RESERVED_KEYS = {"row", "result", "error"}
MAX_ROW_ERROR = 2000
_PART_NAME = re.compile(r"results-[0-9]{9}\.jsonl")


class _ErrorField(Struct):
    """Reads only the error of a line."""

    error: str | None = None


_decode_error = msgspec.json.Decoder(_ErrorField).decode


def part_name(index: int) -> str:
    """Return the name of the file with a batch's results."""
    return f"results-{index:09d}.jsonl"


def part_names(job: Job) -> list[str]:
    """Return the names of the batches' result files that exist."""
    return list(filter(_PART_NAME.fullmatch, job.parts.names()))


def result_line(row: int, kept: bytes, result: bytes) -> bytes:
    """Return the line for a row's JSON result. `kept` is JSON members, each after a comma."""
    return b'{"row":%d%b,"result":%b}\n' % (row, kept, result)


def error_line(row: int, kept: bytes, error: str) -> bytes:
    """Return the line for a row that has failed. `kept` is as for `result_line`."""
    text = msgspec.json.encode(storable(error[:MAX_ROW_ERROR]))
    return b'{"row":%d%b,"error":%b}\n' % (row, kept, text)


def errors_in(lines: bytes) -> dict[int, str]:
    """Return the errors in a batch's results, by the row's position in the batch."""
    suspects = ((at, line) for at, line in enumerate(lines.split(b"\n")) if b'"error"' in line)
    return {at: error for at, x in suspects if (error := _decode_error(x).error) is not None}


def replace_lines(lines: bytes, positions: Sequence[int], new: bytes) -> bytes:
    """Return a batch's results with the lines at `positions` replaced by those of `new`."""
    every = lines.split(b"\n")
    for at, line in zip(positions, new.split(b"\n"), strict=False):
        every[at] = line
    return b"\n".join(every)
