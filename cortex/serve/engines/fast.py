"""The fast engine: httptools parses, uvloop waits, and replies are written with no Flask."""

import io
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import httptools
import uvloop

from cortex.lib.errors import HTTPError, InputError
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.connection import HttpConnection, Settings, Write
from cortex.serve.engines.server import HttpServer, Turns
from cortex.serve.port import Port
from cortex.serve.protocols.http import chunks_too_large, headers_too_large
from cortex.serve.request import HttpRequest

_CHUNKED = "Transfer-Encoding: chunked\r\n"


def fast_server(
    dispatcher: Dispatcher, port: Port, turns: Turns, is_stopping: Callable[[], bool]
) -> HttpServer:
    """Return a server that runs this engine."""
    limits = dispatcher.limits
    settings = Settings(limits.max_connections, limits.idle_timeout, "cortex")
    loop = uvloop.new_event_loop()
    return HttpServer(loop, FastConnection, settings, dispatcher, port, turns, is_stopping)


class FastConnection(HttpConnection):
    """A connection that is parsed by httptools, which calls the methods named `on_`."""

    def __init__(self, server: HttpServer, client: str) -> None:
        super().__init__(server, client)
        self._max_header_size = server.dispatcher.limits.max_header_size
        self._parser: Any = None  # made on demand, as it refers to this connection
        self._target = b""
        self._headers: dict[str, str] = {}
        self._body: io.BytesIO | None = None  # of one that comes in several pieces
        self._framing_bytes = 0  # since the last byte of a body, or the end of the headers
        self._declines_upgrade = False

    def parse(self, data: bytes) -> int:
        if self._parser is None:
            self._parser = httptools.HttpRequestParser(self)
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade()
            return int(upgrade.args[0])
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None
        except httptools.HttpParserError as error:
            raise InputError(f"bad request: {error}") from None
        if self._framing_bytes > self._max_header_size:
            raise (
                headers_too_large(self._max_header_size) if self.is_in_head else chunks_too_large()
            )
        return len(data)

    def body_size(self) -> int:
        if self._body is not None:
            return self._body.tell()
        return len(self.requests[-1].data)

    def reset_parser(self) -> None:
        self._parser, self._body, self._framing_bytes = None, None, 0
        self.is_in_head = self._declines_upgrade = False

    def write_reply(self, request: HttpRequest, closes: bool, write: Write) -> bool:
        if request.reply.rest is None:
            return self.write_whole(request, closes, write)
        self._dispatcher.conclude(request)
        assert request.stream is not None
        declared = dict(request.reply.headers).get("content-length")
        if declared is not None or request.is_http_1_0:  # its length, or the close, is its end
            closes, left = closes or declared is None, int(declared or 2**63)
            write(self.format_head(request, closes, ""))
            for chunk in request.stream:
                write(chunk[: max(left, 0)])
                left -= len(chunk)
            return closes or left > 0
        write(self.format_head(request, closes, _CHUNKED))
        for chunk in filter(None, request.stream):
            write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        write(b"0\r\n\r\n")
        return closes

    def on_message_begin(self) -> None:
        self.is_in_head, self._target, self._headers = True, b"", {}

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.is_in_head:  # a trailer is passed over
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")
            headers = self._headers
            headers[key] = f"{headers[key]}, {text}" if key in headers else text

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if self._declines_upgrade:
            self.is_in_head = self._declines_upgrade = False
            return
        if self._framing_bytes > self._max_header_size:
            size = sum(len(name) + len(value) + 4 for name, value in headers.items())
            if size + len(self._target) > self._max_header_size:
                raise headers_too_large(self._max_header_size)
        self._framing_bytes = 0
        path, _, query = self._target.decode("latin-1").partition("?")
        if path[:1] != "/" or path[1:2] == "/" or "%" in path or b"#" in self._target:
            path, query = _split_target(self._target.decode("latin-1"))
        method, length = parser.get_method().decode(), int(headers.get("content-length", 0))
        request = self.add_request(method, path, query, headers, length)
        request.keeps_alive = parser.should_keep_alive()
        request.is_http_1_0 = parser.get_http_version() != "1.1"
        self._declines_upgrade = parser.should_upgrade()
        if "transfer-encoding" in headers and headers["transfer-encoding"].lower() != "chunked":
            raise HTTPError(501, "not implemented: the only Transfer-Encoding is chunked")

    def on_body(self, piece: bytes) -> None:
        request, self._framing_bytes = self.requests[-1], 0
        if self._body is not None:
            self._body.write(piece)
        elif request.data:
            self._body = io.BytesIO()
            self._body.writelines((request.data, piece))
        else:
            request.data = piece

    def on_message_complete(self) -> None:
        if not self._declines_upgrade:
            request, self._framing_bytes = self.requests[-1], 0
            if self._body is not None:
                request.data, self._body = self._body.getvalue(), None
            request.is_whole = True

    def _decline_upgrade(self) -> None:
        """Go on in HTTP/1.1 after a request that offers another protocol, as Java's clients do.

        The parser has stopped before the body. A new one is given only how that is framed.
        """
        request = self.requests[-1]
        is_chunked = "transfer-encoding" in request.headers
        framing = _CHUNKED if is_chunked else f"Content-Length: {request.length}\r\n"
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(f"POST / HTTP/1.1\r\n{framing}\r\n".encode())


def _split_target(target: str) -> tuple[str, str]:
    """Return the path and the query of any request target, as WSGI would have them."""
    try:
        parts = urlsplit("/" + target.lstrip("/") if target.startswith("/") else target)
    except ValueError:
        raise InputError("bad request: the URL cannot be read") from None
    return "/" + unquote(parts.path, "latin-1").lstrip("/"), parts.query
