"""The lines of a job's results."""

import msgspec
from msgspec import Struct

MAX_ERROR = 2000
_MAX_TRACEBACK = 20_000
OWN_KEYS = ("row", "result", "error")


class _Line(Struct):
    error: str | None = None


_decode_error = msgspec.json.Decoder(_Line).decode


def storable(error: str) -> str:
    """Half of a surrogate pair has no UTF-8."""
    return error[:_MAX_TRACEBACK].encode(errors="replace").decode()


def result_line(row: int, kept: bytes, result: bytes) -> bytes:
    """`kept` is members of an object, each after a comma."""
    return b'{"row":%d%b,"result":%b}\n' % (row, kept, result)


def error_line(row: int, kept: bytes, error: str) -> bytes:
    text = msgspec.json.encode(storable(error[:MAX_ERROR]))
    return b'{"row":%d%b,"error":%b}\n' % (row, kept, text)


def errors_in(lines: bytes) -> dict[int, str]:
    """By place in the batch."""
    errors = (
        (at, _decode_error(x).error) for at, x in enumerate(lines.split(b"\n")) if b'"error"' in x
    )
    return {at: error for at, error in errors if error is not None}


def amended(lines: bytes, places: list[int], new: bytes) -> bytes:
    every = lines.split(b"\n")
    for place, line in zip(places, new.split(b"\n"), strict=False):
        every[place] = line
    return b"\n".join(every)
