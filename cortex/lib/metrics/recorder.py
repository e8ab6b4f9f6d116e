"""Takes the outcome of each request, and reports it to statsd and Prometheus on another thread."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain

from cortex.lib.drift.report import DriftReport
from cortex.lib.log import RateLimit, logger
from cortex.lib.metrics.client import MetricsClient, registered_families
from cortex.lib.metrics.prometheus import (
    CLASS_METRIC,
    STAGES,
    Family,
    Histogram,
    Outcome,
    Series,
    Snapshot,
    bucket_bounds,
    counter,
)
from cortex.lib.metrics.statsd import StatsdWriter
from cortex.lib.metrics.tracker import ClassRegistry, Tracker, Untrackable

FLUSH_SECONDS = 0.02
# After a flush of under _FEW_REQUESTS, the next waits longer: waking costs more than sending.
_FEW_REQUESTS, _QUIET_FLUSH_SECONDS = 32, 0.1
MAX_BACKLOG = 20_000
WARNING_SECONDS = 60.0
_SECONDS_BUCKETS = bucket_bounds(-4, 2)


class Recorder:
    """Records the requests of one process. A request's thread only appends to a list.

    No label takes its value from a request, but for a predicted class, and those are capped.
    """

    def __init__(
        self,
        statsd: StatsdWriter,
        metrics_client: MetricsClient,
        tracker: Tracker | None,
        registry: ClassRegistry | None,
    ) -> None:
        self.metrics_client = metrics_client
        self._tracker = tracker
        self._registry = registry
        # Request threads append and the sender pops; a deque needs no lock for that.
        self._backlog: deque[Outcome] = deque(maxlen=MAX_BACKLOG)
        self._batches: deque[int] = deque(maxlen=MAX_BACKLOG)
        self._pending = threading.Event()
        self._closing = threading.Event()
        self._warnings = RateLimit(1, WARNING_SECONDS)

        self._lock = threading.Lock()  # guards the writer and the totals below
        self._statsd = statsd
        # Common statuses start at zero, or Prometheus would not see their first count as a rise.
        self._statuses = Counter(dict.fromkeys((200, 400, 500, 503, 504), 0))
        self._latency = Histogram(_SECONDS_BUCKETS)
        self._stages = [Histogram(_SECONDS_BUCKETS) for _ in STAGES]
        self._batch_sizes = Histogram([2.0**power for power in range(11)])
        self._classes: Counter[str] = Counter()
        self._value_count, self._value_sum = 0, 0.0

        self._sender = threading.Thread(
            target=self._flush_until_closed, name="cortex-metrics", daemon=True
        )
        self._sender.start()

    def track(self, prediction: object) -> Sequence[str] | Sequence[float]:
        """Return the classes or values to put in a prediction's Outcome. Never raises."""
        if self._tracker is None:
            return ()
        try:
            return self._tracker.read(prediction)
        except Exception as error:
            self._warn(f"not tracked: {error if isinstance(error, Untrackable) else ascii(error)}")
            return ()

    def record(self, outcome: Outcome) -> None:
        """Record a request that has ended. Never raises, and never waits."""
        self._backlog.append(outcome)
        if not self._pending.is_set():
            self._pending.set()

    def record_batch(self, requests: int) -> None:
        """Record the size of a batch."""
        self._batches.append(requests)

    def record_drift(self, reports: Sequence[DriftReport]) -> None:
        """Send each column's drift to statsd."""
        with self._lock:
            for report in reports:
                for name, kind, each in report.scored():
                    tags = f"Model:{report.model}", f"Feature:{name}", f"Kind:{kind}"
                    self._statsd.gauge("DriftScore", each.score or 0.0, *tags)
                    self._statsd.gauge("DriftDetected", each.drifted, *tags)
            self._statsd.flush()

    def snapshot(self) -> Snapshot:
        """Return the API's and its predictor's metrics, with all that has been recorded."""
        self._flush()
        with self._lock:
            of_server = self._totals()
        return self.metrics_client.snapshot() | of_server

    def registry_snapshot(self) -> Snapshot:
        """Return what user code keeps in prometheus_client, whose registry is the process's."""
        try:
            return registered_families()
        except Exception as error:
            self._warn(f"a prometheus_client collector failed: {error!a}")
            return {}

    def close(self, timeout: float = 5.0) -> None:
        """Send what is left, and end the thread."""
        self._closing.set()
        self._pending.set()
        self._sender.join(timeout)
        if self._registry:
            self._registry.close(timeout)

    def _flush_until_closed(self) -> None:
        closing, pause = False, FLUSH_SECONDS
        while not closing:
            self._pending.wait()
            self._closing.wait(pause)
            self._pending.clear()
            closing = self._closing.is_set()
            pause = _QUIET_FLUSH_SECONDS if len(self._backlog) < _FEW_REQUESTS else FLUSH_SECONDS
            self._flush()

    def _flush(self) -> None:
        try:
            with self._lock:
                if len(self._backlog) == MAX_BACKLOG:
                    self._warn("metrics come faster than they can be sent; the oldest are dropped")
                outcomes = [self._backlog.popleft() for _ in range(len(self._backlog))]
                self._count_requests(outcomes)
                self._count_predictions(outcomes)
                while self._batches:
                    self._batch_sizes.observe(self._batches.popleft())
                self._statsd.flush()
        except Exception as error:
            self._warn(f"metrics were not sent: {error!a}")

    def _count_requests(self, outcomes: list[Outcome]) -> None:
        statuses = Counter([each.status for each in outcomes])
        self._statuses.update(statuses)
        self._statsd.requests(statuses, [each.seconds for each in outcomes])
        # Instant refusals would make an overload look fast.
        self._latency.observe_all([each.seconds for each in outcomes if each.was_admitted])
        columns = zip(*[each.stages for each in outcomes if each.stages], strict=True)
        for stage, seconds in zip(self._stages, columns, strict=False):
            stage.observe_all(seconds)

    def _count_predictions(self, outcomes: list[Outcome]) -> None:
        tracked = [tuple(each.tracked) for each in outcomes if each.tracked]
        if self._registry:
            for values, requests in Counter(tracked).items():
                for name, rows in Counter(map(self._registry.admit, values)).items():
                    self._classes[name] += rows * requests
                    self._statsd.predicted_class(name, rows, requests)
        elif self._tracker and not self._tracker.is_classifier:
            for value in chain.from_iterable(tracked):
                self._value_count += 1
                self._value_sum += value
                self._statsd.predicted_value(value)

    def _totals(self) -> Snapshot:
        codes = {str(status): count for status, count in self._statuses.items()}
        stages = Family("histogram", "Time in each stage of an answer. predict includes model.")
        for name, stage in zip(STAGES, self._stages, strict=True):
            stages.samples |= stage.samples((("stage", name),))
        latency, sizes = self._latency.samples(), self._batch_sizes.samples()
        totals = {
            "cortex_requests": counter("Prediction requests, by status.", "code", codes),
            "cortex_request_duration_seconds": Family(
                "histogram", "From an admitted request's headers to its reply.", latency
            ),
            "cortex_stage_duration_seconds": stages,
            "cortex_batch_size": Family("histogram", "Requests in each batch.", sizes),
            CLASS_METRIC: counter("Rows predicted as each class.", "class", self._classes),
        }
        if self._value_count:
            sums: dict[Series, float] = {("_count", ()): self._value_count}
            sums["_sum", ()] = self._value_sum
            totals["cortex_predicted_value"] = Family("summary", "Tracked values.", sums)
        return totals

    def _warn(self, message: str) -> None:
        if self._warnings.allows():
            logger.warning("%s", message)
