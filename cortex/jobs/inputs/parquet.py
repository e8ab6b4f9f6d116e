"""Splits Parquet into rows of plain values, with every digit of each time and decimal.

timestamp, in any unit or INT96   ISO 8601 text, with the offset if it has a zone
date, time, duration, period      2024-01-31, 10:00:00, P1DT2H0M0S, 2024Q1
decimal                           a number
binary                            {"b64": "..."}
list, struct, map                 a list, an object, a list of pairs
an index of pandas                a column if it has a name, and otherwise left out
"""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from itertools import chain, tee
from typing import Any

import pyarrow
from pyarrow import parquet, types

from cortex.jobs.inputs.files import OpenFile
from cortex.jobs.state.records import TableSchema
from cortex.lib.errors import BadInput
from cortex.lib.table.cells import CellType, cell_type_of

_READ_ERRORS = (pyarrow.ArrowException, OSError, ValueError, OverflowError, LookupError, TypeError)
_CELLS_AT_ONCE = 50_000
_PANDAS_INDEX = re.compile("__index_level_[0-9]+__")

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime(1970, 1, 1)
_DAY = 86_400
_CYCLE = 146_097 * _DAY  # 400 years, after which the calendar repeats
_FIRST, _LAST = -719_161 * _DAY, 2_932_895 * _DAY  # a day inside the years that Python has


def parquet_rows(
    source: OpenFile,
) -> tuple[TableSchema, Iterator[Sequence[Any]], dict[str, CellType]]:
    """Return the table, its rows, and the types that pandas noted, also for partition columns."""

    def opened(unit: str) -> Any:
        return parquet.ParquetFile(
            source.stream, buffer_size=1024**2, coerce_int96_timestamp_unit=unit
        )

    def rows() -> Iterator[Sequence[Any]]:
        try:
            yield from _rows(file, opened("ms"), list(indexes.values()))
        except _READ_ERRORS as error:
            raise BadInput(f"malformed Parquet: {error}") from None

    try:
        file = opened("ns")
        names = ["" if _PANDAS_INDEX.fullmatch(x) else x for x in file.schema_arrow.names]
        pandas = file.schema_arrow.pandas_metadata or {}
        indexes = _range_indexes(pandas, file.metadata.num_rows, names)
        noted = _pandas_types(pandas)
    except _READ_ERRORS as error:
        raise BadInput(f"malformed Parquet: {error}") from None
    return TableSchema((*names, *indexes), is_text=False, implied=tuple(indexes)), rows(), noted


def _rows(file: Any, coarse: Any, indexes: list[range]) -> Iterator[Sequence[Any]]:
    """Yield the rows. If `coarse` differs, it has INT96 timestamps, and both files are read."""
    size, at = max(_CELLS_AT_ONCE // max(len(file.schema_arrow), 1), 1), 0

    def batches(of: Any) -> Iterator[Any]:
        groups = range(of.num_row_groups)  # one at a time, or it would read ahead of the job
        return chain.from_iterable(of.iter_batches(size, [x], use_threads=False) for x in groups)

    is_same = file.schema_arrow == coarse.schema_arrow
    both = tee(batches(file)) if is_same else (batches(file), batches(coarse))
    for batch, twin in zip(*both, strict=True):
        columns = list(map(values_of, batch.columns, twin.columns))
        for place, field in enumerate(batch.schema):
            name, metadata = _extension(field)
            if name == b"pandas.period":
                columns[place] = _periods(columns[place], metadata)
        numbers = (index[at : at + len(batch)] for index in indexes)
        yield from zip(*columns, *numbers, strict=True)
        at += len(batch)


def _extension(field: Any) -> tuple[bytes, bytes]:
    """Return the name and metadata of a field's extension type, whether or not it is registered."""
    if hasattr(kind := field.type, "__arrow_ext_serialize__"):
        return kind.extension_name.encode(), kind.__arrow_ext_serialize__()
    noted = field.metadata or {}
    return noted.get(b"ARROW:extension:name", b""), noted.get(b"ARROW:extension:metadata", b"")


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


def values_of(array: Any, coarse: Any) -> list[Any]:
    """Return the array's values as lists, dicts, text, numbers, decimals and None.

    `coarse` is the same column with any INT96 timestamps read in milliseconds. In nanoseconds,
    they overflow before 1677 and after 2262.
    """
    kind = array.type
    if _is_plain(kind):
        return list(array.to_pylist())
    if types.is_dictionary(kind):
        return values_of(array.dictionary_decode(), coarse.dictionary_decode())
    if isinstance(kind, pyarrow.BaseExtensionType):
        if kind.extension_name == "arrow.bool8":
            return list(array.to_pylist())
        if kind.extension_name != "arrow.uuid":
            return values_of(array.storage, coarse.storage)
    if types.is_struct(kind):
        names = [field.name for field in kind]
        rows = zip(*map(values_of, array.flatten(), coarse.flatten()), strict=True)
        present = zip(rows, array.is_valid().to_pylist(), strict=True)
        return [dict(zip(names, row, strict=True)) if is_set else None for row, is_set in present]
    if kind.num_fields:  # any kind of list, or a map
        pairs = zip(array, coarse, strict=True)
        lists = [values_of(x.values, y.values) if x.is_valid else None for x, y in pairs]
        if types.is_map(kind):
            return [entries and [list(x.values()) for x in entries] for entries in lists]
        return lists
    if types.is_temporal(kind):
        return _times(array, coarse)
    return [None if x is None else _scalar(x) for x in array.to_pylist()]


def _periods(ordinals: list[int | None], metadata: bytes) -> list[str | None]:
    """Return pandas periods as text, such as 2024-01. The file holds only their serial numbers."""
    try:
        from pandas import Period  # heavy, and only such a column needs it
    except ImportError:
        raise BadInput("it has a column of pandas periods; run pip install pandas") from None
    unit = json.loads(metadata)["freq"]
    return [None if x is None else str(Period(ordinal=x, freq=unit)) for x in ordinals]


def _is_plain(kind: Any) -> bool:
    if kind.num_fields:
        return all(_is_plain(kind.field(at).type) for at in range(kind.num_fields))
    tests = (types.is_integer, types.is_float32, types.is_float64, types.is_boolean)
    return any(test(kind) for test in (*tests, types.is_string, types.is_large_string))


def _scalar(value: Any) -> object:
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, Decimal):
        if value == value.to_integral():
            return int(value)
        return number if Decimal(repr(number := float(value))) == value else value
    return float(value) if hasattr(value, "__float__") else str(value)


def _times(array: Any, coarse: Any) -> list[str | None]:
    kind, counts = array.type, _nanoseconds(array)
    if coarse.type != kind:
        pairs = zip(counts, _nanoseconds(coarse), strict=True)
        counts = [None if x is None or y is None else _int96(x, y) for x, y in pairs]
    if types.is_duration(kind):
        return [None if x is None else _duration(x) for x in counts]
    zone = pyarrow.scalar(0, kind).as_py().tzinfo if getattr(kind, "tz", None) else None
    texts = [None if x is None else _timestamp(x, zone) for x in counts]
    if types.is_timestamp(kind):
        return texts
    return [x and x.partition("T")[0 if types.is_date(kind) else 2] for x in texts]


def _int96(wrapped: int, coarse: int) -> int:
    """Return nanoseconds since 1970, from a reading that may have overflowed and a coarse one."""
    count = coarse + (wrapped - coarse) % 2**64
    # pyarrow 15 writes a negative time of day before 1970, which reads as 2**64 ns too late.
    # That shows, as a time beyond the range of nanoseconds was written in whole microseconds.
    is_shifted = abs(count) >= 2**63 and count < 2**64 and count % 1000
    return count - 2**64 if is_shifted else count


def _nanoseconds(array: Any) -> list[int | None]:
    kind = array.type
    unit = _DAY * 10**9 if types.is_date32(kind) else _NANOSECONDS[getattr(kind, "unit", "ms")]
    counts = array.view(f"int{kind.bit_width}").to_pylist()
    return [None if x is None else x * unit for x in counts]


def _timestamp(nanoseconds: int, zone: tzinfo | None) -> str:
    """Return a time since 1970 in ISO 8601. A year outside 0 to 9999 has a sign."""
    seconds, rest = divmod(nanoseconds, 10**9)
    cycles = max((seconds - _LAST) // _CYCLE + 1, 0) + min((seconds - _FIRST) // _CYCLE, 0)
    time = _EPOCH + timedelta(seconds=seconds - cycles * _CYCLE)
    if zone:
        time = time.replace(tzinfo=timezone.utc).astimezone(zone)
    year, text = time.year + 400 * cycles, time.isoformat()
    start = f"{year:04d}" if 0 <= year <= 9999 else f"{year:+05d}"
    return f"{start}{text[4:19]}{_fraction(rest)}{text[19:]}"


def _duration(nanoseconds: int) -> str:
    """Return a length of time in ISO 8601, such as P1DT2H0M0S."""
    seconds, rest = divmod(abs(nanoseconds), 10**9)
    clock = f"{seconds // 3600 % 24}H{seconds // 60 % 60}M{seconds % 60}{_fraction(rest)}S"
    return f"{'-' * (nanoseconds < 0)}P{seconds // _DAY}DT{clock}"


def _fraction(nanoseconds: int) -> str:
    return f".{nanoseconds:09d}".removesuffix("000") if nanoseconds else ""
