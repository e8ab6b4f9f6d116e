"""Swaps, caches and polls models in MinIO, and exits 1 if a promise fails.

Needs Linux, wrk and two cores. The server has one; MinIO and the callers have another.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import cores
from benchmarks.models import cache, poll, swaps
from benchmarks.models.claims import print_claims
from benchmarks.models.minio import minio
from benchmarks.servers import ENGINES

RUNS = {"swaps": swaps.run, "cache": cache.run, "poll": poll.run}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("run", nargs="?", choices=RUNS, help="default: all")
    parser.add_argument("--engine", choices=ENGINES, help="for swaps and cache; default: both")
    arguments = parser.parse_args()
    if cores.SERVER == cores.CALLERS:
        sys.exit("these runs need two cores")
    engines = [arguments.engine] if arguments.engine else list(ENGINES)
    met = True
    for name in [arguments.run] if arguments.run else RUNS:
        with (
            cores.on(cores.CALLERS),
            tempfile.TemporaryDirectory() as folder,
            minio(Path(folder) / "minio") as bucket,
        ):
            columns = RUNS[name](Path(folder), bucket, engines)
        met &= print_claims(name, columns)
    sys.exit(0 if met else 1)


main()
