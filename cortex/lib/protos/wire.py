"""Reads and writes protobuf's wire format directly, for large fields and for counting fields.

Importing this module does not load the protobuf library.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

MIN_SPLIT_BYTES = 16 * 1024  # `split_field` gains nothing on a smaller message
_MAX_SPLIT_FIELDS = 4096  # `split_field` leaves a message with more fields to the parser
_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5


class UnsupportedEncoding(Exception):
    """A message cannot be taken apart here, and is left for the parser to read or refuse."""


def split_field(data: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """Return a message without one field, and a view of each value of that field.

    The parser would copy a large field twice. Raises UnsupportedEncoding.
    """
    rest, values = [], []
    for key, whole, value in _fields(data):
        if key == number << 3 | _LENGTH_DELIMITED:
            values.append(value)
        else:
            rest.append(whole)
    return b"".join(rest), values


def encode_field(number: int, value: bytes | memoryview) -> bytes:
    """Return the encoding of a field that holds bytes, a message or packed numbers."""
    return field_header(number, len(value)) + value


def field_header(number: int, size: int) -> bytes:
    """Return the tag and the length that come before a field's value of `size` bytes."""
    head = bytearray()
    for each in (number << 3 | _LENGTH_DELIMITED, size):
        while each > 0x7F:
            head.append(each & 0x7F | 0x80)
            each >>= 7
        head.append(each)
    return bytes(head)


def has_more_fields(data: bytes, descriptor: Any, limit: int) -> bool:
    """Return whether a message has over `limit` fields at all depths.

    Packed numbers count as one. Raises UnsupportedEncoding if the message is malformed.
    """
    count, messages = 0, [(0, len(data), descriptor)]
    while messages:
        at, end, descriptor = messages.pop()
        inner = _message_fields(descriptor)
        while at < end:
            if (count := count + 1) > limit:
                return True
            if at + 1 < end and (key := data[at]) | (size := data[at + 1]) < 0x80:
                start, at = at + 1, at + 2  # the usual case, without the cost of two calls
            else:
                key, start = _read_varint(data, at)
                size, at = (
                    _read_varint(data, start)
                    if key & 7 in (_VARINT, _LENGTH_DELIMITED)
                    else (0, start)
                )
            if key & 7 == _LENGTH_DELIMITED:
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
    """Return the descriptor of each field that is itself a message, by the field's number."""
    return {each.number: each.message_type for each in descriptor.fields if each.message_type}


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yield each field's key, its whole encoding, and its value."""
    at = 0
    for _ in range(_MAX_SPLIT_FIELDS):
        if at == len(data):
            return
        key, start = _read_varint(data, at)
        if key & 7 == _LENGTH_DELIMITED:
            size, start = _read_varint(data, start)
        elif key & 7 == _VARINT:
            size = _read_varint(data, start)[1] - start
        elif key & 7 in (_FIXED_32, _FIXED_64):
            size = 4 if key & 7 == _FIXED_32 else 8
        else:
            break
        if (end := start + size) > len(data):
            break
        yield key, data[at:end], data[start:end]
        at = end
    raise UnsupportedEncoding


def _read_varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """Return the number that starts at `start`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise UnsupportedEncoding
