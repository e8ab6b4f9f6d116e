"""`cortex serve` on a BatchAPI and a TaskAPI."""

import pytest
from pyarrow import parquet

from cortex.config.target import load_spec
from cortex.lib.errors import SpecError
from tests.support.jobs import counted, doubled
from tests.support.process import eventually

TASK = "definition: {path: predictor.py, config: {n: 1, deep: {a: 1, b: [1]}}}"


def status(server, id):
    return server.request("GET", f"/predict?jobID={id}").json()["job_status"]


def ended(server, body):
    id = server.predict(body)["job_id"]
    eventually(lambda: status(server, id)["end_time"])
    return status(server, id)


def test_batch_api(job_project, serve):
    server = serve(
        job_project.spec("kind: BatchAPI", jobs=f"allowed_prefixes: ['{job_project.home}/out']")
    )
    items = [*counted(4), {"n": 4, "raise": "no good"}, {"n": 5}]
    source = {"items": items, "batch_size": 3}
    found = ended(server, {"workers": 2, "item_list": source, "output": job_project.output})
    assert found["status"] == "status_completed_with_failures"
    assert (found["total_batch_count"], found["batches_in_queue"]) == (2, 0)
    assert (found["batch_metrics"]["succeeded"], found["batch_metrics"]["failed"]) == (1, 1)
    assert job_project.results() == [
        *doubled(4),
        {"row": 4, "error": "ValueError: no good"},
        doubled(6)[5],
    ]
    assert job_project.notes().count("complete") == 1 and job_project.notes()[-1] == "complete"
    server.until('cortex_jobs_total{status="completed_with_failures"}', 1)
    assert server.metrics()['cortex_job_rows_total{result="succeeded"}'] == 5

    body = {"workers": 1, "item_list": {"items": [{"n": 9, "wait": 1}]}}
    id = server.predict(body, "/batch/api")["job_id"]
    server.expect("waiting for the latch: 9")
    eventually(lambda: status(server, id)["worker_counts"]["running"] == 1)
    stopped = server.request("DELETE", f"/predict?jobID={id}")
    assert stopped.json() == {"message": f"stopped job {id}"}
    assert status(server, id)["status"] == "status_stopped"
    assert server.request("DELETE", f"/predict?jobID={id}").status_code == 400
    assert server.stop() == 0


LISTING = """
class PythonPredictor:
    def __init__(self, config, job_spec):
        self.said = [config, job_spec["workers"]]

    def predict(self, payload, batch_id):
        return [[each, len(payload), *self.said] for each in payload]
"""


def test_files_as_sources(job_project, serve, bucket, tmp_path):
    code = "predictor: {path: predictor.py, config: {a: 1, b: 1}}"
    job_project.spec(
        "kind: BatchAPI", f"allowed_prefixes: ['{bucket.url}/in', {tmp_path}]", code=code
    )
    (job_project.folder / "predictor.py").write_text(LISTING)
    files = {"in/a.json": b'1 [2]\n{\n"x": 3}', "in/deep/b.json": b"4", "in/c.txt": b"5"}
    a, b, _ = map(bucket.put, files, files.values())
    server = serve(job_project)
    source = {"s3_paths": [f"{bucket.url}/in"], "includes": ["**.json"], "batch_size": 4}
    body = {"workers": 1, "config": {"b": 2}}
    for name, values in {
        "delimited_files": [1, [2], {"x": 3}, 4],
        "file_path_lister": [a, b],
    }.items():
        dry = server.post("/predict?dryRun=true", json=body | {name: source})
        assert dry.text == f"{a}\n{b}\nvalidations passed\n"
        found = ended(server, body | {name: source, "output": str(tmp_path / name)})
        assert found["status"] == "status_succeeded"
        expected = [[each, len(values), {"a": 1, "b": 2}, 1] for each in values]
        assert [each["result"] for each in job_project.results(name)] == expected

    bucket.put("in/set/city=Rome/a.json", b'{"n": {"0": 1, "1": 2}}')
    body |= {"delimited_files": {"s3_paths": [f"{bucket.url}/in/set/ci"]}}
    assert "--orient columns" in server.post(json=body).json()["error"]
    ended(server, body | {"orient": "columns", "output": str(tmp_path / "set")})
    rows = [each["result"][0] for each in job_project.results("set")]
    assert rows == [{"n": 1, "city": "Rome"}, {"n": 2, "city": "Rome"}]

    typed = {"orient": "columns", "keep": ["n", "n"], "output_format": "parquet"}
    ended(server, body | typed | {"output": str(tmp_path / "typed")})
    assert parquet.read_table(tmp_path / "typed")["n"].to_pylist() == [1, 2]

    bucket.put("in/delta/0.json", b"1")
    bucket.put("in/delta/_delta_log/0.crc", b"{}")
    for prefix in ("in/delta/", "in/delta", "in"):
        source |= {"s3_paths": [f"{bucket.url}/{prefix}"]}
        reply = server.post(json={"workers": 1, "delimited_files": source})
        assert (reply.status_code, "export the table" in reply.text) == (400, True)


def test_what_a_caller_may_not_ask_for(job_project, serve, tmp_path):
    allowed = job_project.put("data/a.json", [1]).removesuffix("/a.json")
    secret = job_project.put("data-secret/b.json", [2])
    (tmp_path / "data/link.json").symlink_to(secret)
    server = serve(
        job_project.spec(
            "kind: BatchAPI", f"allowed_prefixes: [{allowed}, 's3://b/data'], max_workers: 2"
        )
    )
    items = {"workers": 1, "item_list": {"items": [1]}}

    def listing(path):
        return {"workers": 1, "file_path_lister": {"s3_paths": [path]}}

    outside = [secret, f"{allowed}/../data-secret", f"{allowed}/link.json", "/", "s3://b/data-x"]
    for body, code, words in [
        *((listing(x), 403, "allowed_prefixes") for x in [*outside, "s3://b/data/../x"]),
        *((items | {"output": x}, 403, "allowed_prefixes") for x in outside),
        (listing("http://127.0.0.1:1/x"), 400, "s3://bucket/prefix"),
        (listing(f"{allowed}/none"), 400, "no file matches"),
        (items | {"workers": 3}, 400, "at most 2"),
        (items | {"workers": 0}, 400, "workers"),
        (items | {"timeuot": 1}, 400, "timeuot"),
        (items | listing(allowed), 400, "give one of"),
        ({"item_list": {"items": [1]}}, 400, "workers"),
        ({"workers": 1, "item_list": {"items": []}}, 400, "items"),
    ]:
        reply = server.post(json=body)
        assert (reply.status_code, words in reply.json()["error"]) == (code, True), reply.text
    dry = server.post("/predict?dryRun=true", json=listing(allowed))
    assert dry.text == f"{allowed}/a.json\nvalidations passed\n"
    assert server.status("/predict?jobID=../../x") == 404
    assert server.request("GET", "/predict").json()["jobs"] == []


def test_task_api(job_project, serve):
    server = serve(job_project.spec("kind: TaskAPI", code=TASK))
    assert ended(server, {"config": {"deep": {"b": [2]}}})["status"] == "status_succeeded"
    assert job_project.notes() == [{"n": 1, "deep": {"a": 1, "b": [2]}}, 1]

    failed = ended(server, {"config": {"n": 2, "raise": "no good"}})
    assert (failed["status"], job_project.notes().count(2)) == ("status_worker_error", 1)
    assert failed["error"].endswith("ValueError: no good") and "Traceback" not in failed["error"]

    assert ended(server, {"timeout": 1, "config": {"wait": 1}})["status"] == "status_timed_out"

    id = server.predict({"config": {"n": 4, "wait": 1}}, "/tasks/api")["job_id"]
    server.expect("waiting for the latch: 4")
    assert server.request("DELETE", f"/tasks/api?jobID={id}").status_code == 200
    server.expect(f"job {id} has ended: stopped")


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ("queue: {type: sqlite, fifo: true}", "are for type sqs"),
        ("queue: {url: my-queue}", "expected a URL such as"),
        ("queue: {url: 'https://host/1/q', fifo: true}", "ends in .fifo"),
        ("queue: {lease: 10ms}", "1s to 1h"),
        ("jobs: {state: 'gs://b/x'}", "a local folder or s3://"),
        ("jobs: {result_ttl: 0s}", "above zero"),
        ("kind: BatchAPI\nasync: true", "for a realtime API"),
    ],
)
def test_bad_keys_are_named(project, cache, top, words):
    folder = project(f"predictor: {{path: predictor.py}}\n{top}", "pass")
    with pytest.raises(SpecError, match=words):
        load_spec(str(folder), cache, {}, None)
