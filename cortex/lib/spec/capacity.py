"""Reads how many workers and threads there are, and what they take on."""

import math
import re
from collections.abc import Mapping

from cortex.lib.errors import SpecError
from cortex.lib.spec import schema
from cortex.lib.spec.api_spec import Limits
from cortex.lib.spec.selection import Selection
from cortex.lib.spec.units import Duration, Size
from cortex.lib.wording import quote

WORKERS_VARIABLE = "CORTEX_PROCESSES_PER_REPLICA"
THREADS_VARIABLE = "CORTEX_THREADS_PER_PROCESS"
DELAY_VARIABLE, GRACE_VARIABLE = "CORTEX_DRAIN_DELAY", "CORTEX_SHUTDOWN_GRACE"
_HANG_SECONDS = 300.0
_GRACE_SECONDS = 30.0
_SPARE_CONNECTIONS = 3072  # beyond the requests in flight: idle callers, probes, those refused
_JSON_OBJECTS = 6_000_000  # a full body of RGB pixels has over five million lists
_MAX_CONCURRENCY = 100_000


class CapacityKeys:
    def __init__(self, selection: Selection, environ: Mapping[str, str]) -> None:
        assert selection.entry.predictor is not None
        given = selection.entry.predictor
        self._entry = selection.entry
        self._config = given.config
        self._dialect = selection.dialect
        self._error = selection.error
        self._environ = environ
        self.workers = self._variable(WORKERS_VARIABLE) or given.processes_per_replica or 1
        self.threads = (
            self._variable(THREADS_VARIABLE) or given.threads_per_process or self._default_threads()
        )

    def limits(self) -> Limits:
        given = self._entry.limits
        timeout = self._dialect.timeout if given.timeout is None else given.timeout
        hang = given.hang_timeout
        # Unless it is given, a call that may run for long is not taken for a hung one.
        hang_timeout = (timeout and max(_HANG_SECONDS, 2 * timeout)) if hang is None else hang
        body, in_flight = self._max_body_size(), self._max_in_flight()
        delay = self._duration(DELAY_VARIABLE, given.drain_delay) or 0.0
        for key in ("read_timeout", "idle_timeout"):
            if not getattr(given, key):
                raise self._error(f"limits.{key}", "expected a duration above zero")
        return Limits(
            max_body_size=body,
            max_header_size=int(given.max_header_size),
            max_json_depth=given.max_json_depth,
            max_json_objects=given.max_json_objects or max(_JSON_OBJECTS, body // 12),
            max_tensor_elements=given.max_tensor_elements or body,
            max_uploads=given.max_uploads,
            max_image_pixels=given.max_image_pixels,
            max_in_flight=in_flight,
            max_queued_bytes=int(given.max_queued_bytes),
            max_connections=given.max_connections or in_flight + _SPARE_CONNECTIONS,
            max_worker_requests=given.max_worker_requests,
            max_worker_memory=given.max_worker_memory,
            timeout=timeout or None,
            hang_timeout=hang_timeout or None,
            read_timeout=given.read_timeout,
            idle_timeout=given.idle_timeout,
            max_connection_age=given.max_connection_age or None,
            load_timeout=given.load_timeout or None,
            drain_delay=delay,
            shutdown_grace=self._grace(delay),
        )

    def _duration(self, variable: str, otherwise: float | None) -> float | None:
        try:
            return Duration.parse(x) if (x := self._environ.get(variable)) else otherwise
        except ValueError as error:
            raise SpecError(f"{variable}: {error}, got {quote(x)}") from None

    def _grace(self, delay: float) -> float:
        grace = self._duration(GRACE_VARIABLE, self._entry.limits.shutdown_grace)
        if grace is not None and grace <= delay:
            raise self._error(
                "limits.shutdown_grace",
                f"it counts from the signal, so it must be more than drain_delay ({delay:g}s)",
            )
        return delay + _GRACE_SECONDS if grace is None else grace

    def _max_in_flight(self) -> int:
        """Cortex's settings count the requests that run as well as those that wait."""
        each = self._variable("CORTEX_MAX_PROCESS_CONCURRENCY", "CORTEX_MAX_WORKER_CONCURRENCY")
        total = self._variable("CORTEX_MAX_REPLICA_CONCURRENCY")
        total = total or self._entry.autoscaling.max_replica_concurrency or 0
        return (
            each or math.ceil(total / self.workers) or self.threads + self._entry.limits.max_queue
        )

    def _variable(self, *names: str) -> int | None:
        for name in names:
            if (text := self._environ.get(name)) is not None:
                match = re.fullmatch(r"\s*([0-9]{1,6})\s*", text)
                if not match or not 1 <= int(text) <= _MAX_CONCURRENCY:
                    raise SpecError(f"{name}: expected 1 to {_MAX_CONCURRENCY}, got {quote(text)}")
                return int(text)
        return None

    def _default_threads(self) -> int:
        """Waitress's threads were the predictor's in Cortex, and projects set them to 1."""
        threads = self._config.get("waitress_threads", self._dialect.threads)
        if not re.fullmatch(r"[1-9][0-9]{0,2}", str(threads)):
            raise self._error(
                "predictor.config.waitress_threads", f"expected 1 to 999, got {quote(threads)}"
            )
        return int(threads)

    def _max_body_size(self) -> int:
        """Projects for Cortex set it as Waitress's option."""
        limits, key = self._entry.limits, "waitress_max_request_body_size"
        if key not in self._config or "max_body_size" in schema.keys_set(limits):
            return int(limits.max_body_size)
        try:
            return int(Size.parse(self._config[key]))
        except ValueError as error:
            raise self._error(f"predictor.config.{key}", str(error)) from None
