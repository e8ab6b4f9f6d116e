"""What one would write with no server: read a batch, predict, write a file of results.

python plain_loop.py MODEL_OR_PROJECT INPUT OUTPUT BATCH_SIZE
"""

import csv
import json
import os
import sys
from itertools import islice

import numpy as np
import onnxruntime


def load(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def model_only(path):
    session = load(path)
    name, outputs = session.get_inputs()[0].name, [each.name for each in session.get_outputs()]

    def predict(rows):
        values = session.run(None, {name: np.array(rows, np.float32)})
        columns = [each.tolist() if hasattr(each, "tolist") else each for each in values]
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]

    return predict


def predictor(project, names):
    """The project's own class: a row at a time if the rows have names, and otherwise a list."""
    sys.path.insert(0, project)
    from predictor import ONNXPredictor

    session = load(os.path.join(project, "model.onnx"))
    name = session.get_inputs()[0].name

    class Client:
        def predict(self, given):
            return session.run(None, {name: np.array(given, np.float32, ndmin=2)})

    each = ONNXPredictor(Client(), {"digits": 3}).predict
    if names is None:
        return each
    from predictor import Flower

    return lambda rows: [each(Flower(*map(float, row))) for row in rows]


def main(target, source, output, size):
    os.makedirs(output)
    with open(source, newline="") as file:
        rows = csv.reader(file) if source.endswith(".csv") else map(json.loads, file)
        names = next(rows) if source.endswith(".csv") else None
        predict = predictor(target, names) if os.path.isdir(target) else model_only(target)
        first = 0
        while batch := list(islice(rows, int(size))):
            results = enumerate(predict(batch), first)
            with open(os.path.join(output, f"results-{first:09d}.jsonl"), "w") as part:
                part.writelines(json.dumps({"row": n, "result": x}) + "\n" for n, x in results)
            first += len(batch)


main(*sys.argv[1:])
