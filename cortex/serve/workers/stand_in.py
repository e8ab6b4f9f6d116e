"""The supervisor's own answers, while no worker takes requests: probes, metrics and 503."""

import threading
from collections.abc import Callable

from cortex.lib.admission import Admission
from cortex.lib.crew import Crew
from cortex.lib.errors import Unavailable
from cortex.lib.metrics.outcome import Outcome
from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.access import Access
from cortex.serve.door import Door
from cortex.serve.engine.contract import Parts
from cortex.serve.engine.waitress.engine import waitress_engine
from cortex.serve.head import Head
from cortex.serve.port import Port
from cortex.serve.workers.board import Board

_LAST_TURNS = 5000


class StandIn:
    """It is its door's `Host` and its loop's `Turns`."""

    def __init__(
        self, spec: ApiSpec, access: Access, port: Port, board: Board, metrics: Callable[[], bytes]
    ) -> None:
        self.unready, self.metrics = board.unready, metrics
        self.refused = 0  # predictions; written by its thread alone
        self._board = board
        self._port = port
        self._is_closing = False
        door = Door(spec, access, self, warns=False)
        admission, crew = Admission(0, spec.limits), Crew(0, 0)
        parts = Parts(None, spec, door, admission, crew, port, self, board.is_stopping)
        self._loop = waitress_engine(parts)
        self.wake = self._loop.wake
        self._thread = threading.Thread(target=self._run, name="cortex-stand-in", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        self.wake()
        self._thread.join()

    def models_unready(self) -> str | None:
        return None

    def admit(self, head: Head) -> None:
        raise Unavailable(f"{self.unready() or 'the server is starting'}; try again")

    def record(self, outcome: Outcome) -> None:
        self.refused += outcome.status == 503

    def is_off(self) -> bool:
        return bool(self._board.taking())

    def wait(self) -> float:
        return 0.0

    def count(self, connections: int, took_one: bool) -> None:
        """It takes turns with nobody."""

    def _run(self) -> None:
        self._loop.run(lambda now: None, lambda: self._is_closing)
        for _ in range(_LAST_TURNS):  # whoever has connected gets an answer, and not a reset
            if not self._loop.turn(0):
                break
        self._port.listener.close()
