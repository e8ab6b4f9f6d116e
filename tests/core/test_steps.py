"""Calls from one API to another, in real servers."""

import json

import numpy as np
import pytest

import cortex
from tests.support import models
from tests.support.process import eventually
from tests.support.publishing import inside, lines, publish, traffic, version
from tests.support.scripted_project import SCRIPTED_PREDICTOR, ScriptedProject
from tests.support.server import CORTEX, reply_on

SPEC = """
    apis:
    - {name: times, async: true, predictor: {models: {path: m, poll_interval: 20ms}}}
    - {name: scripted, predictor: {path: scripted.py}}
    - {name: batched, predictor: {path: batched.py}}
    - {name: outer, calls: [times, scripted, batched], predictor: {path: predictor.py}}
    - name: waiter
      calls: [times, scripted]
      predictor: {path: waiter.py, threads_per_process: 4}
      limits: {timeout: 500ms}
      examples: false
"""
OUTER = """
    class PythonPredictor:
        def __init__(self, apis):
            self.apis = apis

        def predict(self, payload):
            if "each" in payload:
                futures = [self.apis[payload["api"]].submit(x) for x in payload["each"]]
                return [future.result() for future in futures]
            return self.apis[payload.get("api", "times")].predict(payload["x"])
"""
WAITER = """
    import asyncio

    class PythonPredictor:
        def __init__(self, apis):
            self.apis = apis

        async def predict(self, payload):
            return await asyncio.gather(*(self.apis[name].submit(x) for name, x in payload.items()))
"""
BATCHED = """
    class PythonPredictor:
        def predict_batch(self, payloads):
            return [{"n": each["n"], "among": len(payloads)} for each in payloads]
"""
EXAMPLE = {"request": {"x": [1]}, "response": {"y": [2]}}


@pytest.fixture
def pipeline(project):
    files = {"scripted.py": SCRIPTED_PREDICTOR, "waiter.py": WAITER, "batched.py": BATCHED}
    files |= inside("m/1", version(2)) | {"examples.jsonl": lines(EXAMPLE)}
    with ScriptedProject(project(SPEC, OUTER, files)) as made:
        yield made


def test_steps_are_checked_batched_timed_and_named(serve, pipeline, engine):
    server = serve(pipeline)
    reply = server.post(
        "/outer/predict?debug=true", json={"x": [3]}, headers={"X-Request-ID": "r1"}
    )
    assert reply.json() == {"y": [6]} and "call.times;dur=" in reply.headers["Server-Timing"]
    server.expect(r"r1.*times")

    refused = server.post("/outer/predict", json={"x": ["one"]})
    assert refused.status_code == 400 and refused.json()["error"].startswith('times: input "x"')
    failed = server.post("/outer/predict", json={"api": "scripted", "x": {"metrics": [["no"]]}})
    assert failed.status_code == 500 and failed.json()["error"].startswith("scripted: ")

    many = {"api": "batched", "each": [{"n": n} for n in range(2000)]}
    answers = server.predict(many, "/outer/predict")
    assert [x["n"] for x in answers] == list(range(2000)) and max(x["among"] for x in answers) > 1
    both = server.predict({"times": [4], "scripted": {"label": "b"}}, "/waiter/predict")
    assert (both[0], both[1]["label"]) == ({"y": [8]}, "b")


def test_a_step_is_dropped_at_the_deadline_or_when_its_caller_leaves(serve, pipeline):
    server = serve(pipeline)
    with server.send({"wait": 1}, path="/scripted/predict") as blocking:
        server.expect("waiting for the latch")
        assert (
            server.post("/waiter/predict", json={"scripted": {"name": "late"}}).status_code == 504
        )
        with server.send({"api": "scripted", "x": {"name": "left"}}, path="/outer/predict"):
            assert server.status("/healthz") == 200
        assert server.predict({"x": [1]}, "/outer/predict") == {"y": [2]}  # Its one thread is free.
        pipeline.open_latch()
        assert reply_on(blocking).status == 200
    assert server.predict({"name": "last"}, "/scripted/predict")["calls"] == ["last"]


def later(server, path, payload):
    """Return the result of an async request."""
    id = server.post(path, json=payload, headers={"Prefer": "respond-async"}).json()["id"]
    eventually(lambda: server.request("GET", f"{path}/{id}").json()["status"] == "completed")
    return server.request("GET", f"{path}/{id}").json()["result"]


def test_an_inner_version_that_breaks_its_caller_never_serves(
    serve, launch, pipeline, tmp_path, monkeypatch
):
    monkeypatch.setenv("CORTEX_STATE_DIR", str(tmp_path / "state"))
    server = serve(pipeline, "--workers=2")
    with traffic(server, {"x": [1]}, path="/outer/predict") as seen:
        publish(pipeline.folder / "m/2", version(3))
        assert "it breaks outer, which calls it" in server.error_of("2", "times")
    assert later(server, "/times/predict", [1]) == {"y": [2]}
    assert {(status, text) for status, _, text in seen} == {(200, '{"y":[2.0]}')}

    # The refusal holds where the caller is not there to try it again.
    (pipeline.folder / "notes.txt").touch()
    with cortex.load(pipeline.folder, api="times") as alone:
        assert alone.predict([1]) == {"y": [2]}

    # A machine that has no verdict finds the cause by itself.
    fresh = serve(pipeline, "--api=outer", env={"CORTEX_STATE_DIR": tmp_path / "fresh"})
    assert fresh.predict({"x": [1]}) == {"y": [2]}
    assert fresh.states("times") == {"1": "serving", "2": "failed"}
    assert fresh.post("/times/predict", json=[1]).status_code == 404
    check = launch(pipeline, command=(CORTEX, "check"))
    assert check.wait() == 1 and "it breaks outer" in check.log

    publish(pipeline.folder / "m/3", version(2))
    eventually(lambda: server.states("times").get("3") == "serving")


def test_a_step_gives_what_a_caller_would_get_and_shares_nothing(project):
    inner = """
        import numpy as np

        class PythonPredictor:
            kept = np.zeros(1, np.int64)

            def predict(self, payload):
                if payload == "stream":
                    return (word for word in "ab")
                payload["list"].append(1)
                self.kept += 1
                return {1: self.kept, "pair": (1, 2)}
    """
    outer = """
        class PythonPredictor:
            def __init__(self, apis):
                self.inner = apis["inner"]

            def predict(self, payload):
                first, second = self.inner.predict(payload), self.inner.predict(payload)
                assert first == {"1": [1], "pair": [1, 2]}, first
                return [payload, second, self.inner.predict("stream")]
    """
    spec = """
        apis:
        - {name: inner, predictor: {path: inner.py}}
        - {name: outer, calls: [inner], predictor: {path: predictor.py}}
    """
    with cortex.load(project(spec, outer, {"inner.py": inner})) as apis:
        expected = [{"list": []}, {"1": [2], "pair": [1, 2]}, ["a", "b"]]
        assert apis["outer"].predict({"list": np.array([])}) == expected
        with pytest.raises(cortex.StartError, match="choose one"):
            apis.predict({})


def test_batched_steps_keep_the_versions_that_their_requests_have_had(serve, project):
    spec = """
        apis:
        - {name: times, predictor: {models: {path: m, poll_interval: 20ms}}}
        - {name: scripted, predictor: {path: scripted.py}}
        - {name: seldon, predictor: {type: seldon, path: Triple.py}}
        - name: middle
          calls: [times]
          predictor: {path: middle.py}
          batching: {max_batch_size: 2, max_wait: 20s}
        - {name: top, calls: [times, scripted, middle, seldon], predictor: {path: predictor.py}}
    """
    middle = """
        class PythonPredictor:
            def __init__(self, apis):
                self.times = apis["times"]

            def predict_batch(self, payloads):
                return self.times.predict(payloads)["y"]
    """
    top = """
        class PythonPredictor:
            def __init__(self, apis):
                self.apis = apis

            def predict(self, payload):
                first = self.apis["times"].predict([1])["y"]
                self.apis["scripted"].predict({"wait": 1})
                both = [self.apis["middle"].submit(1) for _ in range(2)]
                message = self.apis["seldon"].predict({"data": {"ndarray": [[1]]}})
                return first + [each.result() for each in both] + message["data"]["ndarray"][0]
    """
    files = inside("m/1", version(2)) | {"scripted.py": SCRIPTED_PREDICTOR, "middle.py": middle}
    files["Triple.py"] = "class Triple:\n    def predict(self, X, names): return X * 3"
    with ScriptedProject(project(spec, top, files)) as made:
        server = serve(made)
        with server.send({}, path="/top/predict") as waiting:
            server.expect("waiting for the latch")
            publish(made.folder / "m/2", version(5))
            server.until_states({"2": "serving"}, "times")
            made.open_latch()
            assert json.loads(reply_on(waiting).text) == [2, 2, 2, 3]


def test_a_job_runs_a_pipeline(launch, pipeline, tmp_path):
    models.write_files(tmp_path, {"rows.jsonl": lines({"x": [1]}, {"x": [5]})})
    flags = "--api=outer", f"--input={tmp_path}/rows.jsonl", f"--output={tmp_path}/out"
    job = launch(pipeline, *flags, command=(CORTEX, "job", "submit"))
    assert job.wait() == 0, job.log
    (results,) = (tmp_path / "out").glob("*.jsonl")
    assert [json.loads(x)["result"]["y"] for x in results.read_text().splitlines()] == [[2], [10]]
