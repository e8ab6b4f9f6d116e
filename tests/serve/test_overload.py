"""More work, more connections and slower callers than the server can take."""

import http.client
import json
import resource
import select
import socket

import pytest
from onnx import helper

from tests.support import models
from tests.support.process import eventually
from tests.support.server import Server, reply_on

pytestmark = pytest.mark.usefixtures("engine")

HEAD = b"POST /predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n"


def counting_model():
    """Goes round a loop as often as its input says."""
    scalar = [models.tensor("step", "int64", []), models.tensor("go", "bool", [])]
    again = helper.make_node("Identity", ["go"], ["again"])
    body = helper.make_graph([again], "body", scalar, [models.tensor("again", "bool", [])])
    body.input.append(models.tensor("kept", "int64", []))
    body.node.append(helper.make_node("Identity", ["kept"], ["still"]))
    body.output.append(models.tensor("still", "int64", []))
    loop = helper.make_node("Loop", ["x", "", "x"], ["y"], body=body)
    return models.graph([loop], *([models.tensor(name, "int64", [])] for name in "xy"))


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))


def test_probes_and_refusals_wait_for_no_thread(scripted, serve, many_files, statsd):
    project = scripted("limits: {max_queue: 20, read_timeout: 1h}")
    few_files = ["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh", *Server.COMMAND]
    server = serve(project, "--threads", 2, command=few_files)
    connections = [server.connect() for _ in range(1000)]
    for connection in connections[::2]:
        connection.sendall(b"POST /predict HTTP/1.1\r\nX-Slow")
    accepted = [server.send({"wait": at, "label": at}) for at in range(22)]
    server.until("cortex_requests_in_flight", 22)
    server.until("cortex_calls_running", 2)

    assert [server.status(probe) for probe in ("/healthz", "/readyz")] == [200, 200]
    extra = server.send({})
    reply = reply_on(extra)
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert "limits.max_queue" in reply.text
    assert statsd.expect("StatusCode")[0].endswith("Code:5XX")
    metrics = server.metrics()
    assert (metrics["cortex_queue_depth"], metrics["cortex_connections"] > 1022) == (20, True)

    project.open_latch()
    assert [json.loads(reply_on(x).text)["label"] for x in accepted] == list(range(22))
    extra.sendall(HEAD % 2 + b"{}")
    assert reply_on(extra).status == 200


def test_cortexs_concurrency_with_the_most_threads(scripted, serve):
    server = serve(scripted(), "--threads", 1024, env={"CORTEX_MAX_REPLICA_CONCURRENCY": 2})
    held = [server.send({"wait": at}) for at in range(2)]
    server.until("cortex_calls_running", len(held))
    assert (server.status("/healthz"), server.post(json={}).status_code) == (200, 503)


def test_queue_is_bounded_in_bytes_before_they_are_sent(scripted, serve):
    project = scripted("limits: {max_queued_bytes: 1Mi}")
    server = serve(project)
    large = {"padding": "x" * 2**21}
    assert server.predict(large)  # alone, it has to fit
    held = server.send({"wait": 1, "padding": "x" * 2**19})
    server.expect("waiting for the latch")
    with server.connect() as connection:
        connection.sendall(HEAD % 2**19)
        assert "max_queued_bytes" in reply_on(connection).text
    assert server.post(json=large).status_code == 503
    assert server.post(data=iter([b" " * 2**16] * 32)).status_code == 503
    project.open_latch()
    assert reply_on(held).status == 200
    assert server.metrics()["cortex_queued_bytes"] == 0


def stall(server, declared, sent):
    connection = server.connect()
    connection.sendall(HEAD % declared + bytes(sent))
    return connection


def test_stalled_uploads_keep_nobody_out(scripted, serve, many_files):
    limits = "max_queued_bytes: 1Mi, max_connections: 1200, read_timeout: 1h, timeout: 0"
    project = scripted(f"limits: {{{limits}}}")
    server = serve(project)
    connections = [stall(server, 2**26, 1) for _ in range(8)]
    connections += [stall(server, 100, 1) for _ in range(1100)]
    server.until("cortex_requests_in_flight", len(connections))
    assert server.predict({})
    assert server.metrics()["cortex_queued_bytes"] <= len(connections)

    large = stall(server, 2**26, 2**20 - 2**11)
    eventually(lambda: server.metrics()["cortex_queued_bytes"] >= 2**20 - 2**11)
    assert server.predict({"padding": "x" * 2**12})
    reply = reply_on(large)
    assert (reply.status, "limits.max_queued_bytes" in reply.text) == (503, True)

    connections += [stall(server, 100, 1) for _ in range(120)]
    server.expect("1200 connections are open")
    assert server.predict({})
    for connection in connections:
        connection.close()
    server.until("cortex_requests_in_flight", 0)
    assert server.metrics()["cortex_queued_bytes"] == 0


def test_upload_that_ends_when_the_queue_is_full_gets_503(scripted, serve):
    server = serve(scripted("limits: {max_queue: 0}"))
    with stall(server, 2, 1) as late, server.send({"wait": 1}):
        server.expect("waiting for the latch")
        late.sendall(b"1")
        assert "limits.max_queue" in reply_on(late).text


def test_work_is_not_started_for_a_caller_who_has_gone(scripted, serve):
    project = scripted()
    server = serve(project)
    busy = server.send({"wait": 1, "name": "busy"})
    server.expect("waiting for the latch")
    leavers = [server.send({"name": "gone"}) for _ in range(10)]
    server.until("cortex_queue_depth", 10)
    for connection in leavers:
        connection.close()
    server.until("cortex_queue_depth", 0)
    project.open_latch()
    assert reply_on(busy).status == 200
    assert server.predict({})["calls"] == ["busy"]
    server.until('cortex_requests_total{code="499"}', 10)


def test_caller_that_only_stops_sending_is_answered(scripted, serve):
    connection = serve(scripted()).send({})
    connection.shutdown(socket.SHUT_WR)
    assert reply_on(connection).status == 200


def test_work_is_not_started_after_its_deadline(scripted, serve):
    project = scripted("limits: {timeout: 1s}")
    server = serve(project)
    busy = server.send({"wait": 1, "name": "busy"})
    server.expect("waiting for the latch")
    late = [server.send({"name": "late"}) for _ in range(10)]
    assert {reply_on(connection).status for connection in [busy, *late]} == {504}
    assert server.status("/predict") == 200  # so they hold no room
    project.open_latch()
    assert server.predict({})["calls"] == ["busy"]
    assert server.metrics()['cortex_requests_total{code="504"}'] == 11


def test_model_with_no_code_that_runs_too_long_gets_504_once(project, serve):
    folder = project(
        "predictor: {model: m.onnx}\nlimits: {timeout: 200ms}", files={"m.onnx": counting_model()}
    )
    server = serve(folder)
    assert "limits.timeout" in (response := server.post(json=2**60)).text
    assert response.status_code == 504
    assert server.predict(1) == {"y": 1}
    assert server.metrics()["cortex_calls_running"] == 1


@pytest.mark.parametrize("start", [b"POST /pre", HEAD % 100 + b"{", HEAD % 2**20 + bytes(2**17)])
def test_slow_sender_gets_408(scripted, serve, start):
    server = serve(scripted("limits: {read_timeout: 200ms, idle_timeout: 2s, shutdown_grace: 1h}"))
    with server.connect() as connection:
        connection.sendall(start)
        reply = reply_on(connection)
    assert (reply.status, "limits.read_timeout" in reply.text) == (408, True)
    assert server.metrics()["cortex_requests_in_flight"] == 0
    assert server.stop() == 0


def test_idle_limit_can_be_set_and_ends_a_reply_that_is_not_read(scripted, serve):
    server = serve(scripted("limits: {idle_timeout: 500ms}"))
    deaf = server.send({"label": "x" * 2**25})
    connection = server.send({})
    assert reply_on(connection).status == 200
    assert connection.recv(1) == b""
    server.until("cortex_connections", 1)
    deaf.close()


def test_slow_reader_is_not_taken_for_an_idle_one(scripted, serve):
    server = serve(scripted("limits: {idle_timeout: 1s}"))
    reply = http.client.HTTPResponse(server.send({"label": "x" * 2**23}))
    reply.begin()
    read = 0
    for _ in range(2):
        idle = server.connect()  # it is closed after one timeout
        while not select.select([idle], [], [], 0.05)[0]:
            read += len(reply.read(2**14))
    assert read + len(reply.read()) > 2**23


def test_callers_beyond_the_file_limit_cost_no_answer(scripted, serve, many_files):
    project = scripted()
    server = serve(project, command=["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *Server.COMMAND])
    busy = server.send({"wait": 1})
    server.expect("waiting for the latch")
    connections = [server.connect() for _ in range(150)]
    server.expect("64 connections are open")
    project.open_latch()
    assert reply_on(busy).status == 200
    for connection in connections:
        connection.close()
    assert server.status("/readyz") == 200


def test_idle_connections_make_room_at_the_limit(scripted, serve):
    project = scripted("limits: {max_connections: 4}")
    server = serve(project)
    busy = server.send({"wait": 1})
    server.expect("waiting for the latch")
    idle = [server.connect() for _ in range(3)]
    assert server.status("/healthz") == 200
    assert idle[0].recv(1) == b""
    project.open_latch()
    assert reply_on(busy).status == 200
