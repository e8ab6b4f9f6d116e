"""What batching costs a single caller, who has nobody to be batched with."""

import json
from contextlib import ExitStack, contextmanager
from functools import cache
from statistics import mean, median

from benchmarks import cores, slices, workloads
from benchmarks.caller import Caller
from benchmarks.dialects import NAMED
from benchmarks.servers import ENGINES, serving
from benchmarks.verdicts import Ratio, Verdict

MOST = 1.05
ROUNDS, TURNS, TURN_SECONDS = 3, 40, 0.015
# Of two identical servers, the one launched first can be several percent slower. So a round has a
# fresh pair in each order.
LAUNCH_ORDERS = [("auto", "off"), ("off", "auto")]


def judge(engine, folder):
    for workload in (workloads.tiny(folder), workloads.batchable(folder)):
        auto, off = [], []
        for _ in range(ROUNDS):
            pairs = [_pair(engine, workload, order) for order in LAUNCH_ORDERS]
            auto.append(mean(median(pair.ours) for pair in pairs))
            off.append(mean(median(pair.theirs) for pair in pairs))
        measure, ratio = "one caller's p50, ms", Ratio(auto, off)
        yield Verdict(engine, workload.name, measure, "`batching: off`", ratio, "at most", MOST)


def _pair(engine, workload, order):
    with ExitStack() as stack:
        calls = {mode: stack.enter_context(_call(engine, workload, mode)) for mode in order}
        return slices.alternate(calls["auto"], calls["off"], TURNS, TURN_SECONDS)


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
