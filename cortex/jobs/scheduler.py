"""Finds an API's active jobs, and runs this process's share of each."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec.structs import replace

from cortex.jobs.batches import BatchConsumer
from cortex.jobs.outputs.tables import write_table
from cortex.jobs.producer import BatchProducer, can_read_input
from cortex.jobs.queues import MessageQueue
from cortex.jobs.runner.process import CannotLoad, InputTypes, RunCall, RunnerProcess, RunnerSetup
from cortex.jobs.state.drift import store_report
from cortex.jobs.state.folder import StorageLock
from cortex.jobs.state.jobs import Round
from cortex.jobs.state.records import EnqueueState, JobOutcome, RunnerCounts
from cortex.jobs.status import job_spec
from cortex.jobs.worker import BackgroundWorker, Stopped, WorkerContext, start_thread
from cortex.lib.errors import BadInput, JobError, StorageError
from cortex.lib.log import logger

_SKIP_SECONDS = 60.0  # how long a job that cannot be run here is left to other workers
_BACKLOG_SECONDS = 2.0  # between updates of the backlog's gauge
_LOADED_SECONDS = 0.01  # between the producer's looks at whether a runner has loaded
_MAX_RESENDS = 10  # how often the batches that the queue has lost are sent again
_MAX_FINISHER_DEATHS = 5  # a round fails once so many workers have died in its last step

RoundKey = tuple[str, int]  # a job's id and a round's number


class JobScheduler(BackgroundWorker):
    """Shares a number of runner processes among an API's active jobs, the oldest first.

    A server gives a job as many as it asks for. `cortex worker` gives it all that it has.
    """

    def __init__(self, context: WorkerContext, runners: int, *, is_server: bool) -> None:
        super().__init__(context)
        self._runners, self._is_server = runners, is_server
        self._runs: dict[RoundKey, JobRun] = {}  # changed only by the scheduler's thread
        self._skipped_until: dict[RoundKey, float] = {}
        self._count_backlog_at = 0.0
        self.on_abort.append(self._abort_runs)

    def run(self) -> None:
        with suppress(Stopped):
            while not self.stopping.is_set():
                self.retry(self._poll)
                self.stopping.wait(2 * self.context.store.poll_seconds)
        for run in self._runs.values():
            run.stop()
        if self.aborted.is_set():  # a run may have been added since
            self._abort_runs()
        for run in self._runs.values():
            run.done.wait()

    def _abort_runs(self) -> None:
        for run in self._runs.copy().values():
            run.abort()

    def _poll(self) -> None:
        """Remove the runs that are done, start new ones, and share out the free runners."""
        active, now, metrics = self.context.store.active(), monotonic(), self.context.metrics
        metrics.active = len(active)
        finished = [key for key, run in self._runs.items() if run.done.is_set()]
        for key in finished:
            self._remove(key)
        self._skipped_until = {key: x for key, x in self._skipped_until.items() if x > now}
        for key in active:
            if not (key in self._runs or key in self._skipped_until or key in finished):
                self._add(key)
        if self._is_server and now > self._count_backlog_at:
            self._count_backlog_at = now + _BACKLOG_SECONDS
            metrics.batches_left = sum(_batches_left(run.round) for run in self._runs.values())
        free = self._runners - sum(len(run.runners) for run in self._runs.values())
        for _, run in sorted(self._runs.items()):
            asked = run.round.start.workers if self._is_server else self._runners
            free -= run.add_runners(min(asked, self._runners), free)

    def _add(self, key: RoundKey) -> None:
        """Start a run for an active round, unless it has ended or cannot be run here."""
        store, (id, number) = self.context.store, key
        try:
            if not (job := store.find(id)) or not (round := job.round(number)):
                (store.root / "active").remove(f"{id}.{number}")
                return
            if store.is_local and not job.owns_output():
                round.end("stopped", "its output folder was removed")
            if round.ended():
                round.clean_up()
                return
            if job.record.is_task != (self.context.spec.kind == "task"):
                raise JobError("the API is of another kind now")
            if not job.owns_output():
                raise JobError(f"{job.output.url} is on another machine, or has been removed")
        except (JobError, StorageError) as error:
            logger.warning("job %s is skipped for now: %s", id, error)
            seconds = 1.0 if isinstance(error, StorageError) else _SKIP_SECONDS
            self._skipped_until[key] = monotonic() + seconds
            return
        logger.info("working on job %s", id)
        self._runs[key] = JobRun(self.context, round, is_owner=self._is_server and store.is_local)
        self._runs[key].start()

    def _remove(self, key: RoundKey) -> None:
        run = self._runs[key]
        if end := run.round.ended():
            text = end.outcome.replace("_", " ") + (f": {end.error}" if end.error else "")
            logger.info("job %s has ended: %s", key[0], text)
        elif run.problem:
            logger.error("job %s is left to other workers: %s", key[0], run.problem)
            self._skipped_until[key] = monotonic() + _SKIP_SECONDS
        del self._runs[key]


def _batches_left(round: Round) -> int:
    """Count the unfinished batches. It is at least 1, as the last step needs a worker too."""
    return max(round.sent().batches - round.progress.count().batches, 1)


class JobRun(BackgroundWorker):
    """Does this process's share of one round of a job.

    Each runner has a thread that consumes batches, and may then take the round's last step. The
    run's own thread watches the round, and starts a producer whenever no worker has one.
    """

    def __init__(self, context: WorkerContext, round: Round, *, is_owner: bool) -> None:
        """If its predictor does not load, an owner ends the job. Others leave it to the rest."""
        super().__init__(context)
        self.round, self._job, self._is_owner = round, round.job, is_owner
        self._lease = lease = round.job.record.queue.lease
        self._lock = threading.Lock()  # guards runners and _failed_loads
        self.runners: dict[threading.Thread, RunnerProcess] = {}
        self._failed_loads = 0
        self._queue_lock = threading.Lock()  # guards _queue
        self._queue: MessageQueue | None = None
        self._finish_lock = threading.Lock()  # guards the two below
        self._finishing = StorageLock(round.folder / "finishing", lease)
        self._check_finished_at = 0.0
        self._reading = StorageLock(round.folder / "reading", lease)  # for the producer's thread
        # Only the run's own thread changes the rest.
        self._producer: threading.Thread | None = None
        self._can_read: bool | None = None
        self._name, self._status = uuid.uuid4().hex, RunnerCounts(0, 0, False)
        self._stalled: tuple[int, float] | None = None  # the count of done batches, and since when
        self._check_losses_at = 0.0

    def add_runners(self, wanted: int, most: int) -> int:
        """Start up to `most` more runners, so as to have `wanted`. Return how many."""
        wanted = 1 if self._job.record.is_task else wanted
        count = max(min(wanted - len(self.runners), most), 0)
        setup = partial(self._runner_setup, wanted)
        with self._lock:
            for _ in range(0 if self.stopping.is_set() else count):
                runner = RunnerProcess(self, len(self.runners), setup, self._job.folder)
                self.runners[start_thread(self._fail_on_error, self._consume, runner)] = runner
        return count

    def run(self) -> None:
        round, poll_seconds = self.round, self._job.store.poll_seconds
        while not self.stopping.is_set():
            self._fail_on_error(self.retry, self._poll)
            self.stopping.wait(poll_seconds)
        with self._lock:
            threads = [*self.runners, *filter(None, [self._producer])]
        for thread in threads:
            while thread.is_alive():
                thread.join(poll_seconds)
                with suppress(StorageError, JobError):
                    self._stop_if_ended()
        with suppress(StorageError, JobError):
            if self._queue:
                self._queue.close()
            (round.folder / "workers").remove(self._name)
            if round.ended():
                round.clean_up()

    def _fail_on_error(self, work: Callable[..., object], *arguments: object) -> None:
        """Call `work`, and end the round if it fails."""
        try:
            work(*arguments)
        except Stopped:
            pass
        except CannotLoad as error:
            self._on_failed_load(str(error))
        except BadInput as error:
            self._fail("enqueue_failed", str(error))
        except JobError as error:
            self._fail("worker_error", str(error))
        except Exception as error:
            logger.exception("job %s has failed unexpectedly", self._job.id)
            self._fail("unexpected_error", ascii(error))

    def _on_failed_load(self, problem: str) -> None:
        with self._lock:
            self._failed_loads += 1
            is_the_last = self._failed_loads == len(self.runners)
        if not is_the_last:
            logger.warning("job %s goes on with one worker less", self._job.id)
            return
        self.problem = problem
        # With models.json there, another worker has loaded the predictor, and can go on.
        with suppress(Stopped):
            if self._is_owner or not self.retry(self._job.folder.has, "models.json"):
                self._fail("worker_error", problem)
        self.stop()

    def _fail(self, outcome: JobOutcome, error: str) -> None:
        with suppress(Stopped):
            self._end(outcome, error)
        self.abort()

    def _end(self, outcome: JobOutcome, error: str | None) -> None:
        if self.retry(self.round.end, outcome, error):
            self.context.metrics.count_ending(outcome)

    def _open_queue(self) -> MessageQueue:
        with self._queue_lock:
            self._queue = self._queue or self.retry(self.round.queue.open)
            return self._queue

    # These run on the thread of a runner.

    def _runner_setup(self, processes: int) -> RunnerSetup:
        job = self._job
        return RunnerSetup(processes, job.record.max_tries, job_spec(self.round), job.options)

    def _consume(self, runner: RunnerProcess) -> None:
        try_finish = partial(self._try_finish, runner)
        with runner:
            if self._job.record.is_task:  # a task has only the last step
                while not self.stopping.is_set():
                    try_finish(False)
                    self.stopping.wait(self._job.store.poll_seconds)
            else:
                runner.load()
                BatchConsumer(runner, self._open_queue(), self.round, try_finish).run()

    def _try_finish(self, runner: RunnerProcess, has_worked: bool) -> None:
        """Take the round's last step, if every batch is done and no other worker has taken it."""
        if not self._finish_lock.acquire(blocking=has_worked):
            return
        try:
            if has_worked or monotonic() > self._check_finished_at:
                self._check_finished_at = monotonic() + 2 * self._job.store.poll_seconds
                if self.retry(self._acquire_last_step):
                    with self._finishing.held(on_loss=self.abort):
                        if not self.retry(self.round.ended):  # the last holder may have ended it
                            runner.is_busy = True
                            self._end(*self._last_step(runner))
                    self.stop()
        finally:
            self._finish_lock.release()

    def _acquire_last_step(self) -> bool:
        total = self._job.total()
        if total is None or self.round.progress.count().batches < total.batches:
            return False
        return self.round.ended() is None and self._finishing.try_acquire()

    def _last_step(self, runner: RunnerProcess) -> tuple[JobOutcome, str | None]:
        """Write any table, and run the task or `on_job_complete`. Return how the round ends."""
        job, counts = self._job, self.retry(self.round.progress.count)
        if self._finishing.deaths >= _MAX_FINISHER_DEATHS:
            return "worker_error", f"its workers have died {self._finishing.deaths} times"
        if job.options.output_format != "jsonl":
            self.retry(write_table, job, counts.batches)
        self.retry(store_report, job)
        if self.context.spec.predictor.code:
            result = runner.call(RunCall(job.id, is_job_complete=not job.record.is_task))
            if result.error is not None:
                return "worker_error", result.cause
        return "completed_with_failures" if counts.failed_rows else "succeeded", None

    # These run on the run's own thread, but for `_produce` and `_await_input_types`.

    def _poll(self) -> None:
        """Report this worker's status, and see that every batch gets into the queue."""
        if self._stop_if_ended():
            return
        with self._lock:
            alive = [runner for thread, runner in self.runners.items() if thread.is_alive()]
        running, is_busy = sum(x.is_loaded for x in alive), any(x.is_busy for x in alive)
        self._report(RunnerCounts(len(alive) - running, running, is_busy))
        if self._producer and self._producer.is_alive():
            return
        if not (sent := self.round.sent()).is_done:
            self._stalled = None
            if self._can_read is None:
                self._can_read = self._is_owner or can_read_input(self.round)
            if self._can_read:
                self._producer = start_thread(self._fail_on_error, self._produce)
        elif is_busy:
            self._stalled = None
        elif not self._job.record.is_task and monotonic() > self._check_losses_at:
            self._check_losses_at = monotonic() + self._lease / 2
            self._resend_lost_batches(sent)

    def _stop_if_ended(self) -> bool:
        """Stop this run if the round has ended or timed out, and tell whether it has."""
        if self.round.end_if_overdue():
            self.context.metrics.count_ending("timed_out")
        if (end := self.round.ended()) and end.is_complete:
            self.stop()  # gently, so that user code gets to close its files
        elif end:
            self.abort()
        return end is not None

    def _produce(self) -> None:
        """Queue the batches, unless another worker is doing so."""
        # It waits before it takes the lock, as the model may load elsewhere and never here.
        input_types = None if self.context.spec.predictor.has_code else self._await_input_types()
        if self.retry(self._reading.try_acquire):
            with self._reading.held():
                BatchProducer(self, self.round, self._open_queue(), input_types).run()

    def _await_input_types(self) -> InputTypes:
        """Wait for a runner here to load the model. With no runner, no type is known."""
        while True:
            with self._lock:
                runners = list(self.runners.values())
            loaded = [each.input_types for each in runners if each.input_types]
            if loaded or not runners:
                return loaded[0] if loaded else InputTypes()
            if self.stopping.wait(_LOADED_SECONDS):
                raise Stopped

    def _report(self, status: RunnerCounts) -> None:
        """Store this worker's status, if its counts have changed or it is about to expire."""
        last, now = self._status, time.time()
        is_same = (status.initializing, status.running) == (last.initializing, last.running)
        if not is_same or now > last.until - self._lease / 2:
            status = replace(status, until=now + self._lease)
            (self.round.folder / "workers").put(self._name, status)
            self._status = status

    def _resend_lost_batches(self, sent: EnqueueState) -> None:
        """Have the missing batches queued again, once the queue has long been empty and idle.

        A queue may be purged, or let a message expire. A wrong count costs only a duplicate.
        """
        round, queue, now = self.round, self._open_queue(), monotonic()
        done, stalled, self._stalled = round.progress.count().batches, self._stalled, None
        if done >= sent.batches or queue.depth() or any(x.is_busy for x in round.workers()):
            return
        self._stalled = stalled if stalled and stalled[0] == done else (done, now)
        if now > self._stalled[1] + queue.lag_seconds + self._lease:
            problem = f"{queue.url} has lost {sent.batches - done} batches"
            if sent.repeats >= _MAX_RESENDS:
                self._fail("unexpected_error", f"{problem}, and has done so {_MAX_RESENDS} times")
            else:
                logger.warning("%s; they are sent again", problem)
                round.folder.put("sent.json", EnqueueState(repeats=sent.repeats + 1))
