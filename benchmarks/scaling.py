"""Whether time and memory grow in line with a JSON tensor, from 3 MB to 30 MB."""

from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks import cores, memory, workloads
from benchmarks.caller import Caller
from benchmarks.request_formats import NAMED
from benchmarks.servers import ENGINES, serving
from benchmarks.verdicts import Ratio, Verdict

MOST = 1.25
ROUNDS, TURNS = 3, 7


class _Request:
    def __init__(self, session, shape):
        x = np.random.default_rng(0).random(shape, np.float32)
        self._body, (self._answer,) = NAMED.encode(x), session.run(None, {"x": x})
        self.mb = len(self._body) / 1e6

    def send(self, caller):
        reply, seconds = caller.post(self._body)
        workloads.check(NAMED.decode(reply), self._answer)
        return seconds


def judge(engine, folder):
    model = workloads.pool(folder / "any-size.onnx", "height", "width")
    session = workloads.session(model)
    pixel, small, large = (
        _Request(session, shape) for shape in [(1, 3, 1, 1), (1, 3, 224, 224), (10, 3, 224, 224)]
    )
    times, peaks = {large: [], small: []}, {large: [], small: []}
    for _ in range(ROUNDS):
        for request, (milliseconds, mib) in _round(engine, model, pixel, [large, small]).items():
            times[request].append(milliseconds / request.mb)
            peaks[request].append(mib / request.mb)
    workload, against = f"{large.mb:.0f} MB of JSON", f"{small.mb:.0f} MB"
    for measure, figures in ("ms per MB", times), ("added peak MiB per MB", peaks):
        ratio = Ratio(figures[large], figures[small])
        yield Verdict(engine, workload, measure, against, ratio, "at most", MOST)


def _round(engine, model, pixel, requests):
    """Each size has a fresh server, whose peak is counted from after a one-pixel request."""
    with ExitStack() as stack:
        pids, callers, before = {}, {}, {}
        for request in requests:
            server = stack.enter_context(serving(model, *ENGINES[engine], core=cores.SERVER))
            pids[request], callers[request] = server.pid, stack.enter_context(Caller(server.port))
            pixel.send(callers[request])
            memory.forget_peak(server.pid)
            before[request] = memory.peak_mib(server.pid)
        turns = [{each: each.send(callers[each]) for each in requests} for _ in range(TURNS)]
        return {
            each: (
                median(turn[each] for turn in turns) * 1000,
                memory.peak_mib(pids[each]) - before[each],
            )
            for each in requests
        }
