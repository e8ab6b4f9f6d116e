"""The default engine: Waitress parses each request, and runs the Flask app for its reply.

Its parser, buffers and tasks are used as they are. Its server is not: that looks at every
connection on each turn, and gives a thread to each request before anything can refuse it.
"""

import asyncio
import io
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from waitress.parser import HTTPRequestParser, ParsingError
from waitress.proxy_headers import proxy_headers_middleware
from waitress.task import WSGITask

from cortex.lib.errors import HTTPError, InputError, ServerFault
from cortex.lib.log import logger
from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.connection import JOINED_BYTES, HttpConnection, Settings, Write
from cortex.serve.engines.server import HttpServer, Turns
from cortex.serve.engines.waitress_options import waitress_options
from cortex.serve.port import Port
from cortex.serve.protocols.http import (
    body_too_large,
    chunks_too_large,
    headers_of_environ,
    headers_too_large,
)
from cortex.serve.request import HttpRequest

REQUEST = "cortex.request"  # in the environ: the request, with its reply

_UNDERSCORED_HEADER = re.compile(rb"\r\n([^\s:_]*_[^\s:]*):([^\r]*)")
_PROXY_OPTIONS = ("trusted_proxy", "trusted_proxy_count", "trusted_proxy_headers")


def waitress_server(
    spec: ApiSpec,
    app: Any,
    dispatcher: Dispatcher,
    port: Port,
    turns: Turns,
    is_stopping: Callable[[], bool],
) -> HttpServer:
    """Return a server that runs this engine. It needs no app if the dispatcher admits nobody."""
    site = _Site(app, waitress_options(spec), port.number())
    settings = Settings(site.adj.connection_limit, site.adj.channel_timeout, site.adj.ident)

    def connect(server: HttpServer, client: str) -> HttpConnection:
        return WaitressConnection(server, client, site)

    loop = asyncio.SelectorEventLoop()
    return HttpServer(loop, connect, settings, dispatcher, port, turns, is_stopping)


class _Site:
    """What Waitress's tasks read from its server."""

    def __init__(self, app: Any, adjustments: Any, port: int) -> None:
        self.application, self.adj = app, adjustments
        self.server_name, self.effective_port = adjustments.server_name, port


class _Parser(HTTPRequestParser):
    """Waitress's parser, which also keeps the headers with "_" in their names."""

    underscored: dict[str, str] | None = None

    def parse_header(self, header_plus: bytes) -> None:
        try:
            super().parse_header(header_plus)
        except ValueError:
            raise ParsingError("the URL or Content-Length cannot be read") from None
        if b"_" in header_plus:
            self.underscored = {
                name.decode("latin-1").lower(): value.strip(b" \t").decode("latin-1")
                for name, value in _UNDERSCORED_HEADER.findall(header_plus)
            }


class _Channel:
    """What one of Waitress's tasks writes to. It sends a small reply in one write."""

    def __init__(self, site: _Site, client: str, write: Write, joins: bool) -> None:
        self.server, self.adj, self.addr = site, site.adj, (client, 0)
        self._write, self._joins = write, joins
        self._head = b""

    def check_client_disconnected(self) -> bool:
        return False

    def write_soon(self, data: bytes) -> None:
        if self._joins and not self._head:
            self._head = data
        else:
            self.flush(data)

    def flush(self, data: bytes = b"") -> None:
        head, self._head, self._joins = self._head, b"", False
        if head or data:
            self._write(head + data)


class WaitressConnection(HttpConnection):
    """A connection that is parsed by Waitress, and whose replies leave through Flask."""

    def __init__(self, server: HttpServer, client: str, site: _Site) -> None:
        super().__init__(server, client)
        self._site = site
        self._parser: Any = None  # of the request that is arriving

    def parse(self, data: bytes) -> int:
        if self._parser is None:
            if blank := len(data) - len(data.lstrip(b"\r\n")):
                return blank
            self._parser, self.is_in_head = _Parser(self._site.adj), True
        parser = self._parser
        try:
            count: int = parser.received(data)
        except OSError as error:
            logger.error("a body could not be written to a temporary file: %s", error)
            raise ServerFault("the server has no room for the body") from None
        if parser.empty:
            self.reset_parser()
            return count
        is_new = self.is_in_head and parser.headers_finished
        if is_new:
            self._add(parser)
        if parser.error and not (is_new and parser.error.code == 413):  # keys are checked first
            raise self._explain(parser.error)
        if parser.completed and not parser.error:
            request, body, self._parser = self.requests[-1], parser.get_body_stream(), None
            request.data = body.getvalue() if type(body) is io.BytesIO else body.read()
            request.is_whole, parser.body_rcv = True, parser.close()
        elif parser.chunked:
            framing = len(parser.body_rcv.control_line) + len(parser.body_rcv.trailer)
            if framing > self._site.adj.max_request_header_size:
                raise chunks_too_large()
        return count

    def body_size(self) -> int:
        return len(self._parser.body_rcv or ()) if self._parser else 0

    def reset_parser(self) -> None:
        if self._parser is not None:
            self._parser.close()
        self._parser, self.is_in_head = None, False

    def write_reply(self, request: HttpRequest, closes: bool, write: Write) -> bool:
        if not request.is_dispatched:  # a probe or a refusal must cost little
            return self.write_whole(request, closes, write)
        reply = request.reply
        joins = reply.rest is None and len(reply.body) <= JOINED_BYTES
        channel: Any = _Channel(self._site, self.client, write, joins)
        task = WSGITask(channel, request.parser)
        task.get_environment()[REQUEST] = request
        if closes:
            task.set_close_on_finish()
        task.service()
        channel.flush()
        return task.close_on_finish

    def _add(self, parser: Any) -> None:
        """Add the request whose headers are complete. A malformed one may have no method."""
        path, prefix = "/" + getattr(parser, "path", "").lstrip("/"), self._site.adj.url_prefix
        if prefix and f"{path}/".startswith(f"{prefix}/"):
            path = path[len(prefix) :] or "/"
        headers = {_http_name(name): value for name, value in parser.headers.items()}
        method, query = getattr(parser, "command", "-").upper(), getattr(parser, "query", "")
        request = self.add_request(method, path, query, headers, parser.content_length)
        request.parser, request.is_http_1_0 = parser, parser.version != "1.1"
        request.keeps_alive = not parser.connection_close and parser.version in ("1.0", "1.1")
        adj = self._site.adj
        if (adj.trusted_proxy or adj.clear_untrusted_proxy_headers) and not parser.error:
            request.headers = headers = self._behind_proxy(parser)
        headers.update(parser.underscored or ())

    def _behind_proxy(self, parser: Any) -> dict[str, str]:
        """Return the headers as Waitress's options for proxies leave them."""
        adj, channel = self._site.adj, _Channel(self._site, self.client, id, False)
        environ = WSGITask(channel, parser).get_environment()  # type: ignore[arg-type]
        options = {name: getattr(adj, name) for name in _PROXY_OPTIONS}
        rewrite: Any = proxy_headers_middleware(
            lambda *_: (), clear_untrusted=adj.clear_untrusted_proxy_headers, **options
        )
        if complaint := b"".join(rewrite(environ, lambda *_: None)):
            raise InputError(" ".join(complaint.decode().split()[:-3]))
        return headers_of_environ(environ)

    def _explain(self, error: Any) -> HTTPError:
        if error.code == 413:
            return body_too_large(self._site.adj.max_request_body_size - 1)
        if error.code == 431:
            return headers_too_large(self._site.adj.max_request_header_size)
        return HTTPError(error.code, f"{error.reason.lower()}: {error.body[:200]}")


@lru_cache(maxsize=256)
def _http_name(wsgi_name: str) -> str:
    return wsgi_name.lower().replace("_", "-")
