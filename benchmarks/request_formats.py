"""How a server is asked for a prediction, and where its answer has the numbers."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RequestFormat:
    path: str
    request: Callable[[np.ndarray | dict], dict]
    marker: str  # the answer is the first list after this text; with none, the whole reply

    def encode(self, x):
        return json.dumps(self.request(x)).encode()

    def decode(self, reply):
        text = reply.decode()
        start = re.search(rf"{self.marker}[^\[]*", text).end()
        return np.ravel(json.JSONDecoder().raw_decode(text, start)[0])

    def expected(self, answer):
        """Return the part of a workload's answer that a reply holds."""
        return answer


class _WholeAnswer(RequestFormat):
    def decode(self, reply):
        return json.loads(reply)


def _named(x):
    return {"x": x.tolist()}


def _open_inference(x):
    data = x.ravel().tolist()
    return {"inputs": [{"name": "x", "shape": x.shape, "datatype": "FP32", "data": data}]}


def _flower(x):
    fields = ("sepal_length", "sepal_width", "petal_length", "petal_width")
    return dict(zip(fields, x[0].tolist(), strict=True))


NAMED = RequestFormat("/predict", _named, '"y"')
ARRAY_ANSWER = RequestFormat("/predict", _named, "")
FLOWER = _WholeAnswer("/predict", _flower, "")
RECORD = _WholeAnswer("/predict", dict, "")
OPEN_INFERENCE = RequestFormat("/v2/models/model/infer", _open_inference, '"data"')
