"""`cortex.create_app`: an API under someone else's WSGI server."""

import sys
import threading

import pytest

from tests.support import models, publishing
from tests.support.in_process import answer, app_client
from tests.support.process import TIMEOUT, Process, eventually
from tests.support.server import reply_on

KEY = {"X-API-Key": "k"}


@pytest.fixture
def gunicorn(launch, tmp_path):
    def gunicorn(target, *flags, env=None):
        app = f"cortex:create_app({str(target)!r})"
        command = [sys.executable, "-m", "gunicorn", "--bind=127.0.0.1:0", "--threads=4"]
        env = {"HOME": tmp_path, **(env or {})}
        server = launch(*flags, app, command=command, env=env)
        server.port = int(server.expect(r"Listening at: http://127\.0\.0\.1:(\d+)")[1])
        return server

    return gunicorn


def test_app_has_keys_limits_metrics_and_new_versions(gunicorn, project, statsd):
    spec = publishing.spec(top="limits: {max_body_size: 1Ki}")
    folder = project(spec, files=publishing.inside("m/1", publishing.version(2)))
    server = gunicorn(folder, env={"CORTEX_API_KEYS": "k"})

    def post(**options):
        return server.post(headers=KEY, **options)

    assert server.post(json=[1]).status_code == 401
    assert post(json=[1]).json() == post(data=iter([b"[1", b"]"])).json() == {"y": [2]}
    assert post(data=b" " * 2000).status_code == post(data=iter([b" " * 2000])).status_code == 413
    assert [server.status(x) for x in ("/readyz", "/console", "/console/api")] == [200, 200, 401]
    metrics = server.metrics()
    assert (metrics['cortex_requests_total{code="200"}'], metrics["cortex_requests_in_flight"]) == (
        2,
        0,
    )
    statsd.expect("StatusCode")
    publishing.publish(folder / "m/2", publishing.version(3))
    eventually(lambda: post(json=[1]).json() == {"y": [3]})
    assert server.stop() == 0


EXTENDING = """
import cortex, flask, sys

app, key = cortex.create_app(sys.argv[1]), {"X-API-Key": "k"}
app.get("/healthz")(lambda: "mine")
app.before_request(lambda: flask.abort(403) if "refuse" in flask.request.args else None)
app.after_request(lambda reply: 1 / 0 if "fail" in flask.request.args else reply)
client = app.test_client()
replies = [client.get("/healthz", headers=headers) for headers in ({}, key)]
replies += [client.post(f"/predict?{x}", json={}, headers=key) for x in ("refuse", "fail", "")]
print("statuses:", *(each.status_code for each in replies))
"""


def test_routes_and_hooks_that_are_added_to_the_app_are_heeded(scripted):
    command = [sys.executable, "-c", EXTENDING, scripted("limits: {max_queue: 0}")]
    with Process(command, {"CORTEX_API_KEYS": "k"}) as process:
        assert (process.wait(), process.expect("statuses: (.*)")[1]) == (0, "401 200 403 500 200")


def test_web_page_cannot_drive_the_app_on_loopback(gunicorn, scripted):
    server = gunicorn(scripted(), env={"CORTEX_ALLOWED_HOSTS": "a.example, b.example"})
    forwarded = {"Host": "c.example", "X-Forwarded-For": "192.0.2.1"}
    for status, headers in [
        (403, {"Origin": "https://other.example"}),
        (403, {"Host": "c.example"}),
        (403, forwarded | {"Origin": "http://c.example"}),
        (200, forwarded),
        (200, {"Host": "b.example"}),
        (200, {"Origin": f"http://127.0.0.1:{server.port}"}),
    ]:
        assert server.post(json={}, headers=headers).status_code == status, headers
    assert server.request("GET", "/models", headers=forwarded).status_code == 403
    assert server.stop() == 0


def test_full_queue_is_a_503(gunicorn, scripted):
    folder = scripted("limits: {max_queue: 0}")
    server = gunicorn(folder)
    with server.send({"wait": "first"}) as first:
        server.expect("waiting for the latch: first")
        assert server.post(json={}).status_code == 503
        folder.open_latch()
        assert reply_on(first).status == 200
    assert server.predict({})["mark"] == "first"
    assert server.stop() == 0


def test_stream_is_sent_and_gives_up_its_place(gunicorn, project):
    predictor = (
        "class PythonPredictor:\n    def predict(self, payload):\n        yield from payload"
    )
    server = gunicorn(project("predictor: {path: predictor.py}", predictor))
    assert server.post(json=[1, 2]).text == "1\n2\n"
    server.until("cortex_requests_in_flight", 0)
    assert server.stop() == 0


def test_app_that_was_forked_says_so_and_does_not_hang(gunicorn, scripted):
    server = gunicorn(scripted(), "--preload")
    reply = server.post(json={})
    assert reply.status_code == 500 and "call it in each worker" in reply.text
    assert server.stop() == 0


def test_closed_app_leaves_no_thread_that_polls_or_serves(project, tmp_path, statsd):
    folder = project(publishing.spec(), files={"m/1/m.onnx": models.times(2)})
    before = set(threading.enumerate())
    with app_client(folder, tmp_path, statsd) as client:
        assert answer(client, [1]) == {"y": [2]}
        started = {x.name: x for x in threading.enumerate() if x not in before}
    for name in ("cortex-poll", "cortex-io"):
        started[name].join(TIMEOUT)
        assert not started[name].is_alive()
