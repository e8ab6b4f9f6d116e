"""The server's three metrics, sent through DogStatsD.

Its client replaces whatever in a tag could break the line.
"""

import logging

from datadog.dogstatsd.base import DogStatsd

from cortex.lib.spec.api_spec import StatsdSpec


def connect(host: str, port: int, *, buffered: bool) -> DogStatsd:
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
        self._client = connect(host, port, buffered=True)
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
