"""The HTTP/1 wire format: splits a connection's bytes into requests, and formats replies.

A request's "head" is its first line and its headers.
"""

import io
import string
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from typing import Any
from urllib.parse import quote_from_bytes

from msgspec import Struct
from waitress.receiver import ChunkedReceiver

from cortex.core.http import Reply, headers_too_large, status_line
from cortex.lib.errors import HTTPError, InputError

JOINED_BYTES = 64 * 1024  # a reply's body up to this size is sent in one write with its headers

_CHUNK_WINDOW_BYTES = 16 * 1024  # Waitress's receiver copies what is left after each chunk
# A body's whole buffer is allocated only once 1/16 of it has arrived. So a caller cannot take
# memory just by declaring a length.
_PREALLOCATE_RATIO = 16
_MAX_CACHED_BYTES, _MAX_CACHED_HEADS = 2048, 512


class RequestHead(Struct, frozen=True):
    """Holds a request's first line and headers. As in WSGI, each character is one byte."""

    method: str
    path: str
    query_string: str
    headers: dict[str, str]  # by names in lower case; read-only, as heads are cached
    length: int  # the body's length; 0 for a chunked body
    is_chunked: bool
    is_http_1_0: bool
    keeps_alive: bool
    parser: Any = None  # Waitress's parser, from which its task builds the WSGI environ


ParseHead = Callable[[bytes], RequestHead]  # raises HTTPError
Write = Callable[[bytes], object]

UNREADABLE_HEAD = RequestHead("-", "/", "", {}, 0, False, False, False)


def checked_and_cached(parse: ParseHead) -> ParseHead:
    """Add checks to an engine's parser, and cache short heads, which most clients repeat."""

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

    cached = lru_cache(_MAX_CACHED_HEADS)(checked)
    return lambda data: cached(data) if len(data) <= _MAX_CACHED_BYTES else checked(data)


class RequestReader:
    """Holds the bytes that a connection has received, until they are taken as a head or a body."""

    def __init__(self, parse: ParseHead, max_header_size: int) -> None:
        self.unread = 0  # how many bytes have been received and not yet taken
        self._parse = parse
        self._max_header_size = max_header_size
        self._data = b""  # the unread bytes are at its end
        self._searched = 0  # how many of them are known not to hold the end of a head
        self._body: io.BytesIO | None = None  # a body that arrives in several reads
        self._reserved = 0  # the size of `_body`, once it has room for the whole
        self._chunks: Any = None

    def free_space(self) -> memoryview | None:
        """Return the unfilled part of a large body's buffer, to receive into without a copy."""
        if self._body is None or self.unread or self._body.tell() >= self._reserved:
            return None
        return self._body.getbuffer()[self._body.tell() :]

    def filled(self, count: int) -> None:
        """Record that `count` bytes have been received into `free_space`."""
        assert self._body is not None
        self._body.seek(count, io.SEEK_CUR)

    def feed(self, data: bytes) -> None:
        """Add bytes that have been received into any buffer but `free_space`."""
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
            return body.getvalue()  # BytesIO hands over its buffer without a copy
        if not self._reserved and body.tell() * _PREALLOCATE_RATIO >= head.length:
            self._body, self._reserved = io.BytesIO(bytes(head.length)), head.length
            self._body.write(body.getvalue())
        return None

    def body_size(self) -> int:
        """Return how many bytes of an incomplete body have arrived."""
        return self._body.tell() if self._body else 0

    def take(self, most: int) -> bytes:
        """Remove and return up to `most` of the unread bytes."""
        data, start = self._data, len(self._data) - self.unread
        if most >= self.unread:
            self._data, self.unread = b"", 0
            return data[start:]
        self.unread -= most
        return data[start : start + most]

    def clear(self) -> None:
        """Discard the unread bytes and any incomplete body."""
        self._data, self.unread, self._body, self._chunks = b"", 0, None, None
        self._reserved = 0

    def _read_chunks(self) -> bytes | None:
        if self._chunks is None:
            self._body = body = _ChunkBuffer()
            self._chunks = ChunkedReceiver(body)  # type: ignore[arg-type]
        chunks = self._chunks
        while self.unread and not chunks.completed:
            start = len(self._data) - self.unread
            self.unread -= chunks.received(self._data[start : start + _CHUNK_WINDOW_BYTES])
            if chunks.error:
                raise InputError(f"bad request: {chunks.error.body[:200]}")
            if len(chunks.control_line) + len(chunks.trailer) > self._max_header_size:
                problem = "a chunk's size line, or the trailer, is over limits.max_header_size"
                raise HTTPError(400, problem)
        if not chunks.completed:
            return None
        self._body = self._chunks = None
        whole: bytes = chunks.buf.getvalue()
        return whole


class _ChunkBuffer(io.BytesIO):
    """Collects a chunked body for Waitress's receiver, which calls `append`."""

    append = io.BytesIO.write


def http_date() -> str:
    """Return the value of the Date header."""
    return _date(int(time.time()))


def format_head(head: RequestHead, reply: Reply, server: str, closes: bool, framing: str) -> bytes:
    """Return a reply's status line and headers. `framing` is the header line for its length."""
    if reply.content_type is not None:
        text = _first_lines(reply.status, reply.content_type, server, int(time.time())) + framing
    else:  # the predictor's own response, whose headers take precedence
        given, usual = dict(reply.headers), (("Date", http_date()), ("Server", server))
        lines = (f"{name}: {value}\r\n" for name, value in usual if name.lower() not in given)
        text = f"HTTP/1.1 {status_line(reply.status)}\r\n{''.join(lines)}{framing}"
    if closes or head.is_http_1_0:
        text += "Connection: close\r\n" if closes else "Connection: keep-alive\r\n"
    for name, value in reply.headers:
        text += f"{name}: {value}\r\n"
    return f"{text}\r\n".encode("latin-1")


def write_buffered(
    head: RequestHead, reply: Reply, server: str, closes: bool, write: Write
) -> None:
    """Write a reply that is not streamed."""
    body = reply.body
    if reply.status in (204, 304):
        write(format_head(head, reply, server, closes, ""))
        return
    start = format_head(head, reply, server, closes, f"Content-Length: {len(body)}\r\n")
    if head.method == "HEAD":
        write(start)
    elif len(body) <= JOINED_BYTES:
        write(start + body)
    else:
        write(start)
        write(body)


@lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


@lru_cache(maxsize=64)
def _first_lines(status: int, content_type: str, server: str, second: int) -> str:
    text = f"HTTP/1.1 {status_line(status)}\r\nContent-Type: {content_type}\r\n"
    return f"{text}Date: {_date(second)}\r\n" + (f"Server: {server}\r\n" if server else "")
