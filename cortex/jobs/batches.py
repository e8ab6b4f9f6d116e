"""Turns the messages of a job's batches into stored results, each kept once and counted once."""

from collections.abc import Callable, Sequence
from time import perf_counter

from cortex.jobs.consumer import DELIVERED_TOO_OFTEN, MAX_DELIVERIES, Consumer
from cortex.jobs.queues import MessageQueue, QueueMessage
from cortex.jobs.runner.process import MAX_CRASHES, ResultLines, RunnerDied, RunnerProcess
from cortex.jobs.state.drift import store_batch
from cortex.jobs.state.jobs import BatchMarker, Round
from cortex.jobs.state.records import BatchHeader, JobBatch, decode_message, encode_message
from cortex.jobs.state.results import errors_in, part_name, replace_lines
from cortex.lib.errors import JobError

_MAX_FIRST_CRASHES = 20  # the job ends if each of its first so many rows crashes the predictor


class BatchConsumer(Consumer[JobBatch]):
    """Scores one batch of a round at a time.

    It creates the batch's results only if they are absent, then writes its marker, and only then
    is the message deleted. If the worker dies in between, the next to get the message goes on.
    """

    def __init__(
        self,
        runner: RunnerProcess,
        queue: MessageQueue,
        round: Round,
        try_finish: Callable[[bool], None],
    ) -> None:
        """`try_finish` is called when the queue is empty, with True the first time after work."""
        super().__init__(runner, queue, round.job.record.queue.lease)
        self._round, self._job, self._try_finish = round, round.job, try_finish
        self._has_worked = True
        self._first_crashes: int | None = 0  # None once the predictor has survived a row

    def receive(self) -> QueueMessage | None:
        if self._has_worked:  # do not wait, as that batch may have been the job's last
            return self.retry(self.queue.receive, self.lease, 0)
        return super().receive()

    def on_idle(self) -> None:
        self.runner.is_busy = False
        self._try_finish(self._has_worked)
        self._has_worked = False

    def parse(self, message: QueueMessage) -> JobBatch | None:
        header, rows = decode_message(message.body)
        ours = self.context.spec.name, self._job.id, self._round.number
        if isinstance(header, BatchHeader) and (header.api, header.job, header.round) == ours:
            return JobBatch(header, rows)
        return None

    def process(self, batch: JobBatch, message: QueueMessage) -> bool:
        self.worker.raise_if_stopping()
        self.runner.is_busy = self._has_worked = True
        round, job, retry = self._round, self._job, self.retry
        index, is_in_storage = batch.header.index, not batch.header.count
        name, seconds, failed = part_name(index), 0.0, None
        if (lines := retry(round.results.read, name)) is None:
            if (whole := retry(job.stored_batch, index) if is_in_storage else batch) is None:
                return True  # a duplicate of a batch that an earlier round has done
            began = perf_counter()
            lines, tried, failed = self._score(whole, message.deliveries)
            seconds = perf_counter() - began
            if retry(round.results.create, name, lines):
                self.context.metrics.count_batch(
                    job.id, tried, failed, seconds, has_failed=failed > 0
                )
            else:  # another worker was first
                lines, failed = retry(round.results.read, name) or lines, None
        if round.number:
            retry(job.parts.put, name, lines)
        failed = len(errors_in(lines)) if failed is None else failed
        count = batch.header.count or lines.count(b"\n")
        marker = BatchMarker(index, round.number, int(seconds * 1e6), count, failed)
        retry(round.progress.add, marker)
        if is_in_storage and not failed:
            retry(job.batches.remove, index)
        return True

    def _score(self, batch: JobBatch, deliveries: int) -> tuple[bytes, int, int]:
        """Return a batch's result lines, and how many rows were tried and have failed.

        A later round tries only the rows that have failed before.
        """
        job, index = self._job, batch.header.index
        earlier = self.retry(job.parts.read, part_name(index)) if self._round.number else None
        positions = range(batch.header.count) if earlier is None else list(errors_in(earlier))
        while True:
            if deliveries > MAX_DELIVERIES:
                scored = self._fail(batch, positions, DELIVERED_TOO_OFTEN)
            else:
                scored = self._run_despite_crashes(batch, positions)
            lines, failed = scored.lines, scored.failed
            if scored.drift:
                self.retry(store_batch, job, index, scored.drift)
            pauses = self.worker.pauses
            if failed:  # keep the input for `cortex job failures` and `retry`
                self.retry(job.batches.put, index, encode_message(batch.header, batch.rows))
            # If storage was down, the rows may have failed because user code met the same outage.
            if self.worker.pauses == pauses:
                lines = replace_lines(earlier, positions, lines) if earlier else lines
                return lines, len(positions), failed

    def _run_despite_crashes(self, batch: JobBatch, positions: Sequence[int]) -> ResultLines:
        """Run the rows. After a crash, go on with one row, then two, then four, to find the cause.

        After a hang, go on with single rows, as each further hang costs a whole timeout.
        """
        parts: list[ResultLines] = []
        done, size, growth, crashes = 0, len(positions), 2, 0
        while part := positions[done : done + size]:
            try:
                parts.append(self.runner.run_rows(batch, part))
                size, self._first_crashes = size * growth, None
            except RunnerDied as death:
                size, growth = 1, 1 if death.is_timeout else 2
                crashes += len(part) == 1
                if crashes < MAX_CRASHES:
                    continue
                self._count_crashed_row(str(death))
                parts.append(self._fail(batch, part, str(death)))
            done, crashes = done + len(part), 0
        lines, failed = b"".join(x.lines for x in parts), sum(x.failed for x in parts)
        return ResultLines(lines, failed, parts[0].drift if parts else None)

    def _count_crashed_row(self, problem: str) -> None:
        if self._first_crashes is not None:
            self._first_crashes += 1
            if self._first_crashes >= _MAX_FIRST_CRASHES:
                raise JobError(f"on each of the first {_MAX_FIRST_CRASHES} rows, {problem}")

    def _fail(self, batch: JobBatch, positions: Sequence[int], problem: str) -> ResultLines:
        from cortex.jobs.inputs.rows import RowError, rows_of  # imports NumPy

        errors = [RowError(problem)] * len(positions)
        return ResultLines(rows_of(batch, self._job.options).lines(positions, errors), len(errors))
