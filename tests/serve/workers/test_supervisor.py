"""Workers share the port, and are replaced when they fail or reach a limit."""

import json
import os
import re
import signal
import socket
import struct
import sys
from collections import Counter

import pytest

from tests.support import models
from tests.support.process import eventually, free_port
from tests.support.server import CORTEX, reply_on
from tests.support.tf_serving import TfServing, export, times

AGAIN = b"POST /predict HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"
NEW_WORKER = r"a new worker \d is serving \(pid (\d+)\)"


def pid_on(connection):
    return json.loads(reply_on(connection).text)["pid"]


def ask_again(connection):
    connection.sendall(AGAIN)
    return pid_on(connection)


def test_kept_connections_are_spread_evenly_and_again_after_a_kill(scripted, serve):
    server = serve(scripted(), "--workers", 3)
    owners = {connection: pid_on(connection) for connection in [server.send({}) for _ in range(18)]}
    counts = Counter(owners.values())
    assert len(counts) == 3 and min(counts.values()) >= 4, counts

    victim = min(counts)
    os.kill(victim, signal.SIGKILL)
    successor = int(server.expect(NEW_WORKER)[1])
    assert "was ended by signal 9" in server.log
    kept = [connection for connection, pid in owners.items() if pid != victim]
    from_now = Counter()
    while from_now[successor] < 2:
        for connection in kept:
            connection.sendall(AGAIN)
        replies = {connection: reply_on(connection) for connection in kept}
        from_now = Counter(json.loads(reply.text)["pid"] for reply in replies.values())
        kept = [x if not reply.will_close else server.connect() for x, reply in replies.items()]
    assert server.metrics()['cortex_worker_replacements_total{reason="crash"}'] == 1


def test_each_worker_builds_its_own_model_with_all_its_threads(project, serve):
    predictor = """
        import os

        class ONNXPredictor:
            def __init__(self, onnx_client):
                self.client, self.built_in = onnx_client, os.getpid()
                self.client.predict([0])

            def predict(self, payload):
                threads = self.client.session.get_session_options().intra_op_num_threads
                return [self.client.predict(payload)[0], threads, self.built_in, os.getpid()]
    """
    spec = "predictor: {path: predictor.py, model: m.onnx, compute_threads: 2}"
    server = serve(project(spec, predictor, {"m.onnx": models.times(2)}), "--workers", 2)
    responses = [server.post(json=[at]) for at in range(20)]
    answers = [response.json() for response in responses]
    assert [answer[:2] for answer in answers] == [[[2 * at], 2] for at in range(20)]
    assert all(built_in == pid != server.popen.pid for *_, built_in, pid in answers)
    assert len({answer[-1] for answer in answers}) == 2
    assert len({response.headers["X-Request-Id"] for response in responses}) == 20


@pytest.mark.usefixtures("engine")
def test_port_answers_while_the_model_loads(scripted, launch):
    project = scripted()
    (project.folder / "slow").touch()
    server = launch(project).listening()
    server.expect("waiting for the latch: loading")
    assert [server.status(x) for x in ("/healthz", "/readyz", "/metrics")] == [200, 503, 200]
    response = server.post(json={})
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert response.json() == {"error": "the server is starting; try again"}
    early = server.connect()
    server.status("/healthz")  # so the supervisor has accepted that connection
    project.open_latch()
    server.ready()
    assert ask_again(early) != server.popen.pid  # with no new connection to wake the supervisor
    assert server.status("/readyz") == 200


def test_failed_start_is_reported_once(scripted, refused):
    project = scripted()
    (project.folder / "broken").touch()
    assert refused(project, "--workers", 3).count("ValueError: it is broken") == 1


def test_failed_start_does_not_wait_for_the_users_threads(project, refused):
    code = "import threading; threading.Thread(target=threading.Event().wait).start(); 1 / 0"
    folder = project("predictor: {path: predictor.py}\nlimits: {shutdown_grace: 1h}", code)
    assert "ZeroDivisionError" in refused(folder)


def test_start_that_never_ends_says_where_it_is_and_is_given_up(scripted, launch):
    folder = scripted("limits: {load_timeout: 4s}")
    (folder.folder / "slow").touch()
    frozen = {
        "frozen.yaml": "predictor: {path: frozen.py}\nlimits: {load_timeout: 3s}",
        "frozen.py": "sum(range(2**62))  # which keeps the GIL",
    }
    models.write_files(folder.folder, frozen)
    waiting, computing = launch(folder), launch(folder.folder / "frozen.yaml")
    check = launch(folder, command=(CORTEX, "check"))
    assert (waiting.wait(), computing.wait(), check.wait()) == (1, 1, 1)
    waiting.expect(r"still loading the .* after \d+ s, at ")
    waiting.expect(
        r"gave up .* after 4 s, at \S+/predictor.py:\d+ in wait_for_latch; .*load_timeout"
    )
    assert "limits.load_timeout" in computing.log and "limits.load_timeout" in check.log


def test_reload_names_each_setting_that_needs_a_restart(scripted, serve):
    folder = scripted("limits: {drain_delay: 1s, shutdown_grace: 9s}")
    server = serve(folder)
    (folder.folder / "cortex.yaml").write_text(
        "predictor: {path: predictor.py, processes_per_replica: 2}\n"
        "limits: {drain_delay: 2s, shutdown_grace: 9s, max_body_size: 1}"
    )
    server.popen.send_signal(signal.SIGHUP)
    server.expect("all workers have been replaced")
    named = re.findall("a restart is needed to change (.*)", server.log)
    assert named == ["predictor.processes_per_replica", "limits.drain_delay"]
    assert server.post(json={}).status_code == 413


def test_worker_that_dies_as_it_loads_fails_the_start(project, refused):
    folder = project("predictor: {path: predictor.py}", "import os; os.kill(os.getpid(), 9)")
    assert "was ended by signal 9" in refused(folder)


def test_timeout_keeps_the_thread_and_hang_timeout_replaces_the_worker(scripted, serve):
    server = serve(scripted("limits: {timeout: 300ms, hang_timeout: 3s}"))
    stuck = server.send({"wait": 1})
    assert reply_on(stuck).status == 504
    behind = server.post(json={"name": "behind"})
    assert behind.status_code in (503, 504)  # 503 only if this machine is so slow that it has hung
    server.expect(NEW_WORKER)
    server.expect(r"(?s)still running after 3 s.*predictor.py.*in wait_for_latch")
    assert server.predict({})["calls"] == []
    assert server.metrics()['cortex_worker_replacements_total{reason="hang"}'] == 1


@pytest.mark.usefixtures("engine")
def test_worker_whose_threads_are_stuck_is_skipped_and_not_ready(scripted, serve):
    project = scripted("limits: {timeout: 1s}")
    server = serve(project, "--workers", 2)
    assert server.post(json={"wait": 1}).status_code == 504
    server.expect("not ready: every thread is held")
    assert len({server.predict({})["pid"] for _ in range(6)}) == 1
    assert server.post(json={"wait": 2}).status_code == 504
    server.until("cortex_ready", 0)
    project.open_latch()
    server.until("cortex_ready", 1)


@pytest.mark.usefixtures("engine")
def test_hung_worker_answers_all_who_wait_for_it(scripted, serve):
    server = serve(scripted("limits: {timeout: 0, hang_timeout: 2s}"))
    hung = server.send({"wait": 1})
    server.expect("waiting for the latch")
    waiting = [server.send({}) for _ in range(8)]
    assert "hang_timeout" in (reply := reply_on(hung)).text and reply.status == 504
    assert {reply_on(connection).status for connection in waiting} == {503}


def test_hung_worker_still_serves_what_it_can(scripted, serve):
    server = serve(scripted("limits: {timeout: 0, hang_timeout: 1s}"), "--threads", 2)
    uploader = server.connect()
    uploader.sendall(AGAIN[:-1])
    hung = server.send({"wait": 1})
    server.expect("waiting for the latch")
    hung.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    hung.close()  # with a reset, so that the hung call holds no place
    successor = int(server.expect(NEW_WORKER)[1])
    uploader.sendall(AGAIN[-1:])
    assert pid_on(uploader) != successor


def test_worker_that_keeps_the_gil_is_replaced_and_killed(scripted, serve):
    server = serve(scripted("limits: {hang_timeout: 1s, shutdown_grace: 1s}"))
    frozen = server.send({"freeze": 1})
    successor = int(server.expect(NEW_WORKER)[1])
    assert server.predict({})["pid"] == successor
    assert frozen.recv(1) == b""


def test_frozen_worker_accepts_nothing_and_holds_up_no_scrape(scripted, serve):
    server = serve(scripted(), "--workers", 2)
    frozen = server.send({"freeze": 1})
    server.expect("freezing")
    kept = [server.send({}) for _ in range(5)]
    assert len(set(map(pid_on, kept))) == 1
    assert server.metrics()['cortex_requests_total{code="200"}'] == 5
    frozen.close()


def test_crash_loop_backs_off_and_exits_1(scripted, serve, tmp_path):
    project = scripted()
    server = serve(project)
    (project.folder / "broken").touch()
    assert server.send({"exit": 7}).recv(1) == b""
    server.expect("in 2 s")
    assert [server.status(probe) for probe in ("/healthz", "/readyz")] == [200, 503]
    assert server.post(json={}).status_code == 503
    assert not (tmp_path / "probes/ready").exists()
    assert server.wait() == 1
    assert "exited with status 7" in server.log
    assert "error: worker 0 failed 6 times in a row" in server.log


def test_refusals_between_two_workers_are_counted(scripted, serve, statsd):
    project = scripted()
    server = serve(project)
    (project.folder / "slow").touch()
    server.send({"exit": 1})
    server.expect("waiting for the latch: loading")
    assert server.post(json={}).status_code == 503
    project.open_latch()
    assert statsd.expect("StatusCode")[0].endswith("Code:5XX")


@pytest.mark.parametrize("payload", [{}, {"freeze": 1}])
def test_killing_the_supervisor_leaves_no_orphan(scripted, serve, payload):
    if payload and sys.platform != "linux":
        pytest.skip("only Linux ends a process that cannot get the GIL with its parent")
    server = serve(scripted(), "--workers", 2)
    connection = server.send(payload)
    server.expect("freezing" if payload else "")
    server.popen.kill()
    server.wait()
    assert server.has_no_writers()
    with pytest.raises(ConnectionError):
        server.connect()
    connection.close()


def test_nothing_needs_linux(scripted, serve, tmp_path):
    """As on macOS: no fork, no memfd, no epoll, and no signal when the parent dies."""
    disguise = """
        import os, selectors, sys, sysconfig
        sysconfig.get_config_vars()
        sys.platform, selectors.DefaultSelector = "other", selectors.SelectSelector
        vars(os).pop("memfd_create", None)
        os.fork = None
    """
    folder = models.write_files(tmp_path / "site", {"sitecustomize.py": disguise})
    server = serve(scripted(), "--workers", 2, env={"PYTHONPATH": folder})
    before = pid_on(connection := server.send({}))
    server.popen.send_signal(signal.SIGHUP)
    server.expect("all workers have been replaced")
    assert ask_again(connection) != before
    server.popen.kill()
    server.wait()
    assert server.has_no_writers()


@pytest.mark.parametrize(
    ("limit", "payload", "reason"),
    [
        ("max_worker_requests: 1", {}, "requests"),
        ("max_worker_memory: 200Mi", {"hoard": 200 * 2**20}, "memory"),
    ],
)
def test_worker_is_recycled(scripted, serve, limit, payload, reason):
    server = serve(scripted(f"limits: {{{limit}}}"))
    first = pid_on(connection := server.send(payload))
    successor = int(server.expect(NEW_WORKER + f"; the last .* limits.max_worker_{reason}")[1])
    assert server.metrics()[f'cortex_worker_replacements_total{{reason="{reason}"}}'] == 1
    server.until_worker_ends(first)
    assert ask_again(connection) == successor != first


def test_memory_limit_that_no_worker_could_meet_is_turned_off(scripted, serve):
    assert "less than a new worker needs" in serve(scripted("limits: {max_worker_memory: 1Mi}")).log


def test_replacement_runs_the_same_download_until_sighup(bucket, project, serve):
    bucket.put("m/1/model.onnx", models.times(2))
    server = serve(project(f"predictor: {{models: {{path: {bucket.url}/m, poll_interval: 0}}}}"))
    server.popen.send_signal(signal.SIGHUP)
    worker = int(server.expect(NEW_WORKER)[1])
    bucket.put("m/1/model.onnx", b"not a model")
    server.popen.send_signal(signal.SIGHUP)
    server.expect("the reload is called off")
    os.kill(worker, signal.SIGKILL)
    server.expect(f"(?s)called off.*{NEW_WORKER}")
    assert server.predict([1]) == {"y": [2]}
    bucket.put("m/2/model.onnx", models.times(3))
    server.popen.send_signal(signal.SIGHUP)
    server.expect("(?s)called off.*all workers have been replaced")
    assert server.predict([1]) == {"y": [3]}


def test_reload_follows_the_files(scripted, launch):
    project = scripted()
    project.edit('"first"', "((")
    server = launch(project, "--reload")
    server.expect("(?s)SyntaxError.*waiting for a file to change")
    project.edit("((", '"fixed"')
    assert server.ready().predict({})["mark"] == "fixed"
    (project.folder / "predictions.log").touch()
    project.edit('"fixed"', '"again"')
    server.expect("all workers have been replaced")
    assert server.predict({})["mark"] == "again"
    assert "predictions.log" not in server.log


def test_reload_notices_any_file_but_those_ignored_or_written_by_loading(project, serve):
    predictor = """
        import os

        class PythonPredictor:
            def __init__(self):
                self.prompt = open("prompts/greeting").read()
                open(f"started-{os.getpid()}", "w").close()

            def predict(self, payload):
                open("results/last.csv", "w").close()
                return self.prompt
    """
    files = {"prompts/greeting": "hello", ".cortexignore": "results/", "results/README": ""}
    folder = project("predictor: {path: predictor.py}", predictor, files)
    server = serve(folder, "--reload")
    server.expect(r"loading seems to write \S+started-")
    (folder / "prompts/greeting").write_text("goodbye")
    eventually(lambda: server.predict({}) == "goodbye")
    assert "last.csv" not in server.log
    assert server.log.count("has changed") == 2


@pytest.mark.usefixtures("engine")
def test_processes_of_user_code_do_not_act_as_the_worker(project, serve):
    predictor = """
        import multiprocessing

        class PythonPredictor:
            def predict(self, payload):
                forking = multiprocessing.get_context("fork")
                self.lasting = forking.Pool(1)
                with forking.Pool(2) as pool:
                    return pool.map(abs, payload)
    """
    server = serve(project("predictor: {path: predictor.py}", predictor))
    connection = server.send([-1, 2], "Connection: close\r\n")
    assert connection.makefile("rb").read().endswith(b"[1,2]")
    assert (server.stop(), "new worker" in server.log) == (0, False)


TF = """
    import os

    class TensorFlowPredictor:
        def __init__(self, tensorflow_client):
            self.client = tensorflow_client

        def predict(self, payload):
            return [os.getpid(), self.client.predict(payload)["y"][0]]
"""


def adjacent_ports():
    while True:
        try:
            socket.create_server(("127.0.0.1", (port := free_port()) + 1)).close()
        except (OSError, OverflowError):
            continue
        return port, port + 1


def test_new_worker_inherits_its_tf_serving(project, serve, request):
    ports = adjacent_ports()
    for factor, port in enumerate(ports, 1):
        request.addfinalizer(TfServing(port).start({"m": {1: times(factor)}}).stop)
    spec = "{name: m, predictor: {type: tensorflow, path: predictor.py, processes_per_replica: 2}}"
    variables = {"CORTEX_TF_SERVING_HOST": "127.0.0.1", "CORTEX_MULTIPLE_TF_SERVERS": "yes"}
    server = serve(project(spec, TF), "--tf-serve-port", ports[0], env=variables)

    def workers():
        found = {}
        while len(found) < 2:
            pid, factor = server.predict([1])
            found[pid] = factor
        return {factor: pid for pid, factor in found.items()}

    before = workers()
    os.kill(before[2], signal.SIGKILL)
    successor = int(server.expect(NEW_WORKER)[1])
    assert workers() == {1: before[1], 2: successor}


def test_workers_share_a_registered_model_and_readiness_follows_it(project, serve, tf_serving):
    address = f"tf_serving: {{address: '{tf_serving.start().address}'}}"
    spec = f"{{name: m, predictor: {{path: predictor.py, model: m, {address}}}}}"
    server = serve(project(spec, TF, export(2, "m/")), "--workers", 2)
    server.popen.send_signal(signal.SIGHUP)
    server.expect("all workers have been replaced")
    assert tf_serving.reloads == [["m"]]

    tf_serving.stop()
    server.until("cortex_ready", 0)
    assert server.request("GET", "/readyz").json() == {"error": "TF Serving is away"}
    assert server.status("/healthz") == 200
    tf_serving.start()  # with no models, and no request comes to register them
    server.until("cortex_ready", 1)
    assert server.predict([1])[1] == 2
