"""Keeps a server busy for as long as something takes, and checks every answer's version."""

import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.models.marked import ELEMENTS

SCRIPT = Path(__file__).with_name("versions.lua")
CONNECTIONS = 16


@dataclass(frozen=True)
class Answers:
    count: int
    rate: float
    p99_ms: float
    slowest_ms: float
    failed: int
    mixed: int
    mislabelled: int
    versions: frozenset[int]


def during(action, port, body):
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", "-d1h", "--timeout", "10s", "-s", SCRIPT]
    command += [f"http://127.0.0.1:{port}/predict", "--", body.decode(), str(ELEMENTS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        try:
            action()
        finally:
            wrk.send_signal(signal.SIGINT)
        figures = map(int, wrk.communicate()[0].splitlines()[-1].split())
    count, microseconds, p99, slowest, failed, mixed, mislabelled, *versions = figures
    rate = count / microseconds * 1e6
    return Answers(
        count, rate, p99 / 1e3, slowest / 1e3, failed, mixed, mislabelled, frozenset(versions)
    )
