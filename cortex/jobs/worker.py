"""Holds what a worker's threads share: its settings, metrics, stopping, and retries in outages."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from cortex.config.options import RunOptions
from cortex.config.spec import ApiSpec
from cortex.core.project import export_variables
from cortex.jobs.state.jobs import JobStore, state_root
from cortex.lib.errors import ObjectChanged, StorageError
from cortex.lib.log import RateLimit, logger
from cortex.lib.metrics.prometheus import (
    Family,
    Histogram,
    MetricsAggregator,
    Snapshot,
    bucket_bounds,
    counter,
    gauge,
)
from cortex.lib.metrics.statsd import connect
from cortex.lib.storage.stores import Stores

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
# The first failures are not logged, as a job that has just been stopped has lost its queue.
_QUIET_PAUSE = 0.8
_RESULTS = ("succeeded", "failed")  # a label of the metrics


class Stopped(Exception):
    """The work in hand is given up, because the job has ended or the worker is stopping."""


class WorkerContext:
    """Holds the spec, options, state and metrics of a process that takes work from queues."""

    def __init__(
        self,
        spec: ApiSpec,
        options: RunOptions,
        runner_metrics: MetricsAggregator | None = None,
        root: str | None = None,
    ) -> None:
        """`root` is the state folder, if that is not the one that the spec gives."""
        export_variables(spec.predictor)  # they may hold the credentials for the state or queue
        self.spec, self.options = spec, options
        root = root or state_root(spec, options.state_dir)
        self.store = JobStore(Stores(), root, options.state_dir)
        statsd = options.statsd_host, options.statsd_port or spec.metrics.statsd_port
        self.metrics = JobMetrics(spec, statsd)
        self.runner_metrics = runner_metrics or MetricsAggregator(spec.name, spec.max_classes)


class BackgroundWorker(ABC):
    """Works on queues in background threads until it is done, stopped or aborted.

    It is the base of the job scheduler, of a job's run and of the worker for async requests.
    Any thread may call its methods.
    """

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.stopping = threading.Event()  # take no more work
        self.aborted = threading.Event()  # give up the work in hand too
        self.done = threading.Event()
        self.on_abort: list[Callable[[], None]] = []
        self.problem: str | None = None  # why it has failed
        self.loads_awaited = 0  # predictors that must still load before a server is ready
        self.pauses = 0  # how often a step has had to be retried
        self._warnings = RateLimit(1, 30.0)

    @abstractmethod
    def run(self) -> None:
        """Do the work, and return when all threads that it has started have ended."""

    def start(self) -> None:
        """Call `run` on a new thread, and set `done` when it returns."""

        def run() -> None:
            try:
                self.run()
            except BaseException as error:
                self.problem = ascii(error)
                raise
            finally:
                self.done.set()

        start_thread(run)

    def reload(self) -> None:  # noqa: B027
        """Load the predictor anew. By default this does nothing, as a job keeps its code."""

    def stop(self) -> None:
        """Finish the work in hand, and take no more."""
        self.stopping.set()

    def abort(self) -> None:
        """Stop at once. The work in hand goes back to its queue."""
        self.aborted.set()
        self.stop()
        for callback in self.on_abort.copy():
            callback()

    def raise_if_stopping(self) -> None:
        """Raise Stopped if no more work is to be taken."""
        if self.stopping.is_set():
            raise Stopped

    def retry(self, step: Callable[..., T], *arguments: Any) -> T:
        """Call `step` until it gets past a full disk or an outage. Raises Stopped."""
        pause, has_warned = _FIRST_PAUSE, False
        try:
            while not self.aborted.is_set():
                try:
                    result = step(*arguments)
                except ObjectChanged:
                    raise
                except StorageError as error:
                    if pause > _QUIET_PAUSE and self._warnings.allows():
                        logger.warning("work is paused: %s", error)
                        has_warned = True
                    self.pauses += 1
                    self.context.metrics.set_paused(True)
                    if self.stopping.wait(pause):
                        break
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    if has_warned:
                        logger.info("work has resumed")
                    return result
            raise Stopped
        finally:
            self.context.metrics.set_paused(False)


class JobMetrics:
    """Counts a process's work, for statsd and Prometheus. It is thread-safe, and never raises."""

    def __init__(self, spec: ApiSpec, address: tuple[str, int]) -> None:
        self._api, self._names = spec.name, spec.metrics.job_names
        self._address = address
        self._lock = threading.Lock()  # guards those below
        self._batches = Counter(dict.fromkeys(_RESULTS, 0))
        self._rows = Counter(dict.fromkeys(_RESULTS, 0))
        self._requests = Counter(dict.fromkeys(_RESULTS, 0))
        self._endings = Counter(succeeded=0, completed_with_failures=0, worker_error=0)
        self._seconds = Histogram(bucket_bounds(-3, 4))
        self._crashes = 0
        self._paused: set[int] = set()  # the ids of the threads that are waiting out a fault
        self.active = self.backlog = self.batches_left = 0

    @cached_property
    def _statsd(self) -> Any:
        return connect(*self._address)

    def count_batch(
        self, job: str, rows: int, failed: int, seconds: float, *, has_failed: bool
    ) -> None:
        """Count a batch of a job that is done. `failed` is how many of its rows failed."""
        names = self._names
        tags = [f"{names.api_tag}:{self._api}", f"{names.job_tag}:{job}"]
        with self._lock:
            self._batches[_RESULTS[has_failed]] += 1
            self._rows.update(succeeded=rows - failed, failed=failed)
            self._seconds.observe(seconds)
            statsd = self._statsd
        statsd.increment(names.failed if has_failed else names.succeeded, 1, tags)
        if not has_failed:
            statsd.histogram(names.seconds, round(seconds, 6), tags)
        for name, count in ((names.rows_succeeded, rows - failed), (names.rows_failed, failed)):
            if count:
                statsd.increment(name, count, tags)

    def count_request(self, *, has_failed: bool) -> None:
        """Count an async request that has been answered."""
        with self._lock:
            self._requests[_RESULTS[has_failed]] += 1

    def count_ending(self, status: str) -> None:
        """Count a job that has ended with that status."""
        with self._lock:
            self._endings[status] += 1

    def count_crash(self) -> None:
        """Count a predictor's process that has died at work."""
        with self._lock:
            self._crashes += 1

    def set_paused(self, is_paused: bool) -> None:
        """Note that the calling thread has begun, or ceased, to wait out a fault."""
        with self._lock:
            (self._paused.add if is_paused else self._paused.discard)(threading.get_ident())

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


def start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    """Start a daemon thread, and return it."""
    thread = threading.Thread(target=target, args=arguments, name="cortex-jobs", daemon=True)
    thread.start()
    return thread
