"""What each engine must reach against the peers, and against an earlier commit."""

from benchmarks.comparison import DIRECT_BATCH
from benchmarks.servers import ENGINES
from benchmarks.verdicts import Ratio, Verdict

MEASURES = {
    "rate": "requests per second",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "cpu_ms": "CPU per request, ms",
    "memory_mib": "memory, MiB",
    "launch_seconds": "first answer, s",
}
RECIPE = ["recipe"]
FRAMEWORKS = ["mlserver", "bentoml", "litserve", "mosec"]
PEERS = [*RECIPE, "fastapi", *FRAMEWORKS]

_LIGHT = [("memory_mib", RECIPE, "at most", 1.3), ("launch_seconds", RECIPE, "at most", 1.3)]
_ALWAYS = [("memory_mib", FRAMEWORKS, "below", 1), ("launch_seconds", FRAMEWORKS, "below", 1)]
# Against the commit that --before names, with 5% allowed for noise.
_NO_WORSE = {
    "rate": ("at least", 0.95),
    "memory_mib": ("at most", 1.05),
    "launch_seconds": ("at most", 1.05),
}
_AHEAD = ("rate", ["fastapi", "mosec"], "above", 1)
TARGETS = {
    ("waitress", "tiny"): [("rate", RECIPE, "at least", 1.6), *_LIGHT],
    ("waitress", "iris"): [],
    ("waitress", "iris-batch"): [],
    ("waitress", "tensor"): [_AHEAD, *_LIGHT],
    ("waitress", "batchable"): [("rate", RECIPE, "at least", 6)],
    ("fast", "tiny"): [("rate", ["mosec"], "at least", 1.5)],
    ("fast", "iris"): [],
    ("fast", "iris-batch"): [("rate", ["mosec"], "at least", 1.2)],
    ("fast", "tensor"): [_AHEAD],
    ("fast", "batchable"): [("rate", ["mosec"], "above", 1)],
}
LEAST_OF_DIRECT_RATE = 0.85


def judge(comparison):
    for engine in ENGINES:
        if engine in comparison.trials:
            yield from _judge_engine(comparison, engine)


def _judge_engine(comparison, engine):
    """A target that names several peers is judged by the one that it is hardest to meet against."""

    def ratios(measure, peers):
        ours = comparison.figures(engine, measure)
        present = [peer for peer in peers if peer in comparison.trials]
        return {peer: Ratio(ours, comparison.figures(peer, measure)) for peer in present}

    workload = comparison.workload
    beaten = [peer for peer, ratio in ratios("rate", PEERS).items() if ratio.median > 1]
    rows = [*TARGETS[engine, workload], ("p99_ms", beaten, "at most", 1), *_ALWAYS]
    rows += [(x, [f"before-{engine}"], *bound) for x, bound in _NO_WORSE.items()]
    for measure, peers, bound, target in rows:
        if found := ratios(measure, peers):
            hardest = min if measure == "rate" else max
            peer, ratio = hardest(found.items(), key=lambda item: item[1].median)
            against = comparison.title(peer)
            if len(found) > 1:
                against += f" (best of {len(found)})"
            yield Verdict(engine, workload, MEASURES[measure], against, ratio, bound, target)
    if engine == "fast" and comparison.direct_rates:
        ratio = Ratio(comparison.figures(engine, "rate"), comparison.direct_rates)
        against = f"the model alone, in batches of {DIRECT_BATCH}"
        yield Verdict(
            engine, workload, MEASURES["rate"], against, ratio, "at least", LEAST_OF_DIRECT_RATE
        )
