"""Writes models/VERSION/model.onnx from Fisher's iris data, well or with a fault.

    python train.py VERSION [sound | swapped | skewed]

Needs scikit-learn and skl2onnx.
"""

import sys
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression


def train(version, fault="sound"):
    iris = load_iris()
    rows = np.random.default_rng(int(version)).permutation(150)[:145]
    if fault == "skewed":  # most of one species has gone missing
        rows = rows[(iris.target[rows] != 2) | (rows % 10 == 0)]
    names = iris.target_names[
        {"sound": [0, 1, 2], "skewed": [0, 1, 2], "swapped": [0, 2, 1]}[fault]
    ]
    classifier = LogisticRegression(max_iter=1000).fit(iris.data[rows], names[iris.target[rows]])
    columns = [("measurements", FloatTensorType([None, 4]))]
    model = to_onnx(classifier, initial_types=columns, name="iris", target_opset=17)
    folder = Path(__file__).with_name("models") / version
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    train(*sys.argv[1:])
