"""Takes each request's outcome, and does all the slow part on a thread of its own."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

from msgspec import Struct

from cortex.lib.log import logger
from cortex.lib.metrics.classes import ClassRegistry
from cortex.lib.metrics.statsd import MetricsClient, Statsd
from cortex.lib.metrics.tracker import Untrackable, tracked_values
from cortex.lib.spec.api_spec import ApiSpec

FLUSH_SECONDS = 0.02
MAX_BACKLOG = 20_000
WARNING_SECONDS = 60.0


class Outcome(Struct, frozen=True):
    status: int
    seconds: float
    tracked: Sequence[Any] = ()


class Recorder:
    def __init__(
        self,
        spec: ApiSpec,
        statsd: Statsd,
        classes: ClassRegistry | None,
        metrics_client: MetricsClient,
    ) -> None:
        self.metrics_client = metrics_client
        self._tracker = spec.tracker
        self._rows = spec.dialect.tracks_rows
        self._statsd = statsd
        self._classes = classes
        # Request threads append and the sender pops; a deque needs no lock for that.
        self._backlog: deque[Outcome] = deque(maxlen=MAX_BACKLOG)
        self._pending = threading.Event()
        self._closing = threading.Event()
        self._quiet_until = 0.0
        self._sender = threading.Thread(target=self._run, name="cortex-metrics", daemon=True)
        self._sender.start()

    def track(self, prediction: object) -> Sequence[str] | Sequence[float]:
        """The classes or values to report for it. Never raises."""
        if self._tracker is None:
            return ()
        try:
            return tracked_values(prediction, self._tracker, rows=self._rows)
        except Exception as error:
            self._warn(f"not tracked: {error if isinstance(error, Untrackable) else ascii(error)}")
            return ()

    def record(self, outcome: Outcome) -> None:
        """Never raises, and never waits."""
        self._backlog.append(outcome)
        if not self._pending.is_set():
            self._pending.set()

    def close(self, timeout: float = 5.0) -> None:
        """Send what is left."""
        self._closing.set()
        self._pending.set()
        self._sender.join(timeout)
        if self._classes:
            self._classes.close(timeout)

    def _run(self) -> None:
        closing = False
        while not closing:
            self._pending.wait()
            self._closing.wait(FLUSH_SECONDS)
            self._pending.clear()
            closing = self._closing.is_set()
            try:
                self._send()
            except Exception as error:
                self._warn(f"metrics were not sent: {error!a}")

    def _send(self) -> None:
        if len(self._backlog) == MAX_BACKLOG:
            self._warn("metrics come faster than they can be sent; the oldest are dropped")
        for _ in range(len(self._backlog)):
            outcome = self._backlog.popleft()
            values = outcome.tracked
            self._statsd.request(outcome.status, outcome.seconds)
            if values and self._classes:
                for name, count in Counter(map(self._classes.admit, values)).items():
                    self._statsd.predicted_class(name, count)
            else:
                for value in values:
                    self._statsd.predicted_value(value)
        self._statsd.flush()

    def _warn(self, message: str) -> None:
        if (now := monotonic()) >= self._quiet_until:
            self._quiet_until = now + WARNING_SECONDS
            logger.warning("%s", message)
