"""What batching costs a single caller, who has nobody to be batched with."""

import json
from contextlib import ExitStack, contextmanager
from functools import cache
from statistics import median

from benchmarks import cores, slices, workloads
from benchmarks.caller import Caller
from benchmarks.dialects import NAMED
from benchmarks.servers import ENGINES, serving
from benchmarks.verdicts import Ratio, Verdict

MOST = 1.05
# Two processes of the same server differ by a few percent, so several pairs are measured.
PAIRS, TURNS, TURN_SECONDS = 5, 50, 0.01


def judge(engine, folder):
    for workload in (workloads.tiny(folder), workloads.batchable(folder)):
        auto, off = [], []
        for _ in range(PAIRS):
            with ExitStack() as stack:
                calls = [stack.enter_context(_call(engine, workload, x)) for x in ("auto", "off")]
                pair = slices.alternate(*calls, TURNS, TURN_SECONDS)
            auto.append(median(pair.ours))
            off.append(median(pair.theirs))
        measure, ratio = "one caller's p50, ms", Ratio(auto, off)
        yield Verdict(engine, workload.name, measure, "`batching: off`", ratio, "at most", MOST)


@contextmanager
def _call(engine, workload, batching):
    project = workload.model.with_name(f"{workload.name}-{batching}")
    project.mkdir(exist_ok=True)
    spec = f"predictor: {{model: {json.dumps(str(workload.model))}}}\nbatching: {batching}\n"
    (project / "cortex.yaml").write_text(spec)
    body = NAMED.encode(workload.inputs[0])

    @cache
    def check(reply):
        workloads.check(NAMED.decode(reply), workload.answers[0])

    def call():
        reply, seconds = caller.post(body)
        check(reply)
        return seconds

    with (
        serving(project, *ENGINES[engine], core=cores.SERVER) as server,
        Caller(server.port) as caller,
    ):
        yield call
