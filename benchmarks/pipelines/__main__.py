"""Measures pipelines and APIs that share a server. Exits 1 if a target is missed.

Needs Linux, two cores and wrk. The first run installs BentoML under .tools/peers.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import machine
from benchmarks.options import add_list, count
from benchmarks.pipelines import faults, isolation, rate, step

PARTS = {"rate": rate, "step": step, "isolation": isolation, "faults": faults}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipelines", description=__doc__)
    add_list(parser, "--parts", PARTS, "What to measure.")
    parser.add_argument("--rounds", type=count, default=3, help="Default: 3.")
    arguments, usable, met = parser.parse_args(), os.sched_getaffinity(0), []
    machine.check()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["CORTEX_STATE_DIR"] = os.environ["CORTEX_CACHE_DIR"] = f"{folder}/kept"
            (project := Path(folder, "project")).mkdir()
            os.sched_setaffinity(0, usable)
            met.append(PARTS[name].measure(project, arguments.rounds))
    return not all(met)


sys.exit(main())
