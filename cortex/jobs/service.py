"""Submits, resumes and stops jobs. All of it raises JobError or StorageError."""

import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cortex.config.options import RunOptions
from cortex.config.spec import ApiSpec
from cortex.jobs.inputs.listing import AllowedPrefixes
from cortex.jobs.inputs.reader import InputReader
from cortex.jobs.outputs.tables import parquet_writer
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.jobs import Job, JobStore, Round, state_root
from cortex.jobs.state.records import (
    OWNER_FILE,
    InputFile,
    InputList,
    JobOptions,
    JobRecord,
    OutputOwner,
    ReadOptions,
    RoundStart,
)
from cortex.jobs.state.requests import RequestStore
from cortex.jobs.state.results import RESERVED_KEYS, part_names
from cortex.lib.errors import JobError, StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import quote

_DEFAULT_BATCH_BYTES = 1024**2  # at most, unless the job gives a batch size


class OutputTaken(JobError):
    """The output folder holds the results of another job."""


class JobService:
    """Accepts an API's jobs, tasks and async requests, for workers to take from their queues."""

    def __init__(self, spec: ApiSpec, options: RunOptions, stores: Stores) -> None:
        self._spec, self._run_options, self._stores = spec, options, stores
        self.jobs = JobStore(stores, state_root(spec, options.state_dir), options.state_dir)
        self.requests = RequestStore(self.jobs, spec)
        self.allowed_prefixes = AllowedPrefixes(spec.jobs.allowed_prefixes)

    def check_storage(self) -> None:
        """Use the state folder and the queue once, so that a wrong setting stops the start."""
        self.jobs.make_private()
        self.jobs.active()
        if self._spec.jobs.takes_requests:
            self.requests.queue.depth()

    def submit_files(self, files: list[InputFile], options: JobOptions, start: RoundStart) -> Round:
        """Submit a job that reads files. If the output folder holds the same job, resume that."""
        versions = [{"url": x.url, "size": x.size, "tag": x.tag} for x in files]
        digest = hashlib.sha256(msgspec.json.encode(versions)).hexdigest()
        return self._submit(_new_id(), files, digest, options, start)

    def submit_items(self, lines: bytes, options: JobOptions, start: RoundStart) -> Round:
        """Submit a job whose rows are given as JSON lines. They are stored with the job."""
        self.jobs.make_private()
        folder = self.jobs.root / "jobs" / (id := _new_id())
        folder.put("items.jsonl", lines)
        try:
            entry = self._stores.of(folder.url).stat(folder.url_of("items.jsonl"))
            files = [InputFile(entry.url, entry.size, entry.tag)]
            options = replace(options, reading=ReadOptions("jsonl", encoding="utf-8"))
            return self._submit(id, files, hashlib.sha256(lines).hexdigest(), options, start)
        finally:
            with suppress(StorageError):
                if not folder.has("job.json"):
                    folder.remove("items.jsonl")

    def submit_task(self, options: JobOptions, start: RoundStart) -> Round:
        """Submit one run of a TaskAPI."""
        round = self._create(_new_id(), options, "", 0).begin(0, start)
        round.activate()
        return round

    def check_input(self, files: Sequence[InputFile], options: JobOptions) -> float:
        """Check the options against the input's first rows. Return a row's average bytes."""
        if options.output_format == "parquet":
            parquet_writer()  # refuses the job now if the extra is missing
        for name in RESERVED_KEYS.intersection(options.keep):
            raise JobError(f"keep: a result has a {quote(name)} of its own; rename that column")
        return InputReader(self._stores, files, options).check_start()

    def _submit(
        self, id: str, files: list[InputFile], digest: str, options: JobOptions, start: RoundStart
    ) -> Round:
        options = replace(options, keep=tuple(dict.fromkeys(options.keep)))  # each name once
        if options.output and (same := self._job_to_resume(files, options, digest)):
            latest = same.latest()
            end = latest.ended()
            return latest if end and end.is_complete else resume_job(same, start)
        row_bytes = self.check_input(files, options)
        size = options.batch_size or self._default_batch_size(files, row_bytes, start.workers)
        job = self._create(id, options, digest, size)
        job.folder.put("inputs.json", InputList(files, stops_on_doubt=True))
        round = job.begin(0, start)
        round.queue.open()  # report a wrong queue setting now
        job.output.create(OWNER_FILE, OutputOwner(id, self.jobs.root.url))
        if not job.owns_output():
            stop_job(round)
            raise OutputTaken(f"another job has just taken {job.output.url}")
        round.activate()
        return round

    def _job_to_resume(
        self, files: list[InputFile], options: JobOptions, digest: str
    ) -> Job | None:
        """Return the same job if it owns the output folder, or None once that folder is free."""
        output = StateFolder(self._stores, str(options.output))
        advice = "choose another folder, or remove that one"
        if (owner := output.get(OWNER_FILE, OutputOwner)) is None:
            if _has_results(output):
                raise OutputTaken(f"{output.url} holds results already; {advice}")
            return None
        job = self.jobs.find(owner.job_id)
        if job and (job.record.input_digest, job.options) == (digest, options):
            return job
        if not (job and _may_replace(job, options, digest)):
            how = "had other input or options" if job else f"has its state in {owner.state}"
            if not job and owner.state == self.jobs.root.url:
                how = "has had its state removed"
            raise OutputTaken(
                f"{output.url} holds the results of job {owner.job_id}, which {how}; {advice}"
            )
        self.check_input(files, options)
        output.remove(OWNER_FILE)  # first, so that the old job cannot resume with results missing
        for name in part_names(job):
            job.parts.remove(name)
        return None

    def _default_batch_size(
        self, files: Sequence[InputFile], row_bytes: float, workers: int
    ) -> int:
        """Choose a size that gives enough batches to share out, each worth storing."""
        has_code = self._spec.predictor.code is not None
        batches, least, most = (100, 10, 1000) if has_code else (20, 100, 10_000)
        rows = int(sum(each.size for each in files) / row_bytes)
        size = min(max(rows // max(batches, 8 * workers), least), most)
        return max(min(size, int(_DEFAULT_BATCH_BYTES / row_bytes)), 1)

    def _create(self, id: str, options: JobOptions, digest: str, batch_size: int) -> Job:
        spec = self._spec
        record = JobRecord(
            id=id,
            api_name=spec.name,
            api_id=spec.id,
            is_task=spec.kind == "task",
            target=urls.shown(urls.resolve(os.getcwd(), self._run_options.target)),
            api=self._run_options.api,
            queue=spec.jobs.queue,
            options=options,
            input_digest=digest,
            batch_size=batch_size,
            max_tries=options.max_tries or spec.jobs.max_tries,
        )
        self.jobs.make_private()
        job = Job(self.jobs, record)
        job.folder.put("job.json", record)
        return job


def resume_job(job: Job, start: RoundStart) -> Round:
    """Return the round that is under way, or else begin one for the missing and failed rows."""
    if not job.owns_output():
        raise JobError(f"{job.output.url} does not hold the results of job {job.id} any more")
    latest = job.latest()
    latest.end_if_overdue()
    if latest.ended():
        latest.clean_up()
        latest = job.begin(latest.number + 1, start)
    latest.activate()
    return latest


def stop_job(round: Round) -> bool:
    """End a round at once. Return False if it had ended already."""
    if was_running := round.end("stopped"):
        with suppress(StorageError):  # or the next worker does it
            round.clean_up()
    return was_running


def _may_replace(job: Job, options: JobOptions, digest: str) -> bool:
    """Tell whether a new job may take over the output folder of one that has failed.

    It may if there are no results, or if they are incomplete and the new job only reads the
    same files in another way, as when the old one has asked for a flag.
    """
    latest = job.latest()
    end = latest.ended()
    if not end or end.outcome not in ("enqueue_failed", "worker_error") or latest.workers():
        return False
    if not _has_results(job.parts):
        return True
    read_anew = replace(
        job.options, reading=options.reading, columns=options.columns, keep=options.keep
    )
    is_incomplete = (total := job.total()) is None or len(part_names(job)) < total.batches
    return is_incomplete and (job.record.input_digest, read_anew) == (digest, options)


def _has_results(folder: StateFolder) -> bool:
    found = folder.stores.writable(folder.url).starting_with(folder.url_of("results"))
    return any(x.name.endswith((".jsonl", ".csv", ".parquet")) and "/" not in x.name for x in found)


def _new_id() -> str:
    """Return a job id: 20 hex digits that sort by age."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(4)}"
