"""Runs the servers in turn, round after round, so that the machine's drift falls on all alike."""

import sys
import time
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import cores, trial, workloads
from benchmarks.contestants import Contestant

BARE_BATCH = 32


@dataclass(frozen=True)
class Comparison:
    workload: str
    contestants: dict[str, Contestant]
    trials: dict[str, list[trial.Trial]]  # by server, then by round
    bare_rates: list[float]  # of the model alone, by round, where it is batchable

    def title(self, server):
        contestant = self.contestants[server]
        return contestant.title + (", batching" if self.workload in contestant.batching else "")

    def figures(self, server, measure):
        return [getattr(each, measure) for each in self.trials[server]]


def run(workload, contestants, rounds, seconds, peers_may_batch):
    contestants = {
        name: each for name, each in contestants.items() if workload.name in each.workloads
    }
    if not peers_may_batch:
        contestants = {name: replace(each, batching={}) for name, each in contestants.items()}
    dialects = {each.dialect_on(workload) for each in contestants.values()}
    bodies = {dialect: list(map(dialect.encode, workload.inputs)) for dialect in dialects}
    result = Comparison(workload.name, contestants, {name: [] for name in contestants}, [])
    for at in range(rounds):
        for name, contestant in contestants.items():
            dialect = contestant.dialect_on(workload)
            measured = trial.run(contestant, workload, bodies[dialect], seconds)
            result.trials[name].append(measured)
            progress = f"{workload.name}, round {at + 1}: {name}, {measured.rate:,.0f} a second"
            print(progress, file=sys.stderr)
        if workload.name == "batchable":
            result.bare_rates.append(_bare_rate(workload, seconds))
    return result


def _bare_rate(workload, seconds):
    """Rows per second with no server, on the servers' core."""
    feed = {"x": np.concatenate(workload.inputs[:BARE_BATCH])}
    with cores.on(cores.SERVER):
        session = workloads.session(workload.model)
        for _ in range(10):
            session.run(None, feed)
        started, rows = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            rows += len(session.run(None, feed)[0])
    return rows / elapsed
