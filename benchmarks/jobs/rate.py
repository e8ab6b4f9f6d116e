"""A job against a plain loop, from the command's start to its end, all on one core."""

import json
import math
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import cores, workloads
from benchmarks.jobs.shell import CORTEX, environment, results_in
from benchmarks.memory import peak_mib
from benchmarks.models.claims import Claim, at_most
from benchmarks.verdicts import Ratio

SIZES, ROUNDS = (100_000, 1_000_000), 3
IRIS = Path(__file__).parents[2] / "examples/iris"
COLUMNS = "sepal_length,sepal_width,petal_length,petal_width"
_TAKES_LISTS = """
class ONNXPredictor:
    def __init__(self, onnx_client, config):
        self.client = onnx_client

    def predict(self, payload):
        return self.client.predict(payload)[0].tolist()
"""


def run(folder):
    tiny = workloads.tiny(folder).model
    cases = {
        "Tiny model, JSON lines": (tiny, "jsonl"),
        "Iris model, CSV": (IRIS / "model.onnx", "csv"),
        "BatchAPI predictor, JSON lines": (_batch_api(folder / "lists", tiny), "jsonl"),
        "Iris predictor, CSV": (IRIS, "csv"),
    }
    rows = np.random.default_rng(0).uniform(0.1, 8, (SIZES[-1], 4)).round(1).tolist()
    for size in SIZES:
        lines = [json.dumps(row) for row in rows[:size]]
        (folder / f"{size}.jsonl").write_text("\n".join(lines) + "\n")
        cells = (line[1:-1].replace(" ", "") for line in lines)
        (folder / f"{size}.csv").write_text("\n".join([COLUMNS, *cells]) + "\n")
    return {name: _claims(folder, *case) for name, case in cases.items()}


def _batch_api(folder, model):
    folder.mkdir()
    shutil.copy(model, folder / "model.onnx")
    (folder / "predictor.py").write_text(_TAKES_LISTS)
    spec = "kind: BatchAPI\npredictor: {path: predictor.py, models: {path: model.onnx}}"
    (folder / "cortex.yaml").write_text(spec)
    return folder


def _claims(folder, target, suffix):
    claims, seconds, peaks = [], [], []
    for size in SIZES:
        rounds = [_round(folder, target, folder / f"{size}.{suffix}") for _ in range(ROUNDS)]
        ours, plain, peak = zip(*rounds, strict=True)
        ratio = Ratio(list(plain), list(ours))
        seconds.append(median(ours))
        peaks.append(median(peak))
        claims += [
            Claim(f"{size:,} rows: rows a second", round(size / seconds[-1])),
            Claim(f"{size:,} rows: rate to the loop's", ratio, "at least 0.7", ratio.median >= 0.7),
        ]
    longer, larger = seconds[1] / seconds[0], peaks[1] / peaks[0]
    return [
        *claims,
        at_most("Time for ten times the rows", longer, 11, f"{longer:.1f}"),
        at_most("Memory for ten times the rows", larger, 1.25, f"{larger:.2f}"),
        Claim("Peak memory, MiB", round(peaks[1])),
    ]


def _round(folder, target, source):
    ours, plain = folder / "ours", folder / "plain"
    command = [CORTEX, "job", "submit", target, "--input", source, "--output", ours]
    seconds, peak = _timed(command, folder)
    with min(ours.glob("results*")).open() as first:
        size = sum(1 for _ in first)
    loop = [sys.executable, Path(__file__).with_name("plain_loop.py"), target, source, plain, size]
    plain_seconds, _ = _timed(loop, folder)
    for one, other in zip(results_in(ours), results_in(plain), strict=True):
        assert _are_alike(one, other), (one, other)
    for each in (ours, plain, folder / "state"):
        shutil.rmtree(each)
    return seconds, plain_seconds, peak


def _timed(command, folder):
    """Its seconds, and the peak memory of all its processes."""
    peaks, done = [0.0], threading.Event()

    def watch():
        while not done.wait(0.05):
            with suppress(OSError, TypeError):  # one has just ended
                peaks.append(peak_mib(process.pid))

    began, log = time.perf_counter(), folder / "log"
    with cores.on(cores.SERVER), log.open("w") as file:
        words = list(map(str, command))
        process = subprocess.Popen(words, env=environment(folder), stdout=file, stderr=file)
    (watcher := threading.Thread(target=watch)).start()
    status, seconds = process.wait(), time.perf_counter() - began
    done.set()
    watcher.join()
    assert status == 0, log.read_text()
    return seconds, max(peaks)


def _are_alike(one, other):
    """The loop writes a float32 with all the digits of a double."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and _are_alike([*one.values()], [*other.values()])
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_are_alike, one, other))
    return math.isclose(one, other, rel_tol=1e-6) if isinstance(one, float) else one == other
