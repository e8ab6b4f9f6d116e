"""The supervisor's own answers, while no worker takes requests: probes, metrics and 503."""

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

_LAST_SECONDS = 1.0


class FallbackServer:
    """It is its dispatcher's `Host` and its server's `Turns`."""

    def __init__(
        self,
        spec: ApiSpec,
        access: Access,
        port: SharedPort,
        board: StatusTable,
        metrics: Callable[[], bytes],
    ) -> None:
        self.unready, self.metrics = board.unready, metrics
        self.refused = 0  # predictions; written by its thread alone
        self._board = board
        self._closing_at = math.inf
        dispatcher = Dispatcher(spec, access, self)
        engine = WaitressEngine(spec, dispatcher, None, port.number())
        self._server = HttpServer(engine, dispatcher, port, self, board.is_stopping)
        self.wake = self._server.wake
        self._thread = threading.Thread(target=self._run, name="cortex-stand-in", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.loop.call_soon_threadsafe(self._close_port)
        self._thread.join()

    def record(self, outcome: Outcome) -> None:
        self.refused += outcome.status == 503

    def is_off(self) -> bool:
        return bool(self._board.taking())

    def wait(self) -> float:
        return 0.0

    def count(self, connections: int, took_one: bool) -> None:
        """It takes turns with nobody."""

    def _run(self) -> None:
        self._server.run(lambda now: None, self._is_done)

    def _close_port(self) -> None:
        self._server.close_port()
        self._closing_at = monotonic()
        self.wake()

    def _is_done(self) -> bool:
        """Tell whether to stop. Whoever has connected by then gets an answer, and not a reset."""
        waited = monotonic() - self._closing_at
        return waited > _LAST_SECONDS or (waited >= 0 and not self._server.has_waiting_callers())
