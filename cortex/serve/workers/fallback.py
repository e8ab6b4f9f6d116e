"""Answers on the HTTP port while no worker does."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from cortex.config.options import TlsFiles
from cortex.config.server import ServerSpec
from cortex.lib.errors import StartError
from cortex.serve.access import Access
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.server import HttpServer
from cortex.serve.engines.tls import load_context
from cortex.serve.engines.waitress import WaitressEngine
from cortex.serve.ports import SharedPort
from cortex.serve.workers.status import StatusTable

_CLOSE_PORT_SECONDS = 1.0  # for answering the clients that are connected when the port closes


class FallbackServer:
    """Answers on the HTTP port, from a thread of the supervisor, while no worker is accepting.

    Probes and scrapes get their usual answers, and all other requests get 503. The class
    implements `Host` for its dispatcher, and `AcceptPolicy` for its HTTP server.
    """

    def __init__(
        self,
        server: ServerSpec,
        access: Access,
        port: SharedPort,
        table: StatusTable,
        scrape: Callable[[], bytes],
        tls: TlsFiles | None,
    ) -> None:
        self.why_not_ready, self.scrape = table.why_not_ready, scrape
        self._table = table
        self._tls = tls
        self._closed_at: float | None = None
        dispatcher = Dispatcher(server, access, self)
        self.refused = dispatcher.refused  # only the server's thread writes it
        engine = WaitressEngine(server.shared, dispatcher, None, port.number())
        # A TLS connection cannot be passed to a worker, so it is not kept.
        closes = (lambda: True) if tls else table.is_stopping
        context = load_context(tls) if tls else None
        self._server = HttpServer(engine, dispatcher, port, self, closes, context)
        self.wake = self._server.wake
        run = partial(self._server.run, tick=lambda now: None, is_done=self._is_done)
        self._thread = threading.Thread(target=run, name="cortex-fallback", daemon=True)
        self._thread.start()

    def reload_certificate(self) -> None:
        """Read the certificate again. If it is unusable, a new worker will say why."""
        with suppress(StartError):
            self._server.tls = load_context(self._tls) if self._tls else None

    def close(self) -> None:
        """Close the port. Clients that have already connected get an answer, not a reset."""
        self._server.loop.call_soon_threadsafe(self._close_port)
        self._thread.join()

    def is_accepting(self) -> bool:
        return not self._table.accepting()

    def accept_delay(self) -> float:
        return 0.0

    def set_connections(self, count: int, has_accepted: bool) -> None:
        """Do nothing, as no other process accepts while this one does."""

    def _close_port(self) -> None:
        self._server.close_port()
        self._closed_at = monotonic()
        self.wake()

    def _is_done(self) -> bool:
        if self._closed_at is None:
            return False
        is_late = monotonic() > self._closed_at + _CLOSE_PORT_SECONDS
        return is_late or not self._server.has_waiting_clients()
