"""The model as each peer runs it, on one ONNX Runtime thread.

A peer's settings come in the environment: MODEL, PORT, BATCH_SIZE and BATCH_WAIT_MS.
"""

import os

import numpy as np
import onnxruntime

BATCH_SIZE = int(os.environ["BATCH_SIZE"])
BATCH_WAIT_MS = int(os.environ["BATCH_WAIT_MS"])
PORT = int(os.environ["PORT"])


def load(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class Model:
    def __init__(self):
        self._session = load(os.environ["MODEL"])
        self.row_shape = self._session.get_inputs()[0].shape[1:]

    def run(self, x):
        return self._session.run(None, {"x": np.asarray(x, np.float32)})[0]

    def run_together(self, requests):
        """One call for several requests' rows. Gives each request's own."""
        y, start, answers = self.run(np.concatenate(requests)), 0, []
        for x in requests:
            answers.append(y[start : (start := start + len(x))])
        return answers
