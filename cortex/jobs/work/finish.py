"""A round's last step: the CSV file, and `on_job_complete`. It is the whole of a task."""

import threading
from time import monotonic

from cortex.jobs.runner.orders import Call
from cortex.jobs.state.folder import Claim
from cortex.jobs.state.jobs import Round
from cortex.jobs.state.records import JobOutcome
from cortex.jobs.work.patience import Patience
from cortex.jobs.work.seat import Seat
from cortex.jobs.work.workplace import Workplace

MAX_DEATHS = 5  # of the workers that take it


class Finish:
    """One lane of one worker takes it."""

    def __init__(self, place: Workplace, round: Round, patiently: Patience) -> None:
        self._place, self._round, self._patiently = place, round, patiently
        self._lock = threading.Lock()  # guards the two below
        self._claim = Claim(round.folder / "finishing", round.job.record.queue.lease)
        self._look_at = 0.0

    def attempt(self, seat: Seat, *, has_news: bool) -> None:
        """Raises Left or JobError."""
        if not self._lock.acquire(has_news):
            return
        try:
            if has_news or monotonic() > self._look_at:
                self._look_at = monotonic() + 2 * self._round.job.jobs.look_seconds
                if self._patiently(self._is_ours):
                    self._take(seat)
        finally:
            self._lock.release()

    def _is_ours(self) -> bool:
        """By the marks in storage. No count of the queue's is asked for."""
        round, total = self._round, self._round.job.total()
        if total is None or round.tally.count().batches < total.batches:
            return False
        return round.ending() is None and self._claim.take()

    def _take(self, seat: Seat) -> None:
        def lose() -> None:
            self._patiently.give_up()
            seat.kill()

        round, patiently = self._round, self._patiently
        with self._claim.held(lose):
            if patiently(round.ending) is None:  # the last holder may have let go just now
                seat.is_busy = True
                outcome, error = self._outcome(seat)
                if patiently(round.end, outcome, error):
                    self._place.metrics.ended(outcome)
        patiently.leaving.set()

    def _outcome(self, seat: Seat) -> tuple[JobOutcome, str | None]:
        job, counts = self._round.job, self._patiently(self._round.tally.count)
        if self._claim.deaths >= MAX_DEATHS:
            return "worker_error", f"its workers have died {self._claim.deaths} times"
        if job.record.order.output_format == "csv":
            from cortex.jobs.csv_results import write_csv

            self._patiently(write_csv, job, counts.batches)
        if self._place.spec.predictor.code:
            called = seat.call(Call(job.id, is_last=not job.record.is_task))
            if called.error is not None:
                return "worker_error", called.cause
        return "completed_with_failures" if counts.failed_rows else "succeeded", None
