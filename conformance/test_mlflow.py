"""Folders that MLflow has saved give the answers that MLflow does."""

import os

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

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


def test_pyfunc_with_no_signature_says_what_to_do(refused, tmp_path):
    (code := tmp_path / "code.py").write_text(CUSTOM.format(1))
    mlflow.pyfunc.save_model(tmp_path / "m", python_model=code, pip_requirements=[])
    assert "log it with a signature or an input_example" in refused(
        tmp_path / "m", "--allow-pickle"
    )
