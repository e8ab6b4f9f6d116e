"""What every call that a runner makes has in common: its body, its result and its failure."""

import errno
from collections.abc import Callable
from contextlib import closing
from typing import Any

from cortex.core.context import Native, RawResponse, Result, Streamed
from cortex.lib.errors import (
    HTTPError,
    InputError,
    NoRoom,
    PredictorError,
    StorageUnavailable,
    Unavailable,
    UnwritableResult,
)
from cortex.lib.log import RateLimit, log_failure
from cortex.lib.storage.download import causes
from cortex.lib.tensor.json_codec import TensorReader, read_json, write_json
from cortex.lib.wording import one_line

MAX_STREAM_BYTES = 64 * 1024**2
_LOGGED = RateLimit(10, 10.0)  # a million rows may fail in the same way


class LazyBody:
    """A `Body` whose value is made when it is asked for."""

    __slots__ = ("payload",)

    def __init__(self, make: Callable[[], Any]) -> None:
        self.payload = make

    def tensors(self, reader: TensorReader) -> Any:
        return self.payload()


def serialise(value: object) -> object:
    """Write a result before the next call can change it. `json_of` does the rest."""
    if type(value) is RawResponse or type(value) is Streamed:
        return value
    text = write_json(value.value if type(value) is Native else value)
    return memoryview(text).tobytes()  # a copy, as orjson leaves it in a buffer of 4 KB


def json_of(result: Result) -> bytes:
    """A stream becomes the list of its chunks. Raises HTTPError."""
    value = result.value
    if type(value) is bytes:
        return value
    if type(value) is Streamed:
        return b"[%b]" % b",".join(_gathered(value.chunks))
    body = value.body if isinstance(value.body, bytes) else b"".join(_gathered(value.body))
    if value.status >= 400:
        raise HTTPError(min(value.status, 599), one_line(body.decode(errors="replace")))
    kind = dict(value.headers).get("content-type", "").partition(";")[0].strip().lower()
    try:
        if kind.endswith(("/json", "+json")):
            return write_json(read_json(body))
        return write_json(body.decode() if kind.startswith("text/") else body)
    except (InputError, UnicodeError):
        return write_json(body)


def _gathered(chunks: Any) -> list[bytes]:
    gathered, size = [], 0
    with closing(chunks):
        for chunk in chunks:
            gathered.append(chunk)
            if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                raise UnwritableResult("the stream is over the 64 MiB that a result may have")
    return gathered


def is_worth_repeating(error: HTTPError) -> bool:
    """Raises StorageError if the work itself is not to blame, and so uses up no try."""
    cause = error.cause if isinstance(error, PredictorError) else error
    if isinstance(cause, Unavailable):
        raise StorageUnavailable(cause.message)
    for each in causes(cause):
        if isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoRoom(f"the predictor has found a disk full: {each}")
    return error.status >= 500 or error.status in (408, 429)


def explained(error: HTTPError, what: str) -> str:
    """For the job's owner. It also logs the first few."""
    if error.status >= 500 and _LOGGED.allows():
        log_failure(error, what)
    cause = error.cause if isinstance(error, PredictorError) else error
    try:
        text = str(cause)
    except Exception:
        text = ""
    return text if isinstance(cause, HTTPError) else f"{type(cause).__name__}: {text}".rstrip(": ")
