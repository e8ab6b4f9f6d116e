"""Provides a project whose rows say what to do with them, and runs job commands on it."""

import json

import pytest

from cortex.jobs.state.jobs import JobStore
from cortex.lib.storage.stores import Stores
from tests.support import models
from tests.support.process import eventually
from tests.support.scripted_project import ScriptedProject
from tests.support.server import CORTEX

JOB_PREDICTOR = """
import errno, fcntl, json, os, time

def note(what):
    with open("notes", "a") as file:
        file.write(json.dumps(what) + "\\n")

def wait_for_latch(name):
    os.write(2, f"waiting for the latch: {name}\\n".encode())
    with open("latch") as latch:
        fcntl.flock(latch, fcntl.LOCK_SH)

def work(row):
    note(row["n"])
    if "wait" in row:
        wait_for_latch(row["n"])
    time.sleep(row.get("takes", 0))
    if "fill" in row and not os.path.exists("fixed"):
        raise OSError(errno.ENOSPC, "No space left on device")
    if "raise" in row and not os.path.exists("fixed"):
        raise ValueError(row["raise"])
    if "exit" in row:
        os._exit(row["exit"])
    return 2 * row["n"]

class PythonPredictor:
    def __init__(self, config):
        self.config = config

    def predict(self, payload):
        return list(map(work, payload)) if isinstance(payload, list) else work(payload)

    def on_job_complete(self):
        note("complete")
        if self.config.get("wait"):
            wait_for_latch("complete")

class Task:
    def __call__(self, config):
        note(config)
        work(config)
"""


class JobProject(ScriptedProject):
    """A project for jobs. With SQS, its state and results are in S3."""

    def __init__(self, folder, launch, bucket):
        super().__init__(folder)
        self._launch, self.bucket = launch, bucket
        self.home = bucket.url if bucket else str(folder.parent)
        self.output, self.input = f"{self.home}/out", f"{self.home}/in/rows.jsonl"

    def spec(self, top="", jobs="", queue="", code="predictor: {path: predictor.py}"):
        """Write its cortex.yaml, and return the project."""
        queue = f"type: {'sqs' if self.bucket else 'sqlite'}, lease: 2s, {queue}"
        jobs = f"state: '{self.home}/kept', {jobs}"
        text = f"name: api\n{code}\nqueue: {{{queue}}}\njobs: {{{jobs}}}\n{top}"
        (self.folder / "cortex.yaml").write_text(text)
        return self

    def put(self, name, rows):
        """Store rows as JSON lines, and return their URL."""
        data = "".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in rows).encode()
        if self.bucket:
            self.bucket.put(name, data)
        else:
            models.write_files(self.folder.parent, {name: data})
        return f"{self.home}/{name}"

    def job(self, *arguments, **options):
        """Start `cortex job ARGS`."""
        return self._launch(*arguments, command=(CORTEX, "job"), **options)

    def submit(self, rows, *flags, **options):
        """Start `cortex job submit` on the rows, or with none on those of last time."""
        if rows:
            self.put("in/rows.jsonl", rows)
        places = "--input", self.input, "--output", self.output
        return self.job("submit", self, *places, *flags, **options)

    def worker(self, *flags, **options):
        """Start `cortex worker`."""
        return self._launch(self, *flags, command=(CORTEX, "worker"), **options)

    def stored(self, id=None):
        """Return a job's stored state. With no `id`, wait for one to be active."""
        jobs = JobStore(Stores(), f"{self.home}/kept/api", self.folder.parent / "state")
        if id is None:
            eventually(jobs.active)
        return jobs.find(id or jobs.active()[0][0])

    def results(self, name="out"):
        """Return the lines of a job's output, in order."""
        if self.bucket:
            files = self.bucket.objects(f"{name}/")
        else:
            files = models.read_files(self.folder.parent / name)
        parts = (files[each] for each in sorted(files) if each.endswith(".jsonl"))
        return [json.loads(line) for part in parts for line in part.splitlines()]

    def notes(self):
        """Return each row's `n` as its work began, and "complete" for each `on_job_complete`."""
        path = self.folder / "notes"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def stop_failing(self):
        """Make the rows that were told to raise succeed from now on."""
        (self.folder / "fixed").touch()


def doubled(count):
    """Return the output of a job on `counted(count)`."""
    return [{"row": n, "result": 2 * n} for n in range(count)]


def counted(count):
    """Return rows numbered from 0."""
    return [{"n": n} for n in range(count)]


def json_lines(process):
    """Wait for a command to succeed, and return its output's lines as JSON."""
    assert process.wait() == 0, process.log
    return [json.loads(line) for line in process.log.splitlines()]


both_queues = pytest.mark.parametrize("job_project", ["sqlite", "sqs"], indirect=True)
on_sqs = pytest.mark.parametrize("job_project", ["sqs"], indirect=True)


@pytest.fixture
def job_project(request, project, launch):
    """Yield a `JobProject` on SQLite, or with the parameter "sqs" on SQS and S3."""
    bucket = None
    if getattr(request, "param", None) == "sqs":
        request.getfixturevalue("sqs")
        bucket = request.getfixturevalue("bucket")
    with JobProject(project("", JOB_PREDICTOR), launch, bucket) as made:
        yield made.spec()
