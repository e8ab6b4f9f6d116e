"""Which batches are done. Each leaves an empty file, whose name says how it went."""

import hashlib
import itertools
import os
import re
import threading
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from cortex.config.spec import ApiSpec
from cortex.jobs.queues.base import Queue
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.queues import open_queue, remove_queue
from cortex.jobs.state.records import (
    EnqueueState,
    InputSize,
    JobOutcome,
    JobRecord,
    OutputOwner,
    RoundEnd,
    RoundStart,
    WorkerStatus,
)
from cortex.jobs.state.results import storable
from cortex.lib.errors import JobError
from cortex.lib.storage import urls
from cortex.lib.storage.local import remove_partial_files, translate_os_errors
from cortex.lib.storage.stores import Stores

_SHARD = 1000  # batches in a folder, which is one page of an S3 listing
_NAME = re.compile(r"[0-9]+(-[0-9]+){4}")


class BatchMarker(Struct, frozen=True, order=True):
    index: int
    round: int
    microseconds: int
    rows: int
    failed: int


class BatchCounts(Struct, frozen=True):
    batches: int = 0
    failed_batches: int = 0
    rows: int = 0
    failed_rows: int = 0
    microseconds: int = 0  # of the batches that succeeded

    def __add__(self, other: "BatchCounts") -> "BatchCounts":
        return BatchCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Progress:
    """As one round sees it: a batch that failed in an earlier round is not done. For any thread."""

    def __init__(self, folder: StateFolder, round: int) -> None:
        self._folder, self._round = folder, round
        self._lock = threading.Lock()  # guards the two below
        self._whole_shards, self._in_them = 0, BatchCounts()

    def add(self, mark: BatchMarker) -> None:
        name = "-".join(map(str, astuple(mark)))
        (self._folder / (mark.index // _SHARD)).put(name, b"")

    def is_done(self, mark: BatchMarker | None) -> bool:
        return mark is not None and (not mark.failed or mark.round == self._round)

    def around(self, index: int) -> tuple[range, dict[int, BatchMarker]]:
        """Some batches, that one among them, and the latest mark of each that has any."""
        shard = index // _SHARD
        names = filter(_NAME.fullmatch, (self._folder / shard).names())
        marks = sorted(BatchMarker(*map(int, name.split("-"))) for name in names)
        return range(shard * _SHARD, (shard + 1) * _SHARD), {each.index: each for each in marks}

    def marks(self) -> Iterator[BatchMarker]:
        for shard in itertools.count():
            if not (marks := self.around(shard * _SHARD)[1]):
                return
            yield from marks.values()

    def count(self) -> BatchCounts:
        """It lists only the folders that can still change."""
        with self._lock:
            total = self._in_them
            for shard in itertools.count(self._whole_shards):
                if not (marks := self.around(shard * _SHARD)[1]):
                    break
                total += _counted(list(filter(self.is_done, marks.values())))
                if total.batches == (shard + 1) * _SHARD:
                    self._whole_shards, self._in_them = shard + 1, total
            return total


def _counted(marks: list[BatchMarker]) -> BatchCounts:
    return BatchCounts(
        len(marks),
        sum(each.failed > 0 for each in marks),
        sum(each.rows for each in marks),
        sum(each.failed for each in marks),
        sum(each.microseconds for each in marks if not each.failed),
    )


# An API's jobs in storage. A job runs in rounds: its first, and one for each retry.

JOB_ID = re.compile(r"[0-9a-f]{20}")
MAX_RECENT = 20
OWNER_FILE = "_job.json"
_PART = re.compile(r"results-[0-9]{9}\.jsonl")
_ACTIVE = re.compile(rf"({JOB_ID.pattern})\.([0-9]+)")


def state_root(spec: ApiSpec, state_dir: Path) -> str:
    """Two projects of one name on one machine must not take each other's work."""
    if spec.jobs.state:
        return urls.join(spec.jobs.state, spec.name)
    if spec.metadata_root:
        return urls.join(spec.metadata_root, "cortex-serve")
    code, models = spec.predictor.code, spec.predictor.models
    origin = spec.home
    if origin is None and code:
        origin = code.project if os.path.isdir(code.project) else None
    elif origin is None and models:
        origin = urls.shown(models.folder or str(models.named[0].path))
    digest = hashlib.sha256(os.fsencode(origin or "")).hexdigest()[:8]
    return str(state_dir / "jobs" / f"{spec.name}-{digest}")


class JobStore:
    """Here and below, each method raises StorageError or JobError."""

    def __init__(self, stores: Stores, root: str, state_dir: Path) -> None:
        self.root = StateFolder(stores, root)
        self.state_dir = state_dir
        self.is_local = not urls.is_remote(root)
        self.look_seconds = 0.1 if self.is_local else 1.0  # between looks for a change

    def make_private(self) -> None:
        """It will hold users' inputs."""
        if self.is_local:
            with translate_os_errors(self.root.url):
                Path(self.root.url).mkdir(0o700, parents=True, exist_ok=True)

    def find(self, id: str) -> "Job | None":
        folder = self.root / "jobs" / id
        record = folder.get("job.json", JobRecord) if JOB_ID.fullmatch(id) else None
        return Job(self, record) if record else None

    def active(self) -> list[tuple[str, int]]:
        """Each one's id and round, the oldest first."""
        matches = map(_ACTIVE.fullmatch, (self.root / "active").names())
        return [(each[1], int(each[2])) for each in matches if each]

    def recent(self) -> list[str]:
        """The ids of those that are active or have lately ended, the newest first."""
        ids = {*(self.root / "recent").names(), *(id for id, _ in self.active())}
        return sorted(ids, reverse=True)[:MAX_RECENT]


class Job:
    def __init__(self, jobs: JobStore, record: JobRecord) -> None:
        self.jobs, self.record, self.id = jobs, record, record.id
        self.folder = folder = jobs.root / "jobs" / record.id
        self.batches = folder / "batches"  # that are too large for a message, or have failures
        self.output = StateFolder(folder.stores, record.order.output or folder.place("results"))
        self.parts = self.output if record.order.output_format == "jsonl" else folder / "parts"

    def total(self) -> InputSize | None:
        """Once the input has been read to its end."""
        return InputSize(0, 0) if self.record.is_task else self.folder.get("total.json", InputSize)

    def part_names(self) -> list[str]:
        """Return the names of the files in `parts` that hold a batch's results."""
        return list(filter(_PART.fullmatch, self.parts.names()))

    def has_its_output(self) -> bool:
        """Not if that has been removed, or is on another machine."""
        if self.record.is_task:
            return True
        owner = self.output.get(OWNER_FILE, OutputOwner)
        return owner is not None and owner.job_id == self.id

    def round(self, number: int) -> "Round | None":
        start = (self.folder / "rounds" / number).get("start.json", RoundStart)
        return Round(self, number, start) if start else None

    def latest(self) -> "Round":
        if (latest := self.round(0)) is None:
            raise JobError(f"job {self.id} was never wholly submitted")
        while later := self.round(latest.number + 1):
            latest = later
        return latest

    def begin(self, number: int, start: RoundStart) -> "Round":
        """Of two that begin it at once, the first one's `start` stands."""
        (self.folder / "rounds" / number).create("start.json", start)
        return self.latest()


def part_name(index: int) -> str:
    return f"results-{index:09d}.jsonl"


class Round:
    def __init__(self, job: Job, number: int, start: RoundStart) -> None:
        self.job, self.number, self.start = job, number, start
        self.folder = job.folder / "rounds" / number
        self.tally = Progress(job.folder / "done", number)
        # The first copy of a batch's results to arrive here stands.
        self.results = self.folder / "results" if number else job.parts

    def activate(self) -> None:
        (self.job.jobs.root / "active").put(f"{self.job.id}.{self.number}", b"")

    def open_queue(self) -> Queue:
        record = self.job.record
        return open_queue(record.queue, record.api_name, self.folder, self.job.jobs.state_dir)

    def sent(self) -> EnqueueState:
        if self.job.record.is_task:
            return EnqueueState(is_done=True)
        return self.folder.get("sent.json", EnqueueState) or EnqueueState()

    def batches_left(self) -> int:
        """At least 1, as a task or `on_job_complete` needs a worker too."""
        return max(self.sent().batches - self.tally.count().batches, 1)

    def presences(self) -> list[WorkerStatus]:
        folder = self.folder / "workers"
        every = (folder.get(name, WorkerStatus) for name in folder.names())
        return [each for each in every if each and each.until > time.time()]

    def ending(self) -> RoundEnd | None:
        return self.folder.get("end.json", RoundEnd)

    def is_overdue(self) -> bool:
        return bool(self.start.timeout and time.time() > self.start.time + self.start.timeout)

    def end(self, outcome: JobOutcome, error: str | None = None) -> bool:
        """False if it has ended already."""
        return self.folder.create(
            "end.json", RoundEnd(outcome, time.time(), error and storable(error))
        )

    def tidy(self) -> None:
        """After its end. It may be repeated."""
        job = self.job
        if not job.record.is_task:
            remove_queue(job.record.queue, job.record.api_name, self.folder, job.jobs.state_dir)
        for name in self.results.names() if self.number else ():
            self.results.remove(name)
        if not urls.is_remote(job.output.url) and job.latest().number == self.number:
            remove_partial_files(job.output.url)
        (recent := job.jobs.root / "recent").put(job.id, b"")  # to list `jobs` is to list all rows
        for name in recent.names()[:-MAX_RECENT]:
            recent.remove(name)
        (job.jobs.root / "active").remove(f"{job.id}.{self.number}")


class LatestRounds:
    """Gives the same one again while that is the latest, as it remembers what it has counted."""

    def __init__(self, jobs: JobStore) -> None:
        self._jobs = jobs
        self._kept = lru_cache(maxsize=64)(lambda id, number: list[Round]())

    def of(self, id: str) -> Round | None:
        if (job := self._jobs.find(id)) is None:
            return None
        kept = self._kept(id, (latest := job.latest()).number)
        kept[:] = kept or [latest]
        return kept[0]
