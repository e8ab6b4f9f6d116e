"""Measures Open Inference over REST and gRPC, and exits 1 if a target is missed.

Needs Linux, two cores, wrk and h2load. The first run installs MLServer under .tools/peers.
"""

import argparse
import compileall
import os
import shutil
import sys
import tempfile
from pathlib import Path

import cortex
from benchmarks import cores, tables
from benchmarks.protocols import binary, rates

PARTS = {"rates": rates, "binary": binary}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocols", description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="Default: both.")
    chosen = parser.parse_args().part
    for program, package in (("wrk", "wrk"), ("h2load", "nghttp2-client")):
        if not shutil.which(program):
            sys.exit(f"{program} is needed: apt-get install {package}")
    compileall.compile_dir(Path(cortex.__file__).parent, quiet=1)
    os.sched_setaffinity(0, {cores.CALLERS})
    with tempfile.TemporaryDirectory() as folder:
        parts = (part for name, part in PARTS.items() if chosen in (None, name))
        verdicts = [verdict for part in parts for verdict in part.judge(Path(folder))]
    tables.print_verdicts(verdicts)
    return not all(each.is_met for each in verdicts)


sys.exit(main())
