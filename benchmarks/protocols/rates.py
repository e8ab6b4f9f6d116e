"""Requests a second on the tiny model, against MLServer as benchmarks/peers/ sets it up."""

import re
import shutil
import struct
import subprocess
from collections import defaultdict
from contextlib import contextmanager

from benchmarks import environments, load, workloads
from benchmarks.caller import Caller
from benchmarks.contestants import CONTESTANTS
from benchmarks.processes import free_port
from benchmarks.protocols.launching import INFER, grpc_method, launched, once_up, ours
from benchmarks.request_formats import OPEN_INFERENCE
from benchmarks.verdicts import Ratio, Verdict
from cortex.lib.protos.messages import message

ROUNDS, SECONDS = 5, 3
# By engine and transport. gRPC goes through neither engine.
TARGETS = {("waitress", "REST"): 1.2, ("fast", "REST"): 3, ("waitress", "gRPC"): 1.5}


def judge(folder):
    environments.install("mlserver")
    workload, rates = workloads.tiny(folder), defaultdict(list)
    model = shutil.copy(workload.model, folder / "model.onnx")
    for _ in range(ROUNDS):
        for name in ("waitress", "mlserver", "fast"):
            with _mlserver(workload) if name == "mlserver" else ours(model, name) as (http, rpc):
                rates[name, "REST"].append(_rest(http, workload, folder / "body"))
                if name != "fast":
                    rates[name, "gRPC"].append(_grpc(rpc, workload, folder / "message"))
    for (engine, transport), target in TARGETS.items():
        ratio = Ratio(rates[engine, transport], rates["mlserver", transport])
        shown = engine if transport == "REST" else "either"
        yield Verdict(
            shown, f"tiny, {transport}", "requests/s", "MLServer", ratio, "at least", target
        )


@contextmanager
def _mlserver(workload):
    command, variables = CONTESTANTS["mlserver"].command(workload, http := free_port(), 0)
    with launched(command, variables):
        yield http, int(variables["MLSERVER_GRPC_PORT"])


def _rest(port, workload, file):
    bodies = [OPEN_INFERENCE.encode(x) for x in workload.inputs]
    file.write_bytes(bodies[0])

    def first():
        with Caller(port, OPEN_INFERENCE.path) as caller:
            caller.post(bodies[0])

    once_up(first)
    load.distinct(port, OPEN_INFERENCE, workload, bodies)
    load.timed(port, OPEN_INFERENCE, workload, file, 1)
    timed = load.timed(port, OPEN_INFERENCE, workload, file, SECONDS)
    return timed.requests / timed.seconds


def _grpc(port, workload, file):
    """h2load reads no message. So distinct rows are checked first, and then each reply's size."""
    requests = list(map(_message, workload.inputs))
    with grpc_method(port) as infer:
        size = len(once_up(lambda: infer(requests[0])))
        calls = [infer.future(each) for each in requests]
        for call, answer in zip(calls, workload.answers, strict=True):
            reply = message("inference.ModelInferResponse").FromString(call.result())
            workloads.check(reply.outputs[0].contents.fp32_contents[:], answer)
    file.write_bytes(struct.pack(">BI", 0, len(requests[0])) + requests[0])

    def run(count):
        command = ["h2load", f"-n{count}", f"-c{workload.connections}", "-d", file]
        command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        command += [f"http://127.0.0.1:{port}{INFER}"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if int(re.search(r"\((\d+)\) data", report)[1]) != count * (size + 5):
            raise AssertionError(f"some calls got no reply, or another:\n{report}")
        return float(re.search(r"([\d.]+) req/s", report)[1])

    return run(int(run(2000) * SECONDS))


def _message(x):
    given = {"name": "x", "datatype": "FP32", "shape": x.shape, "contents": {"fp32_contents": x[0]}}
    kind = message("inference.ModelInferRequest")
    return kind(model_name="model", inputs=[given]).SerializeToString()
