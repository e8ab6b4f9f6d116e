"""Times a call to another API against the same work done directly, inside one request."""

import json
from statistics import median

from benchmarks import cores, tables, workloads
from benchmarks.caller import Caller
from benchmarks.servers import serving
from benchmarks.verdicts import Ratio

MOST_MICROSECONDS = 100
SPEC = """
apis:
  - {name: model, predictor: {models: {path: tiny.onnx}}}
  - {name: code, predictor: {path: predictor.py, class_name: Echo}}
  - {name: timer, calls: [model, code], predictor: {path: predictor.py, class_name: Timer}}
"""
PREDICTOR = """
from time import perf_counter

import numpy as np
import onnxruntime

CALLS, ROW = 5000, {"x": [[5.1, 3.5, 1.4, 0.2]]}

class Echo:
    def predict(self, payload):
        return payload

class Timer:
    def __init__(self, apis):
        self.apis, self.session = apis, onnxruntime.InferenceSession("tiny.onnx")

    def run(self, payload):
        return {"y": self.session.run(None, {"x": np.float32(payload["x"])})[0].tolist()}

    def predict(self, payload):
        direct = self.run if payload == "model" else Echo().predict
        expected, microseconds = direct(ROW), []
        for function in (self.apis[payload].predict, direct):
            began = perf_counter()
            for _ in range(CALLS):
                assert function(ROW) == expected
            microseconds.append((perf_counter() - began) / CALLS * 1e6)
        return microseconds
"""


def measure(folder, rounds):
    workloads.tiny(folder)
    (folder / "cortex.yaml").write_text(SPEC)
    (folder / "predictor.py").write_text(PREDICTOR)
    rows, is_met = [], True
    for place, core in (("one core", cores.SERVER), ("two cores", None)):
        with serving(folder, "--api=timer", core=core) as server, Caller(server.port) as caller:
            for name in ("model", "code"):
                times = [json.loads(caller.post(b'"%s"' % name.encode())[0]) for _ in range(rounds)]
                step, direct = zip(*times, strict=True)
                added = median(a - b for a, b in times)
                is_met &= core is None or added < MOST_MICROSECONDS
                figures = map(tables.number, (median(step), median(direct), added))
                rows.append([name, place, *figures, Ratio(step, direct)])
    heads = ["Called API", "On", "The call, µs", "Direct, µs", "Added, µs", "Ratio (range)"]
    tables.print_table(f"On one core, a call adds under {MOST_MICROSECONDS} µs", heads, rows)
    return is_met
