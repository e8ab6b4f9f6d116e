"""Each rendered container's command and variables, run as a process, and held to its probes."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack

import pytest
import requests

from conformance.tools import Prometheus, output
from tests.support.manifests import Manifests, variables
from tests.support.process import eventually, free_port
from tests.support.server import CORTEX, Server, reply_on
from tests.support.tf_serving import export

GATED = """
    import os, socket

    def work(row):
        if "latch" in row:
            socket.create_connection(("127.0.0.1", row["latch"])).recv(1)
        return 2 * row["n"]

    class PythonPredictor:
        def __init__(self, config):
            if "latch" in config:
                work(config)

        def predict(self, payload):
            return list(map(work, payload)) if isinstance(payload, list) else work(payload)

    class Task:
        def __call__(self, config):
            print("the task has run with", config)
"""
PYTHON = "name: api\npredictor: {path: predictor.py}\n"


class Pod(Server):
    """Its volumes are folders, so the paths in them are moved."""

    def __init__(self, spec, folder, secret):
        self.container, self.folder = spec["containers"][0], folder
        (folder / "tmp").mkdir(parents=True)
        env = {name: self._moved(x) for name, x in variables(spec).items()}
        name, *words = (each.replace("$$", "$") for each in self.container["command"])
        assert name == CORTEX.name
        self._ports = {x["name"]: x["containerPort"] for x in self.container.get("ports", ())}
        self.port = next(iter(self._ports.values()), None)
        super().__init__(words, secret | env | {"HOST_IP": "127.0.0.1"}, [CORTEX], cwd="/")

    def _moved(self, text):
        return re.sub(r"^/(?=tmp/|mnt/)", f"{self.folder}/", text)

    def passes(self, kind):
        probe = self.container[f"{kind}Probe"]
        if "exec" in probe:
            return subprocess.call(list(map(self._moved, probe["exec"]["command"]))) == 0
        url = f"http://127.0.0.1:{self._ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
        try:
            return requests.get(url, timeout=probe["timeoutSeconds"]).ok
        except requests.ConnectionError:
            return False

    def started(self):
        eventually(lambda: self.popen.poll() is not None or self.passes("readiness"))
        assert self.popen.poll() is None, self.log
        return self


@pytest.fixture
def render(bucket, tmp_path, statsd):
    """Pushes a project, and gives what renders it: each time for another port."""

    def render(folder, *usual):
        cache = f"--cache-dir={tmp_path}/cache"
        url = output(CORTEX, "push", folder, bucket.url, cache, "--no-check")
        own = ["--env=CORTEX_HOST=127.0.0.1", f"--env=CORTEX_STATSD_PORT={statsd.port}"]
        usual = [f"--spec={url}", cache, *own, *usual]
        return lambda *flags: Manifests(*usual, f"--env=CORTEX_SERVING_PORT={free_port()}", *flags)

    return render


@pytest.fixture
def run(tmp_path):
    with ExitStack() as stack:
        folders = (tmp_path / f"pod-{at}" for at in range(100))
        yield lambda spec, **secret: stack.enter_context(Pod(spec, next(folders), secret))


@pytest.fixture
def latch():
    """A row with its port waits until its connection is closed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def held_row(latch):
    return {"n": 1, "latch": latch.getsockname()[1]}


def keda_reads(made, pod, folder, value):
    query = made.spec("ScaledObject")["triggers"][0]["metadata"]["query"]
    with Prometheus(folder, [pod.port]) as prometheus:
        eventually(lambda: prometheus.query(query) == [value])


def test_server_follows_its_probes_and_drains_in_time(
    project, render, run, latch, statsd, tmp_path
):
    spec = f"name: api\npredictor: {{path: predictor.py, config: {json.dumps(held_row(latch))}}}"
    made = render(project(spec, GATED))("--keda=http://p")
    pod = run(made.pod(), CORTEX_API_KEYS="key")
    loading, _ = latch.accept()
    assert [pod.passes(x) for x in ("startup", "readiness", "liveness")] == [False, False, True]
    loading.close()
    assert pod.started().passes("startup")
    assert pod.post(json={"n": 1}).status_code == 401

    waiting = pod.send(held_row(latch), "X-API-Key: key\r\n")
    held, _ = latch.accept()
    keda_reads(made, pod, tmp_path, 1)
    pod.popen.terminate()
    eventually(lambda: not pod.passes("readiness"))
    assert pod.passes("liveness")
    late = pod.send({"n": 2}, "X-API-Key: key\r\n")  # the Service has yet to take it out
    held.close()
    assert (reply_on(waiting).text, reply_on(late).text) == ("2", "4")
    assert pod.popen.wait(made.pod()["terminationGracePeriodSeconds"]) == 0
    assert statsd.expect("Latency")


def test_api_registers_its_model_with_the_sidecar(project, render, run, tf_serving, bucket):
    address = f"127.0.0.1:{tf_serving.start().port}"
    keys = {"type": "tensorflow", "models": {"path": "m"}, "tf_serving": {"address": address}}
    spec = json.dumps({"predictor": keys})
    rendered = render(project(spec, files=export(3, "m/1/")))
    made = rendered()
    assert f"--port={tf_serving.port}" in made.pod()["initContainers"][0]["command"]
    pod = run(made.pod()).started()
    assert pod.predict({"x": [1]}) == {"y": [3]}
    assert list(pod.folder.glob("mnt/models/**/1/saved_model.pb"))

    rows = bucket.put("rows.jsonl", b'{"x": [2]}\n')
    job = run(rendered(f"--job=--input {rows} --output {bucket.url}/out").pod(kind="Job"))
    assert job.wait() == 0, job.log
    assert b"6.0" in b"".join(bucket.objects("out/results").values())
    assert (job.folder / "mnt/models").is_dir()


def test_async_front_queues_and_its_worker_answers(project, render, run, sqs, tmp_path):
    rendered = render(project(f"{PYTHON}kind: AsyncAPI\nqueue: {{type: sqs}}", GATED))
    made = rendered("--keda=http://p")
    front = run(made.pod("api")).started()
    ids = [front.post(json={"n": n}).json()["id"] for n in (1, 2, 3)]
    keda_reads(made, front, tmp_path, 3)
    worker = run(rendered().pod("api-workers")).started()
    for n, id in enumerate(ids, 1):
        eventually(lambda id=id: front.request("GET", f"/{id}").json()["status"] == "completed")
        assert front.request("GET", f"/{id}").json()["result"] == 2 * n
    assert worker.metrics()['cortex_async_requests_total{result="succeeded"}'] == 3
    assert (worker.stop(), worker.passes("readiness")) == (0, False)


def test_batch_front_queues_and_its_worker_scores(project, render, run, sqs, tmp_path):
    rendered = render(project(f"{PYTHON}kind: BatchAPI\nqueue: {{type: sqs}}", GATED))
    made = rendered("--keda=http://p")
    front = run(made.pod("api")).started()
    items = {"items": [{"n": n} for n in range(8)], "batch_size": 2}
    id = front.post("/", json={"workers": 1, "item_list": items}).json()["job_id"]
    keda_reads(made, front, tmp_path, 4)
    run(rendered().pod("api-workers")).started()
    eventually(lambda: "status_succeeded" in front.request("GET", f"/?jobID={id}").text)
    front.until("cortex_job_backlog", 0)


def test_job_goes_on_in_a_new_pod(project, render, run, bucket, latch):
    rows = [{"n": 0}, held_row(latch), {"n": 2}]
    url = bucket.put("rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
    flags = f"--job=--input {url} --output {bucket.url}/out --batch-size 1"
    made = render(project(f"{PYTHON}queue: {{lease: 1s}}", GATED))(flags)
    first = run(made.pod(kind="Job"))
    with latch.accept()[0]:
        told = made.spec("Job")["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]
        assert first.stop() not in (0, *told)
    second = run(made.pod(kind="Job"))
    latch.accept()[0].close()
    assert second.wait() == 0, second.log
    lines = b"".join(bucket.objects("out/results").values()).splitlines()
    assert [json.loads(line)["result"] for line in lines] == [0, 2, 4]


def test_task_runs_as_a_job_and_its_server_is_ready(project, render, run):
    made = render(project("name: t\nkind: TaskAPI\ndefinition: {path: predictor.py}", GATED))()
    job = run(made.spec("CronJob")["jobTemplate"]["spec"]["template"]["spec"])
    assert job.wait() == 0, job.log
    assert "the task has run" in job.log
    assert run(made.pod()).started().passes("liveness")
