"""Measures drift's alarms and its cost. Exits 1 if a target is missed.

The cost needs Linux, two cores and wrk.
"""

import argparse
import sys

from benchmarks.drift import alarms, cost
from benchmarks.options import add_list, count

PARTS = {"alarms": alarms, "cost": cost}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drift", description=__doc__)
    add_list(parser, "--parts", PARTS, "What to measure.")
    parser.add_argument("--rounds", type=count, default=5, help="Default: 5.")
    arguments = parser.parse_args()
    met = [PARTS[name].measure(arguments.rounds) for name in arguments.parts]
    return not all(met)


sys.exit(main())
