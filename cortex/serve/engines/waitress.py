"""The default HTTP engine: Waitress parses each request, and runs the Flask app for its reply.

Waitress's parser and tasks are used, which are not its public API, so pyproject.toml bounds its
version. Its server is not used: that scans every connection in each loop iteration, and gives a
thread to each request before anything can refuse it.
"""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from waitress.adjustments import Adjustments
from waitress.parser import HTTPRequestParser, ParsingError, TransferEncodingNotImplemented
from waitress.proxy_headers import proxy_headers_middleware
from waitress.task import WSGITask

from cortex.config.spec import ApiSpec
from cortex.core.http import ENVIRON_KEY, HttpRequest, headers_of_environ, unknown_transfer_encoding
from cortex.lib.errors import InputError, SpecError
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.connection import Engine
from cortex.serve.engines.framing import JOINED_BYTES, RequestHead, Write, http_date, write_buffered

_ADDRESS_OPTIONS = {"listen", "host", "port", "sockets", "unix_socket"}
# Waitress drops these headers, as WSGI would confuse "_" with "-".
_UNDERSCORED_HEADER = re.compile(rb"\r\n([^\s:_]*_[^\s:]*):([^\r]*)")
_PROXY_OPTIONS = ("trusted_proxy", "trusted_proxy_count", "trusted_proxy_headers")


class WaitressEngine(Engine):
    """Implements `--engine waitress`, and acts as the server of Waitress's tasks.

    `app` may be None if the dispatcher has no API, as no request then reaches it.
    """

    def __init__(self, spec: ApiSpec, dispatcher: Dispatcher, app: Any, port: int) -> None:
        adj = waitress_options(spec)
        super().__init__(
            self._parse_head, adj.connection_limit, adj.max_request_header_size, adj.channel_timeout
        )
        # Waitress's tasks read these four attributes.
        self.application, self.adj = app, adj
        self.server_name, self.effective_port = adj.server_name, port
        self._dispatcher = dispatcher

    def new_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop()

    def headers_from(self, head: RequestHead, client: str) -> dict[str, str]:
        """Return the headers after applying Waitress's options for trusted proxies."""
        adj = self.adj
        if not (adj.trusted_proxy or adj.clear_untrusted_proxy_headers) or head.parser is None:
            return head.headers
        options = {name: getattr(adj, name) for name in _PROXY_OPTIONS}
        rewrite: Any = proxy_headers_middleware(
            lambda *_: (), clear_untrusted=adj.clear_untrusted_proxy_headers, **options
        )
        channel: Any = _TaskOutput(self, client, lambda data: None, False)
        environ = WSGITask(channel, head.parser).get_environment()
        if b"".join(rewrite(environ, lambda *_: None)):
            raise InputError("bad request: a proxy's header is malformed")
        underscored = {name: value for name, value in head.headers.items() if "_" in name}
        return headers_of_environ(environ) | underscored

    def write_reply(
        self, head: RequestHead, request: HttpRequest, closes: bool, write: Write
    ) -> bool:
        reply = request.reply
        if not request.is_dispatched:  # a probe or a refusal must cost little
            self._dispatcher.conclude(request)
            write_buffered(head, reply, self.adj.ident, closes, write)
            return closes
        is_one_write = reply.rest is None and len(reply.body) <= JOINED_BYTES
        channel: Any = _TaskOutput(self, request.client, write, is_one_write)
        task = WSGITask(channel, head.parser)
        task.get_environment()[ENVIRON_KEY] = request
        if reply.content_type is not None:  # Waitress would format the date anew each time
            task.response_headers = [("Date", http_date())]
        if closes:
            task.set_close_on_finish()
        try:
            task.service()
        finally:
            if self._dispatcher.is_held(request):  # the app failed to conclude it
                self._dispatcher.release(request)
        channel.flush()
        return task.close_on_finish

    def _parse_head(self, data: bytes) -> RequestHead:
        parser: Any = HTTPRequestParser(self.adj)
        try:
            parser.parse_header(data)
        except ParsingError as error:
            raise InputError(f"bad request: {str(error)[:200]}") from None
        except ValueError:
            raise InputError("bad request: the URL or Content-Length cannot be read") from None
        except TransferEncodingNotImplemented:
            raise unknown_transfer_encoding() from None
        parser.body_rcv = None  # the connection reads the body, and the app needs none
        path, prefix = "/" + parser.path.lstrip("/"), self.adj.url_prefix
        if prefix and f"{path}/".startswith(f"{prefix}/"):
            path = path[len(prefix) :] or "/"
        headers = {name.lower().replace("_", "-"): value for name, value in parser.headers.items()}
        for name, value in _UNDERSCORED_HEADER.findall(data) if b"_" in data else ():
            headers[name.decode("latin-1").lower()] = value.strip(b" \t").decode("latin-1")
        return RequestHead(
            parser.command.upper(),
            path,
            parser.query,
            headers,
            parser.content_length,
            is_chunked=parser.chunked,
            is_http_1_0=parser.version != "1.1",
            keeps_alive=not parser.connection_close and parser.version in ("1.0", "1.1"),
            parser=parser,
        )


class _TaskOutput:
    """Implements the part of Waitress's `HTTPChannel` that its tasks write to.

    With `holds`, the output is held until `flush`, and so sent in one write.
    """

    def __init__(self, server: WaitressEngine, client: str, write: Write, holds: bool) -> None:
        self.server, self.adj, self.addr = server, server.adj, (client, 0)
        self._write, self._holds = write, holds
        self._held = b""

    def check_client_disconnected(self) -> bool:
        return False

    def write_soon(self, data: bytes) -> None:
        if self._holds:
            self._held += data
        else:
            self._write(data)

    def flush(self) -> None:
        if self._held:
            self._write(self._held)


def waitress_options(spec: ApiSpec) -> Any:
    """Return Waitress's settings, from the limits and the `waitress_` keys. Raises SpecError."""
    limits = spec.limits
    options: dict[str, Any] = {
        "ident": "cortex",
        "connection_limit": limits.max_connections,
        "max_request_header_size": limits.max_header_size,
        "clear_untrusted_proxy_headers": False,  # a predictor may read them
    }
    configured = configured_options(spec.predictor.config)
    try:
        adjustments: Any = Adjustments(**options | configured)
    except (ValueError, TypeError) as error:
        raise SpecError(f"predictor.config: a waitress_ key is wrong: {error}") from None
    if "channel_timeout" not in configured:  # Waitress would round it to seconds
        adjustments.channel_timeout = limits.idle_timeout
    return adjustments


def configured_options(config: Mapping[object, object]) -> dict[str, object]:
    """Return the `waitress_X` keys of a predictor's config, but for the address and the threads."""
    keys = (key for key in config if isinstance(key, str) and key.startswith("waitress_"))
    options = {key.removeprefix("waitress_"): config[key] for key in keys}
    return {k: v for k, v in options.items() if k not in _ADDRESS_OPTIONS and k != "threads"}
