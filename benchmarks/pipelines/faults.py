"""Keeps a pipeline busy while its inner model changes and its workers are killed.

Each version adds its own number. The pipeline calls it twice and subtracts, so its answer is right
only if both calls got their own result from one version. Every third version is a bad one, which
only the pipeline's example shows.
"""

import asyncio
import json
import os
import signal
import urllib.request
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import processes, tables
from benchmarks.servers import ENGINES, serving
from benchmarks.traffic import Traffic

CALLERS, KILLS, KILL_SECONDS, SWAP_SECONDS = 32, 5, 6, 0.4
SPEC = """
apis:
  - {name: add, predictor: {models: {path: add, poll_interval: 50ms}}}
  - {name: copy, predictor: {models: {path: copy}}}
  - {name: outer, calls: [add, copy], predictor: {path: predictor.py, threads_per_process: 16}}
"""
PREDICTOR = """
class PythonPredictor:
    def __init__(self, apis):
        self.add, self.copy = apis["add"], apis["copy"]

    def predict(self, payload):
        copied = self.copy.predict([payload["value"]])["y"]
        total, again = self.add.submit(copied), self.copy.submit([0])
        added = self.add.predict(again.result()["y"])["y"][0]
        return {"echo": total.result()["y"][0] - added}
"""


def publish(folder, factor, addend):
    """Write a version that computes x * factor + addend."""
    nodes = [helper.make_node("Mul", ["x", "a"], ["z"]), helper.make_node("Add", ["z", "b"], ["y"])]
    x, y = ([helper.make_tensor_value_info(name, TensorProto.INT64, ["N"])] for name in "xy")
    constants = {"a": factor, "b": addend}
    weights = [numpy_helper.from_array(np.int64([n]), name) for name, n in constants.items()]
    graph, opsets = helper.make_graph(nodes, "m", x, y, weights), [helper.make_opsetid("", 17)]
    (staged := folder.with_name(".staged")).mkdir(parents=True)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), staged / "model.onnx")
    staged.rename(folder)


def serving_version(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/add/models", timeout=10) as reply:
            versions = json.load(reply)["models"][0]["versions"]
    except OSError:  # its worker was killed
        return None
    return next((int(x["version"]) for x in versions if x["state"] == "serving"), None)


async def swap(folder, port, served):
    for version in count(2):
        publish(folder / f"add/{version}", 1 if version % 3 else 0, version)
        await asyncio.sleep(SWAP_SECONDS)
        served.add(await asyncio.to_thread(serving_version, port))


async def run(folder, server):
    traffic, served, excused = Traffic(server.port, "/outer/predict"), set(), 0
    traffic.on_answer = traffic.send
    for _ in range(CALLERS):
        traffic.send()
    swaps = asyncio.create_task(swap(folder, server.port, served))
    await asyncio.sleep(KILL_SECONDS)
    for _ in range(KILLS):
        os.kill(worker := processes.children(server.pid)[0], signal.SIGSTOP)
        ports, before = processes.callers(worker), len(traffic.lost)
        os.kill(worker, signal.SIGKILL)
        await asyncio.sleep(KILL_SECONDS)
        excused += len(ports.intersection(traffic.lost[before:]))
    swaps.cancel()
    await traffic.finish()
    outcomes = traffic.outcomes
    others = outcomes.total() - outcomes["200"] - outcomes["wrong"] - excused
    bad = sum(version % 3 == 0 for version in served - {None})
    return [f"{outcomes['200']:,}", len(served - {None}), excused, outcomes["wrong"], bad, others]


def measure(parent, rounds):
    rows = []
    for engine, flags in ENGINES.items():
        publish((folder := parent / engine) / "add/1", 1, 1)
        publish(folder / "copy/1", 1, 0)
        (folder / "cortex.yaml").write_text(SPEC)
        (folder / "predictor.py").write_text(PREDICTOR)
        (folder / "examples.jsonl").write_text('{"request": {"value": 7}, "response": {"echo": 7}}')
        with serving(folder, "--workers=2", *flags) as server:
            rows.append([engine, *asyncio.run(run(folder, server))])
    heads = ["Engine", "Right answers", "Versions that served", f"Lost with {KILLS} killed workers"]
    heads += ["Wrong or crossed", "Bad versions that served", "Other failures"]
    tables.print_table("Faults", heads, rows)
    return not any(any(row[-3:]) for row in rows)
