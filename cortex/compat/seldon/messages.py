"""Seldon's messages, whichever transport carries them."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from cortex.config.spec import Limits
from cortex.core.context import RawResponse
from cortex.lib.errors import HTTPError, InputError, TooLarge, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError, as_array, flatten, inferred_array
from cortex.lib.tensor.binary import read_tensor, require_within
from cortex.lib.tensor.inputs import count_elements, too_many_elements
from cortex.lib.tensor.json_codec import TensorReader, has_keys_of_one_type, write_json
from cortex.lib.tensor.results import by_name
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

# The operations beside predict.
FEEDBACK, ROUTE, AGGREGATE = "send_feedback", "route", "aggregate"
TRANSFORMS = ("transform_input", "transform_output")
HEALTH, METADATA = "health_status", "metadata"

ARRAY_FORMS = ("tensor", "ndarray", "tftensor")
MAX_MESSAGES = 1000

Transport = Literal["rest", "grpc", "flatbuffers"]


class Message(Struct):
    """In a request, the value of an array form is an array: of numbers, or else of objects."""

    form: str = ""  # the field that holds the value, if there is one
    value: Any = None
    names: list[str] | None = None
    meta: dict[str, Any] | None = None  # as JSON has it

    @property
    def has_array(self) -> bool:
        return self.form in ARRAY_FORMS


class Feedback(Struct):
    request: Message
    truth: Message
    reward: float
    routing: dict[str, Any]


class Whole(Struct):
    """A reply that a hook has made itself: JSON's values, or a protobuf of any pool."""

    message: Any
    status: int = 200


class Envelope(Struct):
    """A request's `Body`. A hook may take it whole, and then it need not be well formed."""

    transport: Transport
    whole: Any
    open: Callable[[], Any]  # gives a Message, a list of them or a Feedback. Raises HTTPError

    def payload(self) -> Any:
        return self.whole

    def tensors(self, reader: TensorReader) -> Any:
        return self.whole


class SeldonError(HTTPError):
    """It names its `reason`, or comes with the `response` that the class's own handler made."""

    def __init__(
        self, status: object, message: str, reason: str = "", response: RawResponse | None = None
    ) -> None:
        is_failure = isinstance(status, int) and 400 <= status <= 599
        super().__init__(status if is_failure else 500, message)  # type: ignore[arg-type]
        self.reason, self.response = reason, response


class Allowance:
    """Holds all the messages of one request to the limits together. Raises Misfit or TooLarge."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._elements = self._bytes = 0

    def take(self, count: int) -> None:
        self._elements += count
        if self._elements > self._limits.max_tensor_elements:
            raise too_many_elements(self._limits.max_tensor_elements)

    def shaped(self, values: Array, shape: Sequence[int]) -> Array:
        """As in NumPy, one size may be -1."""
        shape, limit = list(shape), self._limits.max_tensor_elements
        if shape.count(-1) == 1:
            others = count_elements([size for size in shape if size != -1], limit)
            shape[shape.index(-1)] = values.size // (others or 1)
        if (count := self._declare(shape)) != values.size:
            raise ConversionError(
                f"its shape {quote(shape)} holds {count} values, and it has {values.size}"
            )
        return values.reshape(shape)

    def tftensor(self, proto: Any) -> Array:
        if self._bytes > (limit := self._limits.max_body_size):
            raise TooLarge(f"the shapes ask for over {limit} bytes (limits.max_body_size)")
        count = self._declare([each.size for each in proto.tensor_shape.dim])
        require_within({"": proto}, self._limits)
        try:
            array = read_tensor(proto)
        except ValueError as error:
            raise ConversionError(str(error)) from None
        self._bytes += array.nbytes + sum(count * len(last) for last in proto.string_val[-1:])
        return array

    def _declare(self, shape: list[int]) -> int:
        count = count_elements(shape, self._limits.max_tensor_elements)
        self.take(math.prod(filter(None, shape)))
        return count


def exact_array(values: Any) -> Array:
    """Of objects, unless one NumPy type holds every cell as it is. Raises Misfit if ragged."""
    try:
        array = inferred_array(values)
        if array.dtype != object:
            return array
    except ConversionError:
        pass
    shape, cells, _ = flatten(values)
    return np.fromiter(cells, object, len(cells)).reshape(shape)


def no_payload() -> InputError:
    return InputError('the message has no payload; send "data", "strData", "binData" or "jsonData"')


def no_array() -> InputError:
    return InputError('"data" has no array; send "ndarray", "tensor" or "tftensor" in it')


def require_count(messages: Sequence[object]) -> None:
    if not 1 <= len(messages) <= MAX_MESSAGES:
        raise InputError(f"expected 1 to {MAX_MESSAGES} seldonMessages, got {len(messages)}")


# What a reply to a Seldon caller holds.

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
