"""A model whose every weight, and so every element of its answer, is its mark."""

import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper

ELEMENTS = 16


def model(mark, weights):
    """The bytes of an ONNX file that looks up the weights at the places that it is given."""
    graph = helper.make_graph(
        [helper.make_node("Gather", ["w", "x"], ["y"])],
        "marked",
        [helper.make_tensor_value_info("x", TensorProto.INT64, ["N", ELEMENTS])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", ELEMENTS])],
        [numpy_helper.from_array(np.full(weights, mark, np.float32), "w")],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()


def request(weights):
    """For weights from the first to the last."""
    return json.dumps({"x": [np.linspace(0, weights - 1, ELEMENTS, dtype=int).tolist()]}).encode()


def is_from(reply, mark):
    return json.loads(reply)["y"] == [[mark] * ELEMENTS]
