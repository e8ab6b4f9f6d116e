"""The `X` and `names` of a hook, from Seldon's messages and from other protocols' bodies."""

import numpy as np

from cortex.lib.call import Body
from cortex.lib.errors import InputError, TooLarge
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.declared import TensorBody
from cortex.lib.tensor.signature import Array
from cortex.lib.wire.seldon import Message, exact_array
from cortex.lib.wire.seldon_replies import EXACT_DOUBLES
from cortex.lib.wording import listing

_NUMBER_LETTERS = 32  # NumPy leaves room for so many where a number lies among text


def as_message(body: Body) -> Message:
    """Of another protocol. Several inputs are the columns of one table."""
    if isinstance(body, TensorBody):
        arrays = body.arrays()
        if len(arrays) == 1:
            return Message("ndarray", next(iter(arrays.values())), [])
        return Message("ndarray", _table(arrays), list(arrays))
    payload = body.payload()
    if not isinstance(payload, list | np.ndarray):
        return Message("jsonData", payload, [])
    try:
        return Message("ndarray", exact_array(payload), [])
    except ConversionError as misfit:
        raise misfit.in_input("") from None


def widen_text(messages: list[Message], limit: int) -> None:
    """An array with text becomes NumPy's strings, in which each is as wide as the widest."""
    room = limit
    for message in messages:
        if message.form not in ("ndarray", "tensor") or message.value.dtype != object:
            continue
        cells = message.value.ravel().tolist()
        kinds = set(map(type, cells))
        if str in kinds and kinds <= {str, int, float, bool}:
            width = max(len(x) if type(x) is str else _NUMBER_LETTERS for x in cells)
            if (room := room - width * len(cells)) < 0:
                raise TooLarge(
                    f"with each cell as wide as the widest, the array is over {limit} characters "
                    "(limits.max_tensor_elements); send it as jsonData"
                )
            message.value = np.array(cells).reshape(message.value.shape)


def feedback_array(message: Message, as_doubles: bool) -> Array:
    """Seldon 1 read all feedback through protobuf, so whole numbers came as floats."""
    if not message.has_array:
        return np.array([])
    array: Array = message.value
    if as_doubles and array.dtype.kind == "i" and message.form != "tftensor":
        doubles = array.astype(np.float64)
        return doubles if (np.abs(doubles) < EXACT_DOUBLES).all() else array
    return array


def _table(arrays: dict[str, Array]) -> Array:
    columns = [np.atleast_1d(each) for each in arrays.values()]
    if len({len(x) for x in columns}) != 1 or any(x.shape[1:] not in ((), (1,)) for x in columns):
        raise InputError(
            "a Seldon class takes one array: send one input, or columns of one length; "
            f"got {listing(arrays)}"
        )
    if len({each.dtype for each in columns}) == 1:
        return np.column_stack(columns)
    return exact_array(np.column_stack([each.astype(object) for each in columns]))
