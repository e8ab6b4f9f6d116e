"""Requests that are accepted now and answered later."""

import re

import pytest

from tests.support import models
from tests.support.jobs import both_queues, json_lines
from tests.support.process import eventually

ASYNC = {"Prefer": "respond-async"}


def look(server, id):
    return server.request("GET", f"/predict/{id}").json()


def answer(server, id):
    eventually(lambda: look(server, id)["status"] in ("completed", "failed"))
    return look(server, id)


@both_queues
def test_accepted_requests_outlast_the_server(job_project, serve):
    server = serve(job_project.spec("kind: AsyncAPI"))
    held = server.predict({"n": 1, "wait": 1})["id"]
    server.expect("waiting for the latch: 1")
    large = server.predict({"n": 2, "padding": "x" * 2_000_000})["id"]
    bad = server.predict({"n": 3, "raise": "a secret"})["id"]
    assert re.fullmatch("[0-9a-f]{32}", held)
    assert [look(server, x)["status"] for x in (held, large)] == ["in_progress", "in_queue"]
    server.popen.kill()
    server.wait()
    job_project.open_latch()

    server = serve(job_project)
    assert [answer(server, x)["result"] for x in (held, large)] == [2, 4]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", look(server, held)["timestamp"])
    assert (answer(server, bad)["status"], job_project.notes().count(3)) == ("failed", 3)
    (failure,) = json_lines(job_project.job("failures", "async", job_project))
    assert (failure["id"], failure["error"]) == (bad, "ValueError: a secret")
    job_project.stop_failing()
    assert job_project.job("retry", "async", job_project).wait() == 0
    assert answer(server, bad)["result"] == 6
    assert [server.status(f"/predict/{x}") for x in ("0" * 32, "..%2f..%2fx")] == [404, 404]
    assert server.stop() == 0


@pytest.mark.usefixtures("engine")
def test_realtime_api_answers_later_if_asked(project, serve, tmp_path):
    spec = "predictor: {models: {path: m.onnx}}\nasync: true\njobs: {result_ttl: 2s}"
    server = serve(project(spec, files={"m.onnx": models.times(3)}))
    now = server.predict([1, 2])
    accepted = server.post(json=[1, 2], headers=ASYNC)
    id = accepted.json()["id"]
    assert (accepted.status_code, accepted.headers["Location"]) == (202, f"/predict/{id}")
    assert answer(server, id)["result"] == now == {"y": [3, 6]}
    wrong = server.post(json=["a"], headers=ASYNC).json()["id"]
    assert answer(server, wrong)["error"] == server.post(json=["a"]).json()["error"]
    eventually(lambda: server.status(f"/predict/{id}") == 404)
    eventually(lambda: not list((tmp_path / "state").rglob(id)))


def test_backlog_is_bounded_and_keys_are_not_stored(job_project, serve, tmp_path):
    job_project.spec("async: true", jobs="max_backlog: 2")
    server = serve(
        job_project, "--job-workers", 0, env={"CORTEX_API_KEYS": "open-sesame-0123456789"}
    )
    headers = ASYNC | {"Authorization": "Bearer open-sesame-0123456789"}
    assert server.post(json={"n": 1}, headers=ASYNC).status_code == 401
    replies = [server.post(json={"n": 1}, headers=headers) for _ in range(3)]
    assert [each.status_code for each in replies] == [202, 202, 503]
    assert "max_backlog" in replies[2].text and "Retry-After" in replies[2].headers
    assert server.status(replies[0].headers["Location"]) == 401
    assert not any(b"sesame" in each for each in models.read_files(tmp_path / "kept").values())
