"""What a reply to a Seldon caller holds."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cortex.lib.errors import UnwritableResult
from cortex.lib.tensor.arrays import ConversionError, as_array
from cortex.lib.tensor.json_codec import has_keys_of_one_type, write_json
from cortex.lib.tensor.results import by_name
from cortex.lib.tensor.signature import Array
from cortex.lib.wire.seldon import Message, exact_array

MAX_MADE_UP_NAMES = 100_000
EXACT_DOUBLES = 2**53

_VALUE_FORMS = ((str, "strData"), ((bytes, bytearray), "binData"), (Mapping, "jsonData"))


def value_message(value: object) -> Message | None:
    """None if it has no field of its own."""
    for kinds, form in _VALUE_FORMS:
        if isinstance(value, kinds):
            return Message(form, value)
    is_any = getattr(getattr(value, "DESCRIPTOR", None), "full_name", "") == "google.protobuf.Any"
    return Message("customData", value) if is_any else None


def array_message(value: Any, asked: Message) -> Message:
    """Numbers go back in the form that the request has. The caller gives it its names."""
    try:
        array = as_array(value) if hasattr(value, "__array__") else exact_array(value)
    except ConversionError:  # ragged
        array = np.fromiter(value, object)
    if array.dtype.kind not in "iufc":
        return Message("ndarray", array, [])
    return Message(asked.form if asked.has_array else "tensor", array, [])


def made_up_names(array: Array) -> list[str]:
    columns = array.shape[1] if array.ndim > 1 else 0
    return [f"t:{at}" for at in range(columns)] if columns <= MAX_MADE_UP_NAMES else []


def merged_meta(asked: Message, parts: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    """Later parts win. What is empty is left out."""
    puid = (asked.meta or {}).get("puid")
    meta: dict[str, Any] = {"puid": puid, "tags": {}, "metrics": [], "requestPath": {}}
    for part in filter(None, parts):
        meta["tags"].update(part.get("tags") or {})
        meta["metrics"].extend(part.get("metrics") or ())
        meta["requestPath"].update(part.get("requestPath") or {})
    return {key: value for key, value in meta.items() if value}


def as_double(number: int) -> float:
    if number.bit_length() > 1023 or int(double := float(number)) != number:
        shown = number if number.bit_length() <= 128 else "a whole number"
        raise UnwritableResult(
            f"the result has {shown}, which a double cannot carry; ask over REST, or in a tftensor"
        )
    return double


def as_doubles(array: Array) -> Array:
    """Raises UnwritableResult rather than round a whole number."""
    if array.dtype.kind not in "biuf":
        raise UnwritableResult(f"the result is of type {array.dtype}, and not of real numbers")
    doubles = array.astype("<f8", copy=False)
    if array.dtype.kind in "iu":
        for number in array[np.abs(doubles) >= EXACT_DOUBLES].tolist():
            as_double(number)
    return doubles


def lenient_json(value: object) -> bytes:
    """With the bare NaN and Infinity that Seldon's callers read. Raises UnwritableResult."""
    try:
        text = json.dumps(value, separators=(",", ":"), default=_simpler).encode()
        if not has_keys_of_one_type(value):
            json.loads(text, object_pairs_hook=by_name)  # which refuses keys that are written alike
    except (TypeError, ValueError, RecursionError, UnwritableResult):
        return write_json(value)  # which takes NumPy's keys, and says where it fails
    return text


def plain(value: object) -> Any:
    """In JSON's own types."""
    return json.loads(lenient_json(value))


def _simpler(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array__") and (array := as_array(value)).dtype.kind in "biufOU":
        return array.tolist()
    return json.loads(write_json(value))
