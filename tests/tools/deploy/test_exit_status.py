"""Each command that a pod runs tells a fault that may pass from one that will not."""

import base64
import json
import threading

import pytest

from tests.support.manifests import Manifests
from tests.support.process import TIMEOUT, Process
from tests.support.server import CORTEX

TEMPORARY, INTERRUPTED = 75, 130


def download(url, folder):
    items = json.dumps([{"from": url, "to": str(folder)}]).encode()
    return ["download", "--download", base64.urlsafe_b64encode(items).decode()]


@pytest.fixture(autouse=True)
def one_try(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("CORTEX_STATE_DIR", str(tmp_path / "state"))


def test_a_jobs_pod_is_replaced_unless_its_fault_is_permanent(cortex, project, proxy, bucket):
    flags = f"--job=--input {bucket.url}/rows.csv --output {bucket.url}/out"
    made = Manifests(project("{name: a, predictor: {path: predictor.py}}", "pass"), flags)
    rules = made.spec("Job")["podFailurePolicy"]["rules"]
    (final,) = (rule["onExitCodes"]["values"] for rule in rules if rule["action"] == "FailJob")
    assert (1 in final, TEMPORARY in final, INTERRUPTED in final) == (True, False, False)

    command = [*made.pod(kind="Job")["containers"][0]["command"][1:], f"--spec={bucket.url}/s.json"]
    assert "does not exist" in cortex(*command, status=1).stderr
    proxy.fault = lambda request: 503
    assert "try later" in cortex(*command, status=TEMPORARY).stderr

    asked = threading.Event()
    proxy.fault = lambda request: (asked.set(), proxy.resume.wait(), 503)[-1]
    with Process([CORTEX, *command]) as starting:
        assert asked.wait(TIMEOUT)
        assert starting.stop() == INTERRUPTED, starting.log


def test_worker_reports_an_outage(cortex):
    assert "cannot reach S3" in cortex("worker", "s3://b/spec.json", status=TEMPORARY).stderr


def test_folder_that_cannot_be_listed_is_not_called_absent(
    cortex, refused, project, proxy, bucket, tmp_path
):
    bucket.put("m.v1/model.onnx", b"x")
    url = f"{bucket.url}/m.v1"
    proxy.fault = lambda request: 503 if "list-type" in request.path else None
    assert "try later" in cortex(*download(url, tmp_path / "to"), status=TEMPORARY).stderr
    folder = project(f"predictor: {{models: {{path: '{url}'}}}}")
    assert "try later" in refused(folder, status=TEMPORARY)
