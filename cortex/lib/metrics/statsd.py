"""Sends the server's metrics (status, latency, prediction and drift) in DogStatsD's format."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # datadog is slow to import, and a job's model sends nothing
    from datadog.dogstatsd.base import DogStatsd

Address = tuple[str, int]
_Template = tuple[str, str]  # the parts of a line before and after its number
_DATAGRAM_BYTES = 1432  # as DogStatsd sends, to fit in one Ethernet frame


def connect(host: str, port: int) -> "DogStatsd":
    """Return a DogStatsD client that sends each metric at once, and nothing about itself."""
    from datadog.dogstatsd.base import DogStatsd

    # It would warn of each datagram, on every laptop that runs no daemon.
    logging.getLogger("datadog.dogstatsd").setLevel(logging.ERROR)
    return DogStatsd(
        host,
        port,
        disable_buffering=True,
        disable_telemetry=True,
        origin_detection_enabled=False,
    )


class StatsdWriter:
    """Gathers the lines of many requests, and sends them in full datagrams. It is for one thread.

    DogStatsd's own methods take 15 times as long over a line as filling in a template does, so only
    its socket is used. The templates must give the lines that it would, with what it takes from the
    environment: tags such as DD_ENV, and the `|e:` field from DD_EXTERNAL_ENV.
    """

    def __init__(
        self,
        address: Address | None,
        tag_sets: Sequence[Sequence[str]],
        *,
        status: str,
        latency: str,
        prediction: str,
        code_tag: str,
    ) -> None:
        """Prepare to send each line once for each of `tag_sets`. With no address, none is sent.

        `status`, `latency` and `prediction` name the metrics, and `code_tag` the status's tag.
        """
        self._client = connect(*address) if address else None
        is_disabled = os.environ.get("DD_DOGSTATSD_DISABLE") in ("True", "true", "yes", "1")
        self._tag_sets = () if is_disabled else tag_sets
        self._prediction = prediction
        self._statuses = [self._templates(status, "c", f"{code_tag}:{x}XX") for x in range(6)]
        self._latency = self._templates(latency, "h")
        self._value = self._templates(prediction, "h")
        self._classes: dict[str, list[_Template]] = {}  # as many as tracker.max_classes
        self._lines: list[str] = []

    def requests(self, statuses: Mapping[int, int], seconds: Sequence[float]) -> None:
        """Add the lines of many requests, given how many had each status, and their latencies."""
        for status, count in statuses.items():
            templates = self._statuses[status // 100]
            self._lines += [f"{start}1{end}" * count for start, end in templates]
        for start, end in self._latency:
            self._lines += [f"{start}{each * 1000:.3f}{end}" for each in seconds]

    def predicted_class(self, name: str, rows: int, requests: int) -> None:
        """Add a line for each of `requests` requests, in which `rows` rows got the class `name`."""
        if name not in self._classes:
            self._classes[name] = self._templates(self._prediction, "c", f"Class:{name}")
        self._lines += [f"{start}{rows}{end}" * requests for start, end in self._classes[name]]

    def predicted_value(self, value: float) -> None:
        """Add a line for the value of one row."""
        self._lines += [f"{start}{value}{end}" for start, end in self._value]

    def gauge(self, metric: str, value: float, *tags: str) -> None:
        """Add a line that sets a gauge."""
        self._lines += [f"{x}{value:g}{end}" for x, end in self._templates(metric, "g", *tags)]

    def flush(self) -> None:
        """Send the lines that have been added. They are lost if nothing listens."""
        text, start = "".join(self._lines).encode(), 0
        self._lines.clear()
        while self._client and start < len(text):
            last = text.rfind(b"\n", start, start + _DATAGRAM_BYTES)
            end = (last if last >= 0 else text.index(b"\n", start)) + 1
            try:
                self._client.get_socket().send(text[start:end])
            except (BlockingIOError, ConnectionRefusedError):
                pass  # no daemon, or a slow one
            except OSError:
                self._client.close_socket()  # the next flush looks the host up again
                return
            start = end

    def _templates(self, metric: str, kind: str, *more_tags: str) -> list[_Template]:
        """Return a metric's line for each set of tags. Characters that would break it become _."""
        constant_tags = self._client.constant_tags if self._client else ()
        origin = os.environ.get("DD_EXTERNAL_ENV")  # tells Datadog's agent which pod sent the line
        end = f"|e:{origin}\n" if origin else "\n"
        templates = []
        for tags in self._tag_sets:
            from datadog.util.format import normalize_tags

            joined = ",".join(normalize_tags([*tags, *more_tags, *constant_tags]))
            tag_field = f"|#{joined}" if joined else ""
            templates.append((f"{metric}:", f"|{kind}{tag_field}{end}"))
        return templates
