"""The server's three metrics and the predictor's own, sent through DogStatsD.

Its client replaces whatever in a tag could break the line.
"""

import logging
import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from datadog.dogstatsd.base import DogStatsd

from cortex.lib.spec.api_spec import StatsdSpec
from cortex.lib.wording import quote

MAX_NAME = 200  # of a metric or a tag, as in DogStatsD
MAX_TAGS = 32


def _connect(host: str, port: int, *, buffered: bool) -> DogStatsd:
    # It would warn of each datagram, on every laptop that runs no daemon.
    logging.getLogger("datadog.dogstatsd").setLevel(logging.ERROR)
    return DogStatsd(
        host,
        port,
        disable_buffering=not buffered,
        flush_interval=0,
        disable_telemetry=True,
        origin_detection_enabled=False,
    )


class Statsd:
    """Lines gather into full datagrams until `flush`. Used by one thread."""

    def __init__(self, host: str, port: int, spec: StatsdSpec) -> None:
        self._client = _connect(host, port, buffered=True)
        self._names = spec.names
        self._tag_sets = list(map(list, spec.tag_sets))
        self._status_tag_sets = [
            [[*tags, f"{spec.names.code_tag}:{family}XX"] for tags in spec.tag_sets]
            for family in range(6)
        ]

    def request(self, status: int, seconds: float) -> None:
        for tags in self._status_tag_sets[status // 100]:
            self._client.increment(self._names.status, tags=tags)
        for tags in self._tag_sets:
            self._client.histogram(self._names.latency, round(seconds * 1000, 3), tags=tags)

    def predicted_class(self, name: str, count: int) -> None:
        for tags in self._tag_sets:
            self._client.increment(self._names.prediction, count, tags=[*tags, f"Class:{name}"])

    def predicted_value(self, value: float) -> None:
        for tags in self._tag_sets:
            self._client.histogram(self._names.prediction, value, tags=tags)

    def flush(self) -> None:
        self._client.flush_buffered_metrics()


class MetricsClient:
    """The `metrics_client` that a predictor is given. Each call sends one datagram."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port

    def increment(self, metric: str, value: Any = 1, tags: Mapping[Any, Any] | None = None) -> None:
        self._send("increment", metric, value, tags or {})

    def gauge(self, metric: str, value: Any, tags: Mapping[Any, Any] | None = None) -> None:
        self._send("gauge", metric, value, tags or {})

    def histogram(self, metric: str, value: Any, tags: Mapping[Any, Any] | None = None) -> None:
        self._send("histogram", metric, value, tags or {})

    @cached_property
    def _client(self) -> DogStatsd:
        return _connect(*self._address, buffered=False)

    def _send(self, kind: str, metric: str, value: Any, tags: Mapping[Any, Any]) -> None:
        if not metric or metric.startswith(("cortex_", "istio_")):
            raise ValueError(f"{quote(metric)}: a metric's name cannot start cortex_ or istio_")
        if len(tags) > MAX_TAGS:
            raise ValueError(f"the metric {quote(metric)} has more than {MAX_TAGS} tags")
        if math.isfinite(number := float(value)):
            getattr(self._client, kind)(
                re.sub(r"[^\w.-]", "_", metric[:MAX_NAME]),
                int(number) if number.is_integer() and abs(number) < 2**53 else number,
                tags=[f"{key}:{item}"[:MAX_NAME] for key, item in tags.items()],
            )
