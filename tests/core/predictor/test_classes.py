"""How a predictor class is imported, built and called."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models

PYTHON = "predictor: {path: predictor.py}"
ONNX = "predictor: {path: predictor.py, models: {path: m}, config: {offset: 1}}"


def test_arguments_go_by_name_in_any_order(project, serve):
    predictor = """
        import os

        class ONNXPredictor:
            def __init__(self, model_path, config, onnx_client):
                self.files, self.config, self.client = os.listdir(model_path), config, onnx_client
                self.warm = onnx_client.predict(payload=[1])

            def predict(self, headers, *, payload, query_params):
                (y,) = self.client.predict(payload, "any name", "7")
                return {
                    "y": y + self.config["offset"],
                    "start": [self.files, self.warm, self.client.input_signature],
                    "headers": [headers["X-Team"], headers.get("x-TEAM"), dict(headers)["x-team"]],
                    "query": [query_params["k"], query_params.getlist("k"), query_params.get("z")],
                }
    """
    server = serve(project(ONNX, predictor, {"m/7/model.onnx": models.times(2)}))
    response = server.post("/predict?k=a&k=%C3%A9", json={"x": [5]}, headers={"x-team": "red"})
    assert response.headers["X-Model-Version"] == "7"
    assert response.json() == {
        "y": [11],
        "start": [["model.onnx"], [[2]], {"x": {"shape": ["N"], "type": "float32"}}],
        "headers": ["red"] * 3,
        "query": ["é", ["a", "é"], None],
    }
    refused = server.post(json={"x": ["five"]})
    assert refused.status_code == 400
    assert refused.json() == {"error": 'input "x" at [0]: expected a number, got "five"'}


def test_python_predictor_gets_its_files_and_no_heavy_imports(project, serve):
    predictor = """
        import os, sys
        GREETING = os.environ["GREETING"]

        class PythonPredictor:
            def __init__(self, model_path):
                self.words = [open(path).read() for path in (model_path + "/w.txt", "near.txt")]

            def predict(self):
                heavy = {"boto3", "grpc", "onnxruntime"} & set(sys.modules)
                return [GREETING, *self.words, *heavy]
    """
    spec = "predictor: {path: predictor.py, models: {path: m}, env: {GREETING: hi}}"
    server = serve(project(spec, predictor, {"m/w.txt": "weights", "near.txt": "project"}))
    assert server.post(data=b"{unread").json() == ["hi", "weights", "project"]


def test_class_in_a_file(tmp_path, serve):
    code = "class Scorer:\n    def predict(self, payload):\n        return payload * 2"
    assert serve(f"{models.write_files(tmp_path, {'app.py': code})}/app.py:Scorer").predict(4) == 8


@pytest.mark.parametrize(
    "spec", [PYTHON, "- {name: a, predictor: {type: python, path: predictor.py}}"]
)
def test_user_modules_do_not_clash_with_the_servers(project, serve, spec):
    predictor = """
        import config, util
        from common import errors

        class PythonPredictor:
            def predict(self, payload):
                return [config.NAME, util.NAME, errors.NAME]
    """
    names = ["config.py", "util.py", "common/__init__.py", "common/errors.py"]
    files = {name: f"NAME = {name!r}" for name in names}
    files |= dict.fromkeys(["gzip.py", "colorsys.py", "flask.py"], "raise SystemExit('not this')")
    server = serve(project(spec, predictor, files))
    assert server.predict({}) == ["config.py", "util.py", "common/errors.py"]
    assert server.request("GET", "/healthz").json() == {"ok": True}
    assert "`import flask` gives" in server.log


def test_project_comes_before_installed_packages(project, serve):
    predictor = """
        import hypothesis, lib

        class PythonPredictor:
            def predict(self):
                return hypothesis.A + lib.B
    """
    files = {"src/json.py": predictor, "hypothesis.py": "A = 1", "vendor/lib.py": "B = 2"}
    assert (
        serve(project("predictor: {path: src/json.py, python_path: vendor}", files=files)).predict(
            {}
        )
        == 3
    )


SCALER = "class Scaler:\n    factor = None\n"
UNPICKLING = """
import pickle
scaler = pickle.load(open("scaler.pkl", "rb"))

class PythonPredictor:
    def predict(self, payload):
        return payload * scaler.factor
"""


def test_pickle_that_points_at_the_training_script(project, serve, refused):
    train = (
        SCALER + "import pickle, sys; s = Scaler(); s.factor = 3; pickle.dump(s, sys.stdout.buffer)"
    )
    files = {"scaler.pkl": subprocess.check_output([sys.executable, "-c", train])}
    assert serve(project(PYTHON, SCALER + UNPICKLING, files)).predict(2) == 6
    log = refused(project(PYTHON, UNPICKLING, files))
    assert "A pickle refers to Scaler" in log
    assert "Define or import that name in the predictor's file" in log


@pytest.mark.parametrize(
    ("predictor", "problem"),
    [
        ("class Predictor: pass", 'no class "PythonPredictor"; its classes: "Predictor"'),
        ("class ONNXPredictor: pass", "give an ONNX model in predictor.models.path"),
        ("class PythonPredictor: pass", "has no predict method"),
        ("class PythonPredictor:\n  def predict(self, paylod): pass", 'did you mean "payload"?'),
        (
            "class PythonPredictor:\n  def __init__(self, onnx_client): pass\n  predict = id",
            "needs predictor.models",
        ),
        (
            "class PythonPredictor:\n  def __init__(self): 1 / 0\n  predict = id",
            'predictor.py", line 2, in __init__',
        ),
        ("import absent_package", "Install absent_package for"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("def broken(:", "SyntaxError"),
    ],
)
def test_faulty_code_stops_the_start_with_only_its_own_frames(project, refused, predictor, problem):
    log = refused(project(PYTHON, predictor))
    assert problem in log
    assert all("predictor.py" in line for line in log.splitlines() if "File " in line)


def test_one_thread_builds_and_runs(project, serve):
    predictor = """
        from threading import get_ident

        class PythonPredictor:
            def __init__(self):
                self.thread = get_ident()

            def predict(self):
                return get_ident() == self.thread
    """
    server = serve(project(PYTHON, predictor))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(server.predict, range(20))) == [True] * 20


def test_reused_buffer_does_not_cross_answers(project, serve, statsd):
    predictor = """
        import numpy as np

        class PythonPredictor:
            result = {"label": np.zeros(1, int)}

            def predict(self, payload):
                self.result["label"][0] = payload
                return self.result
    """
    server = serve(project(PYTHON + "\ntracker: {model_type: regression, key: label}", predictor))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(server.predict, range(200))) == [{"label": [n]} for n in range(200)]
    tracked = [line.split("|")[0] for line in statsd.expect("Prediction", 200)]
    assert set(tracked) == {f"Prediction:{n}" for n in range(200)}


def test_threads_run_at_once_and_keep_their_own_answers(project, serve):
    predictor = """
        import threading
        together = threading.Barrier(6, timeout=60)

        class PythonPredictor:
            def predict(self, payload):
                together.wait()
                return payload
    """
    server = serve(project(PYTHON, predictor), "--threads", "6")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(server.predict, range(12))) == list(range(12))
