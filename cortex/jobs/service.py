"""Makes a job, and begins and stops its rounds."""

import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from cortex.config.options import LoadOptions, RunOptions
from cortex.config.spec import ApiSpec
from cortex.jobs.inputs.listing import AllowedPrefixes
from cortex.jobs.inputs.reader import InputReader
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.jobs import OWNER_FILE, Job, JobStore, LatestRounds, Round, state_root
from cortex.jobs.state.records import (
    COMPLETE,
    InputFile,
    InputList,
    JobOptions,
    JobRecord,
    OutputOwner,
    ReadOptions,
    RoundStart,
)
from cortex.jobs.state.requests import RequestStore
from cortex.jobs.state.results import OWN_KEYS
from cortex.lib.errors import JobError, StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import quote

_USUAL_BATCH_BYTES = 1024**2


class OutputTaken(JobError):
    """The folder for the results holds those of another job."""


class Submission:
    """Each method raises JobError or StorageError."""

    def __init__(self, spec: ApiSpec, options: LoadOptions, jobs: JobStore) -> None:
        self._spec, self._options, self._jobs = spec, options, jobs

    def of_files(self, files: list[InputFile], order: JobOptions, start: RoundStart) -> Round:
        """If the output folder holds this very job, that goes on, unless it is complete."""
        versions = [{"url": x.url, "size": x.size, "tag": x.tag} for x in files]
        return self._submit(_new_id(), files, _digest(msgspec.json.encode(versions)), order, start)

    def of_items(self, lines: bytes, order: JobOptions, start: RoundStart) -> Round:
        self._jobs.make_private()
        folder = self._jobs.root / "jobs" / (id := _new_id())
        folder.put("items.jsonl", lines)
        try:
            entry = folder.stores.of(folder.url).stat(folder.place("items.jsonl"))
            files = [InputFile(entry.url, entry.size, entry.tag)]
            order = msgspec.structs.replace(order, reading=ReadOptions("jsonl", encoding="utf-8"))
            return self._submit(id, files, _digest(lines), order, start)
        finally:
            with suppress(StorageError):
                if not folder.has("job.json"):
                    folder.remove("items.jsonl")

    def of_task(self, order: JobOptions, start: RoundStart) -> Round:
        begun = self._stored(_new_id(), order, "", 0).begin(0, start)
        begun.activate()
        return begun

    def check(self, files: Sequence[InputFile], order: JobOptions) -> float:
        """Gives the bytes of a usual row."""
        for name in {*order.keep} & {*OWN_KEYS}:
            raise JobError(f"keep: a result has a {quote(name)} of its own; rename that column")
        partitions = {name.casefold() for file in files for name in file.partition}
        typed = {name.casefold() for name in order.reading.types}
        if self._spec.predictor.code is None and typed - partitions:
            raise JobError(
                "types: a bare model's signature gives the type of each column in a file; "
                "only a partition column can be given one"
            )
        return InputReader(self._jobs.root.stores, files, order, lambda read: read()).first_look()

    def _submit(
        self, id: str, files: list[InputFile], digest: str, order: JobOptions, start: RoundStart
    ) -> Round:
        if order.output and (earlier := self._earlier(files, order, digest)):
            latest = earlier.latest()
            ending = latest.ending()
            return latest if ending and ending.outcome in COMPLETE else resume_job(earlier, start)
        row_bytes = self.check(files, order)
        size = order.batch_size or self._batch_size(files, row_bytes, start.workers)
        job = self._stored(id, order, digest, size)
        job.folder.put("inputs.json", InputList(files, stops_on_doubt=True))
        begun = job.begin(0, start)
        begun.open_queue()  # so that a fault in its settings is told now
        job.output.create(OWNER_FILE, OutputOwner(id, self._jobs.root.url))
        if not job.has_its_output():
            stop(begun)
            raise OutputTaken(f"another job has just taken {job.output.url}")
        begun.activate()
        return begun

    def _earlier(self, files: list[InputFile], order: JobOptions, digest: str) -> Job | None:
        output = StateFolder(self._jobs.root.stores, str(order.output))
        advice = "choose another folder, or remove that one"
        if (owner := output.get(OWNER_FILE, OutputOwner)) is None:
            if _has_results(output):
                raise OutputTaken(f"{output.url} holds results already; {advice}")
            return None
        job = self._jobs.find(owner.job_id)
        if job is None or (job.record.inputs, job.record.order) != (digest, order):
            if job and _may_replace(job, order, digest):
                self.check(files, order)
                output.remove(OWNER_FILE)  # first, so that it cannot resume with results missing
                for name in job.part_names():
                    job.parts.remove(name)
                return None
            how = "had other input or options" if job else f"has its state in {owner.state}"
            raise OutputTaken(
                f"{output.url} holds the results of job {owner.job_id}, which {how}; {advice}"
            )
        return job

    def _batch_size(self, files: Sequence[InputFile], row_bytes: float, workers: int) -> int:
        """Enough batches to share out and to show progress, each worth the trouble of storing."""
        is_bare = self._spec.predictor.code is None
        batches, least, most = (20, 100, 10_000) if is_bare else (100, 10, 1000)
        rows = int(sum(each.size for each in files) / row_bytes)
        size = min(max(rows // max(batches, 8 * workers), least), most)
        return max(min(size, int(_USUAL_BATCH_BYTES / row_bytes)), 1)

    def _stored(self, id: str, order: JobOptions, digest: str, batch_size: int) -> Job:
        spec, options = self._spec, self._options
        target = urls.shown(urls.resolve(os.getcwd(), options.target))
        record = JobRecord(
            *(id, spec.name, spec.id, spec.kind == "task", target, options.api),
            *(spec.jobs.queue, order, digest, batch_size, order.max_tries or spec.jobs.max_tries),
        )
        self._jobs.make_private()
        job = Job(self._jobs, record)
        job.folder.put("job.json", record)
        return job


def resume_job(job: Job, start: RoundStart) -> Round:
    """The round that is under way, or else a new one for what is missing or has failed."""
    if not job.has_its_output():
        raise JobError(f"{job.output.url} does not hold the results of job {job.id} any more")
    latest = job.latest()
    if latest.is_overdue():
        latest.end("timed_out")
    if latest.ending():
        latest.tidy()
        latest = job.begin(latest.number + 1, start)
    latest.activate()
    return latest


def stop(round: Round) -> bool:
    """False if it had ended."""
    if was_running := round.end("stopped"):
        with suppress(StorageError):  # or the next worker does it
            round.tidy()
    return was_running


def _may_replace(job: Job, order: JobOptions, digest: str) -> bool:
    """Tell whether a new job may take over the output folder of one that has failed.

    It may if there are no results, or if they are incomplete and the new job only reads the
    same files in another way, as when the old one has asked for a flag.
    """
    latest, record = job.latest(), job.record
    ending = latest.ending()
    if not ending or ending.outcome not in ("enqueue_failed", "worker_error") or latest.presences():
        return False
    if not _has_results(job.parts):
        return True
    read_anew = msgspec.structs.replace(
        record.order, reading=order.reading, columns=order.columns, keep=order.keep
    )
    is_incomplete = (total := job.total()) is None or len(job.part_names()) < total.batches
    return is_incomplete and (record.inputs, read_anew) == (digest, order)


def _has_results(folder: StateFolder) -> bool:
    found = folder.stores.writable(folder.url).starting_with(folder.place("results"))
    return any(x.name.endswith((".jsonl", ".csv")) and "/" not in x.name for x in found)


def _new_id() -> str:
    """They sort by age."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(4)}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


# Where a server's callers hand in work for later, and ask after it.


class JobService:
    def __init__(self, spec: ApiSpec, options: RunOptions, stores: Stores) -> None:
        """Raises StartError, if its storage or its queue cannot be used."""
        self.jobs = jobs = JobStore(stores, state_root(spec, options.state_dir), options.state_dir)
        self.submission = Submission(spec, options, jobs)
        self.requests = RequestStore(jobs, spec)
        self.fence = AllowedPrefixes(spec.jobs.allowed_prefixes)
        self.rounds = LatestRounds(jobs)
        jobs.make_private()
        jobs.active()
        if spec.jobs.takes_requests:
            self.requests.queue.depth()
