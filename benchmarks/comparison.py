"""Runs the servers in turn, round after round, so that the machine's drift falls on all alike."""

import sys
import time
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import cores, trial, workloads
from benchmarks.contestants import Contestant

DIRECT_BATCH = 32


@dataclass(frozen=True)
class Comparison:
    workload: str
    contestants: dict[str, Contestant]
    trials: dict[str, list[trial.Trial]]  # by server, then by round
    direct_rates: list[float]  # of the model alone, by round, where it is batchable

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
    formats = {each.format_for(workload) for each in contestants.values()}
    bodies = {
        request_format: list(map(request_format.encode, workload.inputs))
        for request_format in formats
    }
    result = Comparison(workload.name, contestants, {name: [] for name in contestants}, [])
    for at in range(rounds):
        for name, contestant in contestants.items():
            request_format = contestant.format_for(workload)
            measured = trial.run(contestant, workload, bodies[request_format], seconds)
            result.trials[name].append(measured)
            progress = f"{workload.name}, round {at + 1}: {name}, {measured.rate:,.0f} a second"
            print(progress, file=sys.stderr)
        if workload.name == "batchable":
            result.direct_rates.append(_direct_rate(workload, seconds))
    return result


def _direct_rate(workload, seconds):
    """Rows per second with no server, on the servers' core."""
    feed = {"x": np.concatenate(workload.inputs[:DIRECT_BATCH])}
    with cores.on(cores.SERVER):
        session = workloads.session(workload.model)
        for _ in range(10):
            session.run(None, feed)
        started, rows = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            rows += len(session.run(None, feed)[0])
    return rows / elapsed
