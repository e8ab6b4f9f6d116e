"""Measures Cortex Serve against the plain recipe, and exits 1 if a target is missed.

Needs Linux, two cores and wrk. The server has one core and wrk another. Rounds alternate
between the servers, each in a fresh process, and every reply is checked.
"""

import argparse
import compileall
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

import numpy as np

import cortex as package
from benchmarks import processes

HERE = Path(__file__).parent
MOST_MEMORY = 1.3
MOST_START_TIME = 1.3


@dataclass(frozen=True)
class Round:
    requests_per_second: float
    peak_mib: float
    first_answer_seconds: float


def recipe(model, port, statsd_port):
    return [sys.executable, HERE / "recipe.py", model, port, statsd_port]


def cortex(model, port, statsd_port):
    command = Path(sys.executable).with_name("cortex")
    return [command, "serve", model, "--port", port, "--statsd", f"127.0.0.1:{statsd_port}"]


def measure(server, workload, seconds):
    server_core, load_core = sorted(os.sched_getaffinity(0))[:2]
    port = processes.free_port()
    url = f"http://127.0.0.1:{port}/predict"
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        statsd.settimeout(5)
        command = [
            "taskset",
            "-c",
            server_core,
            *server(workload.model, port, statsd.getsockname()[1]),
        ]
        launched = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
        try:
            reply = first_answer(process, url, workload)
            first_answer_seconds = time.perf_counter() - launched
            np.testing.assert_array_equal(np.float32(json.loads(reply)["y"]), workload.answer)
            if b"StatusCode" not in statsd.recv(65536):
                sys.exit(f"{server.__name__} sent no metrics")
            load(load_core, url, workload, reply, 1)
            rate = load(load_core, url, workload, reply, seconds)
            return Round(rate, processes.peak_mib(process.pid), first_answer_seconds)
        finally:
            process.kill()
            process.wait()


def first_answer(process, url, workload):
    request = urllib.request.Request(
        url, workload.body.read_bytes(), {"Content-Type": "application/json"}
    )
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return response.read().decode()
        except OSError:
            time.sleep(0.005)
    sys.exit(f"no answer from: {' '.join(process.args)}")


def load(core, url, workload, reply, seconds):
    wrk = ["wrk", "-t1", f"-c{workload.connections}", f"-d{seconds}s", "-s", HERE / "load.lua"]
    command = map(str, ["taskset", "-c", core, *wrk, url, "--", workload.body, reply])
    output = subprocess.run(list(command), capture_output=True, text=True, check=True).stdout
    requests, microseconds, failed = map(int, output.splitlines()[-1].split())
    if failed:
        sys.exit(f"{failed} of {requests} requests to {url} failed or got a wrong answer")
    return requests / microseconds * 1e6


def report(workload, baseline, ours):
    """Prints the workload's rows, and returns whether it met every target."""
    measures = [zip(*map(astuple, rounds), strict=True) for rounds in (baseline, ours)]
    targets = [
        ("requests per second", "at least", workload.least_speedup),
        ("peak memory, MiB", "at most", MOST_MEMORY),
        ("launch to first answer, s", "at most", MOST_START_TIME),
    ]
    all_met = True
    for (label, bound, target), theirs, mine in zip(targets, *measures, strict=True):
        # Round by round, since the machine's speed drifts.
        ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
        ratio = median(ratios)
        met = ratio >= target if bound == "at least" else ratio <= target
        all_met &= met
        figures = f"{median(theirs):.4g} | {median(mine):.4g}"
        spread = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        verdict = f"{bound} {target:g}{'' if met else ': MISSED'}"
        print(f"| {workload.name} | {label} | {figures} | {spread} | {verdict} |")
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=int, default=2)
    arguments = parser.parse_args()
    if not shutil.which("wrk") or len(os.sched_getaffinity(0)) < 2:
        sys.exit("the benchmark needs two cores and wrk (apt-get install wrk)")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from benchmarks import workloads  # imports ONNX Runtime, which reads that variable

    compileall.compile_dir(Path(package.__file__).parent, quiet=1)  # as an install does
    print("| Workload | Measure | Recipe | Cortex Serve | Ratio (range) | Target |")
    print("| --- | --- | --- | --- | --- | --- |")
    met = []
    with tempfile.TemporaryDirectory() as folder:
        for workload in (workloads.tiny(Path(folder)), workloads.tensor(Path(folder))):
            rounds = {recipe: [], cortex: []}
            for _ in range(arguments.rounds):
                for server, results in rounds.items():
                    results.append(measure(server, workload, arguments.seconds))
            met.append(report(workload, *rounds.values()))
    sys.exit(0 if all(met) else 1)


main()
