"""Translates Seldon's FlatBuffers frames, which carry one tensor of doubles each way.

A table's fields are addressed by their slots, which are their places in Seldon's schema:

    SeldonRPC      0 method    1 message's type  2 message
    SeldonMessage  0 protocol  1 status          3 data's type  4 data
    Status         0 code      1 info            2 reason       3 status
    DefaultData    0 names     1 tensor
    Tensor         0 shape     1 values

A request is a SeldonRPC, and a reply is a SeldonMessage.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import flatbuffers
import numpy as np

from cortex.compat.seldon.messages import (
    MAX_ERROR_TEXT,
    SeldonBody,
    SeldonMessage,
    TensorBudget,
    as_doubles,
)
from cortex.compat.seldon.protocol import prepare_call, with_cause
from cortex.compat.seldon.routes import reason_for
from cortex.config.spec import Limits
from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply, Route
from cortex.lib.errors import HTTPError, InputError, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.results import to_tensors
from cortex.lib.tensor.signature import Array

PROTOCOL = 134361921  # the version number in Seldon's schema
_PREDICT, _SELDON_MESSAGE, _DEFAULT_DATA, _FAILURE = 0, 1, 1, 1  # values of its enums and unions


def decode(http: HttpRequest, api: Api) -> Reply | None:
    """Prepare a call to predict."""
    body = SeldonBody(http.data, "flatbuffers", partial(read_request, http.data, api.spec.limits))
    return prepare_call(http, api, body, _reply)


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the frame for an error."""
    return _failure(with_cause(error, api))


def _failure(error: HTTPError) -> Reply:
    builder, texts = flatbuffers.Builder(256), (error.message, reason_for(error))
    info, reason = (builder.CreateString(x[:MAX_ERROR_TEXT], errors="replace") for x in texts)
    status = _table(builder, {1: info, 2: reason}, integers={0: 500}, enums={3: _FAILURE})
    builder.Finish(_table(builder, {1: status}))
    return Reply(error.status, bytes(builder.Output()))


FRAME_ROUTE = Route(__name__, "predict", "call", refusal=_failure)


def _reply(message: SeldonMessage) -> Reply:
    if isinstance(message.value, Mapping):
        return Reply(200, write_result(*_one_table(message.value)))
    if not message.has_array or message.value.dtype.kind in "OUS":
        raise UnwritableResult("the result is not of numbers, and FlatBuffers carries nothing else")
    return Reply(200, write_result(as_doubles(message.value), message.names or ()))


def _one_table(outputs: Mapping[str, Any]) -> tuple[Array, list[str]]:
    """Lay the numeric outputs side by side, and return the table with its columns' names."""
    arrays = {x.name: np.atleast_1d(x.array) for x in to_tensors(outputs) if x.type != "string"}
    if len({len(each) for each in arrays.values()}) != 1:
        raise UnwritableResult(
            "FlatBuffers carries one table of numbers, and the outputs do not make one"
        )
    columns, names = [], []
    for name, array in arrays.items():
        width = math.prod(array.shape[1:])
        columns.append(as_doubles(array).reshape(len(array), width))
        names += [name] if width == 1 else [f"{name}:{at}" for at in range(width)]
    return np.hstack(columns), names


def read_request(data: bytes, limits: Limits) -> SeldonMessage:
    """Return the message in a frame. Raises HTTPError."""
    try:
        call = _TableReader(data, 0)
        if (call.number(0, "b", _PREDICT), call.number(1, "B", 0)) != (_PREDICT, _SELDON_MESSAGE):
            raise InputError("expected a SeldonRPC with the method PREDICT and a SeldonMessage")
        message = call.table(2)
        if (protocol := message.number(0, "<i", PROTOCOL)) != PROTOCOL:
            raise InputError(f"expected the protocol {PROTOCOL}, got {protocol}")
        if message.number(3, "B", 0) != _DEFAULT_DATA:
            raise InputError("the message has no DefaultData, which is all that FlatBuffers takes")
        given = message.table(4)
        names, tensor = given.strings(0), given.table(1)
        shape, values = tensor.numbers(0, "<i4"), tensor.numbers(1, "<f8")
    except ValueError:
        raise InputError("the frame is cut short, or is not a SeldonRPC") from None
    try:
        array = TensorBudget(limits).reshape(values, shape.tolist())
    except ConversionError as error:
        raise InputError(f"the tensor: {error.problem}") from None
    return SeldonMessage("tensor", array.copy(), names)


class _TableReader:
    """Reads a table's fields by slot. It raises ValueError for an offset outside the frame.

    The library's own reader trusts every offset.
    """

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._at = pointer + self._read("<I", pointer)
        self._vtable = self._at - self._read("<i", self._at)

    def number(self, slot: int, layout: str, default: int) -> int:
        """Return a whole number, given its layout for `struct`."""
        return self._read(layout, at) if (at := self._field(slot)) else default

    def table(self, slot: int) -> "_TableReader":
        """Return an inner table, which must be present."""
        if not (at := self._field(slot)):
            raise ValueError
        return _TableReader(self._data, at)

    def numbers(self, slot: int, dtype: str) -> Array:
        """Return a view of a vector of numbers."""
        start, count = self._vector(self._field(slot), np.dtype(dtype).itemsize)
        return np.frombuffer(self._data, dtype, count, start)

    def strings(self, slot: int) -> list[str]:
        """Return a vector of strings."""
        start, count = self._vector(self._field(slot), 4)
        found, room = [], len(self._data)  # many entries may point at one long string
        for pointer in range(start, start + 4 * count, 4):
            at, size = self._vector(pointer, 1)
            if (room := room - size) < 0:
                raise ValueError
            found.append(self._data[at : at + size].decode())
        return found

    def _field(self, slot: int) -> int:
        """Return a field's position, or 0 if it is absent."""
        entry = 4 + 2 * slot
        offset = entry < self._read("<H", self._vtable) and self._read("<H", self._vtable + entry)
        return offset and self._at + offset

    def _vector(self, pointer: int, width: int) -> tuple[int, int]:
        """Return the position of a vector's first item, and the number of items."""
        if not pointer:
            return 0, 0
        count = self._read("<I", at := pointer + self._read("<I", pointer))
        if at + 4 + count * width > len(self._data):
            raise ValueError
        return at + 4, count

    def _read(self, layout: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(layout):
            raise ValueError
        return int(struct.unpack_from(layout, self._data, at)[0])


def write_result(doubles: Array, names: Sequence[str]) -> bytes:
    """Return the frame for a tensor and its columns' names."""
    builder = flatbuffers.Builder(doubles.nbytes + 256)
    strings = [builder.CreateString(str(name), errors="replace") for name in names]
    builder.StartVector(4, len(strings), 4)
    for each in reversed(strings):
        builder.PrependUOffsetTRelative(each)
    listed = builder.EndVector()
    shape = builder.CreateNumpyVector(np.array(doubles.shape, "<i4"))
    tensor = _table(builder, {0: shape, 1: builder.CreateNumpyVector(doubles.ravel())})
    data = _table(builder, {0: listed, 1: tensor})
    status = _table(builder, {}, integers={0: 200})
    builder.Finish(_table(builder, {1: status, 4: data}, enums={3: _DEFAULT_DATA}))
    return bytes(builder.Output())


def _table(
    builder: flatbuffers.Builder,
    offsets: Mapping[int, int],
    *,
    integers: Mapping[int, int] = {},
    enums: Mapping[int, int] = {},
) -> int:
    """Write a table whose fields are given by slot, and return its offset."""
    builder.StartObject(5)  # the most slots that any table has; unused ones take no room
    for slot, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, number in integers.items():
        builder.PrependInt32Slot(slot, number, 0)
    for slot, number in enums.items():
        builder.PrependUint8Slot(slot, number, 0)
    return int(builder.EndObject())
