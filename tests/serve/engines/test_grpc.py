"""gRPC under the server's keys, limits, metrics and drain."""

import resource
import signal
import socket
import struct
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from queue import SimpleQueue

import grpc
import pytest

from tests.support import models
from tests.support.grpc_caller import V2, GrpcCaller
from tests.support.process import TIMEOUT, eventually

HEALTH, REFLECTION = "grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"
KEY = [("authorization", "Bearer k")]


def request(name="x", model="project"):
    given = {"name": name, "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [2]}}
    return {"model_name": model, "inputs": [given]}


def waiting(scripted, top):
    folder = scripted(top)
    folder.edit("calls = list(filter(None, self.calls))", "calls = 0")
    return folder


def test_keys_metrics_and_the_standard_services(serve, project, statsd, refused):
    spec = "predictor: {models: {path: m.onnx}}\ntracker: {model_type: regression, key: y}"
    folder = project(spec, files={"m.onnx": models.times(3)})
    server = serve(folder, "--grpc-port", 0, env={"CORTEX_API_KEYS": "k"})
    caller = server.grpc
    assert caller.refusal(V2, "ModelInfer", request())[0] == "UNAUTHENTICATED"
    assert caller.call(V2, "ModelStreamInfer", iter([])).code().name == "UNAUTHENTICATED"
    assert (
        caller.call(REFLECTION, "ServerReflectionInfo", iter([])).code().name == "UNAUTHENTICATED"
    )
    assert server.status("/v2/models/project") == server.status("/v1/models/project") == 401
    assert server.status("/v2/health/ready") == 200 and caller.call(V2, "ServerReady").ready
    assert caller.call(HEALTH, "Check", {"service": V2}).status == 1
    assert caller.refusal(HEALTH, "Check", {"service": "other"})[0] == "NOT_FOUND"

    infer = caller.method(V2, "ModelInfer")
    _, call = infer.with_call(request(), metadata=[*KEY, ("x-request-id", "r")], timeout=TIMEOUT)
    assert dict(call.trailing_metadata()) == {"x-model-version": "1", "x-request-id": "r"}
    assert statsd.expect("Prediction")[0].startswith("Prediction:6")
    metrics = server.metrics()
    assert metrics['cortex_requests_total{code="200"}'] == 1
    assert metrics['cortex_requests_total{code="401"}'] == 2
    with pytest.raises(grpc.RpcError, match="cannot be read as inference"):
        caller.channel.unary_unary(f"/{V2}/ModelInfer")(b"\xff", metadata=KEY, timeout=TIMEOUT)

    assert "choose another --grpc-port" in refused(folder, "--grpc-port", server.side_port("gRPC"))
    log = refused(folder, "--flatbuffers-port", 0, env={"CORTEX_API_KEYS": "k"})
    assert "FlatBuffers cannot carry a key" in log


def test_grpc_and_http_share_one_queue_and_a_stop_answers_all_in_it(serve, scripted):
    folder = waiting(scripted, "limits: {max_queue: 2}")
    server = serve(folder, "--grpc-port", 0)
    caller, infer = server.grpc, server.grpc.method(V2, "ModelInfer")
    watch = caller.call(HEALTH, "Watch")
    assert next(watch).status == 1
    held = infer.future(request("wait"))
    server.expect("waiting for the latch")
    queued, left = infer.future(request()), infer.future(request())
    server.until("cortex_requests_in_flight", 3)
    assert server.post(json={}).status_code == 503
    assert caller.refusal(V2, "ModelInfer", request())[0] == "UNAVAILABLE"
    assert caller.call(V2, "ServerLive").live
    left.cancel()
    server.until("cortex_requests_in_flight", 2)

    server.popen.terminate()
    assert next(watch).status == 2
    eventually(lambda: caller.refusal(V2, "ModelReady")[0] == "UNAVAILABLE")
    folder.open_latch()
    assert all(each.result(TIMEOUT).outputs for each in (held, queued))
    assert server.wait() == 0


def test_time_limits_end_a_slow_call_a_slow_caller_and_an_idle_stream(serve, scripted):
    limits = "limits: {timeout: 300ms, read_timeout: 200ms, idle_timeout: 300ms}"
    server, silence = serve(waiting(scripted, limits), "--grpc-port", 0), SimpleQueue()
    slow = server.grpc.channel.stream_unary(f"/{V2}/ModelInfer").future(iter(silence.get, None))
    idle = server.grpc.call(V2, "ModelStreamInfer", iter(silence.get, None))
    assert server.grpc.refusal(V2, "ModelInfer", request("wait"))[0] == "DEADLINE_EXCEEDED"
    assert (slow.code().name, idle.code().name) == ("DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED")
    server.until("cortex_requests_in_flight", 0)
    assert server.metrics()['cortex_requests_total{code="408"}'] == 1
    silence.put(None), silence.put(None)


def test_stalled_calls_streams_and_frames_keep_nobody_out(serve, project):
    limits = "max_queue: 0, max_connections: 300, read_timeout: 1h, timeout: 0"
    spec = f"predictor: {{model: m.onnx}}\nlimits: {{{limits}}}"
    folder = project(spec, files={"m.onnx": models.times(3)})
    server, silence = serve(folder, "--grpc-port", 0, "--flatbuffers-port", 0), SimpleQueue()
    unary, calls = server.grpc.channel.stream_unary(f"/{V2}/ModelInfer"), []
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with ExitStack() as stack:
        stack.callback(lambda: [silence.put(None) for _ in calls])

        def send_frame(data):
            address = "127.0.0.1", server.side_port("FlatBuffers")
            connection = stack.enter_context(socket.create_connection(address, TIMEOUT))
            connection.sendall(data)
            return connection

        calls.append(unary.future(iter(silence.get, None)))
        server.until("cortex_requests_in_flight", 1)
        for _ in range(300):
            send_frame(struct.pack("<i", 2**26) + b"x")
        assert calls[0].code().name == "UNAVAILABLE"  # the oldest gives way to the 301st
        assert server.grpc.call(V2, "ModelInfer", request()).outputs

        for _ in range(257):
            calls.append(server.grpc.call(V2, "ModelStreamInfer", iter(silence.get, None)))
        for _ in range(1024):
            send_frame(b"x")

        def is_served():
            with suppress(OSError, grpc.RpcError):
                server.grpc.call(HEALTH, "Check")
                return send_frame(struct.pack("<i", 1) + b"x").recv(1)

        eventually(is_served)


def test_callers_move_off_an_old_connection_and_lose_no_call(serve, scripted):
    folder = waiting(scripted, "limits: {max_connection_age: 100ms}")
    server = serve(folder, "--grpc-port", 0, "--workers", 2, "--threads", 2)
    infer, pids = server.grpc.method(V2, "ModelInfer"), set()
    held = infer.future(request("wait"), timeout=TIMEOUT)
    server.expect("waiting for the latch")

    def has_reached_both():
        for call in [infer.future(request(), timeout=TIMEOUT) for _ in range(8)]:
            reply = call.result()
            pids.add((reply.outputs[0].SerializeToString(), *reply.raw_output_contents[:1]))
        return len(pids) == 2

    eventually(has_reached_both)
    folder.open_latch()
    assert held.result().outputs


def test_no_call_is_lost_when_workers_are_replaced_and_an_unload_outlasts_them(serve, project):
    files = {f"m/{name}/m.onnx": models.times(3) for name in ("kept", "dropped")}
    folder = project("predictor: {models: {dir: m}}", files=files)
    server = serve(folder, "--grpc-port", 0, env={"CORTEX_ADMIN_KEY": "k"})
    server.grpc.call(V2, "RepositoryModelUnload", {"model_name": "dropped"}, metadata=KEY)
    outcomes, is_over = Counter(), threading.Event()

    def call():
        infer = GrpcCaller(server.side_port("gRPC")).method(V2, "ModelInfer")
        while not is_over.is_set():
            calls = [infer.future(request(model="kept"), timeout=TIMEOUT) for _ in range(8)]
            outcomes.update([each.code().name for each in calls])

    (caller := threading.Thread(target=call)).start()
    try:
        server.popen.send_signal(signal.SIGHUP)
        server.expect("all workers have been replaced")
        server.until('cortex_worker_replacements_total{reason="reload"}', 1)
        before = outcomes.total()
        eventually(lambda: server.status("/readyz") and outcomes.total() > before + 200)
    finally:
        is_over.set()
        caller.join()
    assert list(outcomes) == ["OK"]
    assert server.grpc.refusal(V2, "ModelInfer", request(model="dropped"))[0] == "NOT_FOUND"
