"""Reads a job's input, and queues the batches that a round still needs."""

from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from cortex.jobs.inputs.reader import ColumnTypes, InputReader
from cortex.jobs.outputs.tables import parquet_writer
from cortex.jobs.queues import MessageQueue
from cortex.jobs.runner.process import InputTypes
from cortex.jobs.state.jobs import BatchMarker, Round
from cortex.jobs.state.records import BatchHeader, InputList, InputSize, encode_message
from cortex.jobs.worker import BackgroundWorker, Stopped
from cortex.lib.errors import BadInput, NotInStorage
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.table.cells import cell_type_of
from cortex.lib.wording import listing

MAX_AHEAD_BYTES = 256 * 1024**2  # queued at once, so that no queue holds all of a huge input
_SEND_COUNT, _SEND_BYTES = 10, 1024**2  # messages are gathered until they reach either
_CHECKPOINT_SECONDS = 1.0


def can_read_input(round: Round) -> bool:
    """Tell whether this machine can read a job's input, which may be local to another."""
    inputs = round.job.folder.get("inputs.json", InputList)
    local = [x for x in inputs.files if not urls.is_remote(x.url)] if inputs else []
    if not local:
        return True
    try:
        return round.folder.stores.of(local[0].url).stat(local[0].url).tag == local[0].tag
    except NotInStorage:
        return False


class BatchProducer:
    """Queues a round's batches, from where the last producer stopped."""

    def __init__(
        self,
        worker: BackgroundWorker,
        round: Round,
        queue: MessageQueue,
        input_types: InputTypes | None,
    ) -> None:
        """`input_types` are those of a model with no code, and None for any other predictor."""
        self._input_types = input_types
        self._worker, self._retry = worker, worker.retry
        self._round, self._job, self._queue = round, round.job, queue
        self._sent = worker.retry(round.sent)
        self._shard: tuple[range, dict[int, BatchMarker]] = range(0), {}  # as last listed
        self._unsent: list[bytes] = []
        self._checkpoint_at = monotonic() + _CHECKPOINT_SECONDS
        self._count = self._bytes = self._bytes_at_depth_check = 0

    def run(self) -> None:
        """Queue every batch that is not done. Raises Stopped or BadInput."""
        if self._sent.is_done:  # by another worker, while this one loaded its model
            return
        total = self._retry(self._job.total)
        if total and all(map(self._marker, range(total.batches))):
            # Only batches with failures are left. They are in storage, so the input is not needed.
            for index in filter(self._is_needed, range(total.batches)):
                self._add(encode_message(self._header(index)), index)
        else:
            total = self._read_input()
            self._retry(self._job.folder.put, "total.json", total)
        self._flush(total.batches, is_done=True)

    def _read_input(self) -> InputSize:
        job = self._job
        if (inputs := self._retry(job.folder.get, "inputs.json", InputList)) is None:
            raise BadInput(f"{job.folder.url_of('inputs.json')} has been removed")
        reader = InputReader(
            job.folder.stores, inputs.files, job.options, self._read_block, inputs.stops_on_doubt
        )
        index = first = 0
        types, has_code = self._column_types(reader), self._input_types is None
        for batch in reader.batches(job.record.batch_size, types, has_code=has_code):
            count = batch.count
            if (marker := self._marker(index)) and marker.rows != count:
                raise BadInput(f"batch {index} had other rows when the job began; submit it anew")
            if self._is_needed(index):
                header = replace(self._header(index), first=first, count=count, table=batch.table)
                self._add(encode_message(header, batch.encoded()), index)
            index, first = index + 1, first + count
        if job.options.output_format == "parquet" and job.options.keep:
            self._flush(index)  # so that the last batches are scored meanwhile
            parquet_writer()  # names the extra, if this machine lacks it
            from cortex.jobs.outputs.kept import save_kept_types  # imports pyarrow

            self._retry(save_kept_types, job, inputs.files, self._read_block)
        return InputSize(index, first)

    def _read_block(self, read: Callable[[], bytes]) -> bytes:
        self._worker.raise_if_stopping()
        return self._retry(read)

    def _column_types(self, reader: InputReader) -> ColumnTypes | None:
        """Return the CSV columns' types, or None if a model's signature gives them all."""
        if inputs := self._input_types:
            return None if inputs.are_all_known else reader.column_types(inputs.known)
        predictor = self._worker.context.spec.predictor
        found, given = reader.column_types(), self._job.options.reading.types
        types = dict(found.types)
        for field in predictor.signature.inputs if predictor.signature else ():
            if field.name in types and field.name not in given:
                types[field.name] = cell_type_of(field.type) or "text"
        for kind in sorted(set(types.values())):
            names = listing(name for name, each in types.items() if each == kind and name)
            logger.info("columns read as %s: %s", kind, names)
        return replace(found, types=types)

    def _header(self, index: int) -> BatchHeader:
        """Return a header with no rows, which says that the batch is in storage."""
        return BatchHeader(self._job.record.api_name, self._job.id, self._round.number, index)

    def _marker(self, index: int) -> BatchMarker | None:
        if index not in self._shard[0]:
            self._shard = self._retry(self._round.progress.shard_of, index)
        return self._shard[1].get(index)

    def _is_needed(self, index: int) -> bool:
        return index >= self._sent.batches and not self._round.progress.is_done(self._marker(index))

    def _add(self, body: bytes, index: int) -> None:
        self._count += 1
        self._bytes += len(body)
        if not self._queue.can_carry(body):
            self._retry(self._job.batches.put, index, body)
            body = encode_message(self._header(index))
        self._unsent.append(body)
        is_full = len(self._unsent) >= _SEND_COUNT or sum(map(len, self._unsent)) >= _SEND_BYTES
        if is_full or self._count == 1:  # the first goes at once, so that work can begin
            self._flush(index + 1)
        if self._bytes > self._bytes_at_depth_check + MAX_AHEAD_BYTES // 16:
            self._flush(index + 1)
            self._wait_for_consumers()

    def _flush(self, next_index: int, *, is_done: bool = False) -> None:
        """Send the gathered messages, and now and then record how far the round is queued."""
        self._worker.raise_if_stopping()
        if self._unsent:
            self._retry(self._queue.send, self._unsent)
            self._unsent = []
        if is_done or monotonic() > self._checkpoint_at:
            sent = replace(self._sent, batches=next_index, is_done=is_done)
            self._retry(self._round.folder.put, "sent.json", sent)
            self._checkpoint_at = monotonic() + _CHECKPOINT_SECONDS

    def _wait_for_consumers(self) -> None:
        self._bytes_at_depth_check = self._bytes
        most = max(MAX_AHEAD_BYTES * self._count // self._bytes, 4 * self._round.start.workers)
        while self._retry(self._queue.depth) > most:
            if self._worker.stopping.wait(self._job.store.poll_seconds):
                raise Stopped
