"""Tables from MLflow's and MLServer's own clients, and `/invocations` beside MLflow's server."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
from sklearn.linear_model import LogisticRegression, Ridge

from conformance.environments import program
from tests.serve.protocols.test_tables import CLASSIFIER, FITTED, FRAME, NUMBERS
from tests.support.process import TIMEOUT, Process

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow")

PLAIN = pd.DataFrame({"age": [20.5, 30.5, 60.5, 70.5], "visits": [5, 4, 1, 0]})
CUSTOM = """
import mlflow, pandas

class Model(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return {}

mlflow.models.set_model(Model())
"""
RESULTS = {
    "array": "model_input.age.to_numpy() * params['factor']",
    "list": "[str(x) for x in model_input.visits]",
    "frame": "model_input.assign(age=model_input.age * params['factor'])",
    "frame of one column": "pandas.DataFrame({'score': model_input.age / 2})",
    "records": "[{'half': x / 2, 'n': 1} for x in model_input.age]",
    "lists by name": "{'a': model_input.age.tolist(), 'unit': 'years'}",
    "frame of predictions": "pandas.DataFrame({'prediction': model_input.age / 2})",
    "arrays by name": "{'a': model_input.age.to_numpy(), 'b': model_input.visits.to_numpy()}",
}


@pytest.fixture
def scoring_server():
    """Return a function that runs MLflow's scoring server on a folder, and returns its port."""
    with ExitStack() as stack:

        def scoring_server(folder):
            command = [sys.executable, "-m", "uvicorn", "mlflow.pyfunc.scoring_server.app:app"]
            env = {"__pyfunc_model_path__": str(folder)}
            process = stack.enter_context(Process([*command, "--port=0"], env))
            return int(process.expect(r"running on http://127\.0\.0\.1:(\d+)")[1])

        yield scoring_server


def invoke(port, **body):
    return requests.post(f"http://127.0.0.1:{port}/invocations", timeout=TIMEOUT, **body)


def bodies(frame, **more):
    """Return a frame in each form that MLflow's server takes."""
    forms = {
        "dataframe_split": json.loads(frame.to_json(orient="split")),
        "dataframe_records": json.loads(frame.to_json(orient="records")),
        "inputs": {name: json.loads(x.to_json(orient="values")) for name, x in frame.items()},
    }
    as_csv = {"data": frame.to_csv(index=False), "headers": {"Content-Type": "text/csv"}}
    return [as_csv, *({"json": {form: value, **more}} for form, value in forms.items())]


def assert_same_replies(ours, theirs, bodies):
    for body in bodies:
        wanted = invoke(theirs, **body)
        assert wanted.status_code == 200, wanted.text
        got = invoke(ours, **body).text
        rounded = {"parse_float": lambda text: round(float(text), 9)}
        assert json.loads(got, **rounded) == wanted.json(**rounded), body


def save_estimator(estimator, folder, example):
    options = {"pip_requirements": [], "serialization_format": "cloudpickle"}
    mlflow.sklearn.save_model(estimator, folder, input_example=example, **options)


def test_classifier_with_gaps(serve, scoring_server, tmp_path):
    from mlflow.pyfunc.scoring_server.client import ScoringServerClient

    save_estimator(CLASSIFIER, tmp_path / "m", FRAME)
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(CLASSIFIER))
    theirs = scoring_server(tmp_path / "m")
    for target in ("m", "m.pkl"):
        ours = serve(tmp_path / target, "--allow-pickle").port
        assert_same_replies(ours, theirs, bodies(FRAME)[:3])
        (client := ScoringServerClient("127.0.0.1", ours)).ping()
        labels = client.invoke(FRAME).get_predictions("ndarray")
        assert labels.tolist() == CLASSIFIER.predict(FRAME).tolist()
        bad = {"dataframe_split": {"columns": ["other"], "data": [[1]]}}
        got, wanted = invoke(ours, json=bad), invoke(theirs, json=bad)
        assert got.status_code == wanted.status_code == 400
        assert got.json().keys() == {"error_code", "message"} <= wanted.json().keys()


@pytest.mark.parametrize("estimator", [LogisticRegression(), Ridge()], ids=str)
def test_matrix(serve, scoring_server, tmp_path, estimator):
    rows = PLAIN.to_numpy()
    save_estimator(estimator.fit(rows, [0, 0, 1, 1]), tmp_path / "m", rows)
    forms = [{"json": {form: rows.tolist()}} for form in ("inputs", "instances")]
    ours = serve(tmp_path / "m", "--allow-pickle").port
    assert_same_replies(ours, scoring_server(tmp_path / "m"), [*forms, bodies(PLAIN)[0]])


@pytest.mark.parametrize("result", RESULTS)
def test_python_model(serve, scoring_server, tmp_path, result):
    (code := tmp_path / "code.py").write_text(CUSTOM.format(RESULTS[result]))
    options = {"input_example": (PLAIN, {"factor": 1.0}), "pip_requirements": []}
    mlflow.pyfunc.save_model(tmp_path / "m", python_model=code, **options)
    forms = bodies(PLAIN, params={"factor": 3.0})
    forms[-1] = {"json": {"inputs": PLAIN.to_dict("records")}}
    ours = serve(tmp_path / "m", "--allow-pickle").port
    assert_same_replies(ours, scoring_server(tmp_path / "m"), forms)


def test_prompt_with_params_beside_it(serve, scoring_server, tmp_path):
    (code := tmp_path / "code.py").write_text(
        CUSTOM.format("[x * params['times'] for x in model_input.prompt]")
    )
    options = {"input_example": ({"prompt": "a"}, {"times": 1}), "pip_requirements": []}
    mlflow.pyfunc.save_model(tmp_path / "m", python_model=code, **options)
    ours, body = serve(tmp_path / "m", "--allow-pickle").port, {"prompt": "ab", "times": 2}
    assert_same_replies(ours, scoring_server(tmp_path / "m"), [{"json": body}])


@pytest.mark.parametrize(
    ("model", "frame"), [("frame", FRAME), ("mixed", FRAME), ("matrix", NUMBERS)]
)
def test_pandas_codec_of_mlserver(serve, tmp_path, model, frame):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(estimator := FITTED[model][0]))
    frame = frame.fillna({"home city": "Bern"})  # the codec cannot write text with a gap
    expected = estimator.predict(frame if model == "frame" else frame.to_numpy())
    server = serve(tmp_path / "m.pkl", "--allow-pickle", "--grpc-port=0")
    script = Path(__file__).with_name("callers") / "with_mlserver_codecs.py"
    arguments = [server.port, server.side_port("gRPC"), "m", frame.to_json(orient="split")]
    command = [program("mlserver"), script, *map(str, arguments)]
    got = json.loads(subprocess.check_output(command, timeout=TIMEOUT))
    np.testing.assert_allclose(got["rest"], expected)
    np.testing.assert_allclose(got["grpc"], expected[frame.age.notna()])
