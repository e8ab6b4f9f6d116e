"""Joins a job's results into one CSV file."""

import csv
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from cortex.jobs.state.jobs import Job, part_name
from cortex.lib.errors import JobError
from cortex.lib.storage.local import translate_os_errors

MAX_COLUMNS = 10_000
MAX_LIST = 100  # a longer one is JSON in one cell

Key = tuple[str, ...]  # the way to a value in a result


class _Digits(str):
    """A number with a fraction or an exponent, as it was written. A float could drop digits."""


_decode = json.JSONDecoder(parse_float=_Digits).decode
_encode = msgspec.json.Encoder(enc_hook=lambda digits: msgspec.Raw(digits.encode())).encode


def write_csv(job: Job, batches: int) -> None:
    """It reads them twice, as the last row may have a column that no other has."""
    keep, keys = job.record.order.keep, dict[Key, None]()
    for line in _lines(job, batches):
        if "result" in line:
            keys.update(dict.fromkeys(_cells(line["result"], ())))
        if len(keys) > MAX_COLUMNS:
            raise JobError(
                f"the results have more than {MAX_COLUMNS:,} columns; "
                f"they are in {job.parts.url}, as JSON lines"
            )
    names = dict.fromkeys(("row", *keep, "error"))
    for key in keys:
        name = ".".join(key) if key and not key[0].isdecimal() else ".".join(("result", *key))
        while name in names:
            name = f"result.{name}"
        names[name] = None
    del names["error"]
    with translate_os_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "results.csv")).open("w", encoding="utf-8", newline="") as file:
            write = csv.writer(file).writerow
            write([*names, "error"])
            for line in _lines(job, batches):
                cells = _cells(line["result"], ()) if "result" in line else {}
                kept = (_text(line[name]) for name in keep)
                write([line["row"], *kept, *map(cells.get, keys), line.get("error")])
        job.output.stores.writable(job.output.url).upload(job.output.place("results.csv"), path)


def _lines(job: Job, batches: int) -> Iterator[dict[str, Any]]:
    for index in range(batches):
        if (data := job.parts.read(part_name(index))) is None:
            raise JobError(f"{job.parts.place(part_name(index))} has been removed")
        yield from map(_decode, data.decode().split("\n")[:-1])


def _cells(value: Any, key: Key) -> dict[Key, object]:
    is_spread = isinstance(value, dict) or (isinstance(value, list) and len(value) <= MAX_LIST)
    if not (is_spread and value):
        return {key: _text(value)}
    cells: dict[Key, object] = {}
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) in (_Digits, int, str):
            cells[(*key, str(name))] = item
        else:
            cells |= _cells(item, (*key, str(name)))
    return cells


def _text(value: object) -> object:
    return _encode(value).decode() if isinstance(value, bool | list | dict) else value
