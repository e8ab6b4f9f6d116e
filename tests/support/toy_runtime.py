"""A new kind of model, in one file and one row. A .toy file holds a number to multiply by."""

import numpy as np

from cortex.lib.client.model import Model
from cortex.lib.client.runtimes import Runtime
from cortex.lib.tensor.signature import Field, Signature, TensorType

TOY = Runtime("toy", "Toy", "tests.support.toy_runtime:ToyModel", (".toy",))


class ToyModel(Model):
    def __init__(self, path, files, settings):
        column = TensorType("float32", np.dtype(np.float32), ("N",))
        super().__init__(Signature((Field("x", column),), (Field("y", column),)), settings)
        self.factor = float(path.read_text())

    def run(self, feed):
        return [feed["x"] * self.factor]
