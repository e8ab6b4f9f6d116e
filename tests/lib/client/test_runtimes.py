import pickle
import subprocess
import sys
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
from sklearn.preprocessing import StandardScaler

import cortex
from cortex.config.target import load_spec
from cortex.lib.client.clients import Client
from cortex.lib.client.runtimes import RUNTIMES, detect_runtime
from cortex.lib.errors import ModelError
from cortex.lib.storage.cache import DownloadCache
from tests.support import models
from tests.support.in_process import answer, app_client, refusal
from tests.support.server import ROOT
from tests.support.toy_runtime import TOY

IR = ["m.xml", "m.bin"]
SCALER = pickle.dumps(StandardScaler().fit([[0], [4]]))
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


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.setenv("CORTEX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CORTEX_STATE_DIR", str(tmp_path / "state"))
    return lambda target: cortex.load(target, allow_pickle=True)


def test_pickle_that_is_uploaded_before_its_model_does_not_serve(load, project):
    files = {"m/1/m.onnx": models.times(2), "m/2/scaler.pkl": SCALER}
    spec = "predictor: {models: {path: m, allow_signature_change: true}}"
    with load(project(spec, files=files)) as api:
        assert api.predict([1]) == {"y": [2]}


def test_folder_of_pickled_data_among_other_models_is_passed_over(load, project):
    files = {"m/a/m.onnx": models.times(2), "m/b/scaler.pkl": SCALER}
    with load(project("predictor: {models: {dir: m}}", files=files)) as api:
        assert api.predict([1], model="a") == {"y": [2]}
        with pytest.raises(cortex.HTTPError) as caught:
            api.predict([[1]], model="b")
        assert caught.value.status == 404


def test_pickle_with_a_path_of_its_own_serves_beside_other_models(load, project):
    files = {"a/m.onnx": models.times(2), "b/m.pkl": SCALER}
    spec = "predictor: {models: {paths: [{name: a, path: a}, {name: b, path: b}]}}"
    with load(project(spec, files=files)) as api:
        assert api.predict([[4]], model="b") == {"output": [[1]]}


def test_half_uploaded_version_does_not_choose_the_predictor_class(load, project):
    code = TOY_PREDICTOR.replace("Toy", "ONNX").replace("toy", "onnx").replace('["y"]', "[0]")
    files = {"m/1/m.onnx": models.times(2), "m/2/labels.xml": ""}
    with load(project("predictor: {path: predictor.py, models: {path: m}}", code, files)) as api:
        assert api.predict([1])[0] == [2]


@pytest.mark.parametrize("name", ["m.onnx", "m.pkl.gz", "m.pkl.zip", "m.joblib.tgz", "m.tar.gz"])
def test_model_is_named_after_its_file(tmp_path, name):
    (tmp_path / name).touch()
    assert load_spec(str(tmp_path / name), DownloadCache(tmp_path / "cache"), {}).name == "m"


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
