"""One thread's work on a job: batches while there are any, and then perhaps the last step."""

from collections.abc import Callable
from functools import partial

from cortex.jobs.queues.base import Queue
from cortex.jobs.runner.orders import Assignment, Loaded
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.jobs import Round
from cortex.jobs.state.records import BatchHeader, JobBatch, MessageHeader, PinnedModels
from cortex.jobs.status import job_spec
from cortex.jobs.work.batch_work import BatchWork
from cortex.jobs.work.finish import Finish
from cortex.jobs.work.mailbox import Mailbox, leased
from cortex.jobs.work.patience import Left, Patience
from cortex.jobs.work.seat import Seat
from cortex.jobs.work.workplace import Workplace


class Lane:
    def __init__(
        self, place: Workplace, round: Round, patiently: Patience, number: int, seats: int
    ) -> None:
        self._place, self._round, self._patiently, self._seats = place, round, patiently, seats
        self.seat = Seat(
            place, patiently, number, self._assignment, partial(agrees, round.job.folder)
        )

    def run(self, queue: Callable[[], Queue], finish: Finish) -> None:
        """Raises Left or JobError."""
        try:
            if self._round.job.record.is_task:
                while not self._patiently.leaving.is_set():
                    finish.attempt(self.seat, has_news=False)
                    self._patiently.leaving.wait(self._round.job.jobs.look_seconds)
            else:
                self.seat.load()
                self._drain(queue(), finish)
        finally:
            self.seat.close()

    def _drain(self, queue: Queue, finish: Finish) -> None:
        round, patiently, seat = self._round, self._patiently, self.seat
        lease, has_news = round.job.record.queue.lease, True
        mailbox = Mailbox(self._place, queue, lease, patiently)
        work = BatchWork(round, seat, self._place.metrics, patiently)
        while not patiently.leaving.is_set():
            taken = mailbox.take(0 if has_news else queue.poll_seconds, self._is_ours)
            seat.is_busy = taken is not None
            if taken is None:
                finish.attempt(seat, has_news=has_news)
            else:
                message, note, rows = taken
                assert isinstance(note, BatchHeader)
                with leased(queue, message, lease):
                    if patiently.leaving.is_set():
                        raise Left
                    work.do(JobBatch(note, rows), message.deliveries)
                    patiently(queue.delete, message)
            has_news = taken is not None

    def _is_ours(self, note: MessageHeader) -> bool:
        ours = self._round.job.id, self._round.number
        return isinstance(note, BatchHeader) and (note.job, note.round) == ours

    def _assignment(self) -> Assignment:
        place, job = self._place, self._round.job
        return Assignment(
            *(place.options, place.translation, self._seats, job_spec(self._round)),
            *(job.record.order, job.record.max_tries, job.folder.get("models.json", PinnedModels)),
        )


def agrees(job: StateFolder, loaded: Loaded) -> bool:
    """A version may have been published between two runners' looks at storage."""
    if not job.has("models.json"):
        job.create("models.json", loaded.pins)
    return job.get("models.json", PinnedModels) == loaded.pins
