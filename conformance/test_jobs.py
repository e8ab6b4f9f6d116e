"""Jobs under outages and kills, on each kind of queue, and with each kind of predictor."""

import json
import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from conformance.mlserver_pair import MODELS, cortex_command
from cortex.jobs.status import job_status
from tests.support import models
from tests.support.jobs import both_queues, counted, doubled, on_sqs
from tests.support.process import TIMEOUT, eventually
from tests.support.server import CORTEX


def status_of(job_project):
    process = job_project.job("status", job_project.output, "--json")
    assert process.wait() == 0, process.log
    return json.loads(process.log)


@on_sqs
@pytest.mark.parametrize("suffix", ["", ".fifo"])
def test_jobs_share_a_queue_that_is_given(job_project, sqs, suffix):
    url = sqs.new_queue(suffix)
    more = {"MessageGroupId": "a", "MessageDeduplicationId": "a"} if suffix else {}
    sqs.client.send_message(QueueUrl=url, MessageBody="not ours", **more)
    job_project.spec(queue=f"url: '{url}'").put("in/rows.jsonl", counted(6))
    flags = job_project, "--input", job_project.input, "--batch-size", 2, "--output"
    jobs = {name: job_project.job("submit", *flags, f"{job_project.home}/{name}") for name in "ab"}
    for name, job in jobs.items():
        assert (job.wait(), job_project.results(name)) == (0, doubled(6)), job.log
    assert job_project.notes().count("complete") == 2
    (stray,) = job_project.bucket.objects("kept/api/strays/").values()
    assert json.loads(stray)["body"] == "not ours"


@on_sqs
def test_own_fifo_queue_carries_large_rows_and_is_removed(job_project, sqs):
    rows = [{"n": 0, "text": "x" * 2_000_000}, {"n": 1, "text": "\uffff"}, {"n": 2, "wait": 1}]
    rows[1] = json.dumps(rows[1], ensure_ascii=False)
    job = job_project.spec(queue="fifo: true").submit(rows, "--batch-size", 1)
    job.expect("waiting for the latch: 2")
    url = job_project.stored().latest().queue.open().url
    assert url.endswith(".fifo")
    job_project.open_latch()
    assert (job.wait(), job_project.results()) == (0, doubled(3))
    assert url not in sqs.client.list_queues().get("QueueUrls", [])


@on_sqs
def test_outage_of_storage_uses_up_no_try(job_project, proxy):
    rows = [{"n": 0, "wait": 1}, {"n": 1}]
    job = job_project.spec(jobs="max_tries: 1").submit(rows, "--batch-size", 1)
    job.expect("waiting for the latch: 0")
    proxy.fault = lambda request: 503
    job_project.open_latch()
    job.expect("work is paused")
    proxy.fault = lambda request: None
    assert (job.wait(), job_project.results()) == (0, doubled(2)), job.log
    assert job_project.notes() == [0, 1, "complete"]


def test_full_disk_pauses_work(job_project, launch, tmp_path):
    """State, queue and results lie on a small file system, in a namespace of the job's own."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    (disk := tmp_path / "disk").mkdir()
    job_project.home, job_project.output = str(disk), f"{disk}/out"
    job_project.spec(jobs="max_tries: 1")
    (source := tmp_path / "rows.jsonl").write_text('{"n": 0, "wait": 1}\n{"n": 1}\n')
    script = f'mount -t tmpfs -o size=2m none {disk} && "$@" && cp -r {disk}/out {tmp_path}'
    command = "unshare", "-rm", "sh", "-c", script, "sh", CORTEX, "job", "submit"
    flags = "--input", source, "--output", job_project.output, "--batch-size", 1
    job = launch(job_project, *flags, command=command)
    job.expect("waiting for the latch: 0")
    filler = Path(f"/proc/{job.popen.pid}/root{disk}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(3_000_000))
    job_project.open_latch()
    job.expect("work is paused: .*free some space")
    filler.unlink()
    assert (job.wait(), job_project.results()) == (0, doubled(2)), job.log
    assert job_project.notes() == [0, 1, "complete"]


def test_batches_that_the_queue_loses_are_sent_again(job_project):
    job = job_project.submit(counted(3), "--batch-size", 1, "--workers", 0)
    queue = job_project.stored().latest().queue.open()
    queue.delete(queue.receive(60, TIMEOUT))
    job_project.worker()
    assert (job.wait(), job_project.results()) == (0, doubled(3)), job.log
    assert job_project.notes() == [1, 2, 0, "complete"]


@both_queues
def test_hook_runs_again_only_if_its_worker_dies(job_project):
    first = job_project.worker()
    job = job_project.submit(counted(1), "--workers", 0, "--config", '{"wait": true}')
    first.expect("waiting for the latch: complete")
    others = [job_project.worker(), job_project.worker()]
    eventually(lambda: job_status(job_project.stored().latest())["worker_counts"]["running"] == 3)
    first.popen.kill()
    eventually(lambda: len(job_project.notes()) == 3)
    job_project.open_latch()
    assert [job.wait(), *(each.stop() for each in others)] == [0, 0, 0], job.log
    assert job_project.notes() == [0, "complete", "complete"]


def test_row_that_hangs_fails_alone(job_project):
    rows = [{"n": 0}, {"n": 1, "wait": 1}, {"n": 2}]
    job = job_project.spec(jobs="call_timeout: 1s").submit(rows)
    assert job.wait() == 1, job.log
    good, bad, last = job_project.results()
    assert [good, last] == doubled(3)[::2]
    assert bad["error"] == "the predictor's process ran for over 1 s (jobs.call_timeout)"


def test_call_timeout_is_for_each_row_and_not_for_its_batch(job_project):
    rows = [{"n": n, "takes": 0.5} for n in range(8)]
    job = job_project.spec(jobs="call_timeout: 2s").submit(rows, "--batch-size", 8)
    assert (job.wait(), job_project.notes()) == (0, [*range(8), "complete"]), job.log


def test_predictor_that_does_not_load_ends_the_job(job_project):
    job_project.edit("self.config = config", 'raise ValueError("it is broken")')
    job = job_project.submit(counted(1), "--workers", 2)
    assert job.wait() == 1
    assert "worker error" in job.log and "ValueError: it is broken" in job.log


def test_detach_status_stop_timeout_and_retry(job_project):
    job = job_project.submit([{"n": 0}, {"n": 1, "wait": 1}], "--batch-size", 1, "--detach")
    assert job.wait() == 0, job.log
    id = job.log.split()[-1]
    try:
        eventually(lambda: job_project.notes() == [0, 1])
        found = status_of(job_project)
        assert (found["job_id"], found["status"]) == (id, "status_running")
        assert found["rows"] == {"total": 2, "succeeded": 1, "failed": 0}
    finally:
        assert job_project.job("stop", id, job_project).wait() == 0
    assert status_of(job_project)["status"] == "status_stopped"
    late = job_project.job("retry", job_project.output, "--timeout", 3)
    assert (late.wait(), "timed out" in late.log) == (1, True), late.log
    job_project.open_latch()
    assert (job_project.job("retry", job_project.output).wait(), job_project.results()) == (
        0,
        doubled(2),
    )
    assert job_project.notes().count(0) == job_project.notes().count("complete") == 1


GATED = """
class ONNXPredictor:
    def __init__(self, onnx_client):
        self.client = onnx_client

    def predict(self, payload):
        work(payload)
        return self.client.predict([payload["n"]])[0].item()
"""


@pytest.mark.parametrize("is_replaced", [False, True])
def test_job_keeps_to_its_model(job_project, is_replaced):
    job_project.edit("class PythonPredictor", GATED + "class Unused")
    models.write_files(job_project.folder, {"m/1/model.onnx": models.times(2)})
    job_project.spec(code="predictor: {path: predictor.py, models: {path: m}}")
    job = job_project.submit([{"n": 0}, {"n": 1, "wait": 1}], "--batch-size", 1)
    job.expect("waiting for the latch: 1")
    job.popen.kill()
    models.write_files(job_project.folder, {f"m/{2 - is_replaced}/model.onnx": models.times(5)})
    job_project.open_latch()
    again = job_project.submit(None, "--batch-size", 1)
    if is_replaced:
        assert (again.wait(), job_project.results()) == (1, doubled(1))
        assert "has changed since the job began" in again.log
    else:
        assert (again.wait(), job_project.results()) == (0, doubled(2)), again.log
        assert list(status_of(job_project)["model_versions"].values()) == ["1"]


def test_worker_has_metrics_and_finishes_its_batch_when_told_to_stop(job_project, tmp_path):
    worker = job_project.worker("--metrics-port", 0)
    url = f"http://127.0.0.1:{worker.side_port('metrics')}/metrics"
    job = job_project.submit(
        [{"n": 0}, {"n": 1, "wait": 1}, {"n": 2}], "--batch-size", 1, "--workers", 0
    )
    worker.expect("waiting for the latch: 1")
    assert 'cortex_job_rows_total{api="api",result="succeeded"} 1' in requests.get(url).text
    assert (tmp_path / "probes/ready").exists()
    worker.popen.terminate()
    worker.expect("stopping")
    job_project.open_latch()
    assert (worker.wait(), job_project.results()) == (0, doubled(2))
    job_project.worker()
    assert (job.wait(), job_project.notes()) == (0, [0, 1, 2, "complete"])


def test_reload_reaches_async_requests(job_project, serve):
    server = serve(job_project.spec("kind: AsyncAPI"))

    def result():
        path = f"/predict/{server.predict({'n': 1})['id']}"
        eventually(lambda: "result" in server.request("GET", path).json())
        return server.request("GET", path).json()["result"]

    assert result() == 2
    job_project.edit("return 2 *", "return 30 *")
    server.popen.send_signal(signal.SIGHUP)
    eventually(lambda: result() == 30)


def test_terminal_shows_a_bar(job_project, statsd, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    source, shown = job_project.put("rows.jsonl", [{"n": 0}, {"n": 1, "wait": 1}]), b""
    command = [
        CORTEX,
        "job",
        "submit",
        str(job_project),
        "--input",
        source,
        "--output",
        job_project.output,
    ]
    command += ["--batch-size=1", "--statsd", statsd.address, "--cache-dir", tmp_path / "cache"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as job, suppress(OSError):
        os.close(theirs)
        while more := os.read(ours, 4096):
            if re.search(rb"50%.* 1/2 ", shown := shown + more):
                job_project.open_latch()
    os.close(ours)
    assert job.returncode == 0 and b"rows: 2 of 2 succeeded" in shown


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("def predict(self, payload): yield from payload", [1, 2]),
        ("async def predict(self, payload): return sum(payload)", 3),
        ("def predict_batch(self, payloads): return list(map(sum, payloads))", 3),
    ],
)
def test_each_kind_of_predict(job_project, method, expected):
    (job_project.folder / "predictor.py").write_text(f"class PythonPredictor:\n    {method}")
    job = job_project.submit([[1, 2]] * 3)
    assert job.wait() == 0, job.log
    assert [each["result"] for each in job_project.results()] == [expected] * 3


def test_seldon_class_gets_rows_as_messages(job_project, serve):
    code = "class M:\n    def predict(self, X, names): return X * len(names)"
    (job_project.folder / "predictor.py").write_text(code)
    job_project.spec(code="predictor: {type: seldon, path: predictor.py, class_name: M}")
    message = {"data": {"names": ["a", "b"], "ndarray": [[1, 2]]}}
    reply = serve(job_project).predict(message)
    assert reply["data"]["ndarray"] == [[2, 4]]
    assert job_project.submit([message, "{", [1]]).wait() == 1
    assert [each.get("result") for each in job_project.results()] == [reply, None, None]
    flags = (
        "--input",
        job_project.put("rows.csv", ["a,b", "1,2"]),
        "--output",
        f"{job_project.home}/table",
    )
    assert job_project.job("submit", job_project, *flags).wait() == 0
    assert job_project.results("table") == [{"row": 0, "result": reply}]


def test_mlserver_model_gets_rows_as_tensors(job_project, launch):
    settings = '{"name": "sum", "implementation": "runtimes.Sum"}'
    files = {"runtimes.py": (MODELS / "runtimes.py").read_text(), "model-settings.json": settings}
    folder = models.write_files(job_project.folder.parent / "sum", files)
    flags = (
        "--input",
        job_project.put("rows.jsonl", [[[1, 2]], {"x": [[3, 4]]}]),
        "--output",
        job_project.output,
    )
    job = launch("submit", folder, *flags, command=cortex_command("job"))
    assert job.wait() == 0, job.log
    assert [each["result"] for each in job_project.results()] == [
        {"total": [[3]]},
        {"total": [[7]]},
    ]


@pytest.mark.parametrize("kind", ["BatchAPI", "AsyncAPI", "TaskAPI"])
def test_check_loads_each_kind_and_runs_nothing(job_project, launch, kind):
    key = "definition" if kind == "TaskAPI" else "predictor"
    job_project.spec(f"kind: {kind}", code=f"{key}: {{path: predictor.py}}")
    check = launch(job_project, command=(CORTEX, "check"))
    assert (check.wait(), job_project.notes()) == (0, []), check.log
