import json
import subprocess

import joblib
import pytest
import yaml
from jsonschema import Draft7Validator
from sklearn.linear_model import LinearRegression

import cortex
from tests.support import models
from tests.support.boosters import ROW, answer_of, saved
from tests.support.server import CORTEX, ROOT


def run(*arguments, cwd, status=0):
    done = subprocess.run([CORTEX, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def init(folder, *flags, check=()):
    run("init", "my api", *flags, cwd=folder)
    folder = folder / "my api"
    assert "my-api has passed" in run("check", *check, cwd=folder)
    schema = json.loads((folder / ".cortex.schema.json").read_text())
    Draft7Validator(schema).validate(yaml.safe_load((folder / "cortex.yaml").read_text()))
    return folder


def test_new_project_runs_and_is_never_written_over(tmp_path):
    with cortex.load(folder := init(tmp_path)) as api:
        assert api.predict({"text": "a b c"}) == {"label": "short", "words": 3}
    assert "cortex.yaml exists already" in run("init", cwd=folder, status=1)
    (folder / "cortex.yaml").unlink()
    before = models.read_files(folder)
    assert '"predictor.py", "examples.jsonl" already' in run("init", cwd=folder, status=1)
    assert models.read_files(folder) == before


def test_project_is_fitted_to_a_classifier(tmp_path, serve):
    server = serve(init(tmp_path, "--model", ROOT / "examples/iris/model.onnx"))
    row = [6.7, 3.0, 5.9, 2.3]
    assert server.predict({"measurements": row})["output_label"] == ["virginica"]
    tensor = {"name": "measurements", "datatype": "FP32", "shape": [1, 4]}
    assert server.request("GET", "/v2/models/my-api").json()["inputs"] == [
        tensor | {"shape": [-1, 4]}
    ]
    outputs = server.predict({"inputs": [tensor | {"data": row}]}, "/v2/models/my-api/infer")[
        "outputs"
    ]
    label, odds, classes = (each["data"] for each in outputs)
    assert label == ["virginica"] == [classes[odds.index(max(odds))]]


def test_odd_names_stay_text_and_a_large_example_gets_a_file(tmp_path):
    name = 'a"""\n{b}: \\é'
    (tmp_path / "m.onnx").write_bytes(models.echo(models.tensor(name, shape=["N", 2000])))
    with cortex.load(folder := init(tmp_path, "--model=m.onnx")) as api:
        assert api.predict({name: [1] * 2000}) == {f"{name}_out": [[1] * 2000]}
    assert json.loads((folder / "example.json").read_text()) == {name: [[0] * 2000]}


def test_booster_gets_a_class_and_a_client_that_take_a_gap(tmp_path):
    (tmp_path / "m.txt").write_bytes(saved("m.txt"))
    folder = init(tmp_path, "--model=m.txt")
    assert "class LightGBMPredictor" in (folder / "predictor.py").read_text()
    expected = answer_of("m.txt", row=ROW | {"age": float("nan")})
    with cortex.load(folder) as api:
        assert api.predict(ROW | {"age": None}) == expected


def test_pickle_needs_the_flag(tmp_path):
    joblib.dump(LinearRegression().fit([[0], [1]], [0, 2]), tmp_path / "m.joblib")
    assert "--allow-pickle" in run("init", "x", "--model=m.joblib", cwd=tmp_path, status=1)
    assert not (tmp_path / "x").exists()
    init(tmp_path, "--model=m.joblib", "--allow-pickle", check=["--allow-pickle"])


@pytest.mark.parametrize(
    ("model", "problem"),
    [("absent.onnx", "does not exist"), (ROOT / "examples/iris", "is not one model")],
)
def test_what_is_no_model_is_refused(tmp_path, model, problem):
    assert problem in run("init", "--model", model, cwd=tmp_path, status=1)
