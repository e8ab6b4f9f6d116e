"""Which files in storage make up a model's versions."""

import pytest

from tests.support import models


@pytest.mark.parametrize("slash", ["", "/"])
def test_prefix_does_not_match_its_neighbours(bucket, proxy, serve, slash):
    for factor, folder in enumerate(["1", "10", "1-old"], 2):
        bucket.put(f"m/{folder}/model.onnx", models.times(factor))
    assert serve(f"{bucket.url}/m/1{slash}").predict([1]) == {"y": [2]}
    assert proxy.downloads == ["m/1/model.onnx"]


def test_path_that_matches_nothing_is_named(bucket, refused):
    bucket.put("m/10/model.onnx", models.times(2))
    log = refused(f"{bucket.url}/m/1")
    assert f"error: there are no files under {bucket.url}/m/1;" in log
    assert "Traceback" not in log


def test_only_the_highest_version_and_its_predecessor_are_fetched(bucket, proxy, serve):
    for version in (8, 9, 10):
        bucket.put(f"m/{version}/model.onnx", models.times(version))
    server = serve(f"{bucket.url}/m")
    response = server.post("/predict?model=m&version=10", json=[1])
    assert (response.json(), response.headers["X-Model-Version"]) == ({"y": [10]}, "10")
    assert server.post("/predict?version=9", json=[1]).status_code == 404
    assert proxy.downloads == ["m/10/model.onnx", "m/9/model.onnx"]


def test_folder_markers_never_become_files(bucket, serve, cache):
    for marker in ("m/", "m/1/", "m/1_$folder$"):
        bucket.put(marker, b"")
    bucket.put("m/1/model.onnx", models.times(2))
    assert serve(f"{bucket.url}/m/").predict([1]) == {"y": [2]}
    assert list(models.read_files(cache.fetch_folder(f"{bucket.url}/m"))) == ["1/model.onnx"]


@pytest.mark.parametrize("path", ["m/1", "m/1/model.onnx"])
def test_weights_in_a_second_file(bucket, serve, refused, path):
    files = models.with_external_weights(3)
    bucket.put("m/1/model.onnx", files["model.onnx"])
    assert "weights.bin" in refused(f"{bucket.url}/{path}").splitlines()[-1]
    bucket.put("m/1/weights.bin", files["weights.bin"])
    assert serve(f"{bucket.url}/{path}").predict([1]) == {"y": [3]}
    bucket.put("m/1/weights.bin", models.with_external_weights(4)["weights.bin"])
    assert serve(f"{bucket.url}/{path}").predict([1]) == {"y": [4]}
    bucket.put("m/1/model.onnx", files["model.onnx"] + b"\x32\x01a")  # the same, with a doc string
    assert serve(f"{bucket.url}/{path}").predict([1]) == {"y": [4]}


def test_stray_file_that_hides_the_versions_is_warned_of(tmp_path, serve):
    code = "class PythonPredictor:\n    def predict(self): pass"
    files = {"cortex.yaml": "predictor: {path: p.py, model: m}", "p.py": code}
    files |= dict.fromkeys(["m/1/w.pkl", "m/2/w.pkl", "m/scores.csv"], "")
    assert "not taken for versions" in serve(models.write_files(tmp_path / "p", files)).log


def test_weights_cannot_be_named_outside_the_folder(bucket, refused):
    graph = models.with_external_weights(3, "../secret")["model.onnx"]
    assert "points outside its folder" in refused(bucket.put("m/model.onnx", graph))


@pytest.mark.parametrize("wrapper", ["pack/", ""])
def test_archive_made_on_a_mac(bucket, serve, wrapper):
    files = {
        f"{wrapper}model.onnx": models.times(2),
        f"{wrapper}.DS_Store": b"junk",
        f"__MACOSX/{wrapper}._model.onnx": b"junk",
    }
    assert serve(bucket.put("pack.zip", models.zipped(files))).predict([1]) == {"y": [2]}


def test_two_candidates_are_listed_and_one_can_be_chosen(project, refused, serve):
    pack = models.tarred({"pack/a.onnx": models.times(2), "pack/sub/b.onnx": models.times(3)})
    folder = project("predictor: {models: {path: m.tgz, file: b.onnx}}", files={"m.tgz": pack})
    assert 'several models: "a.onnx", "sub/b.onnx"; choose one' in refused(folder / "m.tgz")
    assert serve(folder).predict([1]) == {"y": [3]}
