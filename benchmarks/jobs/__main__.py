"""Times batch jobs against a plain loop and a pandas script, and kills one at random.

Exits 1 if a promise fails. Needs Linux.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import against_pandas, kills, rate
from benchmarks.models.claims import print_claims
from benchmarks.options import add_list, count

RUNS = {
    "rate": lambda folder, given: rate.run(folder, given.rounds),
    "pandas": lambda folder, given: against_pandas.run(folder, given.rounds, given.models),
    "kills": lambda folder, given: kills.run(folder),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("run", nargs="?", choices=RUNS, help="Default: all.")
    add_list(parser, "--models", against_pandas.MODELS, "Of the pandas run.")
    parser.add_argument("--rounds", type=count, default=3, help="Of each timing. Default: 3.")
    arguments, met = parser.parse_args(), True
    for name in [arguments.run] if arguments.run else RUNS:
        with tempfile.TemporaryDirectory() as folder:
            met &= print_claims(name, RUNS[name](Path(folder), arguments))
    sys.exit(0 if met else 1)


main()
