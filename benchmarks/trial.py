"""Measures one fresh server on one workload."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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


@dataclass(frozen=True)
class Warm:
    """A server whose answers have been checked."""

    pid: int
    launch_seconds: float
    load: Callable[[int], load.Load]  # for so many seconds

    def timed(self, seconds):
        """The load's figures, and the milliseconds of processor time for each request."""
        before = processes.cpu_seconds(self.pid)
        result = self.load(seconds)
        return result, (processes.cpu_seconds(self.pid) - before) * 1000 / result.requests


def run(contestant, workload, bodies, seconds):
    with warm(contestant, workload, bodies) as server:
        timed, cpu_ms = server.timed(seconds)
        rate, mib = timed.requests / timed.seconds, memory.resident_mib(server.pid)
        return Trial(rate, timed.p50_ms, timed.p99_ms, cpu_ms, mib, server.launch_seconds)


@contextmanager
def warm(contestant, workload, bodies):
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
            request_format = contestant.format_for(workload)
            reply = _first_answer(process, port, request_format.path, bodies[0])
            timed = partial(load.timed, port, request_format, workload, body_file)
            server = Warm(process.pid, time.perf_counter() - launched, timed)
            answer = request_format.expected(workload.answers[0])
            workloads.check(request_format.decode(reply), answer)
            server.load(WARM_UP_SECONDS)
            load.distinct(port, request_format, workload, bodies)
            if contestant.sends_statsd:
                _expect_metrics(statsd)
            yield server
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
