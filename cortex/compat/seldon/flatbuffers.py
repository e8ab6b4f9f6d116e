"""Seldon's FlatBuffers. The library's reader trusts every offset, so reading is done here."""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import flatbuffers
import numpy as np

from cortex.compat.seldon import protocol as plane
from cortex.compat.seldon.messages import Allowance, Envelope, Message, as_doubles
from cortex.compat.seldon.routes import failure_frame
from cortex.config.spec import Limits
from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply
from cortex.lib.errors import HTTPError, InputError, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.results import to_tensors
from cortex.lib.tensor.signature import Array

PROTOCOL = 134361921
_PREDICT, _SELDON_MESSAGE, _DEFAULT_DATA, _FAILURE = 0, 1, 1, 1
_MAX_INFO = 2000


class _Table:
    """Raises ValueError for what is absent, or lies outside the frame."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._at = self._follow(pointer)
        self._slots = self._at - self._read("<i", self._at)

    def number(self, slot: int, layout: str, default: int) -> int:
        return self._read(layout, at) if (at := self._field(slot)) else default

    def table(self, slot: int) -> "_Table":
        if not (at := self._field(slot)):
            raise ValueError
        return _Table(self._data, at)

    def numbers(self, slot: int, dtype: str) -> Array:
        start, count = self._vector(self._field(slot), np.dtype(dtype).itemsize)
        return np.frombuffer(self._data, dtype, count, start)

    def strings(self, slot: int) -> list[str]:
        start, count = self._vector(self._field(slot), 4)
        found, room = [], len(self._data)  # or each could point at the same long one
        for pointer in range(start, start + 4 * count, 4):
            at, size = self._vector(pointer, 1)
            if (room := room - size) < 0:
                raise ValueError
            found.append(self._data[at : at + size].decode())
        return found

    def _field(self, slot: int) -> int:
        entry = 4 + 2 * slot
        offset = entry < self._read("<H", self._slots) and self._read("<H", self._slots + entry)
        return offset and self._at + offset

    def _vector(self, pointer: int, width: int) -> tuple[int, int]:
        if not pointer:
            return 0, 0
        count = self._read("<I", at := self._follow(pointer))
        if at + 4 + count * width > len(self._data):
            raise ValueError
        return at + 4, count

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("<I", pointer)

    def _read(self, layout: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(layout):
            raise ValueError
        return int(struct.unpack_from(layout, self._data, at)[0])


def read_request(data: bytes, limits: Limits) -> Message:
    """Raises HTTPError."""
    try:
        call = _Table(data, 0)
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
        return Message("tensor", Allowance(limits).shaped(values, shape.tolist()).copy(), names)
    except ConversionError as misfit:
        raise InputError(f"the tensor: {misfit.problem}") from None


def write_result(doubles: Array, names: Sequence[str]) -> bytes:
    builder = flatbuffers.Builder(doubles.nbytes + 256)
    strings = [builder.CreateString(str(name), errors="replace") for name in names]
    builder.StartVector(4, len(strings), 4)
    for each in reversed(strings):
        builder.PrependUOffsetTRelative(each)
    listed = builder.EndVector()
    shape = builder.CreateNumpyVector(np.array(doubles.shape, "<i4"))
    tensor = _table(builder, {0: shape, 1: builder.CreateNumpyVector(doubles.ravel())})
    data = _table(builder, {0: listed, 1: tensor})
    status = _table(builder, {}, {0: 200})
    return _finish(builder, _table(builder, {1: status, 4: data}, {}, {3: _DEFAULT_DATA}))


def write_failure(info: str, reason: str) -> bytes:
    builder = flatbuffers.Builder(256)
    first, second = (builder.CreateString(x[:_MAX_INFO], errors="replace") for x in (info, reason))
    status = _table(builder, {1: first, 2: second}, {0: 500}, {3: _FAILURE})
    return _finish(builder, _table(builder, {1: status}))


def _table(
    builder: flatbuffers.Builder,
    offsets: dict[int, int],
    integers: dict[int, int] | None = None,
    tags: dict[int, int] | None = None,
) -> int:
    builder.StartObject(5)  # the most that any has. Slots that are not used take no room
    for slot, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, number in (integers or {}).items():
        builder.PrependInt32Slot(slot, number, 0)
    for slot, number in (tags or {}).items():
        builder.PrependUint8Slot(slot, number, 0)
    return int(builder.EndObject())


def _finish(builder: flatbuffers.Builder, root: int) -> bytes:
    builder.Finish(root)
    return bytes(builder.Output())


# Translates FlatBuffers frames.


def decode(http: HttpRequest, api: Api) -> Reply | None:
    envelope = Envelope("flatbuffers", http.data, partial(read_request, http.data, api.spec.limits))
    return plane.decode(http, api, envelope, _write, plane.Chosen())


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return plane.explained(error, api, failure_frame)


def _write(message: Message) -> Reply:
    if isinstance(message.value, Mapping):
        return Reply(200, write_result(*_side_by_side(message.value)))
    if not message.has_array or message.value.dtype.kind in "OUS":
        raise UnwritableResult("the result is not of numbers, and FlatBuffers carries nothing else")
    return Reply(200, write_result(as_doubles(message.value), message.names or ()))


def _side_by_side(outputs: Mapping[str, Any]) -> tuple[Array, list[str]]:
    """A reply has room for one tensor. Outputs of text are left out."""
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
