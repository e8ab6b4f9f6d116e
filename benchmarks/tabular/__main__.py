"""Measures a forest pipeline and an XGBoost model against MLServer's own runtimes.

Exits 1 if a target is missed. Needs Linux, two cores and wrk. The first run installs MLServer under
.tools/peers.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import comparison, machine, tables
from benchmarks.contestants import CONTESTANTS, cortex_serve
from benchmarks.options import add_list, count
from benchmarks.request_formats import RECORD
from benchmarks.servers import ENGINES
from benchmarks.tabular import mlserver
from benchmarks.tabular.workloads import MODELS
from benchmarks.targets import MEASURES
from benchmarks.verdicts import Ratio, Verdict

# The least ratio to MLServer's rate, by the number of callers.
TARGETS = {1: 10, 32: 3}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tabular", description=__doc__)
    add_list(parser, "--models", MODELS, "What to serve.")
    parser.add_argument("--rounds", type=count, default=3, help="Default: 3.")
    parser.add_argument("--seconds", type=count, default=3, help="Of each timed load. Default: 3.")
    return parser.parse_args()


def ours(engine, workload):
    contestant = cortex_serve(CONTESTANTS[engine].title, [*ENGINES[engine], "--allow-pickle"])
    return replace(contestant, request_format=RECORD, workloads=(workload.name,))


def judge(model, workload, rounds, seconds):
    contestants = {
        "waitress": ours("waitress", workload),
        "mlserver": mlserver.contestant(model, workload),
        "fast": ours("fast", workload),
    }
    result = comparison.run(workload, contestants, rounds, seconds, peers_may_batch=True)
    tables.print_comparison(result)
    against, target = result.title("mlserver"), TARGETS[workload.connections]
    for engine in ENGINES:
        ratio = Ratio(result.figures(engine, "rate"), result.figures("mlserver", "rate"))
        yield Verdict(engine, workload.name, MEASURES["rate"], against, ratio, "at least", target)


def main():
    arguments, verdicts = parse_arguments(), []
    machine.check()
    mlserver.install()
    machine.prepare()
    with tempfile.TemporaryDirectory() as folder:
        for model in arguments.models:
            for workload in MODELS[model](Path(folder)):
                verdicts += judge(model, workload, arguments.rounds, arguments.seconds)
    tables.print_verdicts(verdicts)
    return not all(verdict.is_met for verdict in verdicts)


sys.exit(main())
