class ONNXPredictor:
    def __init__(self, onnx_client):
        self.client = onnx_client

    def predict(self, payload):
        (species,), _ = self.client.predict(payload)
        return {"species": species}
