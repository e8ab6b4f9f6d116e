"""Times a 600 KB tensor through a model that gives it back, against a plain echo server."""

import http.client
import json
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from onnx import helper

from benchmarks import slices, workloads
from benchmarks.processes import free_port
from benchmarks.protocols.launching import grpc_method, launched, once_up, ours
from benchmarks.verdicts import Ratio, Verdict
from cortex.lib.protos.messages import message

MOST = 1.5
ROUNDS, TURNS, TURN_SECONDS = 5, 30, 0.03
X = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
RAW, INPUT = X.tobytes(), {"name": "x", "datatype": "FP32", "shape": X.shape}


def judge(folder):
    row, nodes = list(X.shape[1:]), [helper.make_node("Identity", ["x"], ["y"])]
    model = workloads.save(folder / "same.onnx", nodes, [], row, row)
    for transport in ("waitress", "fast", "gRPC"):
        pairs = [_round(model, transport) for _ in range(ROUNDS)]
        ratio = Ratio([median(x.ours) for x in pairs], [median(x.theirs) for x in pairs])
        engine, name = ("either", "gRPC") if transport == "gRPC" else (transport, "REST")
        measure = "one caller's p50, ms"
        yield Verdict(engine, f"600 KB, {name}", measure, "a plain echo", ratio, "at most", MOST)


def _round(model, transport):
    is_grpc, echo_port = transport == "gRPC", free_port()
    with ExitStack() as stack:
        ports = stack.enter_context(ours(model, "waitress" if is_grpc else transport))
        echo = [sys.executable, Path(__file__).with_name("echo.py"), transport, echo_port]
        stack.enter_context(launched(echo))
        caller = _over_grpc if is_grpc else _over_http
        calls = [_timed(stack.enter_context(caller(x))) for x in (ports[is_grpc], echo_port)]
        for call in calls:
            once_up(call)
        return slices.alternate(*calls, TURNS, TURN_SECONDS)


def _timed(send):
    def call():
        started = time.perf_counter()
        reply = send()
        seconds = time.perf_counter() - started
        if not reply.endswith(RAW):
            raise AssertionError(f"the tensor did not come back: {reply[:200]}")
        return seconds

    return call


@contextmanager
def _over_http(port):
    given = INPUT | {"parameters": {"binary_data_size": len(RAW)}}
    head = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    body, headers = head + RAW, {"Inference-Header-Content-Length": str(len(head))}

    def send():
        try:
            connection.request("POST", "/v2/models/same/infer", body, headers)
            return connection.getresponse().read()
        except OSError:
            connection.close()
            raise

    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        yield send


@contextmanager
def _over_grpc(port):
    kind = message("inference.ModelInferRequest")
    request = kind(model_name="same", inputs=[INPUT], raw_input_contents=[RAW]).SerializeToString()
    with grpc_method(port) as infer:
        yield lambda: infer(request)
