"""A file that is not a model gets an error that says what it seems to be."""

import json
import os
import pickle
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cortex
from cortex.config.target import load_spec
from cortex.lib.client.formats import format_of, is_cut_short
from cortex.lib.errors import ModelError, SpecError, StartError
from tests.support import models
from tests.support.boosters import FRAME, booster, saved

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("was-loaded",)


@cache
def files():
    """Return a name and a content, by what the error is to say of them."""
    trees, header = booster("m.json"), b'{"w":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}'
    old_binary = bytes(136) + (15).to_bytes(8, "little") + b"binary:logistic"
    return [
        ("a CSV file; serve a model", "rows.csv", FRAME.to_csv(index=False)),
        ("a CSV file", "rows.txt", "\ufeff" + FRAME.to_csv(sep=";", lineterminator="\r\n")),
        ("a Parquet file", "rows.parquet", FRAME.to_parquet()),
        ("a notebook", "fit.ipynb", json.dumps({"cells": [], "metadata": {}}, indent=1)),
        ("neither a model nor a spec", "metrics.json", '{"auc": 0.9}'),
        ("neither a model nor a spec", "rows.json", FRAME.to_json(orient="records")),
        ("a dump of XGBoost's trees", "m.txt", "booster[0]:\n" + trees.get_dump()[0]),
        ("a dump of XGBoost's trees", "m.json", f"[\n{trees.get_dump(dump_format='json')[0]}\n]"),
        ("without its trees", "m.json", trees.save_config()),
        ("the old binary format", "m.bst", old_binary),
        ("LightGBM's dump_model", "m.json", json.dumps(booster("m.txt").dump_model())),
        ("a pickle; if you trust it", "m.sav", pickle.dumps(MakesAFolder())),
        ("a pickle; if you trust it", "m.onnx", pickle.dumps(MakesAFolder())),
        ("a PyTorch file", "m.pt", models.zipped({"m/data.pkl": "", "m/version": "3"})),
        ("a PyTorch file", "m.pkl", models.zipped({"m/data.pkl": "", "m/version": "3"})),
        ("a Keras model", "m.hdf5", b"\x89HDF\r\n\x1a\n" + bytes(64)),
        ("safetensors format", "m.safetensors", len(header).to_bytes(8, "little") + header),
        ("a CatBoost model", "m.cbm", b"CBM1" + bytes(64)),
        *(("a Git LFS pointer", name, POINTER) for name in ("m.ubj", "m.joblib", "m.onnx")),
        ("a web page", "m.onnx", "\n<!DOCTYPE html>\n<html><title>404</title></html>"),
        *(("seems to be empty", name, "") for name in ("m.txt", "m.pkl")),
        *(("is cut short", name, saved(name)[:900]) for name in ("m.txt", "m.ubj", "m.json")),
        ("in UBJSON; rename it to end in .ubj", "m.bst", saved("m.ubj")),
        ("in JSON; rename it to end in .json", "m.txt", saved("m.json")),
        ("LightGBM model; rename it to end in .txt", "m.onnx", saved("m.txt")),
        ("an ONNX graph; rename it to end in .onnx", "m.json", models.times(2)),
    ]


@pytest.mark.parametrize("is_in_a_spec", [False, True], ids=["target", "path"])
def test_error_says_what_the_file_seems_to_be(tmp_path, monkeypatch, is_in_a_spec):
    monkeypatch.chdir(tmp_path)
    for at, (expected, name, content) in enumerate(files()):
        spec = f"predictor: {{models: {{path: {name}}}}}"
        folder = models.write_files(tmp_path / str(at), {name: content, "cortex.yaml": spec})
        with pytest.raises(StartError) as caught:
            cortex.load(folder if is_in_a_spec else folder / name, allow_pickle=True).close()
        assert expected in str(caught.value), name
    assert not (tmp_path / "was-loaded").exists()


def test_folder_with_no_model_has_its_largest_file_named(tmp_path, cache):
    dump = "booster[0]:\n" + booster("m.json").get_dump()[0] + "\n" * 5000
    folder = models.write_files(tmp_path / "m", {"trees.txt": dump, "config.json": "{}"})
    with pytest.raises(SpecError, match=r"no model; .* trees\.txt seems to be a dump of XGBoost"):
        load_spec(str(folder), cache, {})


def test_weights_that_are_a_pointer_are_named(tmp_path):
    given = models.with_external_weights([2] * 100) | {"weights.bin": POINTER}
    folder = models.write_files(tmp_path / "m", given)
    with pytest.raises(ModelError, match=r"weights\.bin seems to be a Git LFS pointer"):
        cortex.load(folder)


def test_large_object_is_named_without_a_download(bucket, cache, tmp_path):
    with pytest.raises(StartError, match="too large for a spec; it seems to be a CSV file"):
        load_spec(bucket.put("rows.csv", b"age,visits\n" * 2**17), cache, {})
    assert not list(cache.root.rglob("rows.csv"))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('{"predicter": {}}', 'did you mean "predictor"'),
        ('{"name": "m",\n "predictor": }', ":2: malformed JSON"),
        ("cors: {origins: [a, b]}\nlimits: {tmeout: 1, b: 2}\n", 'did you mean "timeout"'),
    ],
)
def test_spec_with_a_mistake_is_still_taken_for_a_spec(tmp_path, cache, content, problem):
    (path := tmp_path / ("spec.json" if content[0] == "{" else "spec")).write_text(content)
    with pytest.raises(SpecError, match=problem):
        load_spec(str(path), cache, {})


@pytest.mark.parametrize("name", ["m.txt", "m.ubj"])
def test_booster_that_lacks_any_of_its_trees_is_cut_short(tmp_path, name):
    whole, path = saved(name), tmp_path / name
    for size in (*range(40, len(whole) - 40, 13), len(whole)):
        path.write_bytes(whole[:size])
        assert is_cut_short(path) == (size < len(whole)), size


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(st.sampled_from(["name", "predictor", "id", "apis"]), st.text(), min_size=1))
def test_json_with_the_keys_of_a_spec_is_never_taken_for_a_model(value):
    assert format_of(json.dumps(value).encode()).suffix is None
