import pytest

from cortex.lib.errors import ModelError
from tests.support import models
from tests.support.in_process import answer, app_client
from tests.support.publishing import inside
from tests.support.tf_serving import export


def mlmodel(flavour):
    return {"MLmodel": f"flavors:\n  python_function: {{loader_module: x}}\n  {flavour}\n"}


def test_onnx_flavour_names_the_graph(tmp_path, statsd):
    files = mlmodel("onnx: {data: model.onnx}") | {"model.onnx": models.times(2)}
    files["code/old.onnx"] = models.times(9)
    with app_client(
        models.write_files(tmp_path / "m", inside("3", files)), tmp_path, statsd
    ) as app:
        assert answer(app, [1]) == {"y": [2]}


@pytest.mark.parametrize(
    ("flavour", "folder"),
    [("tensorflow: {saved_model_dir: tf2model}", "tf2model/"), ("keras: {data: d}", "d/model/")],
)
def test_tensorflow_flavour_names_the_export(
    project, tf_serving, tmp_path, statsd, flavour, folder
):
    text = f"predictor: {{models: {{path: m}}, tf_serving: {{address: '{tf_serving.address}'}}}}"
    tf_serving.start()
    files = inside("m", mlmodel(flavour) | export(4, folder))
    with app_client(project(text, files=files), tmp_path, statsd) as app:
        assert answer(app, [1]) == {"y": [4]}


@pytest.mark.parametrize(
    ("flavour", "problem"),
    [
        ("sklearn: {pickled_model: model.pkl}", "start with --allow-pickle"),
        ("onnx: {data: ../other.onnx}", 'has no file "../other.onnx", which its MLmodel names'),
        ("onnx: {", "MLmodel:"),
    ],
)
def test_model_that_cannot_be_served_says_why(tmp_path, statsd, flavour, problem):
    name = "model.onnx" if flavour.startswith("onnx") else "model.pkl"
    folder = models.write_files(tmp_path / "m", mlmodel(flavour) | {name: ""})
    with pytest.raises(ModelError, match=problem), app_client(folder, tmp_path, statsd):
        pass
