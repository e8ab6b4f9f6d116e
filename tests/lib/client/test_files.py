"""What the names and bytes of a model's files show, before any runtime reads them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cortex.lib.client.files import READ_BYTES, external_files
from cortex.lib.client.layout import VersionFolder, find_versions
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
        ("onnx: {data: a.onnx, data: model.onnx}", 'the key "data" is given twice'),
    ],
)
def test_model_that_cannot_be_served_says_why(tmp_path, statsd, flavour, problem):
    name = "model.onnx" if flavour.startswith("onnx") else "model.pkl"
    folder = models.write_files(tmp_path / "m", mlmodel(flavour) | {name: ""})
    with pytest.raises(ModelError, match=problem), app_client(folder, tmp_path, statsd):
        pass


@pytest.mark.parametrize("length", [1, 115, 116, 127, 128, 300])
def test_weights_file_is_found_whatever_its_length(tmp_path, length):
    (tmp_path / "m.onnx").write_bytes(models.with_external_weights(1, "w" * length)["model.onnx"])
    assert external_files(tmp_path / "m.onnx") == {"w" * length}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["model.onnx", "2/old.onnx"], VersionFolder("1", "")),
        (["9/m.onnx", "10/m.onnx", "10-old/m.onnx", "notes.txt"], VersionFolder("10", "10/")),
        (["00000123/weights.pt", "README.md"], VersionFolder("123", "00000123/")),
        (["config.json", "0/shard.bin"], VersionFolder("1", "")),
    ],
)
def test_newest_version(names, expected):
    assert find_versions(names)[-1] == expected


@pytest.mark.parametrize("short_by", [1, 8, 16, 24, 40])
def test_weights_name_is_found_across_two_reads(tmp_path, short_by):
    graph = models.with_external_weights(2)["model.onnx"]
    padding = bytes(READ_BYTES - graph.index(b"location") + 10 - short_by)
    (tmp_path / "m.onnx").write_bytes(padding + graph)
    assert external_files(tmp_path / "m.onnx") == {"weights.bin"}


def test_model_may_be_overwritten_while_it_is_read(tmp_path):
    """`cp` first empties the file. If the file were mapped, SIGBUS would end the process."""
    path, graph = tmp_path / "m.onnx", models.with_external_weights(2)["model.onnx"]
    path.write_bytes(graph := (b"\x0a\x08location\x12\x00" * 20_000) + graph)
    with ThreadPoolExecutor() as pool:
        copies = pool.submit(lambda: [path.write_bytes(graph) for _ in range(50)])
        while not copies.done():
            assert external_files(path) <= {"weights.bin"}
    assert external_files(path) == {"weights.bin"}
