"""Answers on the HTTP port from the supervisor, while no worker accepts connections."""

import math
import threading
from collections.abc import Callable
from time import monotonic

from cortex.config.spec import ApiSpec
from cortex.lib.metrics.prometheus import Outcome
from cortex.serve.access import Access
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.server import HttpServer
from cortex.serve.engines.waitress import WaitressEngine
from cortex.serve.ports import SharedPort
from cortex.serve.workers.status import StatusTable

_CLOSE_SECONDS = 1.0


class FallbackServer:
    """Answers probes and scrapes on a thread of its own, and all other requests with 503.

    It is its dispatcher's `Host`, and its HTTP server's `AcceptPolicy`.
    """

    def __init__(
        self,
        spec: ApiSpec,
        access: Access,
        port: SharedPort,
        table: StatusTable,
        scrape: Callable[[], bytes],
    ) -> None:
        self.why_not_ready, self.scrape = table.why_not_ready, scrape
        self.refused = 0  # predictions; only the server's thread writes it
        self._table = table
        self._closed_at = math.inf
        dispatcher = Dispatcher(spec, access, self)
        engine = WaitressEngine(spec, dispatcher, None, port.number())
        self._server = HttpServer(engine, dispatcher, port, self, table.is_stopping)
        self.wake = self._server.wake
        arguments = (lambda now: None, self._is_done)
        self._thread = threading.Thread(
            target=self._server.run, args=arguments, name="cortex-fallback", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Close the port. Clients that have already connected get an answer, not a reset."""
        self._server.loop.call_soon_threadsafe(self._close_port)
        self._thread.join()

    def record(self, outcome: Outcome) -> None:
        self.refused += outcome.status == 503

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
        waited = monotonic() - self._closed_at
        return waited > _CLOSE_SECONDS or (waited >= 0 and not self._server.has_waiting_clients())
