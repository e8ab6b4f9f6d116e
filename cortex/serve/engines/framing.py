"""Cuts a connection's bytes into the heads and bodies of its requests."""

import io
import string
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import quote_from_bytes

from msgspec import Struct
from waitress.receiver import ChunkedReceiver

from cortex.core.http import headers_too_large
from cortex.lib.errors import HTTPError, InputError

_CHUNKS_AT_ONCE = 16 * 1024  # bytes; Waitress's receiver copies what is left after each chunk
_MOST_RESERVED = 16  # times what has arrived of a body, so that a declared length costs nothing
_MOST_CACHED_BYTES, _MOST_CACHED_HEADS = 2048, 512


class RequestHead(Struct, frozen=True):
    """A request's line and headers. As in WSGI, they have one character for each byte."""

    method: str
    path: str
    query_string: str
    headers: dict[str, str]  # by names in lower case; it must not be changed
    length: int  # of the body; 0 if that is chunked
    is_chunked: bool
    is_http_1_0: bool
    keeps_alive: bool
    parser: Any = None  # Waitress's, from which it builds the WSGI environ


ParseHead = Callable[[bytes], RequestHead]  # raises HTTPError

UNREADABLE_HEAD = RequestHead("-", "/", "", {}, 0, False, False, False)


def checked_and_cached(parse: ParseHead) -> ParseHead:
    """Wrap an engine's parser. Short heads are cached, as most clients repeat them exactly."""

    def checked(data: bytes) -> RequestHead:
        line, _, rest = data.partition(b"\r")
        if not line.isascii():  # curl sends a query as it was typed
            data = b"%s\r%s" % (quote_from_bytes(line, string.printable).encode(), rest)
        head = parse(data)
        is_coded = head.is_chunked or "transfer-encoding" in head.headers
        # A proxy could see such a body end elsewhere, and take its rest for another request.
        if is_coded and (head.is_http_1_0 or "content-length" in head.headers):
            raise InputError("bad request: Transfer-Encoding needs HTTP/1.1 and no Content-Length")
        return head

    cached = lru_cache(_MOST_CACHED_HEADS)(checked)
    return lambda data: cached(data) if len(data) <= _MOST_CACHED_BYTES else checked(data)


class RequestReader:
    """Holds the bytes that a connection has received, until they are taken as a head or a body."""

    def __init__(self, parse: ParseHead, max_header_size: int) -> None:
        self.unread = 0  # bytes
        self._parse = parse
        self._max_header_size = max_header_size
        self._data = b""  # its last `unread` bytes are those
        self._searched = 0  # how many of them are known to hold no end of a head
        self._body: io.BytesIO | None = None  # what has come of one that takes several reads
        self._reserved = 0  # the size of `_body`, once it has room for the whole
        self._chunks: Any = None

    def free_space(self) -> memoryview | None:
        """Return the part of a large body that has yet to come, to be received in place."""
        if self._body is None or self.unread or self._body.tell() >= self._reserved:
            return None
        return self._body.getbuffer()[self._body.tell() :]

    def filled(self, count: int) -> None:
        """Note that so many bytes have been received into the free space."""
        assert self._body is not None
        self._body.seek(count, io.SEEK_CUR)

    def feed(self, data: bytes) -> None:
        """Add bytes that have been received elsewhere."""
        self._data = self._data[-self.unread :] + data if self.unread else data
        self.unread += len(data)

    def read_head(self) -> RequestHead | None:
        """Return the next head, or None if it is not complete. Raises HTTPError."""
        data = self._data
        start = len(data) - self.unread
        if data[start] in b"\r\n":  # some clients send a blank line after a body
            self.unread = len(data[start:].lstrip(b"\r\n"))
            start = len(data) - self.unread
        end = data.find(b"\r\n\r\n", start + self._searched, start + self._max_header_size) + 4
        if end < 4:
            if self.unread >= self._max_header_size:
                raise headers_too_large(self._max_header_size)
            if data.find(b"\n\n", start + self._searched) >= 0:
                raise InputError("bad request: the lines of the headers must end with CR LF")
            self._searched = max(self.unread - 3, 0)
            return None
        self.unread, self._searched = len(data) - end, 0
        return self._parse(data[start:end])

    def read_body(self, head: RequestHead) -> bytes | None:
        """Return the body that follows a head, or None if it is not complete. Raises HTTPError."""
        if head.is_chunked:
            return self._read_chunks()
        if self._body is None and self.unread >= head.length:
            return self.take(head.length)
        self._body = body = self._body or io.BytesIO()
        body.write(self.take(head.length - body.tell()))
        if body.tell() == head.length:
            self._body, self._reserved = None, 0
            return body.getvalue()  # which hands over its buffer, and copies nothing
        if not self._reserved and body.tell() * _MOST_RESERVED >= head.length:
            self._body, self._reserved = io.BytesIO(bytes(head.length)), head.length
            self._body.write(body.getvalue())
        return None

    def body_size(self) -> int:
        """Return how much has come of a body that is not complete."""
        return self._body.tell() if self._body else 0

    def take(self, most: int) -> bytes:
        """Return up to that many of the unread bytes."""
        data, start = self._data, len(self._data) - self.unread
        if most >= self.unread:
            self._data, self.unread = b"", 0
            return data[start:]
        self.unread -= most
        return data[start : start + most]

    def clear(self) -> None:
        """Forget all that is held."""
        self._data, self.unread, self._body, self._chunks = b"", 0, None, None
        self._reserved = 0

    def _read_chunks(self) -> bytes | None:
        if self._chunks is None:
            self._body = body = _ChunkBuffer()
            self._chunks = ChunkedReceiver(body)  # type: ignore[arg-type]
        chunks = self._chunks
        while self.unread and not chunks.completed:
            start = len(self._data) - self.unread
            self.unread -= chunks.received(self._data[start : start + _CHUNKS_AT_ONCE])
            if chunks.error:
                raise InputError(f"bad request: {chunks.error.body[:200]}")
            is_over = len(chunks.control_line) + len(chunks.trailer) > self._max_header_size
            if is_over:
                problem = "a chunk's size line, or the trailer, is over limits.max_header_size"
                raise HTTPError(400, problem)
        if not chunks.completed:
            return None
        self._body = self._chunks = None
        whole: bytes = chunks.buf.getvalue()
        return whole


class _ChunkBuffer(io.BytesIO):
    """What Waitress's receiver appends a body to."""

    append = io.BytesIO.write
