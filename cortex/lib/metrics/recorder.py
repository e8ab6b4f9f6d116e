"""Takes each request's outcome, and does all the slow part on a thread of its own."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from cortex.config.spec import ApiSpec
from cortex.lib.log import RateLimit, logger
from cortex.lib.metrics.classes import ClassRegistry
from cortex.lib.metrics.client import MetricsClient, registered_families
from cortex.lib.metrics.prometheus import Outcome, Snapshot
from cortex.lib.metrics.statsd import Statsd
from cortex.lib.metrics.tally import Tally
from cortex.lib.metrics.tracker import Untrackable, tracked_values
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores

FLUSH_SECONDS = 0.02
# After a flush of so few, the next waits longer: waking for it costs more than its lines do.
_FEW, _QUIET_FLUSH_SECONDS = 32, 0.1
MAX_BACKLOG = 20_000
WARNING_SECONDS = 60.0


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
        self._rows = spec.metrics.tracks_rows
        self._statsd = statsd
        self._classes = classes
        # Request threads append and the sender pops; a deque needs no lock for that.
        self._backlog: deque[Outcome] = deque(maxlen=MAX_BACKLOG)
        self._batches: deque[int] = deque(maxlen=MAX_BACKLOG)
        self._pending = threading.Event()
        self._closing = threading.Event()
        self._warnings = RateLimit(1, WARNING_SECONDS)
        self._sending = threading.Lock()  # guards _tally and _statsd
        self._tally = Tally()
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

    def record_batch(self, requests: int) -> None:
        self._batches.append(requests)

    def snapshot(self) -> Snapshot:
        """For Prometheus. It holds all that has been recorded."""
        self._flush()
        with self._sending:
            ours = self._tally.snapshot()
        theirs = self.metrics_client.snapshot()
        try:
            theirs |= registered_families()
        except Exception as error:
            self._warn(f"a prometheus_client collector failed: {error!a}")
        return theirs | ours

    def close(self, timeout: float = 5.0) -> None:
        """Send what is left."""
        self._closing.set()
        self._pending.set()
        self._sender.join(timeout)
        if self._classes:
            self._classes.close(timeout)

    def _run(self) -> None:
        closing, pause = False, FLUSH_SECONDS
        while not closing:
            self._pending.wait()
            self._closing.wait(pause)
            self._pending.clear()
            closing = self._closing.is_set()
            pause = _QUIET_FLUSH_SECONDS if len(self._backlog) < _FEW else FLUSH_SECONDS
            self._flush()

    def _flush(self) -> None:
        try:
            with self._sending:
                self._send()
        except Exception as error:
            self._warn(f"metrics were not sent: {error!a}")

    def _send(self) -> None:
        if len(self._backlog) == MAX_BACKLOG:
            self._warn("metrics come faster than they can be sent; the oldest are dropped")
        outcomes = [self._backlog.popleft() for _ in range(len(self._backlog))]
        statuses = Counter([each.status for each in outcomes])
        self._tally.requests(statuses, outcomes)
        self._statsd.requests(statuses, [each.seconds for each in outcomes])
        tracked = [tuple(each.tracked) for each in outcomes if each.tracked]
        if self._classes:
            for values, requests in Counter(tracked).items():
                for name, rows in Counter(map(self._classes.admit, values)).items():
                    self._tally.predicted_class(name, rows * requests)
                    self._statsd.predicted_class(name, rows, requests)
        else:
            for value in chain.from_iterable(tracked):
                self._tally.predicted_value(value)
                self._statsd.predicted_value(value)
        while self._batches:
            self._tally.batch(self._batches.popleft())
        self._statsd.flush()

    def _warn(self, message: str) -> None:
        if self._warnings.allows():
            logger.warning("%s", message)


# Puts the metrics together for one API.


def start_recorder(
    spec: ApiSpec, address: tuple[str, int], stores: Stores, state_dir: Path
) -> Recorder:
    logger.info("metrics go to statsd at %s:%d", *address)
    classes = None
    if spec.tracker and spec.tracker.model_type == "classification":
        inside = spec.metrics.classes_folder.format(id=spec.id)
        folder = urls.join(spec.state_root(state_dir), inside)
        classes = ClassRegistry(stores.of(folder), folder, spec.tracker.max_classes)
    return Recorder(spec, Statsd(*address, spec.statsd), classes, MetricsClient(*address))
