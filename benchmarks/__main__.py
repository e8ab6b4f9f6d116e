"""Measures Cortex Serve against its peers, and exits 1 if a target is missed.

Needs Linux, two cores and wrk. A server has one core and its callers another. Rounds alternate
between the servers, each in a fresh process, and every reply is checked. The first run installs
each peer under .tools/peers, and the commit that --before names under .tools/before.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    comparison,
    environments,
    machine,
    one_caller,
    plot,
    real_model,
    scaling,
    tables,
    targets,
)
from benchmarks.contestants import CONTESTANTS, choose
from benchmarks.options import add_list, count
from benchmarks.servers import ENGINES
from benchmarks.workloads import WORKLOADS

ENGINE_PARTS = {"minilm": real_model, "one-caller": one_caller, "scaling": scaling}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_list(parser, "--parts", ["peers", *ENGINE_PARTS], "What to measure.")
    add_list(parser, "--servers", CONTESTANTS, "The peers, and our engines for every part.")
    add_list(parser, "--workloads", WORKLOADS, "Of the peers part. Implies --parts peers.")
    add_list(parser, "--peers-batch", WORKLOADS, "Where a peer batches, if it gains by that.")
    parser.add_argument(
        "--before",
        metavar="REVISION",
        help="An earlier commit to run beside our engines. The targets against it need this.",
    )
    parser.add_argument("--rounds", type=count, default=3, help="Of the peers part. Default: 3.")
    parser.add_argument("--seconds", type=count, default=2, help="Of each timed load. Default: 2.")
    parser.add_argument("--plot", type=Path, metavar="PATH", help="Write the rates as an SVG.")
    every_part = parser.get_default("parts")
    arguments = parser.parse_args()
    if arguments.parts is every_part and arguments.workloads is not parser.get_default("workloads"):
        arguments.parts = ["peers"]
    if arguments.plot and "peers" not in arguments.parts:
        parser.error("--plot needs the peers part")
    return arguments


def compare(arguments, earlier, folder):
    contestants, results = choose(arguments.servers, earlier), []
    for name in arguments.workloads:
        workload = WORKLOADS[name](folder)
        result = comparison.run(
            workload,
            contestants,
            arguments.rounds,
            arguments.seconds,
            name in arguments.peers_batch,
        )
        if result.trials:
            tables.print_comparison(result)
            results.append(result)
    if arguments.plot:
        plot.write(results, arguments.plot)
    return [verdict for result in results for verdict in targets.judge(result)]


def main():
    arguments = parse_arguments()
    machine.check()
    earlier = arguments.before and environments.install_earlier(arguments.before)
    if "peers" in arguments.parts:
        for name in arguments.servers:
            if name not in ENGINES:
                environments.install(name)
    machine.prepare()
    engines = [engine for engine in ENGINES if engine in arguments.servers]
    verdicts = []
    with tempfile.TemporaryDirectory() as name:
        try:
            for part in arguments.parts:
                if part == "peers":
                    verdicts += compare(arguments, earlier, Path(name))
                    continue
                for engine in engines:
                    print(f"{part}: {engine}", file=sys.stderr)
                    verdicts += ENGINE_PARTS[part].judge(engine, Path(name))
                    if earlier and part == "one-caller":
                        verdicts += one_caller.judge_against(earlier, engine, Path(name))
        finally:
            if verdicts:
                tables.print_verdicts(verdicts)
    sys.exit(0 if all(verdict.is_met for verdict in verdicts) else 1)


main()
