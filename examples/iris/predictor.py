from dataclasses import dataclass


@dataclass
class Flower:
    """In centimetres."""

    sepal_length: float
    sepal_width: float
    petal_length: float
    petal_width: float


class ONNXPredictor:
    def __init__(self, onnx_client, config):
        self.client = onnx_client
        self.digits = config["digits"]

    def predict(self, payload: Flower):
        row = [payload.sepal_length, payload.sepal_width, payload.petal_length, payload.petal_width]
        (species,), (odds,) = self.client.predict(row)
        return {"species": species, "probability": round(odds[species], self.digits)}
