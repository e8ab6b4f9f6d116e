"""One worker's part in one round of a job: its lanes, and a watch over the round."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from cortex.jobs.queues.base import Queue
from cortex.jobs.state.folder import Claim
from cortex.jobs.state.jobs import Round
from cortex.jobs.state.records import COMPLETE, EnqueueState, JobOutcome, WorkerStatus
from cortex.jobs.work.finish import Finish
from cortex.jobs.work.lane import Lane
from cortex.jobs.work.patience import Left, Patience
from cortex.jobs.work.seat import CannotLoad
from cortex.jobs.work.sender import Sender, can_read
from cortex.jobs.work.workplace import Workplace
from cortex.lib.errors import BadInput, JobError, StorageError
from cortex.lib.log import logger

_MAX_REPEATS = 10


class Shift:
    """An `is_owner` ends the job if it cannot do its part. Any other worker leaves it to others."""

    def __init__(self, place: Workplace, round: Round, *, is_owner: bool) -> None:
        self.round = round
        self.done = threading.Event()
        self.problem: str | None = None  # why it has left, if not because it was to
        self._place, self._is_owner = place, is_owner
        self._patiently = Patience(place.metrics)
        self._lease = round.job.record.queue.lease
        self._finish = Finish(place, round, self._patiently)
        self._reading = Claim(round.folder / "reading", self._lease)
        self._reader: threading.Thread | None = None
        self._can_read: bool | None = None
        self._lock = threading.Lock()  # guards _lanes and _failed
        self._lanes: dict[threading.Thread, Lane] = {}
        self._failed = 0
        self._opening = threading.Lock()  # guards _queue
        self._queue: Queue | None = None
        self._name, self._presence = uuid.uuid4().hex, WorkerStatus(0, 0, False)
        self._quiet: tuple[int, float] | None = None  # so many batches done, since then
        self._look_at = 0.0

    def start(self) -> None:
        threading.Thread(target=self._watch, name="cortex-shift", daemon=True).start()

    @property
    def lanes(self) -> int:
        return len(self._lanes)

    def add_lane(self, seats: int) -> None:
        with self._lock:
            if not self._patiently.leaving.is_set():
                lane = Lane(self._place, self.round, self._patiently, self.lanes, seats)
                self._lanes[self._thread(partial(lane.run, self._open, self._finish))] = lane

    def leave(self) -> None:
        """After the batches in hand."""
        self._patiently.leaving.set()

    def abandon(self) -> None:
        self._patiently.give_up()
        with self._lock:
            for lane in self._lanes.values():
                lane.seat.kill()

    def _open(self) -> Queue:
        with self._opening:
            self._queue = self._queue or self._patiently(self.round.open_queue)
            return self._queue

    def _thread(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(None, self._guarded, "cortex-lane", [work], daemon=True)
        thread.start()
        return thread

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Left:
            pass
        except CannotLoad as error:
            self._cannot_load(str(error))
        except JobError as error:
            self._end("enqueue_failed" if isinstance(error, BadInput) else "worker_error", error)
        except Exception as error:
            logger.exception("job %s has met a fault", self.round.job.id)
            self._end("unexpected_error", ascii(error))

    def _cannot_load(self, problem: str) -> None:
        with self._lock:
            self._failed += 1
            is_the_last = self._failed == self.lanes
        if not is_the_last:
            logger.warning("job %s goes on with one worker less", self.round.job.id)
            return
        with suppress(Left):
            if self._is_owner or not self._patiently(self.round.job.folder.has, "models.json"):
                self._end("worker_error", problem)
        self.problem = problem
        self.leave()

    def _end(self, outcome: JobOutcome, error: object = None) -> None:
        with suppress(Left):
            if self._patiently(self.round.end, outcome, error and str(error)):
                self._place.metrics.ended(outcome)
        self.abandon()

    # The watch.

    def _watch(self) -> None:
        patiently, round = self._patiently, self.round
        while not patiently.leaving.is_set():
            self._guarded(partial(patiently, self._look))
            patiently.leaving.wait(round.job.jobs.look_seconds)
        with self._lock:
            threads = [*self._lanes, *filter(None, [self._reader])]
        for thread in threads:
            while thread.is_alive():
                thread.join(round.job.jobs.look_seconds)
                with suppress(StorageError, JobError):
                    self._heed_the_end()
        with suppress(StorageError, JobError):
            if self._queue:
                self._queue.close()
            (round.folder / "workers").remove(self._name)
            if round.ending():
                round.tidy()
        self.done.set()

    def _heed_the_end(self) -> bool:
        if self.round.is_overdue() and self.round.end("timed_out"):
            self._place.metrics.ended("timed_out")
        if (ending := self.round.ending()) and ending.outcome in COMPLETE:
            self.leave()  # so that user code gets to close its files
        elif ending:
            self.abandon()
        return ending is not None

    def _look(self) -> None:
        if self._heed_the_end():
            return
        with self._lock:
            seats = [lane.seat for thread, lane in self._lanes.items() if thread.is_alive()]
        running, is_busy = sum(x.is_loaded for x in seats), any(x.is_busy for x in seats)
        self._report(WorkerStatus(len(seats) - running, running, is_busy))
        if self._reader and self._reader.is_alive():
            return
        if not (sent := self.round.sent()).is_done:
            self._quiet = None
            if self._can_read is None:
                self._can_read = self._is_owner or can_read(self.round)
            if self._can_read and self._reading.take():
                self._reader = self._thread(self._read)
        elif is_busy:
            self._quiet = None
        elif not self.round.job.record.is_task and time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + self._lease / 2
            self._look_for_losses(sent)

    def _read(self) -> None:
        with self._reading.held():
            Sender(self._place.spec, self.round, self._open(), self._patiently).run()

    def _report(self, presence: WorkerStatus) -> None:
        last, now = self._presence, time.time()
        is_same = (presence.initializing, presence.running) == (last.initializing, last.running)
        if not is_same or now > last.until - self._lease / 2:
            presence = replace(presence, until=now + self._lease)
            (self.round.folder / "workers").put(self._name, presence)
            self._presence = presence

    def _look_for_losses(self, sent: EnqueueState) -> None:
        """A queue may be purged, or let a message expire. A count that is wrong costs only a
        duplicate, and only after it has been wrong for longer than counts lag.
        """
        round, queue, now = self.round, self._open(), time.monotonic()
        done, quiet, self._quiet = round.tally.count().batches, self._quiet, None
        if done >= sent.batches or queue.depth() or any(x.is_busy for x in round.presences()):
            return
        self._quiet = quiet if quiet and quiet[0] == done else (done, now)
        if now > self._quiet[1] + queue.lag_seconds + self._lease:
            problem = f"{queue.place} has lost {sent.batches - done} batches"
            if sent.repeats >= _MAX_REPEATS:
                self._end("unexpected_error", f"{problem}, and has done so {_MAX_REPEATS} times")
            else:
                logger.warning("%s; they are sent again", problem)
                round.folder.put("sent.json", EnqueueState(repeats=sent.repeats + 1))
