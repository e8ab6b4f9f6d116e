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

from conformance.mlserver_pair import MODELS, host_command
from cortex.jobs.status import job_status
from tests.support import models
from tests.support.jobs import both_queues, counted, doubled, on_sqs
from tests.support.process import TIMEOUT, eventually
from tests.support.server import CORTEX


def status_of(works):
    process = works.job("status", works.output, "--json")
    assert process.wait() == 0, process.log
    return json.loads(process.log)


@on_sqs
@pytest.mark.parametrize("suffix", ["", ".fifo"])
def test_jobs_share_a_queue_that_is_given(works, sqs, suffix):
    url = sqs.new_queue(suffix)
    more = {"MessageGroupId": "a", "MessageDeduplicationId": "a"} if suffix else {}
    sqs.client.send_message(QueueUrl=url, MessageBody="not ours", **more)
    works.spec(queue=f"url: '{url}'").put("in/rows.jsonl", counted(6))
    flags = works, "--input", works.input, "--batch-size", 2, "--output"
    jobs = {name: works.job("submit", *flags, f"{works.home}/{name}") for name in "ab"}
    for name, job in jobs.items():
        assert (job.wait(), works.results(name)) == (0, doubled(6)), job.log
    assert works.notes().count("complete") == 2
    (stray,) = works.bucket.objects("kept/api/strays/").values()
    assert json.loads(stray)["body"] == "not ours"


@on_sqs
def test_own_fifo_queue_carries_large_rows_and_is_removed(works, sqs):
    rows = [{"n": 0, "text": "x" * 2_000_000}, {"n": 1, "text": "\uffff"}, {"n": 2, "wait": 1}]
    rows[1] = json.dumps(rows[1], ensure_ascii=False)
    job = works.spec(queue="fifo: true").submit(rows, "--batch-size", 1)
    job.expect("at the gate: 2")
    url = works.stored().latest().queue.open().url
    assert url.endswith(".fifo")
    works.open_gate()
    assert (job.wait(), works.results()) == (0, doubled(3))
    assert url not in sqs.client.list_queues().get("QueueUrls", [])


@on_sqs
def test_outage_of_storage_uses_up_no_try(works, proxy):
    rows = [{"n": 0, "wait": 1}, {"n": 1}]
    job = works.spec(jobs="max_tries: 1").submit(rows, "--batch-size", 1)
    job.expect("at the gate: 0")
    proxy.fault = lambda request: 503
    works.open_gate()
    job.expect("work is paused")
    proxy.fault = lambda request: None
    assert (job.wait(), works.results()) == (0, doubled(2)), job.log
    assert works.notes() == [0, 1, "complete"]


def test_full_disk_pauses_work(works, launch, tmp_path):
    """State, queue and results lie on a small file system, in a namespace of the job's own."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    (disk := tmp_path / "disk").mkdir()
    works.home, works.output = str(disk), f"{disk}/out"
    works.spec(jobs="max_tries: 1")
    (source := tmp_path / "rows.jsonl").write_text('{"n": 0, "wait": 1}\n{"n": 1}\n')
    script = f'mount -t tmpfs -o size=2m none {disk} && "$@" && cp -r {disk}/out {tmp_path}'
    command = "unshare", "-rm", "sh", "-c", script, "sh", CORTEX, "job", "submit"
    flags = "--input", source, "--output", works.output, "--batch-size", 1
    job = launch(works, *flags, command=command)
    job.expect("at the gate: 0")
    filler = Path(f"/proc/{job.popen.pid}/root{disk}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(3_000_000))
    works.open_gate()
    job.expect("work is paused: .*free some space")
    filler.unlink()
    assert (job.wait(), works.results()) == (0, doubled(2)), job.log
    assert works.notes() == [0, 1, "complete"]


def test_batches_that_the_queue_loses_are_sent_again(works):
    job = works.submit(counted(3), "--batch-size", 1, "--workers", 0)
    queue = works.stored().latest().queue.open()
    queue.delete(queue.receive(60, TIMEOUT))
    works.worker()
    assert (job.wait(), works.results()) == (0, doubled(3)), job.log
    assert works.notes() == [1, 2, 0, "complete"]


@both_queues
def test_hook_runs_again_only_if_its_worker_dies(works):
    first = works.worker()
    job = works.submit(counted(1), "--workers", 0, "--config", '{"wait": true}')
    first.expect("at the gate: complete")
    others = [works.worker(), works.worker()]
    eventually(lambda: job_status(works.stored().latest())["worker_counts"]["running"] == 3)
    first.popen.kill()
    eventually(lambda: len(works.notes()) == 3)
    works.open_gate()
    assert [job.wait(), *(each.stop() for each in others)] == [0, 0, 0], job.log
    assert works.notes() == [0, "complete", "complete"]


def test_row_that_hangs_fails_alone(works):
    rows = [{"n": 0}, {"n": 1, "wait": 1}, {"n": 2}]
    job = works.spec(jobs="call_timeout: 1s").submit(rows)
    assert job.wait() == 1, job.log
    good, bad, last = works.results()
    assert [good, last] == doubled(3)[::2]
    assert bad["error"] == "the predictor's process ran for over 1 s (jobs.call_timeout)"


def test_predictor_that_does_not_load_ends_the_job(works):
    works.edit("self.config = config", 'raise ValueError("it is broken")')
    job = works.submit(counted(1), "--workers", 2)
    assert job.wait() == 1
    assert "worker error" in job.log and "ValueError: it is broken" in job.log


def test_detach_status_stop_timeout_and_retry(works):
    job = works.submit([{"n": 0}, {"n": 1, "wait": 1}], "--batch-size", 1, "--detach")
    assert job.wait() == 0, job.log
    id = job.log.split()[-1]
    try:
        eventually(lambda: works.notes() == [0, 1])
        found = status_of(works)
        assert (found["job_id"], found["status"]) == (id, "status_running")
        assert found["rows"] == {"total": 2, "succeeded": 1, "failed": 0}
    finally:
        assert works.job("stop", id, works).wait() == 0
    assert status_of(works)["status"] == "status_stopped"
    late = works.job("retry", works.output, "--timeout", 3)
    assert (late.wait(), "timed out" in late.log) == (1, True), late.log
    works.open_gate()
    assert (works.job("retry", works.output).wait(), works.results()) == (0, doubled(2))
    assert works.notes().count(0) == works.notes().count("complete") == 1


GATED = """
class ONNXPredictor:
    def __init__(self, onnx_client):
        self.client = onnx_client

    def predict(self, payload):
        work(payload)
        return self.client.predict([payload["n"]])[0].item()
"""


@pytest.mark.parametrize("is_replaced", [False, True])
def test_job_keeps_to_its_model(works, is_replaced):
    works.edit("class PythonPredictor", GATED + "class Unused")
    models.write_files(works.folder, {"m/1/model.onnx": models.times(2)})
    works.spec(code="predictor: {path: predictor.py, models: {path: m}}")
    job = works.submit([{"n": 0}, {"n": 1, "wait": 1}], "--batch-size", 1)
    job.expect("at the gate: 1")
    job.popen.kill()
    models.write_files(works.folder, {f"m/{2 - is_replaced}/model.onnx": models.times(5)})
    works.open_gate()
    again = works.submit(None, "--batch-size", 1)
    if is_replaced:
        assert (again.wait(), works.results()) == (1, doubled(1))
        assert "has changed since the job began" in again.log
    else:
        assert (again.wait(), works.results()) == (0, doubled(2)), again.log
        assert list(status_of(works)["model_versions"].values()) == ["1"]


def test_worker_has_metrics_and_finishes_its_batch_when_told_to_stop(works, tmp_path):
    worker = works.worker("--metrics-port", 0)
    url = f"http://127.0.0.1:{worker.side_port('metrics')}/metrics"
    job = works.submit([{"n": 0}, {"n": 1, "wait": 1}, {"n": 2}], "--batch-size", 1, "--workers", 0)
    worker.expect("at the gate: 1")
    assert 'cortex_job_rows_total{api="api",result="succeeded"} 1' in requests.get(url).text
    assert (tmp_path / "probes/ready").exists()
    worker.popen.terminate()
    worker.expect("stopping")
    works.open_gate()
    assert (worker.wait(), works.results()) == (0, doubled(2))
    works.worker()
    assert (job.wait(), works.notes()) == (0, [0, 1, 2, "complete"])


def test_reload_reaches_async_requests(works, serve):
    server = serve(works.spec("kind: AsyncAPI"))

    def result():
        path = f"/predict/{server.predict({'n': 1})['id']}"
        eventually(lambda: "result" in server.request("GET", path).json())
        return server.request("GET", path).json()["result"]

    assert result() == 2
    works.edit("return 2 *", "return 30 *")
    server.popen.send_signal(signal.SIGHUP)
    eventually(lambda: result() == 30)


def test_terminal_shows_a_bar(works, statsd, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    source, shown = works.put("rows.jsonl", [{"n": 0}, {"n": 1, "wait": 1}]), b""
    command = [CORTEX, "job", "submit", str(works), "--input", source, "--output", works.output]
    command += ["--batch-size=1", "--statsd", statsd.address, "--cache-dir", tmp_path / "cache"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as job, suppress(OSError):
        os.close(theirs)
        while more := os.read(ours, 4096):
            if re.search(rb"50%.* 1/2 ", shown := shown + more):
                works.open_gate()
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
def test_each_kind_of_predict(works, method, expected):
    (works.folder / "predictor.py").write_text(f"class PythonPredictor:\n    {method}")
    job = works.submit([[1, 2]] * 3)
    assert job.wait() == 0, job.log
    assert [each["result"] for each in works.results()] == [expected] * 3


def test_seldon_class_gets_rows_as_messages(works, serve):
    code = "class M:\n    def predict(self, X, names): return X * len(names)"
    (works.folder / "predictor.py").write_text(code)
    works.spec(code="predictor: {type: seldon, path: predictor.py, class_name: M}")
    message = {"data": {"names": ["a", "b"], "ndarray": [[1, 2]]}}
    reply = serve(works).predict(message)
    assert reply["data"]["ndarray"] == [[2, 4]]
    assert works.submit([message, "{", [1]]).wait() == 1
    assert [each.get("result") for each in works.results()] == [reply, None, None]
    flags = "--input", works.put("rows.csv", ["a,b", "1,2"]), "--output", f"{works.home}/table"
    assert works.job("submit", works, *flags).wait() == 0
    assert works.results("table") == [{"row": 0, "result": reply}]


def test_mlserver_model_gets_rows_as_tensors(works, launch):
    settings = '{"name": "sum", "implementation": "runtimes.Sum"}'
    files = {"runtimes.py": (MODELS / "runtimes.py").read_text(), "model-settings.json": settings}
    folder = models.write_files(works.folder.parent / "sum", files)
    flags = (
        "--input",
        works.put("rows.jsonl", [[[1, 2]], {"x": [[3, 4]]}]),
        "--output",
        works.output,
    )
    job = launch("submit", folder, *flags, command=host_command("job"))
    assert job.wait() == 0, job.log
    assert [each["result"] for each in works.results()] == [{"total": [[3]]}, {"total": [[7]]}]


@pytest.mark.parametrize("kind", ["BatchAPI", "AsyncAPI", "TaskAPI"])
def test_check_loads_each_kind_and_runs_nothing(works, launch, kind):
    key = "definition" if kind == "TaskAPI" else "predictor"
    works.spec(f"kind: {kind}", code=f"{key}: {{path: predictor.py}}")
    check = launch(works, command=(CORTEX, "check"))
    assert (check.wait(), works.notes()) == (0, []), check.log
