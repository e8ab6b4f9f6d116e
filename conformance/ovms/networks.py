"""Small OpenVINO models, as the files of an IR."""

import tempfile
from pathlib import Path

import numpy as np

from cortex.lib.client.openvino import ov

ops = ov.opset13
WEIGHTS = np.random.default_rng(0).standard_normal((64, 8), np.float32)


def named(node, *names):
    node.output(0).get_tensor().set_names(set(names))
    return node


def tensor(name, shape, kind=np.float32):
    return named(ops.parameter(shape, kind), name)


def files(inputs, outputs, folder=""):
    with tempfile.TemporaryDirectory() as scratch:
        model = outputs if isinstance(outputs, ov.Model) else ov.Model(outputs, inputs)
        ov.save_model(model, f"{scratch}/model.xml", compress_to_fp16=False)
        return {folder + path.name: path.read_bytes() for path in Path(scratch).iterdir()}


def dense(folder="", shape=(1, 64), factor=1):
    """y = x @ WEIGHTS * factor."""
    x = tensor("x", list(shape))
    return files([x], [named(ops.matmul(x, WEIGHTS * factor, False, False), "y")], folder)


def pair(folder=""):
    """The sum and the difference of a and b."""
    a, b = tensor("a", [1, 2]), tensor("b", [1, 2])
    return files([a, b], [named(ops.add(a, b), "sum"), named(ops.subtract(a, b), "less")], folder)


def channel_means(folder=""):
    image = tensor("image", [1, 3, 4, 4])
    return files([image], [named(ops.reduce_mean(image, [2, 3]), "means")], folder)


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 64), np.float32)
