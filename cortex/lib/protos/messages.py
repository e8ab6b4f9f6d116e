"""Gives the message classes of the .proto files here, and reads and writes large fields directly.

The classes stay out of protobuf's default pool, where a predictor that imports TensorFlow would
find their names taken. Messages cross between pools as bytes. `make descriptors` compiles the
files.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import (
    any_pb2,
    descriptor_pb2,
    descriptor_pool,
    empty_pb2,
    message_factory,
    struct_pb2,
    wrappers_pb2,
)
from google.protobuf.message import DecodeError

from cortex.lib.errors import InputError, TooLarge

# `split` gains nothing on a smaller message, and leaves one with more fields to the parser.
LEAST_BYTES, _MOST_FIELDS = 16 * 1024, 4096
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5

DESCRIPTORS = Path(__file__).with_name("descriptors.binpb")
# A field of two bytes may take a hundred once it is parsed.
MAX_FIELDS = 4_000_000

POOL: Any = descriptor_pool.DescriptorPool()


class UnsupportedEncoding(Exception):
    """A message cannot be taken apart here, and is left for the parser to read or refuse."""


def add_descriptors(path: Path) -> None:
    """Make the messages of a compiled descriptor set available to `message`."""
    for file in descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file:
        POOL.AddSerializedFile(file.SerializeToString())


for _well_known in (any_pb2, empty_pb2, struct_pb2, wrappers_pb2):
    POOL.AddSerializedFile(_well_known.DESCRIPTOR.serialized_pb)
add_descriptors(DESCRIPTORS)


@cache
def message(full_name: str) -> Any:
    """Return the class of a message, such as "tensorflow.TensorProto"."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def parse(kind: Any, data: bytes) -> Any:
    """Return a caller's message, of the class `kind`. Raises InputError or TooLarge."""
    try:
        if len(data) > 2 * MAX_FIELDS and has_more_fields(data, kind.DESCRIPTOR, MAX_FIELDS):
            raise TooLarge(
                f"the message has more than {MAX_FIELDS:,} fields; "
                "send fewer rows, or numbers as a tensor"
            )
        return kind.FromString(data)
    except (DecodeError, UnsupportedEncoding):
        raise InputError(f"the message cannot be read as {kind.DESCRIPTOR.full_name}") from None


def split(data: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """Return a message without one field, and a view of each value of that field.

    The parser would copy a large field twice. Raises UnsupportedEncoding.
    """
    rest, values = [], []
    for key, whole, value in _fields(data):
        if key == number << 3 | _SIZED:
            values.append(value)
        else:
            rest.append(whole)
    return b"".join(rest), values


def sized(number: int, value: bytes | memoryview) -> bytes:
    """Return the encoding of a field that holds bytes, a message or packed numbers."""
    return opening(number, len(value)) + value


def opening(number: int, size: int) -> bytes:
    """Return the tag and the length that come before such a field's value of `size` bytes."""
    head = bytearray()
    for each in (number << 3 | _SIZED, size):
        while each > 0x7F:
            head.append(each & 0x7F | 0x80)
            each >>= 7
        head.append(each)
    return bytes(head)


def has_more_fields(data: bytes, descriptor: Any, most: int) -> bool:
    """Return whether a message has over `most` fields at all depths.

    Packed numbers count as one. Raises UnsupportedEncoding if the message is malformed.
    """
    count, messages = 0, [(0, len(data), descriptor)]
    while messages:
        at, end, descriptor = messages.pop()
        inner = _message_fields(descriptor)
        while at < end:
            if (count := count + 1) > most:
                return True
            if at + 1 < end and (key := data[at]) | (size := data[at + 1]) < 0x80:
                start, at = at + 1, at + 2  # the usual case, without the cost of two calls
            else:
                key, start = _varint(data, at)
                size, at = _varint(data, start) if key & 7 in (_VARINT, _SIZED) else (0, start)
            if key & 7 == _SIZED:
                if (at := at + size) > end:
                    raise UnsupportedEncoding
                if size and key >> 3 in inner:
                    messages.append((at - size, at, inner[key >> 3]))
            elif key & 7 in (_FIXED_32, _FIXED_64):
                at = start + (4 if key & 7 == _FIXED_32 else 8)
            elif key & 7 != _VARINT:  # a group, which proto3 does not have
                raise UnsupportedEncoding
    return False


@cache
def _message_fields(descriptor: Any) -> dict[int, Any]:
    return {each.number: each.message_type for each in descriptor.fields if each.message_type}


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yield each field's key, its whole encoding, and its value."""
    at = 0
    for _ in range(_MOST_FIELDS):
        if at == len(data):
            return
        key, start = _varint(data, at)
        if key & 7 == _SIZED:
            size, start = _varint(data, start)
        elif key & 7 == _VARINT:
            size = _varint(data, start)[1] - start
        elif key & 7 in (_FIXED_32, _FIXED_64):
            size = 4 if key & 7 == _FIXED_32 else 8
        else:
            break
        if (end := start + size) > len(data):
            break
        yield key, data[at:end], data[start:end]
        at = end
    raise UnsupportedEncoding


def _varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """Return the number that starts at `start`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise UnsupportedEncoding
