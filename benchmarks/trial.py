"""Measures one fresh server on one workload."""

import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import cores, load, memory, processes, workloads
from benchmarks.caller import Caller, Refusal

WARM_UP_SECONDS = 1


@dataclass(frozen=True)
class Trial:
    rate: float
    p50_ms: float
    p99_ms: float
    cpu_ms: float
    memory_mib: float
    launch_seconds: float


def run(contestant, workload, bodies, seconds):
    with socket.socket(type=socket.SOCK_DGRAM) as statsd, tempfile.TemporaryDirectory() as name:
        statsd.bind(("127.0.0.1", 0))
        port, log, body_file = processes.free_port(), Path(name, "log"), Path(name, "body")
        body_file.write_bytes(bodies[0])
        command, variables = contestant.command(workload, port, statsd.getsockname()[1])
        with log.open("wb") as output:
            launched = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, ["taskset", "-c", cores.SERVER, *command])),
                cwd=name,
                env=variables | {"TMPDIR": name},  # so that a killed server leaves no sockets
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            dialect = contestant.dialect
            reply = _first_answer(process, port, dialect.path, bodies[0])
            launch_seconds = time.perf_counter() - launched
            workloads.check(dialect.decode(reply), workload.answers[0])
            load.timed(port, dialect, workload, body_file, WARM_UP_SECONDS)
            load.distinct(port, dialect, workload, bodies)
            if contestant.sends_statsd:
                _expect_metrics(statsd)
            before = processes.cpu_seconds(process.pid)
            timed = load.timed(port, dialect, workload, body_file, seconds)
            cpu_ms = (processes.cpu_seconds(process.pid) - before) * 1000 / timed.requests
            rate, mib = timed.requests / timed.seconds, memory.resident_mib(process.pid)
            return Trial(rate, timed.p50_ms, timed.p99_ms, cpu_ms, mib, launch_seconds)
        except (AssertionError, OSError, Refusal) as error:
            ending = log.read_text(errors="replace")[-3000:]
            sys.exit(f"{contestant.title} on {workload.name}: {error}\nIts log ends:\n{ending}")
        finally:
            processes.end(process)


def _first_answer(process, port, path, body):
    deadline, problem = time.monotonic() + 60, None
    while process.poll() is None and time.monotonic() < deadline:
        try:
            with Caller(port, path) as caller:
                return caller.post(body)[0]
        except (OSError, Refusal) as error:
            problem = error
            time.sleep(0.005)
    raise AssertionError(f"no answer ({problem})")


def _expect_metrics(statsd):
    statsd.settimeout(5)
    try:
        while b"StatusCode" not in statsd.recv(65536):
            continue
    except TimeoutError:
        raise AssertionError("it sent no metrics") from None
