"""Compares a pipeline of two small models with the same one on BentoML."""

from dataclasses import replace
from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from benchmarks import comparison, contestants, environments, machine, tables, workloads
from benchmarks.request_formats import ARRAY_ANSWER
from benchmarks.servers import ENGINES
from benchmarks.targets import MEASURES
from benchmarks.verdicts import Ratio, Verdict

NAME, CALLERS, SECONDS, TARGET = "pipeline", 16, 3, 3
SPEC = """
apis:
  - {name: first, predictor: {models: {path: first.onnx}}}
  - {name: second, predictor: {models: {path: second.onnx}}}
  - name: both
    calls: [first, second]
    predictor: {path: predictor.py}
"""
PREDICTOR = """
class PythonPredictor:
    def __init__(self, apis):
        self.first, self.second = apis["first"], apis["second"]

    def predict(self, payload):
        return self.second.predict(self.first.predict(payload)["y"])
"""


def workload(folder):
    """Write the project: four floats go to eight, and those to a softmax of three."""
    random = np.random.default_rng(0)
    inputs = answers = list(random.random((CALLERS, 1, 4)).round(2))
    for name, shape, last in (("first", (4, 8), "Tanh"), ("second", (8, 3), "Softmax")):
        weights = numpy_helper.from_array(random.normal(size=shape).astype(np.float32), "w")
        nodes = [
            helper.make_node("MatMul", ["x", "w"], ["z"]),
            helper.make_node(last, ["z"], ["y"]),
        ]
        model = workloads.save(folder / f"{name}.onnx", nodes, [weights], shape[:1], shape[1:])
        answers = [workloads.session(model).run(None, {"x": np.float32(x)})[0] for x in answers]
    (folder / "cortex.yaml").write_text(SPEC)
    (folder / "predictor.py").write_text(PREDICTOR)
    return workloads.Workload(NAME, folder, inputs, answers)


def _bentoml(title, service):
    launcher = partial(contestants.bentoml, service=f"pipeline_on_bentoml:{service}")
    return contestants.Contestant(title, launcher, ARRAY_ANSWER, workloads=(NAME,))


def _ours(engine):
    ours = contestants.CONTESTANTS[engine]
    request_format = replace(ours.request_format, path="/both/predict")
    return replace(ours, request_format=request_format, workloads=(NAME,))


def measure(folder, rounds):
    environments.install("bentoml")
    machine.prepare()
    servers = {engine: _ours(engine) for engine in ENGINES}
    servers["composed"] = _bentoml("BentoML, a service for each model", "Composed")
    servers["single"] = _bentoml("BentoML, both models in one method", "Single")
    result = comparison.run(workload(folder), servers, rounds, SECONDS, peers_may_batch=True)
    tables.print_comparison(result)

    def verdict(engine, peer):
        ratio = Ratio(result.figures(engine, "rate"), result.figures(peer, "rate"))
        against = result.title(peer)
        return Verdict(engine, NAME, MEASURES["rate"], against, ratio, "at least", TARGET)

    verdicts = [verdict(engine, peer) for peer in ("composed", "single") for engine in ENGINES]
    tables.print_verdicts(verdicts)
    return all(each.is_met for each in verdicts)
