"""The models and requests that are measured."""

import shutil
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.request_formats import FLOWER, RequestFormat

HERE = Path(__file__).parent
# A row's result may differ in its last bits when it is computed in a batch.
RTOL, ATOL = 1e-5, 1e-6


@dataclass(frozen=True)
class Workload:
    name: str
    model: Path  # a file, or a project's folder
    inputs: list[np.ndarray | dict]  # one for each connection; the timed load sends the first
    answers: list[np.ndarray | dict]  # from the model's own results
    request_format: RequestFormat | None = None  # where a predictor decides it, and not the server

    @property
    def connections(self):
        return len(self.inputs)


def tiny(folder):
    """One row of four floats, to a softmax of three."""
    random = np.random.default_rng(0)
    weights = numpy_helper.from_array(random.normal(size=(4, 3)).astype(np.float32), "w")
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["z"]),
        helper.make_node("Softmax", ["z"], ["y"]),
    ]
    model = save(folder / "tiny.onnx", nodes, [weights], [4], [3])
    return _workload(model, [np.array([[5.1, 3.5, 1.4, 0.2]]), *random.random((15, 1, 4)).round(2)])


def iris(folder):
    """The iris example as it is: a predictor, a dataclass payload and a tracker."""
    project = shutil.copytree(HERE.parent / "examples/iris", folder / "iris", dirs_exist_ok=True)
    rows = np.random.default_rng(0).uniform([4, 2, 1, 0], [8, 4.5, 7, 2.5], (16, 1, 4)).round(1)
    labels, odds = session(project / "model.onnx").run(
        None, {"measurements": np.float32(rows[:, 0])}
    )
    answers = [
        {"species": species, "probability": round(each[species], 3)}
        for species, each in zip(labels, odds, strict=True)
    ]
    return Workload("iris", project, list(rows), answers, FLOWER)


def iris_batch(folder):
    """The iris example, with its steps written as `predict_batch`."""
    workload = iris(folder)
    project = shutil.copytree(workload.model, folder / "iris-batch", dirs_exist_ok=True)
    shutil.copy(HERE / "iris_batch.py", project / "predictor.py")
    return replace(workload, name="iris-batch", model=project)


def tensor(folder):
    """An image as 3 MB of JSON, to a global average pool."""
    model = pool(folder / "tensor.onnx", 224, 224)
    return _workload(model, list(np.random.default_rng(0).random((2, 1, 3, 224, 224), np.float32)))


def batchable(folder):
    """One row of 256 floats, to 36 MB of weights, which a batch reads only once."""
    random = np.random.default_rng(0)
    nodes, weights, source = [], [], "x"
    for at, shape in enumerate(pairwise([256, 2048, 2048, 2048, 10])):
        if at:
            nodes.append(helper.make_node("Relu", [f"z{at - 1}"], [source := f"a{at}"]))
        values = random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        weights.append(numpy_helper.from_array(values, f"w{at}"))
        nodes.append(helper.make_node("MatMul", [source, f"w{at}"], [f"z{at}"]))
    nodes[-1].output[0] = "y"
    model = save(folder / "batchable.onnx", nodes, weights, [256], [10])
    return _workload(model, list(random.random((32, 1, 256), np.float32)))


WORKLOADS = {
    "tiny": tiny,
    "iris": iris,
    "iris-batch": iris_batch,
    "tensor": tensor,
    "batchable": batchable,
}


def pool(path, height, width):
    nodes = [helper.make_node("GlobalAveragePool", ["x"], ["y"])]
    return save(path, nodes, [], [3, height, width], [3, 1, 1])


def save(path, nodes, weights, row_in, row_out):
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", *row_in])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", *row_out])],
        weights,
    )
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def check(got, answer):
    if isinstance(answer, dict):
        np.testing.assert_equal(list(got), list(answer))
        got, answer = list(got.values()), list(answer.values())
    if isinstance(answer, list):
        np.testing.assert_equal(len(got), len(answer))
        for one, other in zip(got, answer, strict=True):
            check(one, other)
    elif isinstance(answer, str):
        np.testing.assert_equal(got, answer)
    else:
        np.testing.assert_allclose(np.ravel(got), np.ravel(answer), RTOL, ATOL)


def _workload(model, inputs):
    run = session(model).run
    answers = [run(None, {"x": x.astype(np.float32)})[0] for x in inputs]
    return Workload(model.stem, model, inputs, answers)
