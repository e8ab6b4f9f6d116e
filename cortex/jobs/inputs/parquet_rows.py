"""Splits Parquet into rows of values."""

import base64
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from cortex.jobs.inputs.files import Source
from cortex.jobs.state.notes import Table
from cortex.lib.errors import BadInput

_CELLS_AT_ONCE = 50_000
_PANDAS_INDEX = re.compile("__index_level_[0-9]+__")


def parquet_rows(source: Source) -> tuple[Table, Iterator[str]]:
    """Each row is a JSON array."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise BadInput("Parquet needs an extra; run pip install 'cortex-serve[parquet]'") from None

    def rows() -> Iterator[str]:
        size = max(_CELLS_AT_ONCE // max(len(names), 1), 1)
        try:
            for group in range(file.num_row_groups):  # or it would read ahead of the job
                for batch in file.iter_batches(size, [group], use_threads=False):
                    columns = [column.to_pylist() for column in batch.columns]
                    yield from map(_encode, zip(*columns, strict=True))
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise BadInput(f"malformed Parquet: {error}") from None

    try:
        file = parquet.ParquetFile(source.stream, buffer_size=1024**2)
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"malformed Parquet: {error}") from None
    names = ["" if _PANDAS_INDEX.fullmatch(x) else x for x in file.schema_arrow.names]
    return Table(tuple(names), is_text=False), rows()


def _plain(value: Any) -> object:
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral() else float(value)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


# It keeps NaN and the infinities apart from null.
_encode = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
