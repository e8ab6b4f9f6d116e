"""Runs the servers in turn, round after round, so that the machine's drift falls on all alike."""

import sys
import time
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import cores, trial, workloads
from benchmarks.contestants import CONTESTANTS

BARE_BATCH = 32


@dataclass(frozen=True)
class Comparison:
    workload: str
    trials: dict[str, list[trial.Trial]]  # by server, then by round
    bare_rates: list[float]  # of the model alone, by round, where it is batchable
    batched: set[str]  # the peers that were set to batch

    def title(self, server):
        return CONTESTANTS[server].title + (", batching" if server in self.batched else "")

    def figures(self, server, measure):
        return [getattr(each, measure) for each in self.trials[server]]


def run(workload, names, rounds, seconds, peers_may_batch):
    contestants = {name: CONTESTANTS[name] for name in names}
    if not peers_may_batch:
        contestants = {name: replace(each, batching={}) for name, each in contestants.items()}
    batched = {name for name, each in contestants.items() if workload.name in each.batching}
    dialects = {each.dialect for each in contestants.values()}
    bodies = {dialect: list(map(dialect.encode, workload.inputs)) for dialect in dialects}
    result = Comparison(workload.name, {name: [] for name in names}, [], batched)
    for at in range(rounds):
        for name, contestant in contestants.items():
            measured = trial.run(contestant, workload, bodies[contestant.dialect], seconds)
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
