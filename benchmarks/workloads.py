"""The models and requests that are measured."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Workload:
    name: str
    model: Path
    body: Path
    answer: np.ndarray
    connections: int
    least_speedup: float


def tiny(folder):
    """One row of four floats, to a softmax of three."""
    random = np.random.default_rng(0)
    weights = numpy_helper.from_array(random.normal(size=(4, 3)).astype(np.float32), "w")
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["z"]),
        helper.make_node("Softmax", ["z"], ["y"]),
    ]
    x = np.array([[5.1, 3.5, 1.4, 0.2]])
    return _workload(folder, "tiny", nodes, [weights], x, connections=16, least_speedup=1.1)


def tensor(folder):
    """An image as 3 MB of JSON, to a global average pool."""
    x = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    nodes = [helper.make_node("GlobalAveragePool", ["x"], ["y"])]
    return _workload(folder, "tensor", nodes, [], x, connections=2, least_speedup=8.0)


def _workload(folder, name, nodes, weights, x, **load):
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", *x.shape[1:]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        weights,
    )
    model, body = folder / f"{name}.onnx", folder / f"{name}.json"
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), model
    )
    body.write_text(json.dumps({"x": x.tolist()}))
    (answer,) = onnxruntime.InferenceSession(model).run(None, {"x": x.astype(np.float32)})
    return Workload(name, model, body, answer, **load)
