"""Times batch jobs against a plain loop, and kills one at random. Exits 1 if a promise fails.

Needs Linux.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import kills, rate
from benchmarks.models.claims import print_claims

RUNS = {"rate": rate.run, "kills": kills.run}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("run", nargs="?", choices=RUNS, help="default: both")
    chosen, met = parser.parse_args().run, True
    for name in [chosen] if chosen else RUNS:
        with tempfile.TemporaryDirectory() as folder:
            met &= print_claims(name, RUNS[name](Path(folder)))
    sys.exit(0 if met else 1)


main()
