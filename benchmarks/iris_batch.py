"""The predictor of examples/iris, written as `predict_batch`."""

from dataclasses import dataclass


@dataclass
class Flower:
    sepal_length: float
    sepal_width: float
    petal_length: float
    petal_width: float


class ONNXPredictor:
    def __init__(self, onnx_client, config):
        self.client = onnx_client
        self.digits = config["digits"]

    def predict_batch(self, payloads: list[Flower]):
        rows = [[x.sepal_length, x.sepal_width, x.petal_length, x.petal_width] for x in payloads]
        labels, odds = self.client.predict(rows)
        return [
            {"species": species, "probability": round(each[species], self.digits)}
            for species, each in zip(labels, odds, strict=True)
        ]
