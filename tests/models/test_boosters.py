"""XGBoost's and LightGBM's own files as targets and as versions."""

import json
import pickle

import pytest
from sklearn.preprocessing import StandardScaler

import cortex
from cortex.config.target import load_spec
from cortex.lib.errors import ModelError
from tests.support import models
from tests.support.boosters import ROW, answer_of, saved
from tests.support.concurrent_requests import ask_together, count_batched, repeat_until
from tests.support.process import eventually
from tests.support.publishing import inside, lines, publish, spec, traffic
from tests.support.web import Site

NAMES = ["churn.ubj", "churn.JSON", "churn.txt"]
BESIDE = {
    "requirements.txt": "xgboost\n",
    "labels.txt": "tree\nbush\n",
    "config.json": '{"name": "tree"}',
    "metrics.json": '{"auc": 0.9}',
}
SCALER = pickle.dumps(StandardScaler().fit([[0], [4]]))


def padded(size):
    return saved("m.json").replace(b'"attributes":', b'"attributes":' + b" " * size)


def gives(reply, name, factor=1):
    return reply["prediction"] == pytest.approx(answer_of(name, factor)["prediction"], rel=1e-6)


def serves(target, name, factor=1, **options):
    with cortex.load(target) as api:
        return gives(api.predict(ROW, **options), name, factor)


@pytest.mark.parametrize("name", NAMES)
def test_file_folder_and_archive_are_targets(tmp_path, cache, name):
    files = BESIDE | {name: saved(name)}
    folder = models.write_files(tmp_path / "m", inside("1", files))
    (tmp_path / "m.zip").write_bytes(models.zipped(inside("m/1", files)))
    for target in (folder / "1" / name, folder / "1", folder, tmp_path / "m.zip"):
        assert serves(target, name)
    assert load_spec(str(folder / "1" / name), cache, {}).name == "churn"


@pytest.mark.parametrize("padding", [0, 2**20], ids=["small", "larger than a spec"])
def test_json_is_told_from_a_spec_wherever_it_is(tmp_path, bucket, padding):
    content = padded(padding)
    url = bucket.put("model.json", content)
    stored = bucket.put("spec.json", json.dumps({"predictor": {"models": {"path": url}}}))
    models.write_files(tmp_path, {"model.json": content})
    with Site(tls=False) as site:
        for target in (tmp_path / "model.json", url, stored, site.put("model.json", content)):
            assert serves(target, "m.json")


def test_large_json_in_s3_starts_from_the_cache_during_an_outage(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with cortex.load(url := bucket.put("model.json", padded(2**20))):
        proxy.fault = lambda request: 503
        assert serves(url, "m.json")


def test_several_boosters_need_a_choice(project):
    files = {f"m/{name}": saved(name, at + 1) for at, name in enumerate(NAMES)}
    with pytest.raises(ModelError, match=r'holds several models: .*"churn.txt"; choose one with'):
        cortex.load(project("predictor: {models: {path: m}}", files=files))
    assert serves(project("predictor: {models: {path: m, file: churn.JSON}}"), "m.json", 2)
    assert serves(project("predictor: {type: lightgbm, models: {path: m}}"), "m.txt", 3)


def test_each_model_in_a_folder_has_its_own_runtime(project):
    files = {"m/a/m.onnx": models.times(2), "m/b/m.txt": saved("m.txt"), "m/c/notes.txt": "to do"}
    folder = project("predictor: {models: {dir: m}}", files=files)
    assert serves(folder, "m.txt", model="b")


@pytest.mark.parametrize(
    ("model", "payload", "reply"),
    [({"m.onnx": models.times(2)}, [1], {"y": [2]}), ({"m.pkl": SCALER}, [[4]], {"output": [[1]]})],
    ids=["onnx", "pickle"],
)
def test_booster_beside_or_after_another_model_is_its_data(project, model, payload, reply):
    boosters = BESIDE | {"m.json": saved("m.json")}
    files = boosters | inside("1", model | boosters) | inside("2", boosters)
    keys = "predictor: {models: {path: m, allow_signature_change: true}}"
    with cortex.load(project(keys, files=inside("m", files)), allow_pickle=True) as api:
        assert api.predict(payload) == reply


def test_pickle_beside_a_booster_gets_an_error_that_names_both(tmp_path):
    files = {"m.ubj": saved("m.ubj"), "encoder.pkl": SCALER}
    with pytest.raises(ModelError, match=r"--allow-pickle.*m\.ubj.* predictor\.models\.file"):
        cortex.load(models.write_files(tmp_path / "m", files))


def test_examples_beside_a_file_count_unless_they_may_be_another_boosters(tmp_path):
    wrong = {"examples.jsonl": lines({"request": ROW, "response": {"prediction": [-1]}})}
    files = BESIDE | wrong | {"a.json": saved("a.json")}
    folder = models.write_files(tmp_path / "m", files)
    with pytest.raises(ModelError, match=r"examples\.jsonl"):
        cortex.load(folder / "a.json")
    models.write_files(folder, {"b.txt": saved("b.txt")})
    assert serves(folder / "a.json", "a.json")


def test_python_predictor_keeps_its_files_and_its_helper_class(project):
    code = """
        import os

        class XGBoostPredictor:
            pass

        class PythonPredictor:
            def __init__(self, model_path):
                self.names = os.listdir(model_path)

            def predict(self):
                return self.names
    """
    keys = "predictor: {path: predictor.py, models: {path: m}}"
    with cortex.load(project(keys, code, {"m/1/m.json": saved("m.json")})) as api:
        assert api.predict(None) == ["m.json"]


def test_versions_pass_the_gate_and_a_shadow_and_are_batched(project, serve):
    def version(name, factor, expected):
        example = {"request": ROW, "response": answer_of(name, expected), "tolerance": 1e-4}
        return BESIDE | {name: saved(name, factor), "examples.jsonl": lines(example)}

    top = "rollout: {mode: shadow, share: 1, min_requests: 5, tolerance: 0.01}"
    folder = project(spec(top=top), files=inside("m/1", version("m.ubj", 1, 1)))
    server = serve(folder)
    with traffic(server, ROW, callers=1) as seen:
        publish(folder / "m/2", BESIDE)
        assert "has no model, only" in server.error_of("2")
        publish(folder / "m/3", version("m.json", 2, 1))
        assert "examples.jsonl" in server.error_of("3")
        publish(folder / "m/4", version("m.json", 2, 2))
        assert "it agreed on 0 of" in server.error_of("4")
        publish(folder / "m/5", version("m.json", 1, 1))
        eventually(lambda: server.states().get("5") == "serving")
    assert {status for status, _, _ in seen} == {200}
    assert all(gives(json.loads(body), "m.ubj") for _, _, body in seen)

    rows = [ROW | {"age": age} for age in range(0, 60, 4)]
    expected = [pytest.approx(answer_of("m.json", 1, row)["prediction"]) for row in rows]

    def ask():
        assert [reply["prediction"] for _, reply in ask_together(server, rows)] == expected

    repeat_until(lambda: count_batched(server), ask)
