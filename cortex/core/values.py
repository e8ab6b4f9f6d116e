"""Converts the Python values that are given to an API in its own process, and that it returns."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from cortex.core.http import JSON
from cortex.lib.errors import HTTPError, InputError, UnwritableResult
from cortex.lib.tensor.arrays import as_array
from cortex.lib.tensor.json_codec import MAX_WRITE_DEPTH, read_json, write_json
from cortex.lib.tensor.results import as_mapping

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_TEXT_KEYS = frozenset({str})


def is_file(payload: Any) -> bool:
    """Tell whether a payload is bytes or one of Pillow's images, and so has no JSON form."""
    return isinstance(payload, bytes | bytearray | memoryview) or hasattr(payload, "getexif")


def body_of(payload: Any) -> tuple[bytes, str]:
    """Return the body and the content type with which a payload is sent. Raises InputError."""
    if hasattr(payload, "getexif"):
        from PIL import ImageOps  # optional, and loaded already if this is an image

        upright = ImageOps.exif_transpose(payload)
        upright = upright.convert("RGB") if upright.mode in ("CMYK", "YCbCr") else upright
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue(), "image/png"
    if is_file(payload):
        return bytes(payload), "application/octet-stream"
    return _json_of(payload), JSON


def copy_payload(payload: Any) -> Any:
    """Return a copy of a payload in JSON's types, but with its arrays. Raises InputError."""
    try:
        return _copy(payload, True, _simpler_payload, 0)
    except RecursionError:
        raise InputError(f"the payload is over {MAX_WRITE_DEPTH} levels deep") from None


def copy_result(keeps_arrays: bool, result: Any) -> Any:
    """Return a copy of a result in JSON's types. Raises UnwritableResult."""
    try:
        return _copy(result, keeps_arrays, _simpler_result, 0)
    except RecursionError:
        raise UnwritableResult(f"the result is over {MAX_WRITE_DEPTH} levels deep") from None


def _copy(value: Any, keeps_arrays: bool, simpler: Any, depth: int) -> Any:
    """Copy the common types directly. `simpler` turns any other value into those."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if (depth := depth + 1) > MAX_WRITE_DEPTH:
        raise RecursionError
    if kind is list or kind is tuple:
        if _SCALARS.issuperset(map(type, value)):
            return list(value)
        return [_copy(each, keeps_arrays, simpler, depth) for each in value]
    if kind is dict and _TEXT_KEYS.issuperset(map(type, value)):
        return {key: _copy(each, keeps_arrays, simpler, depth) for key, each in value.items()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return value.copy() if keeps_arrays and value.ndim else value.tolist()
    return _copy(simpler(value), keeps_arrays, simpler, depth)


def _simpler_payload(value: Any) -> Any:
    if type(value) is not dict and isinstance(value, Mapping):
        return dict(value)
    return json.loads(_json_of(value))


def _simpler_result(value: Any) -> Any:
    if (fields := as_mapping(value)) is not value:
        return fields
    return read_json(write_json(value))


def _json_of(payload: Any) -> bytes:
    try:
        return json.dumps(payload, default=_to_json).encode()  # which keeps NaN
    except (TypeError, ValueError) as error:
        raise InputError(f"the payload has no JSON form: {error}") from None


def _to_json(value: Any) -> Any:
    """Convert a data frame, an array or a record to values that `json` can write."""
    if hasattr(value, "iterrows"):  # a frame whose columns have no names is a matrix
        has_names = all(isinstance(name, str) for name in value.columns)
        return value.to_dict("records") if has_names else as_array(value).tolist()
    if hasattr(value, "to_dict") and all(isinstance(x, str) for x in getattr(value, "index", [0])):
        return value.to_dict()  # one row of a frame
    if hasattr(value, "__array__"):
        return as_array(value).tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    if (fields := as_mapping(value)) is not value:
        return fields
    try:
        return json.loads(write_json(value))
    except HTTPError:
        raise TypeError(f"it holds a value of type {type(value).__name__}") from None
