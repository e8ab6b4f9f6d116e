"""Workers started as Cortex's operator starts them, on queues that are filled as it fills them."""

import json
import uuid

import pytest

from tests.support import models
from tests.support.jobs import JOB_PREDICTOR, on_sqs
from tests.support.process import eventually
from tests.support.server import ROOT

pytestmark = on_sqs


class Operator:
    def __init__(self, job_project, sqs, launch):
        self._project, self._sqs, self._launch = job_project, sqs.client, launch
        self._env = {"CORTEX_VERSION": "0.31.0", "CORTEX_PROJECT_DIR": job_project.folder}
        self.url = sqs.new_queue(".fifo")

    def deploy(self, kind, **keys):
        spec = {"name": "api", "kind": kind, "id": "a1", "project_key": "p.zip"}
        spec |= {"queue": {"lease": "2s"}} | keys
        self._project.bucket.put("p.zip", models.zipped({"predictor.py": JOB_PREDICTOR}))
        self._env["CORTEX_API_SPEC"] = self._put("apis/api/0.31.0-spec.json", spec)

    def submit(self, batches, **keys):
        self.deploy("BatchAPI", predictor={"type": "python", "path": "predictor.py"})
        names = {"api_name": "api", "job_id": "69d6faf82e4660d3"}
        spec = names | {"sqs_url": self.url, "total_batch_count": len(batches)} | keys
        self._env["CORTEX_JOB_SPEC"] = self._put("jobs/BatchAPI/0.31.0/api/1/spec.json", spec)
        for batch in batches:
            self.send(json.dumps(batch), **names)
        self.send('"job_complete"', job_complete="true", **names)

    def send(self, body, **attributes):
        typed = {key: {"DataType": "String", "StringValue": x} for key, x in attributes.items()}
        ids = dict.fromkeys(("MessageGroupId", "MessageDeduplicationId"), uuid.uuid4().hex)
        self._sqs.send_message(QueueUrl=self.url, MessageBody=body, MessageAttributes=typed, **ids)

    def worker(self, **env):
        return self._launch(command=[ROOT / "cortex/serve/run.sh"], env=self._env | env)

    def attributes(self, url=None):
        reply = self._sqs.get_queue_attributes(QueueUrl=url or self.url, AttributeNames=["All"])
        return reply["Attributes"]

    def depth(self):
        found, name = self.attributes(), "ApproximateNumberOfMessages"
        return int(found[name]) + int(found[f"{name}NotVisible"])

    def _put(self, key, value):
        return self._project.bucket.put(key, json.dumps(value).encode())


@pytest.fixture
def operator(job_project, sqs, launch):
    return Operator(job_project, sqs, launch)


def test_batches_then_the_hook_once(operator, job_project, statsd):
    job_project.edit("(self, payload):", "(self, payload, batch_id):\n        assert batch_id")
    operator.submit([[{"n": 0, "takes": 5}, {"n": 1}], [{"n": 2, "raise": "no"}], [{"n": 3}]])
    workers = [operator.worker(), operator.worker()]
    assert [each.wait() for each in workers] == [0, 0], workers[0].log + workers[1].log
    *rows, last = job_project.notes()
    assert (sorted(rows), last, operator.depth()) == ([0, 1, 2, 3], "complete", 0)
    counts = sorted(line.partition("|")[0] for line in statsd.rest() if "|c" in line)
    assert counts == ["cortex_batch_failed:1", *["cortex_batch_succeeded:1"] * 2]
    (kept,) = job_project.bucket.objects(
        "jobs/BatchAPI/0.31.0/api/1/cortex-serve/69d6faf82e4660d3/fail"
    ).values()
    assert json.loads(kept)["error"] == "ValueError: no"

    assert operator.worker().wait() == 0  # a pod that comes late
    assert job_project.notes().count("complete") == 1


def test_marker_waits_for_a_dead_workers_batch(operator, job_project):
    operator.submit([[{"n": 0, "wait": 1}], [{"n": 1}]])
    first = operator.worker()
    first.expect("waiting for the latch: 0")
    second = operator.worker()
    eventually(lambda: job_project.notes() == [0, 1])
    first.popen.kill()
    second.expect("waiting for the latch: 0")
    job_project.open_latch()
    assert (second.wait(), job_project.notes()) == (0, [0, 1, 0, "complete"])


def test_failed_batch_goes_to_the_dead_letter_queue(operator, job_project, sqs):
    dead = sqs.new_queue(".fifo")
    arn = operator.attributes(dead)["QueueArn"]
    policy = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 2})
    operator.url = sqs.new_queue(".fifo", RedrivePolicy=policy)
    bad = [{"n": 0, "raise": "no"}]
    operator.submit([bad, [{"n": 1}]], sqs_dead_letter_queue={"arn": arn, "max_receive_count": 2})
    worker = operator.worker()
    assert worker.wait() == 0, worker.log
    assert sorted(job_project.notes()[:-1]) == [0, 0, 1] and job_project.notes()[-1] == "complete"
    letters = sqs.client.receive_message(QueueUrl=dead, MaxNumberOfMessages=10)["Messages"]
    assert [json.loads(each["Body"]) for each in letters] == [bad]


def test_hook_that_raises_fails_the_worker(operator, job_project):
    job_project.edit('note("complete")', 'raise ValueError("no")')
    operator.submit([[{"n": 0}]])
    worker = operator.worker()
    assert (worker.wait(), operator.depth()) == (1, 0)
    assert "ValueError: no" in worker.log


@pytest.mark.parametrize(("more", "status"), [({}, 0), ({"raise": "no"}, 1)])
def test_task(operator, job_project, more, status):
    operator.deploy("TaskAPI", definition={"path": "predictor.py", "config": {"n": 1, "m": 1}})
    spec = json.dumps({"job_id": "1", "config": {"n": 2} | more}).encode()
    worker = operator.worker(CORTEX_TASK_SPEC=job_project.bucket.put("jobs/spec.json", spec))
    assert worker.wait() == status, worker.log
    assert job_project.notes() == [{"n": 2, "m": 1} | more, 2]


def test_async_worker(operator, job_project, tmp_path):
    job_project.edit("return list(", "return {'got': repr(payload)} if payload else 1 / 0  # ")
    operator.deploy("AsyncAPI", predictor={"type": "python", "path": "predictor.py"})
    bucket, home = job_project.bucket, "cluster/apis/api/workloads"
    payloads = {
        "a": ("application/json", b'{"n": 1}', "{'n': 1}"),
        "b": ("text/plain", "é".encode(), "'é'"),
        "c": ("image/png", b"\xff", r"b'\xff'"),
        "bad": ("application/json", b"{}", None),
    }
    for id, (kind, body, _) in payloads.items():
        key = f"{home}/{id}/payload"
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=body, ContentType=kind)
        bucket.put(f"{home}/{id}/status", b"in_queue")
        operator.send(id)
    worker = operator.worker(CORTEX_QUEUE_URL=operator.url, CORTEX_ASYNC_WORKLOAD_PATH=home)
    eventually(lambda: worker.popen.poll() is not None or not operator.depth())
    assert (tmp_path / "probes/ready").exists(), worker.log
    assert worker.stop() == 0, worker.log
    found = {key.removeprefix(f"{home}/"): x for key, x in bucket.objects(home).items()}
    assert found["bad/status"] == b"failed"
    for id in "abc":
        assert (found[f"{id}/status"], f"{id}/payload" in found) == (b"completed", False)
        assert json.loads(found[f"{id}/result.json"]) == {"got": payloads[id][2]}
