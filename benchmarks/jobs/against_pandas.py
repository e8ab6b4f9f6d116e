"""A job against a pandas script, from the command's start to its end, all on one core."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import joblib
import numpy as np
import pandas as pd

from benchmarks import customers, workloads
from benchmarks.jobs.rate import COLUMNS, IRIS, MOST_MEMORY_GROWTH
from benchmarks.jobs.shell import CORTEX, results_in, timed
from benchmarks.models.claims import Claim, at_most
from benchmarks.verdicts import Ratio

SMALL, LARGE = SIZES = 200_000, 1_000_000
MODELS, FORMATS = ("iris", "forest", "linear"), ("csv", "jsonl")
SCRIPT = Path(__file__).with_name("pandas_script.py")


@dataclass(frozen=True)
class Case:
    model: Path
    sources: dict[int, Path]  # by their number of rows
    timed_rows: int  # the file of the other size is scored once, for its memory
    least_ratio: float


def run(folder, rounds, models):
    columns = {}
    for name in models:
        case = _case(folder, name)
        for suffix in FORMATS:
            columns[f"{name}, to {suffix}"] = _claims(folder, case, suffix, rounds)
    return columns


def _case(folder, name):
    if name == "iris":
        cells = np.random.default_rng(0).uniform(0.1, 8, (LARGE, 4)).round(1)
        sources = _write(pd.DataFrame(cells, columns=COLUMNS.split(",")), folder)
        return Case(IRIS / "model.onnx", sources, LARGE, 2)
    fit = {"forest": customers.forest, "linear": customers.linear}[name]
    joblib.dump(fit(), model := folder / f"{name}.joblib")
    return Case(model, _write(customers.table(LARGE, seed=2), folder), SMALL, 1)


def _write(frame, folder):
    sources = {size: folder / f"{size}.csv" for size in SIZES}
    for size, path in sources.items():
        frame[:size].to_csv(path, index_label="id")
    return sources


def _claims(folder, case, suffix, rounds):
    ours, theirs = {}, {}
    for size, source in case.sources.items():
        count = rounds if size == case.timed_rows else 1
        pairs = [_round(folder, case.model, source, suffix) for _ in range(count)]
        ours[size], theirs[size] = zip(*pairs, strict=True)

    def figures(runs, measure, size=case.timed_rows):
        return [getattr(each, measure) for each in runs[size]]

    def peaks(runs):
        return [median(figures(runs, "peak_mib", size)) for size in SIZES]

    rate, cpu = (Ratio(figures(theirs, x), figures(ours, x)) for x in ("seconds", "cpu_seconds"))
    small, large = peaks(ours)
    growth, sizes = large / small, f"{SMALL:,} and {LARGE:,} rows"
    target = "at least 2 for iris, 1 for a pipeline"
    return [
        Claim("Rows", case.timed_rows),
        Claim("Rows a second", round(case.timed_rows / median(rate.theirs))),
        Claim("The script's rows a second", round(case.timed_rows / median(rate.ours))),
        Claim("Rate to the script's", rate, target, rate.median >= case.least_ratio),
        Claim("The same, by CPU time", cpu),
        Claim(f"Peak MiB at {sizes}", f"{small:,.0f}; {large:,.0f}"),
        Claim("The script's peak MiB", "{:,.0f}; {:,.0f}".format(*peaks(theirs))),
        at_most("Memory for five times the rows", growth, MOST_MEMORY_GROWTH, f"{growth:.2f}"),
    ]


def _round(folder, model, source, suffix):
    """Run the job and then the script, and check that every row has the same result in both."""
    ours, theirs = folder / "ours", folder / f"theirs.{suffix}"
    command = [CORTEX, "job", "submit", model, "--allow-pickle", "--input", source]
    job = timed([*command, "--output", ours, "--keep", "id", "--format", suffix], folder)
    script = timed([sys.executable, SCRIPT, model, source, theirs], folder)
    if suffix == "csv":
        got, wanted = pd.read_csv(ours / "results.csv").drop(columns="error"), pd.read_csv(theirs)
    else:
        got, wanted = pd.json_normalize(list(results_in(ours))), pd.read_json(theirs, lines=True)
    got = got.drop(columns="row").astype({"id": int}).set_axis(wanted.columns, axis="columns")
    pd.testing.assert_frame_equal(got, wanted, rtol=0, atol=workloads.ATOL)
    for each in (ours, folder / "state"):
        shutil.rmtree(each)
    print(f"{model.name}, {source.name} to {suffix}: {job}; pandas: {script}", file=sys.stderr)
    return job, script
