"""Adds up the metrics of all workers, those that have ended too, and writes them for Prometheus."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from cortex.lib.metrics.classes import OTHER
from cortex.lib.metrics.prometheus import MAX_OWN_SERIES, OURS, Family, Labels, Series, Snapshot
from cortex.lib.metrics.tally import CLASSES

_ADDITIVE = ("counter", "histogram", "summary")


class MetricsAggregator:
    """A counter never falls, as whatever a scrape has shown is kept when its worker ends."""

    def __init__(self, api: str, max_classes: int) -> None:
        self._api = api
        self._max_classes = max_classes
        self._lock = threading.Lock()  # guards the four below
        self._live: dict[int, Snapshot] = {}
        self._ended: Snapshot = {}
        self._classes: set[Series] = set()
        self._own: set[tuple[str, Series]] = set()

    def update(self, process: int, worker: int, snapshot: Snapshot) -> None:
        with self._lock:
            self._live[process] = {
                name: self._bounded(name, family, worker) for name, family in snapshot.items()
            }

    def end(self, process: int) -> None:
        with self._lock:
            last = self._live.pop(process, {})
            kept = {name: family for name, family in last.items() if family.kind in _ADDITIVE}
            self._ended = _total([self._ended, kept])

    def text(self, supervisors: Snapshot) -> bytes:
        from prometheus_client import generate_latest  # not until there is a scrape

        with self._lock:
            total = _total([supervisors, *self._live.values(), self._ended])
        return generate_latest(_Collector(self._api, total))

    def _bounded(self, name: str, family: Family, worker: int) -> Family:
        """Each worker keeps to the caps, but with values of its own."""
        if name.startswith(OURS) and name != CLASSES:
            return family
        samples: dict[Series, float] = {}
        for series, value in family.samples.items():
            suffix, labels = series
            if name == CLASSES:
                if not _fits(self._classes, series, self._max_classes):
                    labels = (("class", OTHER),)
            elif not _fits(self._own, (name, series), MAX_OWN_SERIES):
                continue
            elif family.kind not in _ADDITIVE:
                labels = (*labels, ("worker", str(worker)))
            samples[suffix, labels] = samples.get((suffix, labels), 0) + value
        return Family(family.kind, family.help, samples)


def _fits(known: set[Any], key: Any, limit: int) -> bool:
    if len(known) < limit:
        known.add(key)
    return key in known


def _total(snapshots: Iterable[Snapshot]) -> Snapshot:
    total: Snapshot = {}
    for snapshot in snapshots:
        for name, family in snapshot.items():
            sums = total.setdefault(name, Family(family.kind, family.help))
            if sums.kind != family.kind:  # new code uses the name in another way
                continue
            adds = family.kind in _ADDITIVE or name.startswith(OURS)
            for series, value in family.samples.items():
                sums.samples[series] = value + (sums.samples.get(series, 0) if adds else 0)
    return total


class _Collector(Struct):
    api: str
    snapshot: Snapshot

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        taken: set[str] = set()
        for name, family in sorted(self.snapshot.items()):
            names = {name, *(name + suffix for suffix, _ in family.samples)}
            if family.samples and taken.isdisjoint(names):  # a gauge may be called x_count
                taken |= names
                api: Labels = (("api", self.api),) if name.startswith(OURS) else ()
                metric = Metric(name, family.help, family.kind)
                for (suffix, labels), value in family.samples.items():
                    metric.add_sample(name + suffix, dict(api + labels), value)
                yield metric
