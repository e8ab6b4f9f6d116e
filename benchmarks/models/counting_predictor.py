"""A predictor whose models write a line to a log file as they come, and another as they go."""

import os
import weakref

import onnxruntime


class Model:
    def __init__(self, folder, load_log):
        os.write(load_log, b"+1\n")
        weakref.finalize(self, os.write, load_log, b"-1\n")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)


class PythonPredictor:
    def __init__(self, config, python_client):
        self._client = python_client
        self._load_log = os.open(config["load_log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def load_model(self, model_path):
        return Model(model_path, self._load_log)

    def predict(self, payload, query_params):
        model = self._client.get_model(query_params["model"])
        return {"y": model.session.run(None, payload)[0].tolist()}
