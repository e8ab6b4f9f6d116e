"""Holds Prometheus metrics as plain values, which pass between processes and are added up there.

The supervisor imports this module, so it must not import NumPy.
"""

import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from cortex.lib.drift.report import DriftReport
from cortex.lib.drift.windows import DriftWindows, NewRows

SERVER_PREFIX = "cortex_"  # the prefix of the server's own metrics
CLASS_METRIC = "cortex_predictions"
OTHER_CLASS = "_other"  # the class that counts the predictions beyond tracker.max_classes
# The most series of the predictor's metrics, in one worker and in all. A bucket is a series.
MAX_USER_SERIES = 10_000

Labels = tuple[tuple[str, str], ...]
Series = tuple[str, Labels]  # what follows the family's name, such as "_sum", and the labels

STAGES = ("decode", "queue", "predict", "model", "encode")

_ADDITIVE = ("counter", "histogram", "summary")
_DRIFT_GAUGES = {
    "cortex_drift_score": "The Jensen-Shannon distance of a column from the reference.",
    "cortex_drift_detected": "1 while a column has drifted.",
    "cortex_drift_missing_share": "The share of recent rows that lack a column's value.",
    "cortex_drift_unseen_share": "The share of its values that are categories the reference lacks.",
    "cortex_drift_rows": "The recent rows that are compared with the reference.",
}


class Outcome(Struct, frozen=True):
    """Says how one request ended."""

    status: int
    seconds: float
    tracked: Sequence[Any] = ()
    stages: Sequence[float] = ()  # seconds for each of STAGES, if it reached the predictor
    was_admitted: bool = True


class Family(Struct):
    """One metric, with a value for each of its series."""

    kind: str
    help: str
    samples: dict[Series, float] = {}


class DriftRows(Family):
    """Carries a process's newest rows in a snapshot. They become metrics once they are merged."""

    updates: list[NewRows] = []


Snapshot = dict[str, Family]


def gauge(help: str, value: float) -> Family:
    """Return a gauge that has one value and no labels."""
    return Family("gauge", help, {("", ()): value})


def counter(help: str, label: str, counts: dict[str, int]) -> Family:
    """Return a counter that has a series for each value of one label."""
    return Family("counter", help, {("_total", ((label, key),)): n for key, n in counts.items()})


class Histogram:
    """Counts values in buckets. It is for one thread at a time."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        """Count one value."""
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def observe_all(self, values: Sequence[float]) -> None:
        """Count many values, with one search for each bucket and not for each value."""
        ordered, below = sorted(values), 0
        while below < len(ordered):
            bucket = bisect_left(self._bounds, ordered[below])
            bound = self._bounds[bucket] if bucket < len(self._bounds) else math.inf
            self._counts[bucket] += (above := bisect_right(ordered, bound, below + 1)) - below
            below = above
        self._sum += sum(ordered)

    def samples(self, labels: Labels = ()) -> dict[Series, float]:
        """Return the cumulative buckets, the count and the sum, each with `labels`."""
        samples: dict[Series, float] = {}
        total = 0
        for bound, count in zip([*map(str, self._bounds), "+Inf"], self._counts, strict=True):
            total += count
            samples["_bucket", (*labels, ("le", bound))] = total
        return samples | {("_count", labels): total, ("_sum", labels): self._sum}


def bucket_bounds(low: int, high: int) -> list[float]:
    """Return bucket bounds: 1, 2.5 and 5 times each power of ten from 10**low, up to 10**high."""
    return [float(f"{x}e{power}") for power in range(low, high + 1) for x in (1, 2.5, 5)][:-2]


class MetricsAggregator:
    """Adds up one API's metrics from all of a server's processes. Any thread may call it.

    A counter never falls, because the last counts of a process are kept when it ends.
    """

    def __init__(self, api: str, max_classes: int) -> None:
        self.drift = DriftWindows()
        self._api = api
        self._max_classes = max_classes
        self._lock = threading.Lock()  # guards the four below
        self._live: dict[int, Snapshot] = {}
        self._ended: Snapshot = {}
        self._classes: set[Series] = set()
        self._user_series: set[tuple[str, Series]] = set()

    def update(self, process: int, worker: int, snapshot: Snapshot) -> None:
        """Replace the metrics of a process. `worker` becomes a label of its predictor's gauges."""
        for family in snapshot.values():
            if isinstance(family, DriftRows):
                self.drift.add(family.updates)
        with self._lock:
            self._live[process] = {
                name: self._within_limits(name, family, worker) for name, family in snapshot.items()
            }

    def end(self, process: int) -> None:
        """Keep the counters and histograms of a process that has ended, and drop its gauges."""
        with self._lock:
            last = self._live.pop(process, {})
            kept = {name: family for name, family in last.items() if family.kind in _ADDITIVE}
            self._ended = _add_up([self._ended, kept])

    def text(self, local: Snapshot) -> bytes:
        """Return the totals, with the calling process's `local` metrics, in Prometheus's format."""
        return _text({self._api: self.total(local)})

    def total(self, local: Snapshot) -> Snapshot:
        """Return the totals, with the calling process's `local` metrics."""
        drift = _drift_gauges(self.drift.reports())
        with self._lock:
            return _add_up([local, drift, *self._live.values(), self._ended])

    def _within_limits(self, name: str, family: Family, worker: int) -> Family:
        """Apply the limits on series to all workers together, as each may have other labels."""
        if name.startswith(SERVER_PREFIX) and name != CLASS_METRIC:
            return family
        samples: dict[Series, float] = {}
        for series, value in family.samples.items():
            suffix, labels = series
            if name == CLASS_METRIC:
                if not _admit(self._classes, series, self._max_classes):
                    labels = (("class", OTHER_CLASS),)
            elif not _admit(self._user_series, (name, series), MAX_USER_SERIES):
                continue
            elif family.kind not in _ADDITIVE:
                labels = (*labels, ("worker", str(worker)))
            samples[suffix, labels] = samples.get((suffix, labels), 0) + value
        return Family(family.kind, family.help, samples)


class ServerMetrics:
    """Adds up the metrics of a server's APIs. Those under the name "" belong to no one API."""

    def __init__(self, max_classes: Mapping[str, int]) -> None:
        self._by_api = {api: MetricsAggregator(api, most) for api, most in max_classes.items()}
        self._most_classes = max(max_classes.values())

    def of(self, api: str) -> MetricsAggregator:
        """Return an API's aggregator. A reload may bring an API that the start did not have."""
        if api not in self._by_api:
            self._by_api.setdefault(api, MetricsAggregator(api, self._most_classes))
        return self._by_api[api]

    def update(self, process: int, worker: int, snapshots: Mapping[str, Snapshot]) -> None:
        """Replace the metrics of a process, which are by API."""
        for api, snapshot in snapshots.items():
            self.of(api).update(process, worker, snapshot)

    def end(self, process: int) -> None:
        """Keep the counters and histograms of a process that has ended, and drop its gauges."""
        for aggregator in self._by_api.copy().values():
            aggregator.end(process)

    def text(self, local: Callable[[str], Snapshot]) -> bytes:
        """Return all totals in Prometheus's format. `local` gives this process's part of each."""
        aggregators = self._by_api.copy().items()
        return _text({api: each.total(local(api) if api else {}) for api, each in aggregators})


def _drift_gauges(reports: Sequence[DriftReport]) -> Snapshot:
    """Return the gauges of drift. Their labels come from the reference, and none from a caller."""
    gauges = {name: Family("gauge", text) for name, text in _DRIFT_GAUGES.items()}
    for report in reports:
        gauges["cortex_drift_rows"].samples["", (("model", report.model),)] = report.rows
        for name, kind, each in report.scored():
            series = "", (("model", report.model), ("feature", name), ("kind", kind))
            gauges["cortex_drift_score"].samples[series] = each.score or 0.0
            gauges["cortex_drift_detected"].samples[series] = each.drifted
            gauges["cortex_drift_missing_share"].samples[series] = each.missing.recent
            gauges["cortex_drift_unseen_share"].samples[series] = each.unseen
    return gauges


def _admit(known: set[Any], key: Any, limit: int) -> bool:
    """Return whether a key is known, after adding it if there is room."""
    if len(known) < limit:
        known.add(key)
    return key in known


def _add_up(snapshots: Iterable[Snapshot]) -> Snapshot:
    """Return the sum of snapshots. For a predictor's gauge, the last value is taken instead."""
    total: Snapshot = {}
    for snapshot in snapshots:
        for name, family in snapshot.items():
            sums = total.setdefault(name, Family(family.kind, family.help))
            if sums.kind != family.kind:  # reloaded code has given the name another kind
                continue
            adds = family.kind in _ADDITIVE or name.startswith(SERVER_PREFIX)
            for series, value in family.samples.items():
                sums.samples[series] = value + (sums.samples.get(series, 0) if adds else 0)
    return total


def _text(totals: Mapping[str, Snapshot]) -> bytes:
    """Return Prometheus's text. A predictor's metrics name their API only if there are several."""
    from prometheus_client import generate_latest  # lazy: it is needed only by a scrape

    def labelled(api: str, name: str, family: Family) -> Family:
        if not api or not (name.startswith(SERVER_PREFIX) or len(totals.keys() - {""}) > 1):
            return family
        samples = {
            (suffix, tuple(dict([("api", api), *labels]).items())): value
            for (suffix, labels), value in family.samples.items()
        }
        return Family(family.kind, family.help, samples)

    parts = (
        {name: labelled(api, name, family) for name, family in snapshot.items()}
        for api, snapshot in totals.items()
    )
    return generate_latest(_Collector(_add_up(parts)))


class _Collector(Struct):
    """Presents a snapshot to prometheus_client, which writes it as text."""

    snapshot: Snapshot

    def collect(self) -> Iterator[Any]:
        """Yield each metric that has samples, and whose name no other has taken."""
        from prometheus_client import Metric  # lazy: it is needed only by a scrape

        taken: set[str] = set()
        for name, family in sorted(self.snapshot.items()):
            names = {name, *(name + suffix for suffix, _ in family.samples)}
            if family.samples and taken.isdisjoint(names):  # a gauge may be called x_count
                taken |= names
                metric = Metric(name, family.help, family.kind)
                for (suffix, labels), value in family.samples.items():
                    metric.add_sample(name + suffix, dict(labels), value)
                yield metric
