"""Runs a released commit to store something, and then today's code on what it has stored."""

import compileall
import io
import json
import os
import signal
import subprocess
import sys
import tarfile

import pytest

from tests.support import models, publishing
from tests.support.process import eventually
from tests.support.server import CORTEX, ROOT

# It wrote version 1 of every stored format. Add a commit for each later version.
RELEASES = ["94a99e7"]

ADDS_ONE = """
    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client = onnx_client

        def predict(self, payload):
            return self.client.predict(payload)[0] + 1
"""
STALLS_AT_ROW_4 = """
    import os, signal

    class PythonPredictor:
        def predict(self, payload):
            os.write(2, f"row {payload['n']}\\n".encode())
            if payload["n"] == 4 and "STALL" in os.environ:
                signal.pause()
            return 2 * payload["n"]
"""


@pytest.fixture(scope="module", params=RELEASES)
def released_source(request, tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", request.param, "cortex", "cortex_internal"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {request.param} in the clone's history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)
    return folder


@pytest.fixture
def released(released_source, launch):
    """Starts `cortex ARGUMENTS` as the release had it."""
    code = (
        f"import cortex.cli; assert cortex.__file__.startswith({str(released_source)!r}); "
        "cortex.cli.main()"
    )

    def start(*arguments, env=None, **options):
        env = {"PYTHONPATH": released_source} | (env or {})
        return launch(*arguments, command=(sys.executable, "-c", code), env=env, **options)

    return start


def test_pushed_spec_is_served_from_storage_and_from_the_old_cache(
    released, serve, project, bucket, tmp_path
):
    spec = "name: m\npredictor: {path: predictor.py, models: {path: m.onnx}}"
    folder = project(spec, ADDS_ONE, {"m.onnx": models.times(2)})
    push = released("push", folder, f"{bucket.url}/ml", "--no-check")
    assert push.wait() == 0, push.log
    url = push.expect(r"(?m)^s3://\S+/spec\.json$")[0]
    assert released("serve", url).ready().stop() == 0

    assert serve(url, env={"CORTEX_CACHE_DIR": tmp_path / "empty"}).predict([1, 2]) == [3, 5]
    no_storage = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_MAX_ATTEMPTS": 1}
    assert serve(url, env=no_storage).predict([1, 2]) == [3, 5]


def test_rejected_version_stays_out_and_captures_replay(released, serve, launch, project):
    top = "rollout: {mode: shadow, automatic: false}\ncapture: {to: captures, share: 1}"
    folder = project(publishing.spec(top=top), files={"m/1/model.onnx": models.times(2)})
    old = released("serve", folder, env=publishing.WITH_ADMIN).ready()
    old.predict([1, 2])
    publishing.publish(folder / "m/2", publishing.version(3))
    old.until_states({"1": "serving", "2": "shadow"})
    assert old.post("/admin/models/m/reject", headers=publishing.ADMIN).status_code == 200
    assert old.stop() == 0

    new = serve(folder)
    assert new.states() == {"1": "serving", "2": "rejected"}
    replay = launch(folder / "captures", folder, "--version=2", command=(CORTEX, "replay"))
    assert replay.wait() == 1 and "1 of 1 replies changed" in replay.log, replay.log
    (capture,) = (folder / "captures").glob("*.jsonl")
    capture.rename(folder / "m/1/examples.jsonl")
    serve(folder).expect("1 of 1 examples have passed")


@pytest.mark.parametrize("queue", ["sqlite", "sqs"])
def test_half_finished_job_resumes(queue, released, launch, project, request, tmp_path):
    state = tmp_path / "jobs"
    if queue == "sqs":
        request.getfixturevalue("sqs")
        state = request.getfixturevalue("bucket").url
    spec = f"""
        predictor: {{path: predictor.py}}
        queue: {{type: {queue}, lease: 1s}}
        jobs: {{state: "{state}"}}
    """
    rows = "id,n\n" + "".join(f"00{n},{n}\n" for n in range(8))
    folder, output = project(spec, STALLS_AT_ROW_4, {"rows.csv": rows}), tmp_path / "out"
    flags = f"--input={folder}/rows.csv", f"--output={output}", "--batch-size=2", "--keep=id"
    old = released("job", "submit", folder, *flags, env={"STALL": 1}, start_new_session=True)
    old.expect("row 4")
    os.killpg(old.popen.pid, signal.SIGKILL)
    old.wait()
    assert len(list(output.glob("results-*"))) == 2

    new = launch("job", "submit", folder, *flags, command=(CORTEX,))
    assert new.wait() == 0 and "row 0" not in new.log and "row 3" not in new.log, new.log
    lines = "".join(part.read_text() for part in sorted(output.glob("results-*"))).splitlines()
    expected = [{"row": n, "id": f"00{n}", "result": 2 * n} for n in range(8)]
    assert list(map(json.loads, lines)) == expected


def test_waiting_async_request_is_answered(released, serve, project):
    spec = "async: true\npredictor: {models: {path: m.onnx}}"
    folder = project(spec, files={"m.onnx": models.times(2)})
    old = released("serve", folder, "--job-workers=0").ready()
    path = "/predict/" + old.post(json=[1, 2], headers={"Prefer": "respond-async"}).json()["id"]
    assert old.request("GET", path).json()["status"] == "in_queue"
    assert old.stop() == 0

    new = serve(folder)
    eventually(lambda: new.request("GET", path).json()["status"] == "completed")
    assert new.request("GET", path).json()["result"] == {"y": [2, 4]}
