"""Seldon's messages, whichever transport carries them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from cortex.config.spec import Limits
from cortex.lib.call import RawResponse
from cortex.lib.errors import HTTPError, InputError, TooLarge
from cortex.lib.tensor.arrays import ConversionError, flatten, inferred_array
from cortex.lib.tensor.binary import read_tensor, require_within
from cortex.lib.tensor.inputs import count_elements, too_many_elements
from cortex.lib.tensor.json_codec import TensorReader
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
