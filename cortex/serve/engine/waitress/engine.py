"""Puts our loop and channels in the place of Waitress's server."""

import socket
from collections.abc import Sequence
from time import monotonic
from typing import Any

from waitress.proxy_headers import proxy_headers_middleware

from cortex.lib.crew import Crew
from cortex.serve.engine.contract import (
    Parts,
)
from cortex.serve.engine.loop import Loop
from cortex.serve.engine.waitress.channel import RESPONSE, Channel
from cortex.serve.engine.waitress.options import waitress_options

_DEEP_QUEUE = 256  # more than the threads can answer while the loop pauses
_PROXY_OPTIONS = ("trusted_proxy", "trusted_proxy_count", "trusted_proxy_headers")


def waitress_engine(parts: Parts, *, listens: bool = True) -> Loop:
    """Unless it `listens`, it takes only the connections that another process hands on."""
    port = parts.port
    return _Server(parts, (port.listener, port.handed) if listens else (port.handed,)).loop


class _Server:
    """To its channels and tasks, this is Waitress's server. With no app, the door admits nobody."""

    def __init__(self, parts: Parts, sources: Sequence[socket.socket]) -> None:
        spec, app = parts.spec, parts.app
        self.adj = adj = waitress_options(spec)
        if adj.trusted_proxy or adj.clear_untrusted_proxy_headers:
            options = {name: getattr(adj, name) for name in _PROXY_OPTIONS}
            clear = adj.clear_untrusted_proxy_headers
            app = proxy_headers_middleware(app, clear_untrusted=clear, **options)
        self._app = app
        self.server_name, self.effective_port = adj.server_name, parts.port.number()
        self.limits = spec.limits
        self.door, self.admission, self.is_last = parts.door, parts.admission, parts.is_last
        self.crew, self.side_crew = parts.crew, Crew(1, 1)
        self.loop = Loop(
            parts.port,
            parts.turns,
            self._connect,
            adj.connection_limit,
            self._is_backed_up,
            sources,
        )

    def _is_backed_up(self) -> bool:
        return len(self.crew) >= _DEEP_QUEUE

    def application(self, environ: dict[str, Any], start_response: Any) -> Any:
        return (environ.pop(RESPONSE, None) or self._app)(environ, start_response)

    def pull_trigger(self) -> None:
        """Our channels call the loop themselves, as it has to know which one."""

    def _connect(self, connection: socket.socket, address: Any) -> Channel:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel = Channel(self, connection, address, self.adj)  # type: ignore[arg-type]
        channel.since = monotonic()
        return channel
