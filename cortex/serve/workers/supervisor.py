"""Keeps the workers serving, reloads them on request, and stops without losing a request."""

import math
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

from cortex.compat.cortex.probes import Probes
from cortex.config.options import ServeOptions
from cortex.config.server import ServerSpec
from cortex.lib.errors import Conflict, HTTPError, InputError, StartError, Unavailable
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import ServerMetrics, Snapshot, counter, gauge
from cortex.lib.wording import listing, one_line, redact
from cortex.serve.access import Access
from cortex.serve.ports import SharedPort
from cortex.serve.workers.fallback import FallbackServer
from cortex.serve.workers.fixed_settings import fixed_settings
from cortex.serve.workers.ipc import Drained, IpcMessage, IpcServer, Loaded, LoadFailed, Recycle
from cortex.serve.workers.pool import (
    DRAINING,
    LOADED,
    LOADING,
    SERVING,
    Backoff,
    Launcher,
    WorkerPool,
    WorkerProcess,
    next_to_start,
)
from cortex.serve.workers.worker import SIGNALS

if TYPE_CHECKING:  # these are imported only for an API with a queue, and under --reload
    from cortex.jobs.worker import BackgroundWorker
    from cortex.serve.workers.watcher import FileWatcher

_MAX_RESTARTS = 5
_STABLE_SECONDS = 10.0  # a crash after serving for this long starts a new count of failures
_TICK_SECONDS = 0.1
_METRICS_SECONDS = 1.0  # how often metrics are collected, so that a killed worker loses few
_FAILED_EXIT_SECONDS = 2.0  # threads that user code has started may keep a failed worker alive
# Two steps are left for the end of the grace period.
_REQUEUE_SECONDS = 2.0  # to return unfinished messages to their queues
_EXIT_SECONDS = 0.3  # to kill a frozen worker, and exit
_RECYCLE_REASONS = {
    "requests": "has reached limits.max_worker_requests",
    "memory": "is over limits.max_worker_memory",
    "signal": "was sent SIGTERM",
}
_LOAD_HUNG = "loading is stuck in native code; if it is slow, raise limits.load_timeout"


class Supervisor:
    """Runs the main loop of the server's first process, which runs no user code.

    All state belongs to the main thread. Signal handlers and other threads only add to `_events`.
    """

    def __init__(
        self,
        server: ServerSpec,
        options: ServeOptions,
        access: Access,
        port: SharedPort,
        launcher: Launcher,
        probes: Probes,
        watcher: "FileWatcher | None",
        on_serving: Callable[[dict[str, str]], None],
    ) -> None:
        """`on_serving` is called once the first workers serve, with each API's example as JSON."""
        self._server, self._spec = server, (spec := server.shared)
        self._grace = spec.limits.shutdown_grace
        self._table = launcher.table
        self._probes = probes
        self._watcher = watcher
        self._on_serving = on_serving
        self._had_terminal = os.isatty(2)
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._backoffs = [Backoff() for _ in range(spec.predictor.workers)]
        self._replacements = dict.fromkeys(("crash", "hang", "reload", *_RECYCLE_REASONS), 0)

        # Each reload starts a new generation of workers. If that fails to load, `_wanted` goes
        # back to `_last_good`.
        self._wanted = 0  # the generation that new workers belong to
        self._newest = 0
        self._last_good: int | None = None  # the latest generation in which a worker has loaded
        self._pins: dict[str, str] = {}  # the downloads of that generation
        self._model_lists: dict[int, bytes] = {}  # an administrator's, by generation
        self._reconfiguring: Future[None] | None = None  # an administrator waits for it

        self._examples: dict[str, str] = {}
        self._has_served = False
        self._may_have_unused_models = False  # set when a worker ends
        self._reported_refusals = Counter[str]()
        self._metrics_at = 0.0
        self._drain_at = self._stop_by = math.inf
        self._failure: StartError | None = None

        aggregator = ServerMetrics({each.name: each.max_classes for each in server.apis})
        self._jobs: dict[str, BackgroundWorker] = {}  # by API
        for each in (x for x in server.served if x.has_queue):
            from cortex.serve.queue_worker import server_queue_worker  # most servers need no jobs

            on_loaded = partial(self._post, self._on_runner_loaded, each.name)
            own_options, metrics = server.options_for(each.name, options), aggregator.of(each.name)
            self._jobs[each.name] = server_queue_worker(
                each, own_options, options.job_workers, metrics, on_loaded
            )
        self.ipc = IpcServer(aggregator, self._own_metrics, self._reconfigure)
        self._fallback = FallbackServer(
            server, access, port, self._table, self.ipc.scrape, options.tls
        )
        on_message = partial(self._post, self._on_message)
        self._pool = WorkerPool(launcher, self.ipc, on_message, self._fallback.wake)

    def run(self, first_workers: list[WorkerProcess]) -> None:
        """Supervise until the server has stopped. Raises StartError."""
        for worker in first_workers:
            self._pool.add(worker)
        for number in SIGNALS:
            signal.signal(number, lambda number, _: self._post(self._on_signal, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        for jobs in self._jobs.values():
            jobs.start()
        while self._pool.workers or not self._table.is_stopping() or self._has_running_jobs():
            with suppress(Empty):
                self._events.get(timeout=_TICK_SECONDS)()
            ended = self._pool.reap()
            while not self._events.empty():  # a worker's last messages come before its exit
                self._events.get()()
            for worker, how in ended:
                self._on_exit(worker, how)
            self._tick(monotonic())
        self._fallback.close()
        self.ipc.close()
        self._probes.stop()
        if self._failure:
            raise self._failure
        logger.info("stopped" if self._has_served else "stopped before it was serving")

    def _post(self, handle: Callable[..., None], *arguments: object) -> None:
        """Have the main thread run a function. Any thread or signal handler may call this."""
        self._events.put(partial(handle, *arguments))

    def _has_running_jobs(self) -> bool:
        are_done = all(jobs.done.is_set() for jobs in self._jobs.values())
        return not are_done and monotonic() < self._stop_by

    def _is_untried(self, generation: int) -> bool:
        """Tell whether a generation is the wanted one, and none of its workers has loaded yet."""
        return generation == self._wanted and generation != self._last_good

    def _own_metrics(self, api: str) -> Snapshot:
        if api not in self._server.names:
            return {}
        is_ready, jobs = self._table.why_not_ready() is None, self._jobs.get(api)
        return (jobs.context.metrics.snapshot() if jobs else {}) | {
            "cortex_ready": gauge("1 while /readyz says so.", is_ready),
            "cortex_workers": gauge("Workers that take requests.", len(self._table.accepting())),
            "cortex_worker_replacements": counter(
                "Workers that were replaced, by cause.", "reason", self._replacements
            ),
        }

    # Periodic work.

    def _tick(self, now: float) -> None:
        self._drain_hung_workers(now)
        if now >= self._drain_at:
            self._drain_at = math.inf
            for worker in self._pool.workers:
                self._pool.drain(worker, self._stop_by)
        self._pool.kill_overdue(now)
        if now > self._stop_by - min(_REQUEUE_SECONDS, self._grace / 4):
            for jobs in self._jobs.values():
                jobs.abort()
        self._probes.set_ready(self._table.why_not_ready() is None)
        if now >= self._metrics_at:
            self._metrics_at = now + _METRICS_SECONDS
            self.ipc.request_metrics()
        if not self._table.is_stopping():
            if self._watcher and (path := self._watcher.poll(bool(self._pool.in_state(LOADING)))):
                self._reload(f"{path} has changed")
            self._release_unused_models()
            self._start_next_worker(now)

    def _drain_hung_workers(self, now: float) -> None:
        for worker in self._pool.in_state(SERVING, DRAINING):
            if worker.kill_at == math.inf and worker.status.is_hung(now):
                if worker.state is SERVING:
                    logger.error("worker %d has hung; replacing it", worker.worker_id)
                    self._replacements["hang"] += 1
                worker.has_hung = True
                self._pool.drain(worker, now + self._grace)
        for worker in self._pool.in_state(LOADING):
            if worker.status.is_hung(now):
                self._pool.drain(worker, now)
                self._on_load_failure(worker.worker_id, worker.generation, StartError(_LOAD_HUNG))

    def _release_unused_models(self) -> None:
        """Free the models that only ended workers used, once no worker is loading or draining."""
        is_steady = len(self._pool.in_state(SERVING)) == len(self._pool.workers) > 0
        if self._may_have_unused_models and is_steady:
            self._may_have_unused_models = False
            release = partial(self.ipc.release_unused, {self._wanted, self._last_good})
            threading.Thread(target=release, name="cortex-release", daemon=True).start()

    def _start_next_worker(self, now: float) -> None:
        # The worker that has asked for a new list of models drains only once it has the answer.
        drain_wait = 0.0 if self._reconfiguring else self._grace
        worker_id = next_to_start(self._backoffs, self._pool.workers, self._wanted, now, drain_wait)
        if worker_id is None:
            return
        pins = self._pins if self._wanted == self._last_good else {}
        try:
            self._pool.spawn(worker_id, self._wanted, pins, self._model_lists.get(self._wanted))
        except OSError as error:
            failure = StartError(f"no process could be started: {error}")
            self._on_load_failure(worker_id, self._wanted, failure)

    # Stopping and reloading.

    def _on_signal(self, number: int) -> None:
        is_stopping = self._table.is_stopping()
        has_lost_terminal = os.isatty(2) != self._had_terminal  # which sends SIGHUP too
        if number == signal.SIGINT and is_stopping:  # a second Ctrl-C does not wait
            for worker in self._pool.workers:
                worker.send_signal(signal.SIGKILL)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif number == signal.SIGCHLD or is_stopping:  # SIGCHLD only has to wake the main loop
            return
        elif number == signal.SIGHUP and not has_lost_terminal:
            self._reload("SIGHUP")
        else:
            self._stop(self._spec.limits.drain_delay if self._table.accepting() else 0)

    def _stop(self, delay: float = 0, failure: StartError | None = None) -> None:
        """Fail the readiness probe now, and drain the workers after `delay`."""
        self._failure = failure
        self._table.set_stopping()
        self._end_reconfiguring(Unavailable("the server is stopping"))
        self._probes.set_ready(False)
        for jobs in self._jobs.values():
            jobs.stop()
        self._drain_at = monotonic() + delay
        self._stop_by = monotonic() + self._grace - min(_EXIT_SECONDS, (self._grace - delay) / 4)
        self._pool.drain_starting(self._stop_by)
        if self._has_served:
            taking = f"taking requests for {delay:g} s more, then " if delay else ""
            logger.info("stopping: %sfinishing the requests that have begun", taking)

    def _reload(self, cause: str) -> None:
        logger.info("%s: replacing the workers, one at a time", cause)
        self._fallback.reload_certificate()
        self._end_reconfiguring(Conflict("another reload has taken its place"))
        self._wanted = self._newest = self._newest + 1
        self._backoffs = [Backoff() for _ in self._backoffs]
        for jobs in self._jobs.values():
            jobs.reload()
        self._pool.drain_starting()

    def _reconfigure(self, model_list: bytes) -> None:
        """Reload with another list of models, and wait for that. It runs off the main thread."""
        done = Future[None]()
        self._post(self._begin_reconfiguring, model_list, done)
        done.result()

    def _begin_reconfiguring(self, model_list: bytes, done: Future[None]) -> None:
        if self._table.is_stopping():
            done.set_exception(Unavailable("the server is stopping"))
            return
        self._reload("a new list of models")
        kept = {key: x for key, x in self._model_lists.items() if key == self._last_good}
        self._model_lists, self._reconfiguring = kept | {self._wanted: model_list}, done

    def _end_reconfiguring(self, error: HTTPError | None) -> None:
        done, self._reconfiguring = self._reconfiguring, None
        if done and error:
            done.set_exception(error)
        elif done:
            done.set_result(None)

    # Workers that load.

    def _on_message(self, worker: WorkerProcess, message: IpcMessage) -> None:
        if worker not in self._pool.workers:  # it has exited, and `_on_exit` comes next
            worker.load_error = message.error if isinstance(message, LoadFailed) else None
            return
        match message:
            case Loaded() if worker.state is LOADING:
                self._on_loaded(worker, message)
            case LoadFailed(error) if worker.state is LOADING:
                worker.state = LOADED  # it is exiting already, so `drain` need not signal it
                self._pool.drain(worker, monotonic() + _FAILED_EXIT_SECONDS)
                self._on_load_failure(worker.worker_id, worker.generation, error)
            case Recycle(reason):
                worker.recycle_reason = reason
            case Drained():
                worker.kill_at = min(worker.kill_at, monotonic() + self._grace)

    def _on_loaded(self, worker: WorkerProcess, message: Loaded) -> None:
        worker.state = LOADED
        if unserved := sorted(set(message.with_queue) - self._jobs.keys()):
            problem = StartError(f"a restart is needed to run the queue of {listing(unserved)}")
            self._pool.drain(worker, monotonic() + _FAILED_EXIT_SECONDS)
            self._on_load_failure(worker.worker_id, worker.generation, problem)
            return
        if self._is_untried(worker.generation):
            for name, value in fixed_settings(self._server).items():
                if message.fixed_settings.get(name, value) != value:
                    logger.warning("a restart is needed to change %s", name)
        if worker.generation == self._wanted:
            self._last_good, self._pins = worker.generation, message.pins
        self._examples = message.examples
        if self._has_served:
            self._swap_in(worker)
        else:
            self._serve_once_all_loaded()

    def _on_runner_loaded(self, api: str, problem: str | None) -> None:
        """Note that a process which runs async requests has loaded its predictor, or failed to."""
        if problem is None:
            self._jobs[api].loads_awaited -= 1
            self._serve_once_all_loaded()
        elif not self._table.is_stopping():
            self._stop(failure=StartError(problem))

    def _serve_once_all_loaded(self) -> None:
        loaded = self._pool.in_state(LOADED)
        if len(loaded) < len(self._backoffs) or any(x.loads_awaited for x in self._jobs.values()):
            return
        for worker in loaded:
            self._pool.serve(worker, refused={})
        self._has_served, self._reported_refusals = True, self._fallback.refused.copy()
        try:
            self._probes.start()
            self._on_serving(self._examples)
        except StartError as error:
            self._stop(failure=error)

    def _swap_in(self, new: WorkerProcess) -> None:
        """Have a new worker serve, and drain the one that it replaces."""
        replaced = [x for x in self._pool.in_state(SERVING) if x.worker_id == new.worker_id]
        refused = self._fallback.refused.copy() - self._reported_refusals
        self._reported_refusals += refused
        self._pool.serve(new, refused)
        cause = ""
        for old in replaced:
            self._replacements[old.recycle_reason or "reload"] += 1
            self._backoffs[new.worker_id] = Backoff()
            self._pool.drain(old, math.inf)  # its requests may take as long as they need
            if old.recycle_reason:
                cause = f"; the last {_RECYCLE_REASONS[old.recycle_reason]}"
        if not replaced:
            self._pool.rebalance()
        logger.info("a new worker %d is serving (pid %d)%s", new.worker_id, new.pid, cause)
        if all(worker.generation == self._wanted for worker in self._pool.in_state(SERVING)):
            self._end_reconfiguring(None)
            if replaced and not cause:
                logger.info("all workers have been replaced")

    # Workers that fail.

    def _on_exit(self, worker: WorkerProcess, how: str) -> None:
        self._probes.clear_requests(worker.pid)
        self._may_have_unused_models = True
        if worker.state is SERVING:
            logger.error("worker %d (pid %d) %s", worker.worker_id, worker.pid, how)
            self._replacements["crash"] += 1
            if monotonic() > worker.since + _STABLE_SECONDS:
                self._backoffs[worker.worker_id].failures = 0
            self._back_off(worker.worker_id, f"it {how}")
        elif worker.state is not DRAINING:
            error = worker.load_error or StartError(f"while it was loading, the worker {how}")
            self._on_load_failure(worker.worker_id, worker.generation, error)

    def _on_load_failure(self, worker_id: int, generation: int, error: StartError) -> None:
        if not self._has_served:
            self._give_up(error, self._backoffs)
            return
        old_one_serves = any(x.worker_id == worker_id for x in self._pool.in_state(SERVING))
        logger.error("a new worker %d did not load: %s", worker_id, error)
        if self._is_untried(generation):
            assert self._last_good is not None
            self._wanted = self._last_good
            logger.error("the reload is called off; the workers that are serving stay")
            self._end_reconfiguring(
                InputError(f"the models stay as they were: {one_line(redact(str(error)))}")
            )
            if old_one_serves:
                return
        self._back_off(worker_id, "it did not load", old_one_serves)

    def _back_off(self, worker_id: int, last_failure: str, old_one_serves: bool = False) -> None:
        backoff = self._backoffs[worker_id]
        backoff.failures += 1
        if backoff.failures > _MAX_RESTARTS and not old_one_serves:
            problem = f"worker {worker_id} failed {backoff.failures} times in a row"
            self._give_up(StartError(f"{problem}; in the end {last_failure}"), [backoff])
        elif not self._table.is_stopping():
            delay = backoff.delay()
            backoff.not_before = monotonic() + delay
            logger.info(
                "starting a new worker %d%s", worker_id, f" in {delay:g} s" if delay else ""
            )

    def _give_up(self, error: StartError, backoffs: list[Backoff]) -> None:
        """Stop the server. Under `--reload`, wait for a file to change before trying again."""
        if self._table.is_stopping():
            return
        if self._watcher is None:
            self._stop(failure=error)
            return
        logger.error("%s\nwaiting for a file to change", error)
        for backoff in backoffs:
            backoff.not_before = math.inf
        self._pool.drain_starting()
