"""Has every plain hook. A request's tags choose what `predict` does."""

import json

import flask
import numpy as np
from seldon_core.flask_utils import SeldonMicroserviceException
from seldon_core.metrics import create_counter, create_gauge, create_timer
from seldon_core.user_model import SeldonComponent, SeldonResponse


class Teapot(Exception):
    pass


RESULTS = {
    "float32": np.float32([[0.1, 1e-30]]),
    "non-finite": np.array([np.nan, np.inf, -np.inf]),
    "integers": np.arange(8).reshape(2, 2, 2),
    "booleans": np.array([[True, False]]),
    "strings": np.array(["a", "é"]),
    "list": [[1, 2.5]],
    "records": [{"a": 1}],
    "empty": [],
    "dict": {"a": [1, None, {"b": "c"}]},
    "text": "é",
    "bytes": b"\0\xff",
    "number": 1.5,
    "tuple": (1, 2),
    "none": None,
    "response": SeldonResponse([1], {"v": "b"}, [create_timer("wait", 20)]),
    "bad metric": SeldonResponse([1], None, [{"key": "k"}]),
    "refusal": SeldonMicroserviceException("no", 409, reason="OURS"),
    "failure": ValueError("it broke"),
    "teapot": Teapot(),
}


def shown(value):
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {value.tolist()}"
    return repr(value)


class Full(SeldonComponent):
    model_error_handler = flask.Blueprint("errors", __name__)

    @model_error_handler.app_errorhandler(Teapot)
    def brew(error):
        return flask.jsonify(tea="green"), 418

    def __init__(self, factor, label, is_on):
        self.factor, self.made = factor, f"{factor!r} {label!r} {is_on!r}"

    def load(self):
        self.made += " loaded"

    def predict(self, X, names, meta=None):
        wanted = (meta or {}).get("tags", {}).get("give")
        if wanted == "arguments":
            return {"X": shown(X), "names": list(names), "meta": json.dumps(meta, sort_keys=True)}
        if isinstance(result := RESULTS.get(wanted, X), Exception):
            raise result
        return result

    def send_feedback(self, X, names, reward, truth, routing=None):
        if reward:
            return f"{shown(X)} {list(names)} {reward} {shown(truth)} {routing}"
        return None

    def transform_input(self, X, names):
        return X * self.factor

    def route(self, X, names):
        return int(X.sum()) if X.any() else "left"

    def aggregate(self, Xs, names):
        return np.mean(Xs, axis=0)

    def class_names(self):
        return ["yes", "no"]

    def tags(self):
        return {"v": "a", "made": self.made}

    def metrics(self):
        return [create_counter("hits", 1), create_gauge("depth", 2.5) | {"tags": {"of": "queue"}}]

    def health_status(self):
        return [1]

    def init_metadata(self):
        inputs = [{"messagetype": "tensor", "schema": {"names": ["a", "b"], "shape": [2]}}]
        return {"inputs": inputs, "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1]}]}
