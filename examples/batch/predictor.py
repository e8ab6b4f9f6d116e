MEASUREMENTS = ["sepal_length", "sepal_width", "petal_length", "petal_width"]


class ONNXPredictor:
    def __init__(self, onnx_client, config):
        self.client = onnx_client
        self.sure_from = config["sure_from"]

    def predict(self, payload):
        """Takes a list of rows, and gives a result for each. If it raises, the list is split."""
        names, odds = self.client.predict([[row[name] for name in MEASUREMENTS] for row in payload])
        return [
            {"species": name, "is_sure": each[name] >= self.sure_from}
            for name, each in zip(names, odds, strict=True)
        ]
