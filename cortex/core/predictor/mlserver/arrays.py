"""For the protocols other than V2: their values as a V2 request, and its reply as arrays."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cortex.lib.call import Body
from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import ConversionError, as_text, inferred_array, to_array
from cortex.lib.tensor.declared import TensorBody
from cortex.lib.tensor.signature import Array
from cortex.lib.wire.open_inference import (
    BY_TYPE,
    DATATYPES,
    MAX_TENSORS,
    STRINGS,
    InferReply,
    InferRequest,
    Input,
)
from cortex.lib.wording import listing, quote

UNNAMED = "input-1"  # as MLServer's request codecs name it


def request_from(body: Body, declared: Mapping[str, str | None]) -> tuple[InferRequest, int | None]:
    """And how many records it was, if a list of them. `declared` has datatypes, by input."""
    given = body.arrays() if isinstance(body, TensorBody) else body.payload()
    records = None
    if isinstance(given, list) and given and isinstance(first := given[0], dict):
        for row, record in enumerate(given):
            if not isinstance(record, dict) or record.keys() != first.keys():
                raise InputError(f"row {row}: expected {listing(first)}, got {quote(record)}")
        given, records = {key: [each[key] for each in given] for key in first}, len(given)
    named = given if isinstance(given, Mapping) else {"": given}
    if len(named) > MAX_TENSORS:
        raise InputError(f"a request names at most {MAX_TENSORS:,} tensors")
    if named.keys() == {""}:
        named = {next(iter(declared)) if len(declared) == 1 else UNNAMED: named[""]}
    return InferRequest([_input(key, x, declared.get(key)) for key, x in named.items()]), records


def arrays_of(reply: InferReply) -> dict[str, Array]:
    """Raises UnwritableResult."""
    arrays = {}
    for each in reply.outputs:
        array = each.array()
        with suppress(ValueError):  # MLServer does not hold a model to the shape that it states
            array = array.reshape(each.shape)
        arrays[each.name] = as_text(array) if array.dtype == object else array
    return arrays


def _input(name: str, value: Any, datatype: str | None) -> Input:
    kind = DATATYPES.get(datatype or "")
    try:
        if kind is None or kind is STRINGS:
            array = inferred_array(value)
            kind = STRINGS if array.dtype == object else BY_TYPE.get(array.dtype.name)
            if kind is None:
                raise ConversionError(f"MLServer's models take no {array.dtype}")
        else:
            array = to_array(value, kind.dtype, math.nan if kind.dtype.kind == "f" else None)
    except ConversionError as misfit:
        raise misfit.in_input(name) from None
    return Input(name, kind.name, list(array.shape) or [1], array.ravel().tolist())
