"""From one batch's message to its stored results, which stand once and count once."""

from time import perf_counter

from cortex.jobs.runner.handle import Died
from cortex.jobs.runner.orders import Worked
from cortex.jobs.state.jobs import BatchMarker, Round, part_name
from cortex.jobs.state.records import JobBatch, encode_message
from cortex.jobs.state.results import amended, errors_in
from cortex.jobs.status import stored_batch
from cortex.jobs.work.mailbox import DELIVERED_TOO_OFTEN, MAX_DELIVERIES
from cortex.jobs.work.patience import Patience
from cortex.jobs.work.seat import MAX_CRASHES, Seat
from cortex.lib.errors import JobError
from cortex.lib.metrics.jobs import JobMetrics

_MAX_HOPELESS = 20  # rows that crash the predictor, before any has not

Places = range | list[int]


class BatchWork:
    """A worker may die between any two steps, and the next one to get the message goes on."""

    def __init__(self, round: Round, seat: Seat, metrics: JobMetrics, patiently: Patience) -> None:
        self._round, self._job, self._seat = round, round.job, seat
        self._metrics, self._patiently = metrics, patiently
        self._hopeless: int | None = 0

    def do(self, batch: JobBatch, deliveries: int) -> None:
        """Raises Left or JobError."""
        round, job, patiently = self._round, self._job, self._patiently
        index, is_stored = batch.note.index, not batch.note.count
        name, seconds, failed = part_name(index), 0.0, None
        if (lines := patiently(round.results.read, name)) is None:
            if (whole := patiently(stored_batch, job, index) if is_stored else batch) is None:
                return  # a duplicate, of one that an earlier round has done
            began = perf_counter()
            lines, tried, failed = self._results(whole, deliveries)
            seconds = perf_counter() - began
            if patiently(round.results.create, name, lines):
                self._metrics.batch(job.id, tried, failed, seconds, has_failed=failed > 0)
            else:
                lines, failed = patiently(round.results.read, name) or lines, None
        if round.number:
            patiently(job.parts.put, name, lines)
        failed = len(errors_in(lines)) if failed is None else failed
        mark = BatchMarker(index, round.number, int(seconds * 1e6), lines.count(b"\n"), failed)
        patiently(round.tally.add, mark)
        if is_stored and not failed:
            patiently(job.batches.remove, index)

    def _results(self, batch: JobBatch, deliveries: int) -> tuple[bytes, int, int]:
        """Its lines, and how many rows were tried and have failed."""
        job, patiently, index = self._job, self._patiently, batch.note.index
        earlier = patiently(job.parts.read, part_name(index)) if self._round.number else None
        places = range(batch.note.count) if earlier is None else list(errors_in(earlier))
        while True:
            if deliveries > MAX_DELIVERIES:
                worked = self._failed(batch, places, DELIVERED_TOO_OFTEN)
            else:
                worked = self._survived(batch, places)
            pauses = patiently.pauses
            if worked.failed:  # for `cortex job failures` and `retry`
                patiently(job.batches.put, index, encode_message(batch.note, batch.rows))
            if patiently.pauses == pauses:  # or user code may have met the same outage
                lines = amended(earlier, list(places), worked.lines) if earlier else worked.lines
                return lines, len(places), worked.failed

    def _survived(self, batch: JobBatch, places: Places) -> Worked:
        """After a crash it goes on with one row, then two, then four, to find which is to blame."""
        parts: list[Worked] = []
        at, size, growth, crashes = 0, len(places), 2, 0
        while part := places[at : at + size]:
            try:
                parts.append(self._seat.work(batch, part))
                size, self._hopeless = size * growth, None
            except Died as death:
                crashes, size, growth = crashes + (len(part) == 1), 1, 2 - death.is_overdue
                if crashes < MAX_CRASHES:
                    continue
                parts.append(self._lost(batch, part, f"the predictor's process {death}"))
            at, crashes = at + len(part), 0
        return Worked(b"".join(x.lines for x in parts), sum(x.failed for x in parts))

    def _lost(self, batch: JobBatch, places: Places, problem: str) -> Worked:
        if self._hopeless is not None:
            self._hopeless += 1
            if self._hopeless >= _MAX_HOPELESS:
                raise JobError(f"on each of the first {_MAX_HOPELESS} rows, {problem}")
        return self._failed(batch, places, problem)

    def _failed(self, batch: JobBatch, places: Places, problem: str) -> Worked:
        from cortex.jobs.inputs.rows import (
            RowError,  # needs NumPy
            rows_of,  # needs NumPy
        )

        rows = rows_of(batch, self._job.record.order)
        return Worked(rows.lines(places, [RowError(problem)] * len(places)), len(places))
