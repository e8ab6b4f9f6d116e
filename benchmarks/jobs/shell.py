"""Runs and times a command with its state in one folder, and reads the results of a job."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import cores, memory

CORTEX = str(Path(sys.executable).with_name("cortex"))


@dataclass(frozen=True)
class Cost:
    """What a command took, with all its processes."""

    seconds: float
    cpu_seconds: float
    peak_mib: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} s of CPU, {self.peak_mib:.0f} MiB"


def environment(folder):
    kept = {name: x for name, x in os.environ.items() if not name.startswith("CORTEX_")}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    return kept | {
        "CORTEX_STATE_DIR": str(folder / "state"),
        "CORTEX_CACHE_DIR": str(folder / "cache"),
        "CORTEX_STATSD": f"127.0.0.1:{_statsd().getsockname()[1]}",
        "ORT_DISABLE_TELEMETRY": "1",
    }


@cache
def _statsd():
    """Return a socket that takes the jobs' metrics, and is never read."""
    sink = socket.socket(type=socket.SOCK_DGRAM)
    sink.bind(("127.0.0.1", 0))
    return sink


def timed(command, folder):
    """Run a command to its end on the servers' core, and return its cost."""
    peaks, done = [0.0], threading.Event()

    def watch():
        while not done.wait(0.05):
            with suppress(OSError, TypeError):  # one has just ended
                peaks.append(memory.peak_mib(process.pid))

    began, cpu_before, log = time.perf_counter(), _children_cpu_seconds(), folder / "log"
    with cores.on(cores.SERVER), log.open("w") as file:
        words = list(map(str, command))
        process = subprocess.Popen(words, env=environment(folder), stdout=file, stderr=file)
    (watcher := threading.Thread(target=watch)).start()
    status, seconds = process.wait(), time.perf_counter() - began
    done.set()
    watcher.join()
    assert status == 0, log.read_text()
    return Cost(seconds, _children_cpu_seconds() - cpu_before, max(peaks))


def _children_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def results_in(folder):
    for path in sorted(folder.glob("results*.jsonl")):
        with path.open() as file:
            yield from map(json.loads, file)
