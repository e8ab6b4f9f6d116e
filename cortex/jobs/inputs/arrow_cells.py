"""Splits a batch of CSV into columns with pyarrow, and reads the plain numbers in them.

It only saves time: what it leaves is read by `read_column`, which gives the same values. Nothing
here makes an Arrow value from a Python one, as pyarrow would then import pandas.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow
from pyarrow import compute, csv

from cortex.lib.table.cells import CellType, fraction_mark
from cortex.lib.tensor.signature import Array

_DIGITS = "-?[0-9]{1,15}"  # a float holds every such whole number


def split_columns(data: bytes, width: int) -> list[Any] | None:
    """Return the columns of a batch's rows, or None if one has an escape or another width."""
    if b"\\" in data:
        return None
    text = data.replace(b'"],["', b'"\n"')  # between its outer brackets, the JSON is now CSV
    names = list(map(str, range(width)))
    try:
        table = csv.read_csv(
            pyarrow.py_buffer(memoryview(text)[2:-2]),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text)),
            convert_options=csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        )
    except pyarrow.ArrowInvalid:
        return None
    if 2 * (len(table) - 1) != len(data) - len(text):  # a cell was "],["
        return None
    return [column.chunk(0) for column in table.combine_chunks().columns]


def plain_numbers(column: Any, kind: CellType, decimal: str) -> Array:
    """Return a column as float64. A cell that needs a closer look is NaN or infinite."""
    mark = fraction_mark(decimal)
    if kind == "number" and mark == ".":
        with suppress(pyarrow.ArrowInvalid):
            return _floats(column, compute.binary_length(column).cast(pyarrow.bool_()))
    fraction = "0+" if kind == "integer" else "[0-9]+([eE][-+]?[0-9]{1,2})?"
    pattern = f"^{_DIGITS}([{mark}]{fraction})?$" if mark else f"^{_DIGITS}$"
    is_plain = compute.match_substring_regex(column, pattern)
    return _floats(compute.replace_substring(column, ",", ".") if mark == "," else column, is_plain)


def distinct_cells(column: Any, is_chosen: Array) -> tuple[list[str], Array]:
    """Return the distinct cells of the chosen rows, and each such row's index among them."""
    bits = pyarrow.py_buffer(np.packbits(is_chosen, bitorder="little"))
    mask = pyarrow.Array.from_buffers(pyarrow.bool_(), len(column), [None, bits])
    encoded = column.filter(mask).dictionary_encode()
    return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)


def _floats(column: Any, is_chosen: Any) -> Array:
    """Return the chosen cells as numbers, and NaN for the others."""
    if is_chosen.true_count == len(column):
        return np.from_dlpack(column.cast(pyarrow.float64()))
    numbers = np.full(len(column), np.nan)
    if is_chosen.true_count:
        places = np.from_dlpack(is_chosen.cast(pyarrow.uint8())).view(bool)
        numbers[places] = np.from_dlpack(column.filter(is_chosen).cast(pyarrow.float64()))
    return numbers
