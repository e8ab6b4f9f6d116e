"""A single caller's latency, against that with no batching, and that of an earlier commit."""

from contextlib import ExitStack, contextmanager
from functools import cache, partial
from statistics import mean, median

from benchmarks import cores, slices, workloads
from benchmarks.caller import Caller
from benchmarks.contestants import BEFORE
from benchmarks.request_formats import NAMED
from benchmarks.servers import CORTEX, ENGINES, serving
from benchmarks.verdicts import Ratio, Verdict

MOST = 1.05
MEASURE = "one caller's p50, ms"
ROUNDS, TURNS, TURN_SECONDS = 3, 40, 0.015


def judge(engine, folder):
    for workload in (workloads.tiny(folder), workloads.batchable(folder)):
        ours = partial(_call, workload, ENGINES[engine])
        ratio = _compare(ours, partial(_call, workload, [*ENGINES[engine], "--batching", "off"]))
        against = "`batching: off`"
        yield Verdict(engine, workload.name, MEASURE, against, ratio, "at most", MOST)


def judge_against(earlier, engine, folder):
    for workload in (workloads.tiny(folder), workloads.iris(folder), workloads.batchable(folder)):
        ours = partial(_call, workload, ENGINES[engine])
        ratio = _compare(ours, partial(_call, workload, ENGINES[engine], earlier))
        against = BEFORE[engine]
        yield Verdict(engine, workload.name, MEASURE, against, ratio, "at most", MOST)


def _compare(ours, theirs):
    """Return the ratio of two servers' latencies.

    Of two identical servers, the one launched first can be several percent slower. So a round has a
    fresh pair in each order.
    """
    ratio = Ratio([], [])
    for _ in range(ROUNDS):
        pairs = []
        for order in (ours, theirs), (theirs, ours):
            with ExitStack() as stack:
                calls = {launch: stack.enter_context(launch()) for launch in order}
                pairs.append(slices.alternate(calls[ours], calls[theirs], TURNS, TURN_SECONDS))
        ratio.ours.append(mean(median(pair.ours) for pair in pairs))
        ratio.theirs.append(mean(median(pair.theirs) for pair in pairs))
    return ratio


@contextmanager
def _call(workload, flags, cortex=CORTEX):
    request_format = workload.request_format or NAMED
    body = request_format.encode(workload.inputs[0])

    @cache
    def check(reply):
        workloads.check(request_format.decode(reply), workload.answers[0])

    def call():
        reply, seconds = caller.post(body)
        check(reply)
        return seconds

    with (
        serving(workload.model, *flags, core=cores.SERVER, cortex=cortex) as server,
        Caller(server.port) as caller,
    ):
        yield call
