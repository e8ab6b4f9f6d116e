from dataclasses import dataclass


@dataclass
class Reading:
    celsius: float


class TensorFlowPredictor:
    def __init__(self, tensorflow_client):
        self.client = tensorflow_client  # the same, whether the model runs here or in TF Serving

    def predict(self, payload: Reading):
        outputs = self.client.predict({"celsius": [payload.celsius]})
        return {"fahrenheit": round(float(outputs["fahrenheit"][0]), 1)}
