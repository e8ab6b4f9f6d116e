"""A predictor whose models write a line to a ledger as they come, and another as they go."""

import os
import weakref

import onnxruntime


class Model:
    def __init__(self, folder, ledger):
        os.write(ledger, b"+1\n")
        weakref.finalize(self, os.write, ledger, b"-1\n")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)


class PythonPredictor:
    def __init__(self, config, python_client):
        self._client = python_client
        self._ledger = os.open(config["ledger"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def load_model(self, model_path):
        return Model(model_path, self._ledger)

    def predict(self, payload, query_params):
        model = self._client.get_model(query_params["model"])
        return {"y": model.session.run(None, payload)[0].tolist()}
