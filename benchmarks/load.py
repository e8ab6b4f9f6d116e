"""Puts a server under load, and checks every answer."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.caller import Caller

SCRIPT = Path(__file__).with_name("load.lua")


@dataclass(frozen=True)
class Load:
    requests: int
    seconds: float
    p50_ms: float
    p99_ms: float


def timed(port, request_format, workload, body_file, seconds):
    command = ["wrk", "-t1", f"-c{workload.connections}", f"-d{seconds}s", "--timeout", "30s"]
    command += ["-s", SCRIPT, f"http://127.0.0.1:{port}{request_format.path}", "--", body_file]
    command += [request_format.marker, workloads.RTOL, workloads.ATOL]
    command += _words(request_format.expected(workload.answers[0]))
    wrk = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    requests, microseconds, failed, p50, p99 = map(int, wrk.stdout.splitlines()[-1].split())
    if failed or not requests:
        raise AssertionError(f"{failed} of {requests} requests failed or got a wrong answer")
    return Load(requests, microseconds / 1e6, p50 / 1e3, p99 / 1e3)


def _words(answer):
    """Return its keys and values, in the order of its JSON."""
    if isinstance(answer, dict):
        answer = list(answer.items())
    if isinstance(answer, list | tuple):
        return [word for each in answer for word in _words(each)]
    return np.ravel(answer).tolist()


def distinct(port, request_format, workload, bodies):
    """Each connection sends a row of its own, so that a crossed answer shows."""

    def call(body, answer):
        with Caller(port, request_format.path) as caller:
            for _ in range(workload.connections // 4 + 1):
                reply = request_format.decode(caller.post(body)[0])
                workloads.check(reply, request_format.expected(answer))

    with ThreadPoolExecutor(workload.connections) as pool:
        list(pool.map(call, bodies, workload.answers))
