"""Reads the types that pandas, Spark and DuckDB note in a Parquet file, and that Arrow ignores.

a period of pandas                2024Q1
an interval of Spark or DuckDB    P14M3DT0H0M4S
a vector of Spark ML              a list of numbers, with the zeros that a sparse one leaves out
"""

import base64
import json
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pyarrow import types

from cortex.lib.durations import iso_duration
from cortex.lib.errors import BadInput

MAX_SPARSE_SIZE = 100_000
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"

# Turns a value that `values_of` has given, and that is not None, into the value that it stands for.
Decoder = Callable[[Any], Any]


def decoders_of(file: Any) -> list[Decoder | None]:
    """Return a decoder for each of a file's columns, or None for one that needs none."""
    spark = json.loads((file.metadata.metadata or {}).get(_SPARK_SCHEMA, "{}"))
    leaves = map(file.schema.column, range(len(file.schema)))
    return [
        _decoder(field, _spark_member(spark, field.name), leaves) for field in file.schema_arrow
    ]


def decoded(decoder: Decoder | None, value: Any) -> Any:
    """Return what a value stands for."""
    return value if decoder is None or value is None else decoder(value)


def extension_of(field: Any) -> tuple[bytes, bytes]:
    """Return the name and metadata of a field's extension type, whether or not it is registered."""
    if hasattr(kind := field.type, "__arrow_ext_serialize__"):
        return kind.extension_name.encode(), kind.__arrow_ext_serialize__()
    noted = field.metadata or {}
    return noted.get(b"ARROW:extension:name", b""), noted.get(b"ARROW:extension:metadata", b"")


def _decoder(field: Any, spark: Any, leaves: Iterator[Any]) -> Decoder | None:
    """Return a field's decoder. `spark` is its type in Spark, and `leaves` its Parquet columns."""
    kind = getattr(field.type, "storage_type", field.type)
    if not kind.num_fields:
        return _leaf_decoder(field, spark, next(leaves))
    spark = spark if isinstance(spark, dict) else {}
    if types.is_struct(kind):
        members = {x.name: _decoder(x, _spark_member(spark, x.name), leaves) for x in kind}
        if spark.get("class", "").endswith(".linalg.VectorUDT"):
            return _dense_vector
        if any(members.values()):
            return lambda value: {name: decoded(members[name], x) for name, x in value.items()}
    elif types.is_map(kind):
        key = _decoder(kind.key_field, spark.get("keyType"), leaves)
        if (item := _decoder(kind.item_field, spark.get("valueType"), leaves)) or key:
            return lambda pairs: [[decoded(key, k), decoded(item, x)] for k, x in pairs]
    elif item := _decoder(kind.field(0), spark.get("elementType"), leaves):
        return lambda items: [decoded(item, x) for x in items]
    return None


def _spark_member(spark: dict[str, Any], name: str) -> Any:
    return next((x["type"] for x in spark.get("fields", ()) if x["name"] == name), None)


def _leaf_decoder(field: Any, spark: Any, column: Any) -> Decoder | None:
    name, metadata = extension_of(field)
    if name == b"pandas.period":
        return partial(_period, json.loads(metadata)["freq"])
    if column.converted_type == "INTERVAL":
        return _interval
    if spark in ("interval year", "interval month", "interval year to month"):
        return lambda months: iso_duration(0, months)
    if isinstance(spark, str) and spark.startswith("interval "):
        return lambda microseconds: iso_duration(microseconds * 1000)
    return None


def _period(unit: str, ordinal: int) -> str:
    try:
        from pandas import Period  # heavy, and only such a column needs it
    except ImportError:
        raise BadInput("it has a column of pandas periods; run pip install pandas") from None
    return str(Period(ordinal=ordinal, freq=unit))


def _interval(value: dict[str, str]) -> str:
    months, days, milliseconds = struct.unpack("<3I", base64.b64decode(value["b64"]))
    return iso_duration((days * 86_400_000 + milliseconds) * 10**6, months)


def _dense_vector(vector: dict[str, Any]) -> Any:
    if vector["indices"] is None:
        return vector["values"]
    if vector["size"] > MAX_SPARSE_SIZE:  # such as hashed words, which only fit while sparse
        return vector
    values = [0.0] * vector["size"]
    for at, value in zip(vector["indices"], vector["values"], strict=True):
        values[at] = value
    return values
