"""The server's three metrics, sent through DogStatsD.

Its client replaces whatever in a tag could break the line.
"""

import logging
from collections.abc import Callable, Mapping, Sequence

from datadog.dogstatsd.base import UDP_OPTIMAL_PAYLOAD_LENGTH, DogStatsd

from cortex.config.spec import StatsdSpec

_Form = tuple[str, str]  # of a line: what stands before its number, and after


def connect(host: str, port: int) -> DogStatsd:
    # It would warn of each datagram, on every laptop that runs no daemon.
    logging.getLogger("datadog.dogstatsd").setLevel(logging.ERROR)
    return DogStatsd(
        host,
        port,
        disable_buffering=True,
        disable_telemetry=True,
        origin_detection_enabled=False,
    )


class Statsd:
    """Lines gather into full datagrams until `flush`. Used by one thread.

    The client takes longer over a line than a small model over a request. So it writes each kind
    of line once, and we fill in the numbers.
    """

    def __init__(self, host: str, port: int, spec: StatsdSpec) -> None:
        self._client = connect(host, port)
        self._scribe, self._page = connect(host, port), _Page()
        self._scribe.socket = self._page  # type: ignore[assignment]
        self._names = names = spec.names
        self._tag_sets = spec.tag_sets
        self._statuses = [
            self._forms(self._scribe.increment, names.status, f"{names.code_tag}:{family}XX")
            for family in range(6)
        ]
        self._latency = self._forms(self._scribe.histogram, names.latency)
        self._value = self._forms(self._scribe.histogram, names.prediction)
        self._classes: dict[str, list[_Form]] = {}  # as many as tracker.max_classes
        self._lines: list[str] = []

    def requests(self, statuses: Mapping[int, int], seconds: Sequence[float]) -> None:
        """Add the lines of many requests, given how many had each status, and their latencies."""
        for status, count in statuses.items():
            self._lines += [
                f"{start}1{end}" * count for start, end in self._statuses[status // 100]
            ]
        for start, end in self._latency:
            self._lines += [f"{start}{each * 1000:.3f}{end}" for each in seconds]

    def predicted_class(self, name: str, rows: int, requests: int) -> None:
        """Add a line for each of so many requests, in which so many rows got the class."""
        if name not in self._classes:
            write, metric = self._scribe.increment, self._names.prediction
            self._classes[name] = self._forms(write, metric, f"Class:{name}")
        self._lines += [f"{start}{rows}{end}" * requests for start, end in self._classes[name]]

    def predicted_value(self, value: float) -> None:
        self._lines += [f"{start}{value}{end}" for start, end in self._value]

    def flush(self) -> None:
        text, start = "".join(self._lines).encode(), 0
        self._lines.clear()
        while start < len(text):
            last = text.rfind(b"\n", start, start + UDP_OPTIMAL_PAYLOAD_LENGTH)
            end = (last if last >= 0 else text.index(b"\n", start)) + 1
            try:
                self._client.get_socket().send(text[start:end])
            except (BlockingIOError, ConnectionRefusedError):
                pass  # no daemon, or a slow one
            except OSError:
                self._client.close_socket()  # the next flush looks the host up again
                return
            start = end

    def _forms(self, write: Callable[..., object], metric: str, *more: str) -> list[_Form]:
        for tags in self._tag_sets:
            write(metric, 1, tags=[*tags, *more])
        lines = (line.decode().removesuffix("\n").partition(":1") for line in self._page.take())
        return [(f"{name}:", f"{end}\n") for name, _, end in lines]


class _Page:
    """Takes the place of a client's socket."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self.send = self._lines.append

    def take(self) -> list[bytes]:
        lines, self._lines[:] = self._lines.copy(), []
        return lines

    def close(self) -> None:
        """There is nothing to close."""
