"""Values that would change on their way into a predictor, or out of it, are refused."""

import numpy as np
import pytest
from onnx import helper

from tests.support.grpc_caller import V2
from tests.support.models import graph, tensor
from tests.support.shared_server import shared_server

PREDICTOR = """
    import pandas as pd

    class ONNXPredictor:
        def __init__(self, onnx_client, config):
            self.client = onnx_client

        def predict(self, payload: list[float], query_params):
            if (form := query_params.get("form")) is None:
                return {1: [0.5], "1": [1.5]}
            given = {
                "frame": pd.DataFrame([payload]),
                "named": {"x": pd.DataFrame([payload])},
                "series": pd.Series(payload),
                "rows": [pd.Series(payload)],
                "selected": pd.DataFrame([payload])[["a", "b"]],
            }
            return self.client.predict(given[form])[0].item()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    node = helper.make_node("MatMul", ["x", "k"], ["y"])
    model = graph([node], [tensor("x", shape=["N", 2])], [tensor("y")], k=np.float32([100, 1]))
    spec = "name: p\npredictor: {path: predictor.py, models: {path: m.onnx}}"
    files = {"cortex.yaml": spec, "predictor.py": PREDICTOR, "m.onnx": model}
    with shared_server(tmp_path_factory, files) as server:
        yield server


def infer_body(value):
    return {"inputs": [{"name": "input", "datatype": "FP64", "shape": [1], "data": [value]}]}


@pytest.mark.parametrize("form", ["frame", "named", "series", "rows"])
def test_order_of_a_callers_keys_does_not_change_the_answer(server, form):
    assert server.predict({"a": 1, "b": 2}, f"/predict?form={form}") == 102
    reply = server.post(f"/predict?form={form}", json={"b": 2, "a": 1})
    assert reply.status_code == 400
    assert 'its columns are "b", "a", and earlier were "a", "b"' in reply.json()["error"]
    assert server.predict({"b": 2, "a": 1}, "/predict?form=selected") == 102


def test_keys_that_are_written_alike_are_an_error_in_every_protocol(server):
    requests = {
        "/predict": [1],
        "/v1/models/p:predict": {"instances": [1]},
        "/v2/models/p/infer": infer_body(1),
        "/api/v1.0/predictions": {"data": {"ndarray": [1]}},
    }
    for path, body in requests.items():
        reply = server.post(path, json=body)
        assert (reply.status_code, "two keys that are both written" in reply.text) == (500, True)
    request = {"data": {"tensor": {"shape": [1], "values": [1]}}}
    assert "two keys" in server.grpc.refusal("seldon.protos.Model", "Predict", request)[1]


def test_float_that_is_annotated_takes_no_nan_or_infinity_from_a_tensor(server):
    assert "got NaN" in server.post("/v2/models/p/infer", json=infer_body(None)).json()["error"]
    given = {"name": "input", "datatype": "FP64", "shape": [1]}
    request = {"model_name": "p", "inputs": [given | {"contents": {"fp64_contents": [np.inf]}}]}
    assert "got infinity" in server.grpc.refusal(V2, "ModelInfer", request)[1]
