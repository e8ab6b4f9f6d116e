"""Finds a reference file, and reads it into columns."""

import io
import os
from collections.abc import Sequence, Set
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from cortex.lib.drift.cells import words_for_gaps
from cortex.lib.errors import BadInput, HTTPError, TooLarge
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.table.csv_body import MAX_CELLS, CsvBody
from cortex.lib.table.csv_layout import has_typed_cell
from cortex.lib.tensor.csv_cells import typed_rows
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.tensor.tables import AS_SENT
from cortex.lib.wording import listing, one_line

NAMES = ("reference.csv", "reference.parquet", "reference.jsonl")
MAX_BYTES = 32 * 1024**2
MAX_COLUMNS = 1000
MIN_ROWS = 20
_TOO_LARGE = f"it is over 32 MiB or {MAX_CELLS:,} cells; keep a few thousand rows, drawn at random"

Columns = dict[str, Sequence[Any]]


def references_in(folder: Path) -> list[Path]:
    """Return a folder's reference files, whose names may be in any letter case."""
    with translate_os_errors(folder):
        return [folder / name for name in sorted(os.listdir(folder)) if name.lower() in NAMES]


def read_bytes(paths: Sequence[Path]) -> bytes:
    """Return the content of the only one of these files. Raises StartError."""
    if paths[1:]:
        raise BadInput(f"there are {listing(path.name for path in paths)}; keep one")
    with translate_os_errors(paths[0].name), paths[0].open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise BadInput(_TOO_LARGE)
    return data


def read_columns(data: bytes, suffix: str, categories: Set[str] = frozenset()) -> Columns:
    """Return a table's columns. Those with no names get "0", "1" and so on. Raises BadInput.

    `categories` are the texts that the model is known to take.
    """
    read = {".parquet": _read_parquet, ".jsonl": _read_json_lines}.get(suffix.lower())
    try:
        columns = read(data) if read else _read_csv(data, categories)
    except UnicodeError:
        raise BadInput("it is not UTF-8 text; save it as that") from None
    except HTTPError as error:
        raise BadInput(_TOO_LARGE if isinstance(error, TooLarge) else error.message) from None
    if len(columns) > MAX_COLUMNS:
        raise BadInput(f"it has over {MAX_COLUMNS:,} columns")
    if (rows := max(map(len, columns.values()), default=0)) < MIN_ROWS:
        raise BadInput(f"it has {rows} rows, and needs at least {MIN_ROWS}")
    return columns


def _read_csv(data: bytes, categories: Set[str]) -> Columns:
    def is_header(names: Sequence[str]) -> bool:
        named = list(filter(None, names))  # pandas numbers the columns of an array
        return not has_typed_cell(names) or named == _numbers(len(named))

    if "\0" in (text := data.decode("utf-8-sig")):
        raise UnicodeError
    table = CsvBody(text, None, MAX_CELLS).split(None, is_header)
    names = table.names or _numbers(len(table.rows[0]))
    rows = typed_rows(table, [AS_SENT] * len(names))
    columns: Columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    if not any("" in row for row in table.rows):  # or else its writer leaves gaps empty
        for name, cells in columns.items():
            gaps = words_for_gaps(cells) - categories
            columns[name] = [None if cell in gaps else cell for cell in cells]
    return columns


def _read_json_lines(data: bytes) -> Columns:
    records = []
    for number, line in enumerate(data.decode("utf-8-sig").encode().splitlines(), 1):
        try:
            records += [_as_record(read_json(line))] if line.strip() else []
        except HTTPError as error:
            raise BadInput(f"line {number}: {error.message.replace('line 1, ', '')}") from None
    names = dict.fromkeys(chain.from_iterable(records))
    if len(names) * len(records) > MAX_CELLS:
        raise BadInput(_TOO_LARGE)
    return {name: [each.get(name) for each in records] for name in names}


def _as_record(row: Any) -> dict[str, Any]:
    """Return a line's cells by name. A list, even as an object's only value, has numbered cells."""
    while isinstance(row, dict | list) and len(row) == 1:
        (inner,) = row.values() if isinstance(row, dict) else row
        if not isinstance(inner, dict | list):
            break
        row = inner
    if isinstance(row, dict):
        return row
    cells = row if isinstance(row, list) else [row]
    return dict(zip(_numbers(len(cells)), cells, strict=True))


def _read_parquet(data: bytes) -> Columns:
    if find_spec("pyarrow") is None:
        raise BadInput("Parquet needs the [parquet] extra: install cortex-serve[parquet]")
    import pyarrow.parquet  # It is optional.

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        if file.metadata.num_rows * file.metadata.num_columns > MAX_CELLS:
            raise BadInput(_TOO_LARGE)
        table = file.read(use_threads=False)
        return {
            name: (x.cast("string") if pyarrow.types.is_temporal(x.type) else x).to_pylist()
            for name, x in zip(table.column_names, table.columns, strict=True)
            if not name.startswith("__index_level_")  # pandas' row labels
        }
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"it cannot be read as Parquet: {one_line(str(error))}") from None


def _numbers(count: int) -> list[str]:
    return list(map(str, range(count)))
