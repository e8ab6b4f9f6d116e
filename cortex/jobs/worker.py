"""Holds what a worker's threads share: the API's settings, stopping, and retries in an outage."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from cortex.config.options import RunOptions
from cortex.config.spec import ApiSpec
from cortex.core.project import export_variables
from cortex.jobs.metrics import JobMetrics
from cortex.jobs.state.jobs import JobStore, state_root
from cortex.lib.errors import ObjectChanged, StorageError
from cortex.lib.log import RateLimit, logger
from cortex.lib.metrics.prometheus import MetricsAggregator
from cortex.lib.storage.stores import Stores

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
# The first failures are not logged, as a job that has just been stopped has lost its queue.
_QUIET_PAUSE = 0.8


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
        max_classes = spec.tracker.max_classes if spec.tracker else 100
        self.runner_metrics = runner_metrics or MetricsAggregator(spec.name, max_classes)


class BackgroundWorker(ABC):
    """Works on queues in background threads until it is done, stopped or aborted.

    It is the base of the job scheduler, of a job's run and of the worker for async requests.
    Any thread may call its methods.
    """

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.stopping = threading.Event()  # no more work is to be taken
        self.aborted = threading.Event()  # nor is any to be finished
        self.done = threading.Event()
        self.on_abort: list[Callable[[], None]] = []
        self.problem: str | None = None  # why it has failed
        self.loads_awaited = 0  # how often it is to report a predictor's load before it is ready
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
                    self.context.metrics.pause(True)
                    if self.stopping.wait(pause):
                        break
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    if has_warned:
                        logger.info("work goes on")
                    return result
            raise Stopped
        finally:
            self.context.metrics.pause(False)


def start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    """Start a daemon thread, and return it."""
    thread = threading.Thread(target=target, args=arguments, name="cortex-jobs", daemon=True)
    thread.start()
    return thread
