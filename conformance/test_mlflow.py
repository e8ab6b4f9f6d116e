"""Folders that MLflow has saved give the answers that MLflow does."""

import os

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from tests.support.grpc_caller import V2

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow")

FRAME = pd.DataFrame({"age": [20.0, 30, 60, 70], "visits": [5, 4, 1, 0]})
LABELS = ["stays", "stays", "goes", "goes"]
CUSTOM = """
import mlflow, pandas

class Model(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return {}

mlflow.models.set_model(Model())
"""


@pytest.mark.parametrize("example", [None, FRAME, FRAME.values], ids=["none", "columns", "tensor"])
def test_sklearn_flavour(serve, refused, tmp_path, example):
    rows = FRAME if example is None else example
    model = LogisticRegression().fit(rows, LABELS)
    mlflow.sklearn.save_model(
        model,
        tmp_path / "m/1",
        input_example=example,
        pip_requirements=[],
        serialization_format="cloudpickle",
    )
    assert "--allow-pickle" in refused(tmp_path / "m")
    server = serve(tmp_path / "m", "--allow-pickle")
    assert server.predict(FRAME.values.tolist())["prediction"] == LABELS
    if rows is FRAME:
        assert [x["prediction"] for x in server.predict(FRAME.to_dict("records"))] == LABELS
    assert server.post(json={"other": 1}).status_code == 400
    tensor = {"name": "input", "datatype": "FP64", "shape": [1, 2], "data": [70, 0]}
    assert server.predict({"inputs": [tensor]}, "/v2/models/m/infer")["outputs"][0]["data"] == [
        "goes"
    ]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("model_input.assign(age=model_input.age / 2)", {"age": [10, 15], "visits": [5, 4]}),
        ("model_input.sum(axis=1).to_numpy()", {"prediction": [25, 34]}),
        ("[str(x) for x in model_input.visits]", {"prediction": ["5", "4"]}),
    ],
)
def test_custom_pyfunc(serve, tmp_path, result, expected):
    (code := tmp_path / "code.py").write_text(CUSTOM.format(result))
    mlflow.pyfunc.save_model(
        tmp_path / "m", python_model=code, input_example=FRAME, pip_requirements=[]
    )
    server = serve(tmp_path / "m/MLmodel", "--allow-pickle")
    assert server.predict(FRAME[:2].to_dict("list")) == expected
    assert '\\"visits\\"' in server.post(json={"age": 1, "visits": 1.5}).text
    assert (
        server.predict(server.request("GET", "/predict").json()["example"]).keys()
        == expected.keys()
    )


def test_declared_params_reach_the_model_and_others_are_refused(serve, tmp_path):
    result = "model_input.age.to_numpy() * params['factor'] + sum(params['offsets'])"
    (code := tmp_path / "code.py").write_text(CUSTOM.format(result))
    example = FRAME[["age"]], {"factor": 1.0, "offsets": [0]}
    mlflow.pyfunc.save_model(
        tmp_path / "m", python_model=code, input_example=example, pip_requirements=[]
    )
    server = serve(tmp_path / "m", "--allow-pickle", "--grpc-port=0")
    age = {"name": "age", "datatype": "FP64", "shape": [1]}

    def infer(**parameters):
        body = {"inputs": [age | {"data": [20]}], "parameters": parameters}
        reply = server.post("/v2/models/m/infer", json=body).json()
        return reply.get("error") or reply["outputs"][0]["data"]

    assert infer() == [20]
    assert infer(factor=2, offsets=[1, 2], content_type="pd") == [43]
    assert infer(facter=2) == 'no parameter "facter"; did you mean "factor"?'
    assert infer(factor="two") == 'parameter "factor": expected double, got "two"'
    assert infer(offsets=[1.5]) == 'parameter "offsets": expected a list of long, got [1.5]'
    assert server.predict({"age": [20], "params": {"factor": 3}}) == {"prediction": [60]}

    request = {"model_name": "m", "inputs": [age | {"contents": {"fp64_contents": [20]}}]}
    given = {"factor": {"double_param": 2}, "offsets": {"string_param": "[1, 2]"}}
    reply = server.grpc.call(V2, "ModelInfer", request | {"parameters": given})
    assert reply.outputs[0].contents.fp64_contents == [43]
    wrong = request | {"parameters": {"factor": {"string_param": "two"}}}
    assert server.grpc.refusal(V2, "ModelInfer", wrong)[0] == "INVALID_ARGUMENT"


def test_pyfunc_with_no_signature_says_what_to_do(refused, tmp_path):
    (code := tmp_path / "code.py").write_text(CUSTOM.format(1))
    mlflow.pyfunc.save_model(tmp_path / "m", python_model=code, pip_requirements=[])
    assert "log it with a signature or an input_example" in refused(
        tmp_path / "m", "--allow-pickle"
    )
