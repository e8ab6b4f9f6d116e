"""Collects the metrics that a predictor reports, for statsd and for Prometheus."""

import math
import re
import sys
import threading
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import (
    MAX_USER_SERIES,
    SERVER_PREFIX,
    Family,
    Histogram,
    Labels,
    Snapshot,
    bucket_bounds,
)
from cortex.lib.metrics.statsd import Address, connect
from cortex.lib.wording import quote

MAX_NAME = 200  # the length of a metric's name or a tag, as in DogStatsD
MAX_TAGS = 32

_BUCKETS = bucket_bounds(-3, 4)
_RESERVED_LABELS = {"le", "quantile"}
# What prometheus_client reports of itself, which would describe one worker only.
_BUILT_IN = re.compile(r"python_(gc_.*|info)|process_(.*_(bytes|seconds|fds))")


class MetricsClient:
    """The `metrics_client` that a predictor is given. Each call sends one datagram."""

    def __init__(self, address: Address | None) -> None:
        self._address = address  # None: the metrics go only to Prometheus
        self._lock = threading.Lock()  # guards the three below
        self._kinds: dict[str, str] = {}
        self._series: dict[tuple[str, Labels], Any] = {}
        self._series_left = MAX_USER_SERIES

    def increment(self, metric: str, value: Any = 1, tags: Mapping[Any, Any] | None = None) -> None:
        """Add to a counter."""
        self._send("increment", metric, value, tags or {})

    def gauge(self, metric: str, value: Any, tags: Mapping[Any, Any] | None = None) -> None:
        """Set a gauge."""
        self._send("gauge", metric, value, tags or {})

    def histogram(self, metric: str, value: Any, tags: Mapping[Any, Any] | None = None) -> None:
        """Count a value in a histogram."""
        self._send("histogram", metric, value, tags or {})

    def snapshot(self) -> Snapshot:
        """Return all that has been reported, for Prometheus."""
        with self._lock:
            help = "Reported by the predictor."
            families = {name: Family(kind, help) for name, kind in self._kinds.items()}
            for (name, labels), value in self._series.items():
                family = families[name]
                if family.kind == "histogram":
                    family.samples |= value.samples(labels)
                else:
                    family.samples["_total" if family.kind == "counter" else "", labels] = value
        return families

    @cached_property
    def _client(self) -> Any:
        return connect(*self._address) if self._address else None

    def _send(self, kind: str, metric: str, value: Any, tags: Mapping[Any, Any]) -> None:
        if not metric or metric.startswith((SERVER_PREFIX, "istio_")):
            raise ValueError(f"{quote(metric)}: a metric's name cannot start cortex_ or istio_")
        if len(tags) > MAX_TAGS:
            raise ValueError(f"the metric {quote(metric)} has more than {MAX_TAGS} tags")
        if not math.isfinite(number := float(value)):
            return
        if self._client:
            getattr(self._client, kind)(
                re.sub(r"[^\w.-]", "_", metric[:MAX_NAME]),
                int(number) if number.is_integer() and abs(number) < 2**53 else number,
                tags=[f"{key}:{item}"[:MAX_NAME] for key, item in tags.items()],
            )
        name = _prometheus_name(metric[:MAX_NAME])
        if kind != "increment":
            self._record(kind, name, _labels_from_tags(tags), number)
        elif number >= 0:  # Prometheus would read a decrease as a restart
            self._record("counter", name.removesuffix("_total"), _labels_from_tags(tags), number)

    def _record(self, kind: str, name: str, labels: Labels, value: float) -> None:
        """Record a value for Prometheus, unless its name has another kind or no series is left."""
        key = name, labels
        with self._lock:
            if self._kinds.get(name, kind) != kind:
                return
            if key not in self._series:
                if self._series_left <= 0:
                    return
                self._kinds[name] = kind
                self._series[key] = Histogram(_BUCKETS) if kind == "histogram" else 0.0
                # A histogram also has the series +Inf, _count and _sum.
                self._series_left -= len(_BUCKETS) + 3 if kind == "histogram" else 1
                if self._series_left <= 0:
                    logger.warning(
                        "the predictor's metrics have %d series, so /metrics takes no new ones; "
                        "does a tag of %s come from the request?",
                        MAX_USER_SERIES,
                        name,
                    )
            if kind == "histogram":
                self._series[key].observe(value)
            else:
                self._series[key] = value + (self._series[key] if kind == "counter" else 0)


def registered_families() -> Snapshot:
    """Return the metrics that user code keeps in prometheus_client's default registry."""
    registry = getattr(sys.modules.get("prometheus_client"), "REGISTRY", None)
    if registry is None:  # nothing has imported the library
        return {}
    families: Snapshot = {}
    room = MAX_USER_SERIES
    for each in registry.collect():
        if not each.name.startswith(SERVER_PREFIX) and not _BUILT_IN.fullmatch(each.name):
            samples = {
                (x.name.removeprefix(each.name), _sorted_labels(x.labels)): float(x.value)
                for x in each.samples[:room]
                if x.name != f"{each.name}_created"
            }
            room -= len(samples)
            families[_plain_str(each.name)] = Family(
                each.type, _plain_str(each.documentation), samples
            )
    return families


@lru_cache(maxsize=1024)
def _prometheus_name(text: str) -> str:
    """Return a name as Prometheus wants it: `api.cacheHits` becomes `api_cache_hits`."""
    name = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text).lower())
    return (
        name
        if name[:1].isalpha() and not name.startswith(SERVER_PREFIX)
        else f"own_{name.lstrip('_')}"
    )


def _labels_from_tags(tags: Mapping[Any, Any]) -> Labels:
    named = {
        _prometheus_name(str(key)[:MAX_NAME]): str(item)[:MAX_NAME] for key, item in tags.items()
    }
    return _sorted_labels({f"own_{k}" if k in _RESERVED_LABELS else k: v for k, v in named.items()})


def _sorted_labels(labels: Mapping[str, object]) -> Labels:
    """Return sorted labels without the empty ones, leaving `worker` for the supervisor to add."""
    named = {"own_worker" if key == "worker" else key: x for key, x in labels.items() if x != ""}
    return tuple(sorted((_plain_str(key), _plain_str(value)) for key, value in named.items()))


def _plain_str(value: object) -> str:
    """Return a plain str, which the supervisor can read without importing user code."""
    return str(value).encode(errors="replace").decode()
