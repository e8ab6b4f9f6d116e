"""Defines Seldon's messages apart from any transport, and builds the ones for replies."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from cortex.config.spec import Limits
from cortex.core.bodies import ValueBody
from cortex.core.context import PREDICT, RawResponse
from cortex.lib.errors import HTTPError, InputError, TooLarge, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError, as_array, inferred_array, object_array
from cortex.lib.tensor.binary import check_tensor_sizes, read_tensor
from cortex.lib.tensor.inputs import count_elements, too_many_elements
from cortex.lib.tensor.json_codec import has_keys_of_one_type, write_json
from cortex.lib.tensor.results import by_name
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

# Each operation has the name of a method of a Seldon class.
FEEDBACK, ROUTE, AGGREGATE = "send_feedback", "route", "aggregate"
TRANSFORMS = ("transform_input", "transform_output")
HEALTH, METADATA = "health_status", "metadata"
OPERATIONS = (PREDICT, FEEDBACK, *TRANSFORMS, ROUTE, AGGREGATE, HEALTH)

ARRAY_FORMS = ("tensor", "ndarray", "tftensor")
MAX_MESSAGES = 1000  # in one request to aggregate
MAX_DEFAULT_NAMES = 100_000
MAX_ERROR_TEXT = 2000  # characters of a class's exception, or of its error handler's response
EXACT_DOUBLES = 2**53  # a double holds every whole number below this

NO_PAYLOAD = 'the message has no payload; send "data", "strData", "binData" or "jsonData"'
NO_ARRAY = '"data" has no array; send "ndarray", "tensor" or "tftensor" in it'

_VALUE_FORMS = ((str, "strData"), ((bytes, bytearray), "binData"), (Mapping, "jsonData"))


class SeldonMessage(Struct):
    """Holds one value, with the names of its columns and its `meta`."""

    form: str = ""  # the value's field, such as "ndarray" or "strData"; "" if there is no value
    value: Any = None  # for an array form, an array of numbers or else of objects
    names: list[str] | None = None
    meta: dict[str, Any] | None = None  # in JSON's types

    @property
    def has_array(self) -> bool:
        return self.form in ARRAY_FORMS


class Feedback(Struct):
    """Holds the reward for an earlier request."""

    request: SeldonMessage
    truth: SeldonMessage
    reward: float
    routing: dict[str, Any]


class RawMessage(Struct):
    """Holds a reply that a hook has built itself, as JSON's values or as a protobuf."""

    message: Any
    status: int = 200


class SeldonBody(ValueBody):
    """Holds a request as it came, since a raw hook accepts even one that `parse` would refuse."""

    transport: Literal["rest", "grpc", "flatbuffers"]
    parse: Callable[[], Any]  # returns a message, a list of them or a Feedback; raises HTTPError


class SeldonError(HTTPError):
    """Reports a failure with Seldon's `reason`, or with the response of a class's own handler."""

    def __init__(
        self, status: object, message: str, reason: str = "", response: RawResponse | None = None
    ) -> None:
        code = status if isinstance(status, int) and 400 <= status < 600 else 500
        super().__init__(code, message)
        self.reason, self.response = reason, response


class TensorBudget:
    """Builds the tensors of one request, and counts their total size against the limits.

    Each method raises ConversionError or TooLarge.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._elements = self._bytes = 0

    def spend(self, count: int) -> None:
        """Count elements against `limits.max_tensor_elements`."""
        self._elements += count
        if self._elements > self._limits.max_tensor_elements:
            raise too_many_elements(self._limits.max_tensor_elements)

    def reshape(self, values: Array, shape: Sequence[int]) -> Array:
        """Return the values in a shape. As in NumPy, one size may be -1."""
        shape, limit = list(shape), self._limits.max_tensor_elements
        if shape.count(-1) == 1:
            others = count_elements([size for size in shape if size != -1], limit)
            shape[shape.index(-1)] = values.size // (others or 1)
        if (count := self._spend_shape(shape)) != values.size:
            problem = f"its shape {quote(shape)} holds {count} values, and it has {values.size}"
            raise ConversionError(problem)
        return values.reshape(shape)

    def tftensor(self, proto: Any) -> Array:
        """Return the array in a TensorProto, whose last value may be repeated to fill it."""
        if self._bytes > (limit := self._limits.max_body_size):
            raise TooLarge(f"the shapes ask for over {limit} bytes (limits.max_body_size)")
        count = self._spend_shape([each.size for each in proto.tensor_shape.dim])
        check_tensor_sizes({"": proto}, self._limits)
        try:
            array = read_tensor(proto)
        except ValueError as error:
            raise ConversionError(str(error)) from None
        self._bytes += array.nbytes + sum(count * len(last) for last in proto.string_val[-1:])
        return array

    def _spend_shape(self, shape: list[int]) -> int:
        count = count_elements(shape, self._limits.max_tensor_elements)
        self.spend(math.prod(filter(None, shape)))
        return count


def is_protobuf(value: object) -> bool:
    """Tell whether a value is a protobuf message, without importing protobuf."""
    return hasattr(value, "SerializeToString")


def check_message_count(messages: Sequence[object]) -> None:
    """Raise InputError if a request to aggregate has no messages, or too many."""
    if not 1 <= len(messages) <= MAX_MESSAGES:
        raise InputError(f"expected 1 to {MAX_MESSAGES} seldonMessages, got {len(messages)}")


def exact_array(values: Any) -> Array:
    """Return an array of the type that changes no cell, or else an array of objects.

    Raises ConversionError if the rows differ in length.
    """
    with suppress(ConversionError):
        if (array := inferred_array(values)).dtype != object:
            return array
    return object_array(values)


def value_message(value: object) -> SeldonMessage | None:
    """Return a reply for text, bytes, a mapping or a protobuf Any, and None for anything else."""
    for types, form in _VALUE_FORMS:
        if isinstance(value, types):
            return SeldonMessage(form, value)
    is_any = getattr(getattr(value, "DESCRIPTOR", None), "full_name", "") == "google.protobuf.Any"
    return SeldonMessage("customData", value) if is_any else None


def array_message(value: Any, request: SeldonMessage) -> SeldonMessage:
    """Return a reply for an array, with no names. Numbers go back in the request's form."""
    try:
        array = as_array(value) if hasattr(value, "__array__") else exact_array(value)
    except ConversionError:  # its rows differ in length
        array = np.fromiter(value, object)
    if array.dtype.kind not in "iufc":
        return SeldonMessage("ndarray", array, [])
    return SeldonMessage(request.form if request.has_array else "tensor", array, [])


def default_names(array: Array) -> list[str]:
    """Return the names that Seldon gives to unnamed columns: t:0, t:1 and so on."""
    columns = array.shape[1] if array.ndim > 1 else 0
    return [f"t:{at}" for at in range(columns)] if columns <= MAX_DEFAULT_NAMES else []


def merged_meta(request: SeldonMessage, *parts: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a reply's `meta`, with the request's id. The last part wins a conflict."""
    puid = (request.meta or {}).get("puid")
    meta: dict[str, Any] = {"puid": puid, "tags": {}, "metrics": [], "requestPath": {}}
    for part in filter(None, parts):
        meta["tags"].update(part.get("tags") or {})
        meta["metrics"].extend(part.get("metrics") or ())
        meta["requestPath"].update(part.get("requestPath") or {})
    return {key: value for key, value in meta.items() if value}


def as_double(number: int) -> float:
    """Return a whole number as a double. Raise UnwritableResult if that would round it."""
    if number.bit_length() > 1023 or int(double := float(number)) != number:
        shown = number if number.bit_length() <= 128 else "a whole number"
        raise UnwritableResult(
            f"the result has {shown}, which a double cannot carry; ask over REST, or in a tftensor"
        )
    return double


def as_doubles(array: Array) -> Array:
    """Return an array as doubles. Raise UnwritableResult if that would round a whole number."""
    if array.dtype.kind not in "biuf":
        raise UnwritableResult(f"the result is of type {array.dtype}, and not of real numbers")
    doubles = array.astype("<f8", copy=False)
    if array.dtype.kind in "iu":
        for number in array[np.abs(doubles) >= EXACT_DOUBLES].tolist():
            as_double(number)
    return doubles


def lenient_json(value: object) -> bytes:
    """Return JSON with NaN and Infinity unquoted, as Seldon wrote it. Raises UnwritableResult."""
    try:
        text = json.dumps(value, separators=(",", ":"), default=_json_default).encode()
        if not has_keys_of_one_type(value):
            json.loads(text, object_pairs_hook=by_name)  # refuses keys such as 1 and "1" together
    except (TypeError, ValueError, RecursionError, UnwritableResult):
        return write_json(value)  # it accepts NumPy scalars as keys, and its errors name the place
    return text


def in_json_types(value: object) -> Any:
    """Return a copy that has only dicts, lists, text, numbers, booleans and None."""
    return json.loads(lenient_json(value))


def _json_default(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array__") and (array := as_array(value)).dtype.kind in "biufOU":
        return array.tolist()
    return json.loads(write_json(value))
