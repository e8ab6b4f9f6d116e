"""What each engine must reach against the peers, and against an earlier commit."""

from benchmarks.comparison import BARE_BATCH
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
_AHEAD = ("rate", ["fastapi", "mosec"], "above", 1)
TARGETS = {
    ("waitress", "tiny"): [("rate", RECIPE, "at least", 1.6), *_LIGHT],
    ("waitress", "iris"): [("rate", ["before-waitress"], "at least", 1.3)],
    ("waitress", "iris-batch"): [],
    ("waitress", "tensor"): [_AHEAD, *_LIGHT],
    ("waitress", "batchable"): [("rate", RECIPE, "at least", 6)],
    ("fast", "tiny"): [("rate", ["mosec"], "at least", 1.5)],
    ("fast", "iris"): [("rate", ["before-fast"], "at least", 1.3)],
    ("fast", "iris-batch"): [("rate", ["mosec"], "at least", 1.2)],
    ("fast", "tensor"): [_AHEAD],
    ("fast", "batchable"): [("rate", ["mosec"], "above", 1)],
}
LEAST_OF_BARE_MODEL = 0.85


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
    for measure, peers, bound, target in rows:
        if found := ratios(measure, peers):
            hardest = min if measure == "rate" else max
            peer, ratio = hardest(found.items(), key=lambda item: item[1].median)
            against = comparison.title(peer)
            if len(found) > 1:
                against += f" (best of {len(found)})"
            yield Verdict(engine, workload, MEASURES[measure], against, ratio, bound, target)
    if engine == "fast" and comparison.bare_rates:
        ratio = Ratio(comparison.figures(engine, "rate"), comparison.bare_rates)
        against = f"the model alone, in batches of {BARE_BATCH}"
        yield Verdict(
            engine, workload, MEASURES["rate"], against, ratio, "at least", LEAST_OF_BARE_MODEL
        )
