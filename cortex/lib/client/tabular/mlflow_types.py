"""Maps the types of an MLflow signature to ours, and converts cells to and from them."""

import base64
import math
import re
from collections.abc import Mapping
from datetime import date, time
from typing import Any

import numpy as np
import pandas
from mlflow.types import schema as types

from cortex.lib.client.tabular.columns import FittedColumn, is_missing
from cortex.lib.client.tabular.model import (
    INPUT,
    PREDICTION,
    ROWS,
    UNDECLARED_OUTPUT,
    tensor_type,
    untyped,
)
from cortex.lib.errors import ModelError
from cortex.lib.tensor.arrays import (
    KEEP_MISSING,
    TEXT,
    ConversionError,
    at_index,
    object_column,
    to_array,
)
from cortex.lib.tensor.converters import convert_at, pairs_as_dict
from cortex.lib.tensor.results import as_mapping
from cortex.lib.tensor.signature import Array, Field, TensorType
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import listing, quote

_DTYPES = {"boolean": "bool", "integer": "int32", "long": "int64", "string": "object"}
_DTYPES |= {"float": "float32", "double": "float64"}
_ENCODED = (Untyped.DATETIME, Untyped.BINARY)  # JSON has these as text
_EXAMPLES = {"boolean": False, "string": "text", "datetime": "2024-01-01", "binary": "AA=="}
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_PANDAS_TEXT = pandas.Series([""]).dtype  # `str` from pandas 3 on


def input_fields(schema: Any) -> tuple[Field, ...]:
    """Return the fields of a schema of inputs. Raises ModelError if one has no JSON form."""
    fields = []
    for name, spec in _named(schema, INPUT):
        if (kind := _plain_type(spec)) is None and isinstance(spec, types.TensorSpec):
            raise ModelError(
                f"the input {quote(name)} is a tensor of {spec.type}; "
                "load the model in a PythonPredictor"
            )
        required = spec.required is not False
        fields.append(Field(name, kind or untyped(_kind(spec.type)), required, not required))
    return tuple(fields)


def output_fields(schema: Any) -> tuple[Field, ...]:
    """Return the fields of a schema of outputs. One that is no tensor has no declared type."""
    fields = []
    for name, spec in _named(schema, PREDICTION):
        kind = tensor_type(TEXT) if _kind(spec.type) in _ENCODED else _plain_type(spec)
        if kind is None or (spec.required is False and kind.dtype.kind != "f"):  # it may be null
            fields.append(Field(name, UNDECLARED_OUTPUT, required=False))
        else:
            fields.append(Field(name, kind))
    return tuple(fields) or (Field(PREDICTION, UNDECLARED_OUTPUT, required=False),)


def _named(schema: Any, stem: str) -> list[tuple[str, Any]]:
    """Return a schema's columns or tensors, with a name made of `stem` for any that lack one."""
    specs = schema.inputs if schema else []
    return [
        (stem + f"_{at}" * (len(specs) > 1) if spec.name is None else str(spec.name), spec)
        for at, spec in enumerate(specs)
    ]


def _plain_type(spec: Any) -> TensorType | None:
    """Return the type of a tensor or a column of numbers, booleans or text, or else None."""
    if not isinstance(spec, types.TensorSpec):
        dtype = _DTYPES.get(_kind(spec.type))
        return tensor_type(dtype) if dtype else None
    first, *rest = (None if size == -1 else size for size in spec.shape or (-1,))
    return tensor_type(spec.type, (first or ROWS, *rest)) if spec.type.kind in "biufOU" else None


def _kind(declared: Any) -> str:
    """Return MLflow's name for a type of single values, or else "list", "object" or "any"."""
    if isinstance(declared, types.DataType):
        return str(declared.name)
    if isinstance(declared, types.Array):
        return Untyped.LIST
    return Untyped.OBJECT if isinstance(declared, types.Object | types.Map) else Untyped.ANY


def example_cell(declared: Any) -> Any:
    """Return a made-up value of a column's type, as JSON has it."""
    if isinstance(declared, types.Array):
        return [example_cell(declared.dtype)]
    if isinstance(declared, types.Object):
        return {each.name: example_cell(each.dtype) for each in declared.properties}
    if isinstance(declared, types.Map):
        return {"key": example_cell(declared.value_type)}
    return _EXAMPLES.get(_kind(declared), 1)


def to_series(
    cells: Array, spec: Any, fitted: FittedColumn | None, name: str, problems: dict[int, str]
) -> Any:
    """Return a feed's column as the model takes it. Add each bad cell to `problems`, by row.

    `fitted` is what an estimator shows of the column. Its encoder may tell None from NaN.
    """
    kind = _kind(spec.type)
    if kind == "string" or (kind == "boolean" and fitted and cells.dtype == object):
        gap = fitted.missing if fitted else math.nan
        dtype = _PANDAS_TEXT if kind == "string" and gap is not None else object
        return pandas.Series([gap if x is None else x for x in cells], dtype=dtype)
    if kind in _DTYPES:  # Whole numbers with a gap are floats, as in pandas.
        has_gaps = cells.dtype == object and kind != "boolean"
        return cells.astype(np.float32 if kind == "float" else np.float64) if has_gaps else cells
    values = []
    for row, cell in enumerate(cells):
        try:
            values.append(_convert(cell, spec.type, spec.required is not False))
        except ConversionError as error:
            problems.setdefault(
                row, f"column {quote(name)}{at_index(error.index)}: {error.problem}"
            )
            values.append(None)
    return np.array(values, "datetime64[ns]") if kind == Untyped.DATETIME else object_column(values)


def _convert(value: Any, declared: Any, is_required: bool) -> Any:
    """Return a value in the form that MLflow checks for. Raises ConversionError."""
    kind = _kind(declared)
    if kind == Untyped.ANY:
        return value
    if not isinstance(value, np.ndarray) and (is_missing(value) or value is pandas.NaT):
        if kind in ("float", "double"):
            return np.dtype(_DTYPES[kind]).type("nan")
        if is_required:
            raise ConversionError("is missing, and the model's signature requires it")
        return None
    if kind == Untyped.LIST:
        return _convert_list(value, declared.dtype, is_required)
    if kind == Untyped.OBJECT:
        return _convert_object(value, declared, is_required)
    if kind in _ENCODED:
        return _to_datetime(value) if kind == Untyped.DATETIME else _to_bytes(value)
    if (array := to_array(value, np.dtype(_DTYPES[kind]))).ndim:
        raise ConversionError(f"expected a single value, got {quote(value)}")
    return array[()]


def _convert_list(value: Any, item: Any, is_required: bool) -> list[Any]:
    if not isinstance(value, list | tuple | np.ndarray):
        raise ConversionError(f"expected a list, got {quote(value)}")
    if (dtype := _DTYPES.get(_kind(item))) is None:
        return [convert_at(at, _convert, each, item, is_required) for at, each in enumerate(value)]
    takes_gaps = dtype in ("float32", "float64", "object")
    array = to_array(value, np.dtype(dtype), KEEP_MISSING if takes_gaps else None)
    if array.ndim != 1:
        raise ConversionError(f"expected a flat list, got {quote(value)}")
    return list(array)  # of NumPy's scalars, since MLflow does not narrow a Python number


def _convert_object(value: Any, declared: Any, is_required: bool) -> dict[str, Any]:
    value = pairs_as_dict(value) if isinstance(declared, types.Map) else value
    if not isinstance(value, Mapping):
        raise ConversionError(f"expected an object, got {quote(value)}")
    if isinstance(declared, types.Map):
        return {
            k: convert_at(k, _convert, x, declared.value_type, is_required)
            for k, x in value.items()
        }
    known = {each.name: each for each in declared.properties}
    absent = [key for key, each in known.items() if each.required and key not in value]
    if absent and (value or is_required):
        raise ConversionError(f"lacks {listing(absent)}")
    if unknown := [key for key in value if key not in known]:
        raise ConversionError(f"has {listing(unknown)}; expected only {listing(known)}")
    return {
        k: convert_at(k, _convert, x, known[k].dtype, known[k].required) for k, x in value.items()
    }


def _to_datetime(value: Any) -> Any:
    """Read a date. A number is refused, as pandas and MLflow give it different units."""
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    try:
        if not (isinstance(value, date | np.datetime64) or _ISO_DATE.match(value)):
            raise ValueError
        moment = pandas.Timestamp(value).as_unit("ns")
    except (ValueError, TypeError, OverflowError):
        expected = 'expected a date from 1678 to 2261 as in "2024-01-31T09:30:00"'
        raise ConversionError(f"{expected}, got {quote(value)}") from None
    if moment.utcoffset():  # The model may expect that local time, or the same moment in UTC.
        raise ConversionError(f"MLflow takes no time zone; send {quote(value)} without one")
    return moment.to_datetime64()


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, Mapping) and value.keys() == {"b64"}:
        value = value["b64"]
    try:
        return base64.b64decode("".join(value.split()), validate=True)  # MLflow wraps its lines.
    except (ValueError, AttributeError):
        raise ConversionError(f"expected text in base64, got {quote(value)}") from None


def to_plain(value: Any) -> Any:
    """Return a result with text for its dates and bytes, and None for pandas's missing values."""
    if isinstance(value, pandas.Series | pandas.Index | np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind in "biufU":
            return array
        return [to_plain(each) for each in array] if array.ndim else to_plain(array[()])
    if isinstance(value := as_mapping(value), Mapping):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(each) for each in value]
    if isinstance(value, np.datetime64):
        value = pandas.Timestamp(value)
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else value
