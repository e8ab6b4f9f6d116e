"""Compares the CPU time of a request to the iris example, with and without its reference.

The two servers share one core and are loaded at once, so that the machine's noise falls on both.
Each load is long enough to include one report to statsd.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks import cores, machine, tables
from benchmarks.processes import children
from benchmarks.servers import ENGINES, serving
from benchmarks.verdicts import Ratio
from cortex.core.drift import REPORT_SECONDS
from cortex.lib.drift.windows import WINDOW_ROWS

MOST = 1.05
IRIS = Path(__file__).parents[2] / "examples/iris"
ROW = {"sepal_length": 5.1, "sepal_width": 3.5, "petal_length": 1.4, "petal_width": 0.2}
TARGETS = {"no code": ("model.onnx", [list(ROW.values())]), "a predictor": ("", ROW)}


def cpu_seconds(server):
    """Return the CPU time of all threads of a server and its workers."""
    tasks = (
        x
        for pid in (server.pid, *children(server.pid))
        for x in Path(f"/proc/{pid}/task").iterdir()
    )
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def cpu_per_request(script, server):
    url, before = f"http://127.0.0.1:{server.port}/predict", cpu_seconds(server)
    command = ["wrk", "-t1", "-c32", f"-d{REPORT_SECONDS:.0f}s", "-s", script, url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return (cpu_seconds(server) - before) / int(re.search(r"(\d+) requests in", report)[1])


def measure(rounds):
    machine.check()
    machine.prepare()
    rows, is_met = [], True
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["CORTEX_STATE_DIR"] = os.environ["CORTEX_CACHE_DIR"] = f"{folder}/kept"
        shutil.copytree(IRIS, folder / "with")
        shutil.copytree(IRIS, folder / "without", ignore=shutil.ignore_patterns("reference.csv"))
        for (engine, flags), (title, (target, body)) in product(ENGINES.items(), TARGETS.items()):
            (script := folder / "post.lua").write_text(
                f"wrk.method = 'POST'; wrk.body = '{json.dumps(body)}'\n"
                "wrk.headers['Content-Type'] = 'application/json'"
            )
            costs = []
            for _ in range(rounds):  # Two starts of one server differ by a few percent.
                with (
                    serving(folder / "with" / target, *flags, core=cores.SERVER) as watched,
                    serving(folder / "without" / target, *flags, core=cores.SERVER) as plain,
                    ThreadPoolExecutor() as pool,
                ):
                    costs.append(list(pool.map(partial(cpu_per_request, script), (watched, plain))))
                    with urllib.request.urlopen(f"http://127.0.0.1:{watched.port}/drift") as reply:
                        assert json.load(reply)["rows"] == WINDOW_ROWS
            ratio = Ratio(*zip(*costs, strict=True))
            is_met &= ratio.median <= MOST
            rows.append([engine, title, tables.number(median(ratio.theirs) * 1e6), ratio])
    heads = ["Engine", "API", "CPU of a request without, µs", "With a reference (range)"]
    tables.print_table(
        f"A reference makes a request cost at most {MOST} times as much", heads, rows
    )
    return is_met
