"""Cortex's three metrics, sent through DogStatsD."""

import logging

from datadog.dogstatsd.base import DogStatsd

from cortex.lib.spec.api_spec import ApiSpec


class Statsd:
    """Lines gather into full datagrams until `flush`. Used by one thread."""

    def __init__(self, host: str, port: int, spec: ApiSpec) -> None:
        # It would warn of each datagram, on every laptop that runs no daemon.
        logging.getLogger("datadog.dogstatsd").setLevel(logging.ERROR)
        self._client = DogStatsd(
            host,
            port,
            disable_buffering=False,
            flush_interval=0,
            disable_telemetry=True,
            origin_detection_enabled=False,
        )
        self._tags = [f"APIName:{spec.name}", f"APIID:{spec.id}"]
        if spec.dialect.app_name_tag:
            self._tags.insert(0, f"AppName:{spec.app_name or spec.name}")
        self._status_tags = [[*self._tags, f"Code:{family}XX"] for family in range(6)]

    def request(self, status: int, seconds: float) -> None:
        self._client.increment("StatusCode", tags=self._status_tags[status // 100])
        self._client.histogram("Latency", round(seconds * 1000, 3), tags=self._tags)

    def predicted_class(self, name: str, count: int) -> None:
        """The client replaces whatever in a tag could break the line."""
        self._client.increment("Prediction", count, tags=[*self._tags, f"Class:{name}"])

    def predicted_value(self, value: float) -> None:
        self._client.histogram("Prediction", value, tags=self._tags)

    def flush(self) -> None:
        self._client.flush_buffered_metrics()
