import subprocess
import sys
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

from cortex.lib.client.clients import Client
from cortex.lib.client.runtimes import RUNTIMES, detect_runtime
from cortex.lib.errors import ModelError
from tests.support import models
from tests.support.in_process import answer, app_client, refusal
from tests.support.server import ROOT
from tests.support.toy_runtime import TOY

IR = ["m.xml", "m.bin"]
TOY_PREDICTOR = """
    class ToyPredictor:
        def __init__(self, toy_client):
            self.client = toy_client

        def predict(self, payload):
            return [self.client.predict(payload)["y"], self.client.input_signature]
"""


@pytest.fixture
def open_app(monkeypatch, tmp_path, statsd):
    monkeypatch.setitem(RUNTIMES, TOY.name, TOY)
    return lambda target: app_client(target, tmp_path, statsd)


@pytest.mark.parametrize("target", ["m", "m/2/triple.toy"])
def test_new_runtime_serves_a_file_or_a_folder_of_versions(open_app, tmp_path, target):
    models.write_files(tmp_path, {"m/1/double.toy": "2", "m/2/triple.toy": "3"})
    with open_app(tmp_path / target) as app:
        assert answer(app, [1, 2]) == {"y": [3, 6]}
        assert "expected a number" in refusal(app, ["one"])
        assert app.api.spec.name in ("m", "triple")


@pytest.fixture
def with_toy_row(tmp_path):
    """Return the environment of a server whose table has the row from its start."""
    row = "from cortex.lib.client.runtimes import RUNTIMES, Runtime\n"
    row += f"RUNTIMES['toy'] = Runtime('toy', 'Toy', {TOY.loader!r}, ('.toy',))"
    site = models.write_files(tmp_path / "site", {"sitecustomize.py": row})
    return {"PYTHONPATH": f"{site}:{ROOT}"}


def test_new_runtime_is_a_predictor_type_with_errors_of_its_own(refused, project, with_toy_row):
    folder = project("predictor: {type: toy, models: {path: m}}", files={"m/notes.txt": ""})
    assert 'has no .toy file, only "notes.txt"' in refused(folder, env=with_toy_row)


def test_new_runtime_has_a_predictor_class_and_a_client(serve, project, with_toy_row):
    spec = "predictor: {path: predictor.py, models: {path: m}}"
    server = serve(project(spec, TOY_PREDICTOR, {"m/m.toy": "3"}), env=with_toy_row)
    assert server.predict([2]) == [[6], {"x": {"shape": ["N"], "type": "float32"}}]


def test_with_no_code_each_version_gets_the_runtime_of_its_own_files(open_app, project):
    files = {"m/a/1/m.onnx": models.times(2), "m/a/2/m.toy": "3", "m/b/m.toy": "4"}
    keys = "dir: m, versions: all, allow_signature_change: true"
    with open_app(project(f"predictor: {{models: {{{keys}}}}}", files=files)) as app:
        for query, y in {"model=a&version=1": 2, "model=a": 3, "model=b": 4}.items():
            assert app.post(f"/predict?{query}", json=[1]).json == {"y": [y]}


def test_pickle_among_other_models_still_needs_the_flag(open_app, project):
    files = {"a/m.onnx": models.times(2), "b/m.pkl": ""}
    spec = "predictor: {models: {paths: [{name: a, path: a}, {name: b, path: b}]}}"
    with pytest.raises(ModelError, match="--allow-pickle"), open_app(project(spec, files=files)):
        pass


@pytest.mark.parametrize(
    ("versions", "file", "expected"),
    [
        ([["m.ONNX", "scaler.pkl"]], None, "onnx"),
        ([["m.onnx", *IR]], None, "onnx"),
        ([["m.onnx", *IR]], "m.xml", "openvino"),
        ([["m.onnx"], IR], None, "openvino"),
        ([["m.xml"]], None, "openvino"),
        ([["m.pkl", "notes.xml"]], None, "python"),
        ([["m.pkl"], ["m.onnx", "scaler.pkl"]], None, "onnx"),
        ([["saved_model.pb", *IR]], None, "tensorflow"),
        ([["MLmodel", "data/model/saved_model.pb"]], None, "tensorflow"),
        ([["MLmodel", "model.cb"]], None, "python"),
        ([["inner/saved_model.pb"], [".hidden/m.onnx"], ["m.pt"]], None, None),
    ],
)
def test_files_choose_the_runtime(versions, file, expected):
    assert detect_runtime(versions, file) is RUNTIMES.get(expected)


@pytest.mark.parametrize("name", RUNTIMES)
def test_each_row_names_code_that_exists(name):
    runtime = RUNTIMES[name]
    assert find_spec(runtime.loader.partition(":")[0])
    if runtime.library is None or find_spec(runtime.library):
        assert callable(resolve_name(runtime.loader))
        assert issubclass(resolve_name(runtime.client), Client)


def test_importing_the_table_loads_no_heavy_library():
    heavy = {"numpy", "onnxruntime", "grpc", "google.protobuf", "yaml"}
    code = f"import sys, cortex.lib.client.layout; assert not {heavy} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
