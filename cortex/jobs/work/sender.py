"""Reads a job's input, and queues the batches that its round still needs."""

from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from cortex.config.spec import ApiSpec
from cortex.jobs.inputs.reader import ColumnTypes, InputReader
from cortex.jobs.queues.base import Queue
from cortex.jobs.state.jobs import BatchMarker, Round
from cortex.jobs.state.records import BatchHeader, CellType, InputList, InputSize, encode_message
from cortex.jobs.work.patience import Left, Patience
from cortex.lib.errors import BadInput, NotInStorage
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.wording import listing

MAX_AHEAD_BYTES = 256 * 1024**2  # of the workers, so that no queue holds a copy of a huge input
_GROUP, _GROUP_BYTES = 10, 1024**2  # sent at once
_NOTE_SECONDS = 1.0
_TYPES: dict[str, CellType] = {
    "flo": "number",
    "int": "integer",
    "uin": "integer",
    "boo": "boolean",
}


def can_read(round: Round) -> bool:
    """Not if the input is on another machine."""
    inputs = round.job.folder.get("inputs.json", InputList)
    for file in [x for x in inputs.files if not urls.is_remote(x.url)][:1] if inputs else ():
        try:
            return round.folder.stores.of(file.url).stat(file.url).tag == file.tag
        except NotInStorage:
            return False
    return True


class Sender:
    def __init__(self, spec: ApiSpec, round: Round, queue: Queue, patiently: Patience) -> None:
        self._spec, self._round, self._job = spec, round, round.job
        self._queue, self._patiently = queue, patiently
        self._sent = patiently(round.sent)
        self._marks: tuple[range, dict[int, BatchMarker]] = range(0), {}
        self._group: list[bytes] = []
        self._noted_at = monotonic()
        self._count = self._bytes = self._looked_at = 0

    def run(self) -> None:
        """Raises Left or BadInput."""
        total = self._patiently(self._job.total)
        if total and all(map(self._mark, range(total.batches))):
            for index in filter(self._is_needed, range(total.batches)):  # those that have failed
                self._add(encode_message(self._note(index)), index)
        else:
            total = self._read()
            self._patiently(self._job.folder.put, "total.json", total)
        self._flush(total.batches, is_done=True)

    def _read(self) -> InputSize:
        job, patiently = self._job, self._patiently
        if (inputs := patiently(job.folder.get, "inputs.json", InputList)) is None:
            raise BadInput(f"{job.folder.place('inputs.json')} has been removed")
        stores, order = job.folder.stores, job.record.order
        source = InputReader(stores, inputs.files, order, self._attempt, inputs.stops_on_doubt)
        index = first = 0
        for batch in source.batches(job.record.batch_size, self._types(source)):
            if (mark := self._mark(index)) and mark.rows != len(batch.rows):
                raise BadInput(f"batch {index} had other rows when the job began; submit it anew")
            if self._is_needed(index):
                note = replace(self._note(index), first=first, count=len(batch.rows))
                body = encode_message(replace(note, table=batch.table), batch.encoded())
                self._add(body, index)
            index, first = index + 1, first + len(batch.rows)
        return InputSize(index, first)

    def _attempt(self, read: Callable[[], bytes]) -> bytes:
        if self._patiently.leaving.is_set():
            raise Left
        return self._patiently(read)

    def _types(self, source: InputReader) -> ColumnTypes | None:
        """A bare model's signature gives them later."""
        predictor = self._spec.predictor
        if predictor.code is None and not predictor.has_handlers:
            return None
        found, given = source.column_types(), self._job.record.order.reading.types
        types = dict(found.types)
        for field in predictor.signature.inputs if predictor.signature else ():
            if field.name in types and field.name not in given:
                types[field.name] = _TYPES.get(field.type.replace("bfloat", "float")[:3], "text")
        for kind in sorted(set(types.values())):
            names = listing(name for name, each in types.items() if each == kind and name)
            logger.info("columns read as %s: %s", kind, names)
        return replace(found, types=types)

    def _note(self, index: int) -> BatchHeader:
        return BatchHeader(self._job.record.api_name, self._job.id, self._round.number, index)

    def _mark(self, index: int) -> BatchMarker | None:
        if index not in self._marks[0]:
            self._marks = self._patiently(self._round.tally.around, index)
        return self._marks[1].get(index)

    def _is_needed(self, index: int) -> bool:
        return index >= self._sent.batches and not self._round.tally.is_done(self._mark(index))

    def _add(self, body: bytes, index: int) -> None:
        self._count, self._bytes = self._count + 1, self._bytes + len(body)
        if not self._queue.carries(body):
            self._patiently(self._job.batches.put, index, body)
            body = encode_message(self._note(index))
        self._group.append(body)
        is_full = len(self._group) >= _GROUP or sum(map(len, self._group)) >= _GROUP_BYTES
        if is_full or self._count == 1:
            self._flush(index + 1)
        if self._bytes > self._looked_at + MAX_AHEAD_BYTES // 16:
            self._flush(index + 1)
            self._wait_for_room()

    def _flush(self, upto: int, *, is_done: bool = False) -> None:
        if self._patiently.leaving.is_set():
            raise Left
        if self._group:
            self._patiently(self._queue.send, self._group)
            self._group = []
        if is_done or monotonic() > self._noted_at + _NOTE_SECONDS:
            sent = replace(self._sent, batches=upto, is_done=is_done)
            self._patiently(self._round.folder.put, "sent.json", sent)
            self._noted_at = monotonic()

    def _wait_for_room(self) -> None:
        self._looked_at = self._bytes
        most = max(MAX_AHEAD_BYTES * self._count // self._bytes, 4 * self._round.start.workers)
        while self._patiently(self._queue.depth) > most:
            if self._patiently.leaving.wait(self._job.jobs.look_seconds):
                raise Left
