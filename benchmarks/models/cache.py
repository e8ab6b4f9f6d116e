"""Serves far more models than the cache has room for."""

import itertools
import random
import sys
from pathlib import Path
from statistics import median, quantiles

from benchmarks.models import marked
from benchmarks.models.callers import WEIGHTS, Callers, name
from benchmarks.models.claims import Claim, at_most, exactly
from benchmarks.models.folder_watch import FolderWatch
from benchmarks.models.project import serving_models
from benchmarks.models.relay import Relay
from benchmarks.verdicts import Ratio

MARKS = range(1, 1001)
IN_MEMORY, ON_DISK = 20, 40
# More callers than there are places in memory, so that some must wait for room.
CALLERS, SKEWED_REQUESTS = 32, 2000
COLD_MODELS = 10
ROUNDS, ROUND_SECONDS = 5, 1
FAR_SECONDS = 0.05  # added to each request to storage
# A warm request that waited for a load would take about half as long as a cold one, or more.
MOST_OF_COLD = 0.25
PREDICTOR = Path(__file__).with_name("counting_predictor.py")


def share_cold_loads(server, callers, relay):
    """Storage is slow, so that all callers arrive while their model is cold."""
    relay.delay = 4 * FAR_SECONDS
    loads, requests = server.loads(), len(relay.requests)
    for mark in MARKS[:COLD_MODELS]:
        callers.ask_together(mark, CALLERS)
    downloads = sum("model.onnx" in line for line in relay.requests[requests:])
    relay.delay = 0
    case = f"{COLD_MODELS} cold models with {CALLERS} callers each"
    return [
        exactly(f"{case}: loads", server.loads() - loads, COLD_MODELS),
        exactly(f"{case}: downloads", downloads, COLD_MODELS),
    ]


def skewed():
    """By Zipf's law, and each model once besides."""
    chance = random.Random(0)
    marks = [*chance.choices(MARKS, [1 / mark for mark in MARKS], k=SKEWED_REQUESTS), *MARKS]
    chance.shuffle(marks)
    return marks


def warm_beside_cold(callers, relay, cold, cold_callers, delay, title):
    alone, beside, loading = [], [], []
    relay.delay = delay
    for _ in range(ROUNDS):
        callers.ask(MARKS[0])
        alone.append(callers.latencies(MARKS[0], ROUND_SECONDS / 2)[0])
        warm, others = callers.latencies(MARKS[0], ROUND_SECONDS, cold, cold_callers)
        beside.append(warm)
        loading.append(others)
    relay.delay = 0

    def ratio(figure, ours):
        return Ratio(list(map(figure, ours)), list(map(figure, alone)))

    def p99(values):
        return quantiles(values, n=100, method="inclusive")[-1]

    of_cold = Ratio(list(map(median, beside)), list(map(median, loading)))
    return [
        at_most(f"{title}: warm p50, to cold", of_cold.median, MOST_OF_COLD, of_cold),
        Claim(f"{title}: warm p50, to alone", ratio(median, beside)),
        Claim(f"{title}: warm p99, to alone", ratio(p99, beside)),
    ]


def most_alive(load_log):
    """It also fails if the log is empty, or the cache was never full."""
    measure = "most `load_model` objects alive"
    if load_log is None:
        return Claim(measure, "", f"{IN_MEMORY}")
    changes = map(int, load_log.read_text().split())
    return exactly(measure, max(itertools.accumulate(changes, initial=0)), IN_MEMORY)


def measure(server, relay, load_log):
    callers, cold = Callers(server.port), itertools.cycle(MARKS[1:])
    with FolderWatch(server.downloads()) as disk:
        shared = share_cold_loads(server, callers, relay)
        callers.ask_all(skewed(), CALLERS)
        near = warm_beside_cold(callers, relay, cold, 1, 0, "1 cold caller")
        far = warm_beside_cold(callers, relay, cold, 4, FAR_SECONDS, "4 cold callers, slow storage")
    failures = {text: n for text, n in callers.outcomes.items() if text.startswith("failed")}
    if failures:
        print(failures, file=sys.stderr)
    in_memory, on_disk = server.metrics("cortex_models_in_memory", "cortex_models_on_disk")
    return [
        Claim("answers checked", callers.outcomes.total()),
        exactly("failed", sum(failures.values()), 0),
        exactly("from another model", callers.outcomes["wrong"], 0),
        exactly("models that answered", len(callers.answered), len(MARKS)),
        Claim("loads", server.loads()),
        most_alive(load_log),
        exactly("most copies on disk, partial ones included", disk.most, ON_DISK),
        at_most("`cortex_models_in_memory` at the end", int(in_memory), IN_MEMORY),
        at_most("`cortex_models_on_disk` at the end", int(on_disk), ON_DISK),
        *shared,
        *near,
        *far,
    ]


def run(folder, bucket, engines):
    bucket.put_all({f"many/{name(x)}/1/model.onnx": marked.model(x, WEIGHTS) for x in MARKS})
    models = {"dir": bucket.url("many/"), "cache_size": IN_MEMORY, "disk_cache_size": ON_DISK}
    columns = {}
    for engine, kind in itertools.product(engines, ("ONNX", "Python")):
        predictor, load_log = {"models": models}, None
        if kind == "Python":
            # A call keeps its thread while it waits in `get_model`.
            load_log = folder / f"{engine}.load_log"
            predictor |= {"type": "python", "path": PREDICTOR, "threads_per_process": CALLERS}
            predictor |= {"config": {"load_log": str(load_log)}}
        with (
            Relay(bucket.port) as relay,
            serving_models(folder, predictor, relay.port, engine) as server,
        ):
            columns[f"{engine}, {kind}"] = measure(server, relay, load_log)
    return columns
