"""Counts a process's work on jobs and async requests, for statsd and Prometheus."""

import threading
from collections import Counter
from functools import cached_property
from typing import Any

from cortex.config.spec import ApiSpec
from cortex.lib.metrics.prometheus import Family, Histogram, Snapshot, counter, gauge, steps

_RESULTS = ("succeeded", "failed")


class JobMetrics:
    """Holds the counts of one process. Any thread may call it, and no method raises."""

    def __init__(self, spec: ApiSpec, address: tuple[str, int]) -> None:
        self._api, self._names = spec.name, spec.metrics.job_names
        self._address = address
        self._lock = threading.Lock()  # guards those below
        self._batches = Counter(dict.fromkeys(_RESULTS, 0))
        self._rows = Counter(dict.fromkeys(_RESULTS, 0))
        self._requests = Counter(dict.fromkeys(_RESULTS, 0))
        self._endings = Counter(succeeded=0, completed_with_failures=0, worker_error=0)
        self._seconds = Histogram(steps(-3, 4))
        self._crashes = 0
        self._paused: set[int] = set()  # threads
        self.active = self.backlog = self.batches_left = 0

    @cached_property
    def _statsd(self) -> Any:
        from cortex.lib.metrics.statsd import connect  # lazy: datadog is slow to import

        return connect(*self._address)

    def batch(self, job: str, rows: int, failed: int, seconds: float, *, has_failed: bool) -> None:
        """Count a batch of a job that is done. `failed` is how many of its rows failed."""
        names = self._names
        tags = [f"{names.api_tag}:{self._api}", f"{names.job_tag}:{job}"]
        with self._lock:
            self._batches[_RESULTS[has_failed]] += 1
            self._rows.update(succeeded=rows - failed, failed=failed)
            self._seconds.observe(seconds)
            send = self._statsd
        send.increment(names.failed if has_failed else names.succeeded, 1, tags)
        if not has_failed:
            send.histogram(names.seconds, round(seconds, 6), tags)
        for name, count in ((names.rows_succeeded, rows - failed), (names.rows_failed, failed)):
            if count:
                send.increment(name, count, tags)

    def request(self, *, has_failed: bool) -> None:
        """Count an async request that has been answered."""
        with self._lock:
            self._requests[_RESULTS[has_failed]] += 1

    def ended(self, status: str) -> None:
        """Count a job that has ended with that status."""
        with self._lock:
            self._endings[status] += 1

    def crashed(self) -> None:
        """Count a predictor's process that has died at work."""
        with self._lock:
            self._crashes += 1

    def pause(self, is_on: bool) -> None:
        """Note that the calling thread has begun, or ceased, to wait out a fault."""
        with self._lock:
            (self._paused.add if is_on else self._paused.discard)(threading.get_ident())

    def snapshot(self) -> Snapshot:
        """Return the counts, for Prometheus."""
        with self._lock:
            return {
                "cortex_jobs": counter("Jobs that have ended, by status.", "status", self._endings),
                "cortex_jobs_active": gauge("Jobs that have not ended.", self.active),
                "cortex_job_backlog": gauge("Batches and tasks not yet done.", self.batches_left),
                "cortex_job_batches": counter("Batches, each once.", "result", self._batches),
                "cortex_job_rows": counter("Rows, each once.", "result", self._rows),
                "cortex_job_batch_duration_seconds": Family(
                    "histogram", "The work on a batch.", self._seconds.samples()
                ),
                "cortex_job_crashes": Family(
                    "counter", "Predictors that died at work.", {("_total", ()): self._crashes}
                ),
                "cortex_job_paused": gauge("1 while work waits out a fault.", bool(self._paused)),
                "cortex_async_requests": counter("Async requests.", "result", self._requests),
                "cortex_async_backlog": gauge("Async requests in the queue.", self.backlog),
            }
