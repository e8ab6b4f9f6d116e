"""A job against a plain loop, from the command's start to its end, all on one core."""

import json
import math
import shutil
import sys
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import workloads
from benchmarks.jobs.shell import CORTEX, results_in, timed
from benchmarks.models.claims import Claim, at_most
from benchmarks.verdicts import Ratio

SIZES = 100_000, 1_000_000
MOST_MEMORY_GROWTH = 1.25
IRIS = Path(__file__).parents[2] / "examples/iris"
COLUMNS = "sepal_length,sepal_width,petal_length,petal_width"
_TAKES_LISTS = """
class ONNXPredictor:
    def __init__(self, onnx_client, config):
        self.client = onnx_client

    def predict(self, payload):
        return self.client.predict(payload)[0].tolist()
"""


def run(folder, rounds):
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
    return {name: _claims(folder, *case, rounds) for name, case in cases.items()}


def _batch_api(folder, model):
    folder.mkdir()
    shutil.copy(model, folder / "model.onnx")
    (folder / "predictor.py").write_text(_TAKES_LISTS)
    spec = "kind: BatchAPI\npredictor: {path: predictor.py, models: {path: model.onnx}}"
    (folder / "cortex.yaml").write_text(spec)
    return folder


def _claims(folder, target, suffix, rounds):
    claims, seconds, peaks = [], [], []
    for size in SIZES:
        measured = [_round(folder, target, folder / f"{size}.{suffix}") for _ in range(rounds)]
        ours, plain, peak = zip(*measured, strict=True)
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
        at_most("Memory for ten times the rows", larger, MOST_MEMORY_GROWTH, f"{larger:.2f}"),
        Claim("Peak memory, MiB", round(peaks[1])),
    ]


def _round(folder, target, source):
    ours, plain = folder / "ours", folder / "plain"
    command = [CORTEX, "job", "submit", target, "--input", source, "--output", ours]
    job = timed(command, folder)
    with min(ours.glob("results*")).open() as first:
        size = sum(1 for _ in first)
    loop = [sys.executable, Path(__file__).with_name("plain_loop.py"), target, source, plain, size]
    plain_seconds = timed(loop, folder).seconds
    for one, other in zip(results_in(ours), results_in(plain), strict=True):
        assert _are_alike(one, other), (one, other)
    for each in (ours, plain, folder / "state"):
        shutil.rmtree(each)
    return job.seconds, plain_seconds, job.peak_mib


def _are_alike(one, other):
    """The loop writes a float32 with all the digits of a double."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and _are_alike([*one.values()], [*other.values()])
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_are_alike, one, other))
    return math.isclose(one, other, rel_tol=1e-6) if isinstance(one, float) else one == other
