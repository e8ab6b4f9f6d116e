import cortex

MEASUREMENTS = ["sepal_length", "sepal_width", "petal_length", "petal_width"]


class ONNXPredictor:
    def __init__(self, onnx_client, config):
        self.client = onnx_client
        self.digits = config["digits"]

    def predict(self, payload):
        if not isinstance(payload, dict) or not all(name in payload for name in MEASUREMENTS):
            raise cortex.HTTPError(400, f"send an object with {', '.join(MEASUREMENTS)}")
        (species,), (odds,) = self.client.predict([payload[name] for name in MEASUREMENTS])
        return {"species": species, "probability": round(odds[species], self.digits)}
