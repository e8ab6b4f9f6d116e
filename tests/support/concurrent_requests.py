"""Many callers at once, and models that gain from being batched."""

import json
from contextlib import ExitStack

import numpy as np
from onnx import helper

from tests.support import models
from tests.support.process import eventually
from tests.support.server import reply_on


def ask_together(server, payloads):
    """Each one's status, and its answer or error text. All are sent before any reply is read."""
    with ExitStack() as stack:
        replies = map(reply_on, [stack.enter_context(server.send(each)) for each in payloads])
        return [(x.status, json.loads(x.text) if x.status == 200 else x.text) for x in replies]


def count_batched(server):
    """Requests that have shared a run with another, counting one fewer for each run."""
    metrics = server.metrics()
    return metrics["cortex_batch_size_sum"] - metrics["cortex_batch_size_count"]


def repeat_until(is_so, step):
    eventually(lambda: (step(), is_so())[1])


def slow(nodes, outputs, inputs=None, **constants):
    """The nodes read `z`, which is `x` after a product with large weights that changes nothing."""
    work = [
        helper.make_node("ConstantOfShape", ["size"], ["zeros"]),
        helper.make_node("ReduceMax", ["x", "across"], ["most"]),
        helper.make_node("Mul", ["most", "line"], ["wide"]),
        helper.make_node("MatMul", ["wide", "zeros"], ["product"]),
        helper.make_node("ReduceMax", ["product", "across"], ["nothing"]),
        helper.make_node("Add", ["x", "nothing"], ["z"]),
    ]
    inputs = inputs or [models.tensor("x", shape=["N", "W"])]
    constants |= {"size": np.int64([2048, 2048]), "across": np.int64([1])}
    return models.graph([*work, *nodes], inputs, outputs, line=np.zeros(2048, "f"), **constants)


def after_slow(operator, *arguments, constants=None, **attributes):
    """y = operator(x, *arguments)."""
    node = helper.make_node(operator, ["z", *arguments], ["y"], **attributes)
    return slow([node], [models.tensor("y")], **constants or {})
