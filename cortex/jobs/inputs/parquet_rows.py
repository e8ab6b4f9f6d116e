"""Splits Parquet into rows of values."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, tee
from typing import Any

from cortex.jobs.inputs.files import OpenFile
from cortex.jobs.state.records import CellType, TableSchema
from cortex.lib.errors import BadInput

_CELLS_AT_ONCE = 50_000
_PANDAS_INDEX = re.compile("__index_level_[0-9]+__")
_PANDAS_TYPES: dict[str, CellType] = {
    "str": "text",
    "uni": "text",
    "int": "integer",
    "uin": "integer",
    "flo": "number",
    "boo": "boolean",
}


def parquet_rows(
    source: OpenFile,
) -> tuple[TableSchema, Iterator[Sequence[Any]], dict[str, CellType]]:
    """Return the table, its rows, and the types that pandas noted, also for partition columns."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise BadInput("Parquet needs an extra; run pip install 'cortex-serve[parquet]'") from None
    faults = (pyarrow.ArrowException, OSError, ValueError, OverflowError, LookupError, TypeError)

    def opened(unit: str) -> Any:
        return parquet.ParquetFile(
            source.stream, buffer_size=1024**2, coerce_int96_timestamp_unit=unit
        )

    def rows() -> Iterator[Sequence[Any]]:
        try:
            yield from _rows(file, opened("ms"), list(indexes.values()))
        except faults as error:
            raise BadInput(f"malformed Parquet: {error}") from None

    try:
        file = opened("ns")
        names = ["" if _PANDAS_INDEX.fullmatch(x) else x for x in file.schema_arrow.names]
        pandas = file.schema_arrow.pandas_metadata or {}
        indexes = _range_indexes(pandas, file.metadata.num_rows, names)
        types = _pandas_types(pandas)
    except faults as error:
        raise BadInput(f"malformed Parquet: {error}") from None
    return TableSchema((*names, *indexes), is_text=False, implied=tuple(indexes)), rows(), types


def _rows(file: Any, coarse: Any, indexes: list[range]) -> Iterator[Sequence[Any]]:
    """Yield the rows. If `coarse` differs, it has INT96 timestamps, and both files are read."""
    from cortex.jobs.inputs.parquet_values import periods_of, values_of  # needs pyarrow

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
                columns[place] = periods_of(columns[place], metadata)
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
    types = {}
    for column in pandas.get("columns", ()):
        kind = column["pandas_type"]
        if found := _PANDAS_TYPES.get((column["numpy_type"] if kind == "object" else kind)[:3]):
            types[column["name"]] = found
    return types
