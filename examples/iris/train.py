"""Writes model.onnx: a logistic regression on Fisher's iris data, as scikit-learn ships it.

Needs scikit-learn and skl2onnx. Serving the result needs neither.
"""

from pathlib import Path

from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

iris = load_iris()
classifier = LogisticRegression(max_iter=1000).fit(iris.data, iris.target_names[iris.target])
columns = [("measurements", FloatTensorType([None, 4]))]
model = to_onnx(classifier, initial_types=columns, name="iris", target_opset=17)
Path(__file__).with_name("model.onnx").write_bytes(model.SerializeToString())
