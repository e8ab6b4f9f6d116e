"""Times one API alone, and beside another that is offered twice its capacity.

The server has two cores, which the callers share with it.
"""

import asyncio
import json
import multiprocessing
import time
from statistics import median

import numpy as np

from benchmarks import tables, workloads
from benchmarks.caller import Caller
from benchmarks.servers import ENGINES, serving
from benchmarks.traffic import Traffic
from benchmarks.verdicts import Ratio

MOST, SECONDS, PAUSE = 2, 4, 0.002
SPEC = """
apis:
  - {name: tiny, predictor: {models: {path: tiny.onnx}}}
  - {name: batchable, predictor: {models: {path: batchable.onnx}}}
  - name: busy
    predictor: {path: predictor.py, models: {path: batchable.onnx}}
    limits: {max_queue: 32}
"""
PREDICTOR = """
import numpy as np

class ONNXPredictor:
    def __init__(self, onnx_client):
        self.client = onnx_client

    def predict(self, payload):
        self.client.predict(np.ones((64, 256), np.float32))
        return {"echo": payload["value"]}
"""


def p99(port, workload):
    """Return the 99th percentile in ms, for one caller who pauses between requests."""
    body, times = json.dumps(workload.inputs[0].tolist()).encode(), []
    with Caller(port, f"/{workload.name}/predict") as caller:
        first, until = caller.post(body)[0], time.monotonic() + SECONDS
        workloads.check(json.loads(first)["y"], workload.answers[0])
        while time.monotonic() < until:
            reply, seconds = caller.post(body)
            assert reply == first
            times.append(seconds)
            time.sleep(PAUSE)
    return np.percentile(times, 99) * 1000


def capacity(port):
    with Caller(port, "/busy/predict") as caller:
        return 1 / median(caller.post(b'{"value": 1}')[1] for _ in range(50))


def overload(port, rate):
    """Offer the busy API that rate for a second longer than a timing lasts."""

    async def offer():
        traffic, began = Traffic(port, "/busy/predict"), time.monotonic()
        for sent in range(int(rate * (SECONDS + 1))):
            await asyncio.sleep(began + sent / rate - time.monotonic())
            traffic.send()
        await traffic.finish()
        assert traffic.outcomes.keys() == {"200", "503"}, traffic.outcomes

    asyncio.run(offer())


def beside_overload(port, workload):
    callers = multiprocessing.Process(target=overload, args=(port, 2 * capacity(port)))
    callers.start()
    time.sleep(0.7)  # for the queue to fill
    figure = p99(port, workload)
    callers.join()
    assert callers.exitcode == 0
    return figure


def measure(folder, rounds):
    timed, rows = [workloads.tiny(folder), workloads.batchable(folder)], []
    (folder / "cortex.yaml").write_text(SPEC)
    (folder / "predictor.py").write_text(PREDICTOR)
    for engine, flags in ENGINES.items():
        with serving(folder, *flags) as server:
            for each in timed:
                pairs = [
                    (p99(server.port, each), beside_overload(server.port, each))
                    for _ in range(rounds)
                ]
                alone, beside = zip(*pairs, strict=True)
                figures = (tables.number(median(x)) for x in (alone, beside))
                rows.append([engine, each.name, *figures, Ratio(beside, alone)])
    heads = ["Engine", "Timed API", "p99 alone, ms", "Beside the overload", "Ratio (range)"]
    tables.print_table(f"Another API's overload at most multiplies p99 by {MOST}", heads, rows)
    return all(row[-1].median <= MOST for row in rows)
