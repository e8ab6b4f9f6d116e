"""Stopping and reloading lose no request."""

import http.client
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import reply_on

pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_every_process_finishes_all_that_was_accepted(scripted, serve, statsd, how):
    project = scripted()
    server = serve(project, "--workers", 2, start_new_session=True)
    idle, accepted = server.connect(), [server.send({"wait": at}) for at in range(12)]
    server.until("cortex_requests_in_flight", 12)
    os.killpg(server.popen.pid, how)
    server.until("cortex_workers", 0)
    server.until("cortex_connections", 12)  # until a worker passes the idle one on, it answers it
    assert [server.status(probe) for probe in ("/healthz", "/readyz")] == [200, 503]
    late = server.post(json={})
    assert (late.status_code, late.headers["Retry-After"]) == (503, "1")
    idle.sendall(b"GET /predict HTTP/1.1\r\n\r\n")
    assert json.loads(reply_on(idle).text) == {"error": "the server is stopping; try again"}
    project.open_latch()
    assert {(x.status, x.will_close) for x in map(reply_on, accepted)} == {(200, True)}
    assert server.wait() == 0
    assert sum(line.endswith("Code:2XX") for line in statsd.rest()) == 12
    assert "Traceback" not in server.log


def test_requests_are_taken_during_the_drain_delay(scripted, serve, tmp_path):
    server = serve(scripted("limits: {drain_delay: 1h}"))
    server.popen.terminate()
    server.expect("stopping: taking requests for 3600 s more")
    assert (server.status("/readyz"), (tmp_path / "probes/ready").exists()) == (503, False)
    response = server.post(json={})
    assert (response.status_code, response.headers["Connection"]) == (200, "close")
    server.popen.send_signal(signal.SIGINT)
    assert server.wait() == -signal.SIGINT
    assert server.has_no_writers()


def test_grace_period_ends_with_errors_and_not_silence(scripted, serve, statsd):
    server = serve(scripted("limits: {drain_delay: 100ms, shutdown_grace: 2s}"))
    accepted = [server.send({"wait": at}) for at in range(8)]
    server.until("cortex_requests_in_flight", 8)
    assert server.stop() == 0
    assert [reply_on(connection).status for connection in accepted] == [503] * 8
    assert sum(line.endswith("Code:5XX") for line in statsd.rest()) == 8


def test_upload_under_way_is_finished_and_half_a_head_is_not_waited_for(scripted, serve):
    server = serve(scripted("limits: {shutdown_grace: 1h, read_timeout: 1h}"))
    slow_sender, uploader = server.connect(), server.connect()
    slow_sender.sendall(b"POST /predict HT")
    uploader.sendall(b"POST /predict HTTP/1.1\r\nContent-Length: 2\r\n\r\n{")
    server.until("cortex_requests_in_flight", 1)
    server.popen.terminate()
    server.until("cortex_workers", 0)
    assert reply_on(slow_sender).status == 503
    uploader.sendall(b"}")
    assert reply_on(uploader).status == 200
    assert (server.wait(), slow_sender.recv(1)) == (0, b"")


def test_stop_while_loading_is_quick_and_clean(scripted, launch):
    project = scripted("limits: {drain_delay: 1h}")
    (project.folder / "slow").touch()
    server = launch(project, "--workers", 2)
    server.expect("waiting for the latch: loading")
    assert server.stop() == 0
    assert "stopped before it was serving" in server.log
    assert "Traceback" not in server.log


def test_sighup_fails_no_request(scripted, serve, engine):
    project = scripted()
    server = serve(project, "--workers", 2)
    done = threading.Event()

    def ask(connection):
        """This client never tries again, nor looks whether its connection is still open."""
        connection.request("POST", "/predict", "{}")
        response = connection.getresponse()
        assert response.status == 200
        return json.load(response)

    def keep_asking(connection):
        while not done.is_set():
            ask(connection)

    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(7)]
    before = list(map(ask, connections))
    assert {each["mark"] for each in before} == {"first"}
    project.edit('"first"', '"the second"')
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_asking, connection) for connection in connections[:3]]
        server.popen.send_signal(signal.SIGHUP)
        try:
            server.expect("all workers have been replaced")
        finally:
            done.set()
    assert [caller.result() for caller in callers] == [None] * 3
    for pid in {each["pid"] for each in before}:
        server.until_worker_ends(pid)
    assert {ask(each)["mark"] for each in connections} == {"the second"}
    server.expect(
        r"(?s)worker (\d): loaded[^\n]*\n[^\n]*new worker \1 is.*worker (?!\1)\d: compute"
    )


def test_replaced_worker_may_outlast_the_grace_period(scripted, serve):
    project = scripted("limits: {shutdown_grace: 10ms}")
    server = serve(project, "--workers", 2)
    slow = [server.send({"wait": at}) for at in range(2)]
    server.until("cortex_requests_in_flight", 2)
    server.popen.send_signal(signal.SIGHUP)
    server.expect("all workers have been replaced")
    project.open_latch()
    assert [reply_on(connection).status for connection in slow] == [200, 200]


def test_reload_that_fails_keeps_the_workers(scripted, serve):
    project = scripted()
    server = serve(project)
    before = server.predict({})["pid"]
    (project.folder / "cortex.yaml").write_text("predictr: {}")
    server.popen.send_signal(signal.SIGHUP)
    server.expect('(?s)did you mean "predictor".*the reload is called off')
    assert (server.predict({})["pid"], server.status("/readyz")) == (before, 200)
