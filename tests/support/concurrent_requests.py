"""Sends many requests at once, and builds models that are slow enough to be batched."""

import json
from contextlib import ExitStack

import numpy as np
from onnx import helper

from tests.support import models
from tests.support.process import eventually
from tests.support.server import reply_on


def ask_together(server, payloads):
    """Send all payloads before reading any reply. Return each one's status and JSON or text."""
    with ExitStack() as stack:
        replies = map(reply_on, [stack.enter_context(server.send(each)) for each in payloads])
        return [(x.status, json.loads(x.text) if x.status == 200 else x.text) for x in replies]


def count_batched(server):
    """Return how many runs of the model have been saved by batching."""
    metrics = server.metrics()
    return metrics["cortex_batch_size_sum"] - metrics["cortex_batch_size_count"]


def repeat_until(condition, step):
    """Call `step` again and again until the condition holds."""
    eventually(lambda: (step(), condition())[1])


def slow(nodes, outputs, inputs=None, **constants):
    """Return a slow model. Its nodes read `z`, which equals `x` after a large matrix product."""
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
    """Return a slow model that computes y = operator(x, *arguments)."""
    node = helper.make_node(operator, ["z", *arguments], ["y"], **attributes)
    return slow([node], [models.tensor("y")], **constants or {})
