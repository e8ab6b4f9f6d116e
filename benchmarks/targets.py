"""What each engine must reach against the peers."""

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
PYTHON_FRAMEWORKS = ["mlserver", "bentoml", "litserve"]
FRAMEWORKS = [*PYTHON_FRAMEWORKS, "mosec"]
PEERS = [*RECIPE, "fastapi", *FRAMEWORKS]

_LIGHT = [("memory_mib", RECIPE, "at most", 1.3), ("launch_seconds", RECIPE, "at most", 1.3)]
_ALWAYS = [("memory_mib", FRAMEWORKS, "below", 1), ("launch_seconds", FRAMEWORKS, "below", 1)]
TARGETS = {
    ("waitress", "tiny"): [
        ("rate", RECIPE, "at least", 1.4),
        ("rate", PYTHON_FRAMEWORKS, "above", 1),
        *_LIGHT,
    ],
    ("waitress", "tensor"): [
        ("rate", RECIPE, "at least", 10),
        ("rate", PEERS, "above", 1),
        *_LIGHT,
    ],
    ("waitress", "batchable"): [
        ("rate", RECIPE, "at least", 4),
        ("rate", PYTHON_FRAMEWORKS, "above", 1),
    ],
    ("granian", "tiny"): [("rate", PEERS, "at least", 2)],
    ("granian", "tensor"): [("rate", PEERS, "at least", 1.25)],
    ("granian", "batchable"): [("rate", PEERS, "above", 1)],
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
    if engine == "granian" and comparison.bare_rates:
        ratio = Ratio(comparison.figures(engine, "rate"), comparison.bare_rates)
        against = f"the model alone, in batches of {BARE_BATCH}"
        yield Verdict(
            engine, workload, MEASURES["rate"], against, ratio, "at least", LEAST_OF_BARE_MODEL
        )
