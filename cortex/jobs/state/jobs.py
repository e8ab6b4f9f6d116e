"""Stores an API's batch jobs and tasks. A job runs in rounds: round 0, and one for each retry.

    active/<id>.<round>       an empty file, until the round has ended
    recent/<id>               an empty file for each of the newest 20 jobs that have ended
    jobs/<id>/
      job.json                JobRecord
      inputs.json             InputList; items that came over HTTP are in items.jsonl
      total.json              InputSize
      models.json             PinnedModels
      done/<batch // 1000>/   an empty file for each finished batch, named by its BatchMarker
      batches/<batch>         the message of a batch that has failures, or was too large to send
      results/, parts/        results that have no output folder; those to be joined as one table
      kept.json, kept.parquet  KeptTypes and the kept columns, for results in Parquet
      drift/<batch>, drift.json  each batch's BatchDrift, and the DriftReport that they add up to
      rounds/<n>/
        start.json, sent.json, end.json    RoundStart, EnqueueState, RoundEnd
        reading/, finishing/  a StorageLock for reading the input, and one for the last step
        workers/              each worker's RunnerCounts
        results/              a retry's results, on their way to the output
        queue.sqlite          the round's queue, if that is local

An output folder holds `_job.json` (OutputOwner) and the files that `results` describes. Only
`cortex prune` removes a job's state. Every method here raises StorageError or JobError.
"""

import hashlib
import itertools
import os
import re
import threading
import time
from collections.abc import Iterator
from copy import copy
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from cortex.config.spec import ApiSpec, QueueSpec
from cortex.jobs.queues import MessageQueue
from cortex.jobs.queues.sqlite import SqliteQueue, delete_sqlite_queue
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.records import (
    OWNER_FILE,
    BatchHeader,
    EnqueueState,
    InputSize,
    JobBatch,
    JobOutcome,
    JobRecord,
    OutputOwner,
    RoundEnd,
    RoundStart,
    RunnerCounts,
    decode_message,
    storable,
)
from cortex.lib.errors import JobError
from cortex.lib.storage import urls
from cortex.lib.storage.local import remove_partial_files, translate_os_errors
from cortex.lib.storage.stores import Stores

JOB_ID = re.compile(r"[0-9a-f]{20}")
MAX_RECENT = 20
_ACTIVE = re.compile(rf"({JOB_ID.pattern})\.([0-9]+)")
_MARKER = re.compile(r"[0-9]+(-[0-9]+){4}")
_SHARD_SIZE = 1000  # markers in a folder, which is one page of an S3 listing


def state_root(spec: ApiSpec, state_dir: Path) -> str:
    """Return the path or URL of an API's state folder."""
    if spec.jobs.state:
        return urls.join(spec.jobs.state, spec.name)
    if spec.metadata_root:
        return urls.join(spec.metadata_root, "cortex-serve")
    # Two projects of one name on one machine must not take each other's work.
    code, models = spec.predictor.code, spec.predictor.models
    origin = spec.home
    if origin is None and code:
        origin = code.project if os.path.isdir(code.project) else None
    elif origin is None and models:
        origin = urls.shown(models.folder or str(models.named[0].path))
    digest = hashlib.sha256(os.fsencode(origin or "")).hexdigest()[:8]
    return str(state_dir / "jobs" / f"{spec.name}-{digest}")


class JobStore:
    """Finds and lists the jobs in an API's state folder."""

    def __init__(self, stores: Stores, root: str, state_dir: Path) -> None:
        self.root = StateFolder(stores, root)
        self.strays = self.root / "strays"  # copies of messages that could not be read
        self.state_dir = state_dir
        self.is_local = not urls.is_remote(root)
        self.poll_seconds = 0.1 if self.is_local else 1.0
        # Reusing a round's Progress saves listing all its markers for each status request.
        self.progress_of = lru_cache(maxsize=64)(
            lambda id, round: Progress(self.root / "jobs" / id / "done", round)
        )

    def make_private(self) -> None:
        """Create a local state folder that only this user can read, as it will hold inputs."""
        if self.is_local:
            with translate_os_errors(self.root.url):
                Path(self.root.url).mkdir(0o700, parents=True, exist_ok=True)

    def find(self, id: str) -> "Job | None":
        """Return the job with this id, or None."""
        folder = self.root / "jobs" / id
        record = folder.get("job.json", JobRecord) if JOB_ID.fullmatch(id) else None
        return Job(self, record) if record else None

    def active(self) -> list[tuple[str, int]]:
        """Return the id and round of each job that has not ended, the oldest first."""
        matches = map(_ACTIVE.fullmatch, (self.root / "active").names())
        return [(each[1], int(each[2])) for each in matches if each]

    def recent(self) -> list[str]:
        """Return the ids of the jobs that are active or have lately ended, the newest first."""
        ids = {*(self.root / "recent").names(), *(id for id, _ in self.active())}
        return sorted(ids, reverse=True)[:MAX_RECENT]


class Job:
    """Gives access to one job's folders and rounds."""

    def __init__(self, store: JobStore, record: JobRecord) -> None:
        self.store, self.record, self.id = store, record, record.id
        self.options = options = record.options
        self.folder = folder = store.root / "jobs" / record.id
        self.batches = folder / "batches"
        self.output = StateFolder(folder.stores, options.output or folder.url_of("results"))
        # Each batch's results, as JSON lines.
        self.parts = self.output if options.output_format == "jsonl" else folder / "parts"

    def total(self) -> InputSize | None:
        """Return the size of the input, or None until it has been read to its end."""
        return InputSize(0, 0) if self.record.is_task else self.folder.get("total.json", InputSize)

    def stored_batch(self, index: int) -> JobBatch | None:
        """Return a batch that has failures or was too large to send, or None for any other."""
        if (data := self.batches.read(index)) is None:
            return None
        header, rows = decode_message(data, self.batches.url_of(index))
        assert isinstance(header, BatchHeader)
        return JobBatch(header, rows)

    def owns_output(self) -> bool:
        """Tell whether the output folder is this job's, and not removed or on another machine."""
        if self.record.is_task:
            return True
        owner = self.output.get(OWNER_FILE, OutputOwner)
        return owner is not None and owner.job_id == self.id

    def round(self, number: int) -> "Round | None":
        """Return a round, or None if it has not begun."""
        start = (self.folder / "rounds" / number).get("start.json", RoundStart)
        return Round(self, number, start) if start else None

    def latest(self) -> "Round":
        """Return the latest round."""
        if (latest := self.round(0)) is None:
            raise JobError(f"job {self.id} was never wholly submitted")
        while following := self.round(latest.number + 1):
            latest = following
        return latest

    def begin(self, number: int, start: RoundStart) -> "Round":
        """Begin a round. If two processes begin it at once, the first one's `start` is kept."""
        (self.folder / "rounds" / number).create("start.json", start)
        return self.latest()


class Round:
    """Gives access to one attempt at a job, which has its own queue, workers and outcome."""

    def __init__(self, job: Job, number: int, start: RoundStart) -> None:
        self.job, self.number, self.start = job, number, start
        self.folder = folder = job.folder / "rounds" / number
        self.progress = job.store.progress_of(job.id, number)
        self.queue = QueueLocation(
            job.record.queue, job.record.api_name, folder.url, job.store.state_dir
        )
        # A batch's results are created here only if absent, so the first copy is the one kept.
        self.results = folder / "results" if number else job.parts

    def activate(self) -> None:
        """Make the round visible to workers."""
        (self.job.store.root / "active").put(f"{self.job.id}.{self.number}")

    def sent(self) -> EnqueueState:
        """Return how far the round's batches have been queued."""
        if self.job.record.is_task:
            return EnqueueState(is_done=True)
        return self.folder.get("sent.json", EnqueueState) or EnqueueState()

    def workers(self) -> list[RunnerCounts]:
        """Return the status of each worker that has reported lately."""
        folder = self.folder / "workers"
        every = (folder.get(name, RunnerCounts) for name in folder.names())
        return [each for each in every if each and each.until > time.time()]

    def ended(self) -> RoundEnd | None:
        """Return how the round ended, or None if it has not."""
        return self.folder.get("end.json", RoundEnd)

    def end(self, outcome: JobOutcome, error: str | None = None) -> bool:
        """End the round. Return False if it had ended already."""
        end = RoundEnd(outcome, time.time(), error and storable(error))
        return self.folder.create("end.json", end)

    def end_if_overdue(self) -> bool:
        """End the round if it has passed its timeout, and tell whether this call ended it."""
        timeout = self.start.timeout
        if not timeout or time.time() <= self.start.time + timeout:
            return False
        return self.ended() is None and self.end("timed_out")

    def clean_up(self) -> None:
        """Remove an ended round's queue and temporary files. It is safe to repeat."""
        job = self.job
        if not job.record.is_task:
            self.queue.delete()
        for name in self.results.names() if self.number else ():
            self.results.remove(name)
        if not urls.is_remote(job.output.url) and job.latest().number == self.number:
            remove_partial_files(job.output.url)
        recent = job.store.root / "recent"  # as listing `jobs/` would list all markers
        recent.put(job.id)
        for name in recent.names()[:-MAX_RECENT]:
            recent.remove(name)
        (job.store.root / "active").remove(f"{job.id}.{self.number}")


class QueueLocation:
    """Locates the queue that belongs to a folder of job state. Methods raise StorageError.

    Each such folder has a queue of its own, unless `queue.url` names one for all of an API's work.
    """

    def __init__(self, spec: QueueSpec, api: str, folder: str, state_dir: Path) -> None:
        self._spec = spec
        digest = hashlib.sha256(folder.encode(errors="replace")).hexdigest()[:16]
        suffix = ".fifo" if spec.fifo else ""
        self._name = f"cortex-{re.sub('[^A-Za-z0-9_-]', '-', api)[:48]}-{digest}{suffix}"
        if urls.is_remote(folder):
            self._path = state_dir / "queues" / f"{self._name}.sqlite"
        else:
            self._path = Path(folder, "queue.sqlite")

    def open(self) -> MessageQueue:
        """Open the queue, and create it if it does not exist."""
        if self._spec.type == "sqlite":
            return SqliteQueue(self._path)
        from cortex.jobs.queues.sqs import SqsQueue  # imports boto3

        return SqsQueue(self._spec.url or self._name)

    def delete(self) -> None:
        """Delete the queue, unless it is the one that `queue.url` names."""
        if self._spec.type == "sqlite":
            delete_sqlite_queue(self._path)
        elif self._spec.url is None:
            from cortex.jobs.queues.sqs import delete_sqs_queue  # imports boto3

            delete_sqs_queue(self._name)


class BatchMarker(Struct, frozen=True, order=True):
    """Records that a batch is finished. Its fields, joined by "-", are an empty file's name."""

    index: int
    round: int
    microseconds: int
    rows: int
    failed: int


class BatchCounts(Struct):
    """Sums the markers of finished batches."""

    batches: int = 0
    failed_batches: int = 0
    rows: int = 0
    failed_rows: int = 0
    microseconds: int = 0  # the time in the batches that succeeded

    def add(self, marker: BatchMarker) -> None:
        """Count one more batch."""
        self.batches += 1
        self.failed_batches += marker.failed > 0
        self.rows += marker.rows
        self.failed_rows += marker.failed
        self.microseconds += 0 if marker.failed else marker.microseconds


class Progress:
    """Tracks which of a job's batches are done, as one round sees it. It is thread-safe.

    A job is complete when each batch has a marker. The queue's counts play no part in that.
    """

    def __init__(self, folder: StateFolder, round: int) -> None:
        self._folder, self._round = folder, round
        self._lock = threading.Lock()  # guards _full_shards
        self._full_shards = BatchCounts()  # adds up the leading shards whose batches are all done

    def add(self, marker: BatchMarker) -> None:
        """Store a batch's marker."""
        (self._folder / (marker.index // _SHARD_SIZE)).put("-".join(map(str, astuple(marker))))

    def is_done(self, marker: BatchMarker | None) -> bool:
        """Tell whether a batch needs no more work. One that failed in an earlier round does."""
        return marker is not None and (not marker.failed or marker.round == self._round)

    def shard_of(self, index: int) -> tuple[range, dict[int, BatchMarker]]:
        """Return the indexes of the batches that are listed with this one, and their markers."""
        shard = index // _SHARD_SIZE
        names = filter(_MARKER.fullmatch, (self._folder / shard).names())
        markers = sorted(BatchMarker(*map(int, name.split("-"))) for name in names)
        latest = {each.index: each for each in markers}
        return range(shard * _SHARD_SIZE, (shard + 1) * _SHARD_SIZE), latest

    def markers(self, start: int = 0) -> Iterator[BatchMarker]:
        """Yield each batch's latest marker in order, from the shard that has batch `start`."""
        for index in itertools.count(start, _SHARD_SIZE):
            if not (markers := self.shard_of(index)[1]):
                return
            yield from markers.values()

    def count_all(self) -> BatchCounts:
        """Count every batch that has results, even one that this round has yet to try again."""
        counts = BatchCounts()
        for marker in self.markers():
            counts.add(marker)
        return counts

    def count(self) -> BatchCounts:
        """Count the batches and rows that are done. It lists only shards that can still change."""
        with self._lock:
            counts = copy(self._full_shards)
            for marker in filter(self.is_done, self.markers(counts.batches)):
                counts.add(marker)
                if counts.batches == marker.index + 1 and counts.batches % _SHARD_SIZE == 0:
                    self._full_shards = copy(counts)
            return counts
