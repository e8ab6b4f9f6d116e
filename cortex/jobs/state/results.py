"""Writes and reads a job's result files.

Each batch has a `results-NNNNNNNNN.jsonl`, numbered by its index, with a line for each row:

    {"row":0,"id":"00123","result":{"species":"setosa"}}
    {"row":1,"id":"00124","error":"..."}

With `--format csv`, these files stay in the job's state and are joined into one `results.csv`.
"""

import csv
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from cortex.jobs.state.jobs import Job
from cortex.jobs.state.records import storable
from cortex.lib.errors import JobError
from cortex.lib.storage.local import translate_os_errors

RESERVED_KEYS = {"row", "result", "error"}
MAX_ROW_ERROR = 2000
MAX_CSV_COLUMNS = 10_000
MAX_CSV_LIST = 100  # a longer list is JSON in one cell
_PART_NAME = re.compile(r"results-[0-9]{9}\.jsonl")

ValuePath = tuple[str, ...]  # the keys and indexes that lead to a value inside a result


class _ErrorField(Struct):
    """Reads only the error of a line."""

    error: str | None = None


class _Digits(str):
    """Holds a number with a fraction or exponent as it was written. A float could drop digits."""


_decode_error = msgspec.json.Decoder(_ErrorField).decode
_decode_exactly = json.JSONDecoder(parse_float=_Digits).decode
_encode_exactly = msgspec.json.Encoder(enc_hook=lambda digits: msgspec.Raw(digits.encode())).encode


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


def write_csv(job: Job, batches: int) -> None:
    """Join the batches' results into `results.csv`: `row`, kept columns, values and `error`.

    Nested values are named like `scores.cat` and `p.0`. A single value is named `result`, and a
    name that clashes gets `result.` before it. Raises JobError or StorageError.
    """
    keep, paths = job.options.keep, dict[ValuePath, None]()
    for line in _lines(job, batches):  # a first pass, as the last row may add a column
        if "result" in line:
            paths.update(dict.fromkeys(_flatten(line["result"], ())))
        if len(paths) > MAX_CSV_COLUMNS:
            raise JobError(
                f"the results have more than {MAX_CSV_COLUMNS:,} columns; "
                f"they are in {job.parts.url}, as JSON lines"
            )
    names = dict.fromkeys(("row", *keep, "error"))
    for path in paths:
        name = ".".join(path if path and not path[0].isdecimal() else ("result", *path))
        while name in names:
            name = f"result.{name}"
        names[name] = None
    del names["error"]
    with translate_os_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        with (local := Path(folder, "results.csv")).open("w", encoding="utf-8", newline="") as file:
            write = csv.writer(file).writerow
            write([*names, "error"])
            for line in _lines(job, batches):
                cells = _flatten(line["result"], ()) if "result" in line else {}
                kept = (_cell(line[name]) for name in keep)
                write([line["row"], *kept, *map(cells.get, paths), line.get("error")])
        job.output.stores.writable(job.output.url).upload(job.output.url_of("results.csv"), local)


def _lines(job: Job, batches: int) -> Iterator[dict[str, Any]]:
    for index in range(batches):
        if (data := job.parts.read(part_name(index))) is None:
            raise JobError(f"{job.parts.url_of(part_name(index))} has been removed")
        yield from map(_decode_exactly, data.decode().split("\n")[:-1])


def _flatten(value: Any, path: ValuePath) -> dict[ValuePath, object]:
    """Return a cell for each value inside nested objects and short lists."""
    is_nested = isinstance(value, dict) or (isinstance(value, list) and len(value) <= MAX_CSV_LIST)
    if not (is_nested and value):
        return {path: _cell(value)}
    cells: dict[ValuePath, object] = {}
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) in (_Digits, int, str):
            cells[(*path, str(name))] = item
        else:
            cells |= _flatten(item, (*path, str(name)))
    return cells


def _cell(value: object) -> object:
    return _encode_exactly(value).decode() if isinstance(value, bool | list | dict) else value
