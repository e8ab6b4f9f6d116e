"""Writes model.onnx: a logistic regression on Fisher's iris data, as scikit-learn ships it.

It also writes that data as reference.csv, which the server measures drift against.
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

lines = ["sepal_length,sepal_width,petal_length,petal_width,species"]
for row, species in zip(iris.data.tolist(), classifier.predict(iris.data), strict=True):
    lines.append(",".join(map(str, [*row, species])))
Path(__file__).with_name("reference.csv").write_text("\n".join(lines) + "\n")
