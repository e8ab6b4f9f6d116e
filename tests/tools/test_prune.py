"""`cortex prune`, and the removal of what has long gone unused."""

import os
import subprocess
import time

import pytest

from cortex.lib.storage.locks import mark_in_use
from tests.support import models
from tests.support.jobs import both_queues, counted, doubled
from tests.support.process import TIMEOUT, eventually
from tests.support.server import CORTEX

ECHO = """
    class PythonPredictor:
        def predict(self, payload):
            return open("mark").read()
"""


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a command with the servers' folders, and returns its output."""

    def run(*words, typed=""):
        folders = {"CORTEX_CACHE_DIR": tmp_path / "cache", "CORTEX_STATE_DIR": tmp_path / "state"}
        done = subprocess.run(
            [CORTEX, *map(str, words)],
            env=os.environ | folders,
            input=typed,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def age(folder, days):
    """Make everything in the cache seem to have been last used so many days ago."""
    for path in folder.rglob("*"):
        if path.name == "in-use":
            os.utime(path, (time.time() - days * 24 * 3600,) * 2)


def copies(cache):
    return {x.parent for x in cache.glob("*/*/**/in-use")}


def kinds(output):
    return sorted(line.split()[0] for line in output.splitlines() if " days  " in line)


def test_server_removes_what_has_expired_but_nothing_in_use(serve, bucket, tmp_path):
    cache, model = tmp_path / "cache", lambda n: bucket.put(f"{n}.onnx", models.times(n))
    serve(model(1)).stop()
    (ended,) = copies(cache)
    running = serve(model(2))
    install, foreign, held = (cache / "installs" / x for x in ("a" * 32, "mine", "b" * 32))
    for folder in (install, foreign, held):
        models.write_files(folder, {"in-use": ""})
    lock = mark_in_use(held)
    age(cache, 31)
    serve(model(3), "--cache-days", 0).stop()
    recent = copies(cache)
    assert len(recent) == 6

    serve(model(4)).expect("as unused for 30 days: 2")
    assert recent - copies(cache) == {ended, install}
    assert running.predict([1]) == {"y": [2]}
    os.close(lock)


def test_prune_removes_nothing_that_is_recent_or_unconfirmed(run, tmp_path):
    install = models.write_files(tmp_path / "cache/installs" / ("a" * 32), {"in-use": ""})
    age(install, 29)
    assert "Nothing has gone unused for 30 days" in run("prune", "--yes")
    age(install, 31)
    for flags, typed in ((["--dry-run", "--yes"], ""), ([], "n\n"), ([], "")):
        output = run("prune", *flags, typed=typed)
        assert kinds(output) == ["install"] and "Nothing was removed" in output
    assert install.exists()


@both_queues
def test_prune_beside_a_server_and_a_job_leaves_both_and_all_results(
    job_project, serve, run, tmp_path
):
    prune = "prune", f"{job_project.home}/kept", "--older-than", 0
    models.write_files(tmp_path, {f"{n}.onnx": models.times(n) for n in (1, 2)})
    ended = serve(tmp_path / "1.onnx")
    assert (ended.predict([1]), ended.stop()) == ({"y": [1]}, 0)
    server = serve(tmp_path / "2.onnx")
    front = serve(job_project.spec("kind: BatchAPI"))
    id = front.predict({"workers": 1, "item_list": {"items": counted(4)}})[
        "job_id"
    ]  # with no output folder
    eventually(
        lambda: (
            front.status("/healthz")
            and id in (job_project.stored(id).store.root / "recent").names()
        )
    )
    running = job_project.submit([{"n": 0}, {"n": 1, "wait": 1}], "--batch-size", 1)
    eventually(lambda: front.status("/healthz") and job_project.notes().count(1) == 2)

    output = run(*prune, typed="y\n")
    assert kinds(output) == ["job", "model"] and "Removed 2 items" in output
    assert "Nothing has gone unused" in run(*prune, "--yes")

    assert len(copies(tmp_path / "cache")) == 1 and server.predict([1]) == {"y": [2]}
    assert job_project.results(f"kept/api/jobs/{id}/results") == doubled(4)
    assert front.status(f"/predict?jobID={id}") == 404
    job_project.open_latch()
    assert running.wait() == 0, running.log
    assert job_project.results() == doubled(2)


def test_prune_keeps_the_newest_pushes_and_one_that_a_server_runs(project, serve, run, bucket):
    def push(mark, factor):
        files = {
            "mark": mark,
            "m/model.onnx": models.times(factor),
            "m/large": bytes([factor]) * 70_000,
        }
        folder = project(
            "name: a\npredictor: {path: predictor.py, type: python, models: {path: m}}", ECHO, files
        )
        return run("push", folder, f"{bucket.url}/ml", "--no-check").strip()

    bucket.put("ml/models/mine/model.onnx", b"not from a push")
    specs = [push(str(n), factor) for n, factor in enumerate([1, 2, 3, 3, 4])]
    server = serve("--spec", specs[0])
    eventually(lambda: bucket.objects("ml/apis/a/metadata/used/"))
    output = run("prune", f"{bucket.url}/ml", "--keep", 2, "--older-than", 0, "--yes")
    assert kinds(output) == ["push", "push"]
    left = bucket.objects("ml/")
    assert [x.removeprefix(f"{bucket.url}/") in left for x in specs] == [1, 0, 0, 1, 1]
    counts = [sum(x.startswith(f"ml/{y}/") for x in left) for y in ("projects", "models", "files")]
    assert counts == [3, 7, 3]
    assert server.predict({}) == "0"
    assert serve("--spec", specs[3]).predict({}) == "3"
