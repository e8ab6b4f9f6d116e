"""The fast HTTP engine: uvloop runs the loop, httptools parses, and Flask is not used."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import httptools
import uvloop

from cortex.core.http import HttpRequest, Reply, unknown_transfer_encoding
from cortex.lib.errors import InputError
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.connection import Engine
from cortex.serve.engines.framing import RequestHead, Write, format_head, write_buffered

_SERVER = "cortex"


class FastEngine(Engine):
    """Implements `--engine fast`."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        limits = dispatcher.limits
        super().__init__(
            _parse_head, limits.max_connections, limits.max_header_size, limits.idle_timeout
        )
        self._conclude = dispatcher.conclude

    def new_loop(self) -> asyncio.AbstractEventLoop:
        return uvloop.new_event_loop()

    def write_reply(
        self, head: RequestHead, request: HttpRequest, closes: bool, write: Write
    ) -> bool:
        self._conclude(request)
        if request.stream is not None:
            return _write_stream(head, request.reply, request.stream, closes, write)
        write_buffered(head, request.reply, _SERVER, closes, write)
        return closes


class _HeadCallbacks:
    """Collects the target and the headers that httptools finds in a head."""

    def __init__(self) -> None:
        self.target = b""
        self.headers: dict[str, str] = {}

    def on_url(self, piece: bytes) -> None:
        self.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text = name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")
        headers = self.headers
        headers[key] = f"{headers[key]}, {text}" if key in headers else text


def _parse_head(data: bytes) -> RequestHead:
    parser = httptools.HttpRequestParser(fields := _HeadCallbacks())
    try:
        # An offer of another protocol, as Java's clients make, is ignored.
        with suppress(httptools.HttpParserUpgrade):
            parser.feed_data(data)
        path, query = _split_target(fields.target.decode("latin-1"))
        length = int(fields.headers.get("content-length", 0))
    except (httptools.HttpParserError, ValueError) as error:
        raise InputError(f"bad request: {str(error)[:200]}") from None
    headers, is_http_1_0 = fields.headers, parser.get_http_version() != "1.1"
    coding, connection = headers.get("transfer-encoding"), headers.get("connection", "").lower()
    if coding is not None and coding.lower() != "chunked":
        raise unknown_transfer_encoding()
    keeps_alive = "keep-alive" in connection if is_http_1_0 else "close" not in connection
    method = parser.get_method().decode()
    return RequestHead(method, path, query, headers, length, bool(coding), is_http_1_0, keeps_alive)


def _split_target(target: str) -> tuple[str, str]:
    """Return the path and the query of a request's target, as WSGI would have them."""
    path, _, query = target.partition("#")[0].partition("?")
    path = path if path.startswith("/") else urlsplit(path).path
    return "/" + unquote(path, "latin-1").lstrip("/"), query


def _write_stream(
    head: RequestHead, reply: Reply, chunks: Iterable[bytes], closes: bool, write: Write
) -> bool:
    """Write a streamed reply, and return whether the connection must close."""
    declared = dict(reply.headers).get("content-length")
    if declared is None and not head.is_http_1_0:
        write(format_head(head, reply, _SERVER, closes, "Transfer-Encoding: chunked\r\n"))
        for chunk in filter(None, chunks):
            write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        write(b"0\r\n\r\n")
        return closes
    closes, left = closes or declared is None, int(declared or 2**63)
    write(format_head(head, reply, _SERVER, closes, ""))
    for chunk in chunks:
        write(chunk[: max(left, 0)])
        left -= len(chunk)
    return closes or left > 0
