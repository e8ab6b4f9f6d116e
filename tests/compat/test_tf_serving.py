"""TF Serving's and OVMS's lists of models, as targets and as replacements while serving."""

import json
import pickle
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.compat.tf_serving import with_model_list
from cortex.config.predictor_spec import Choice
from cortex.config.target import load_spec
from cortex.lib.client.settings import OpenVinoSpec
from cortex.lib.errors import SpecError
from cortex.lib.protos.messages import message
from tests.support.models import write_files

Config = message("tensorflow.serving.ModelServerConfig")

MODELS_CONFIG = """\
# Two models.
model_config_list {
  config {
    name: 'churn'
    base_path: "/models/" "churn"
    model_platform: "tensorflow"
    model_version_policy { specific { versions: 1 versions: [2, 3] } }
    version_labels { key: 'Stable' value: 1 }
    logging_config { sampling_config { sampling_rate: 1e-2 } }
  },
  config: < name: "fraud"; base_path: "fraud" model_type: TENSORFLOW
    model_version_policy: { latest { num_versions: 2 } } >
}
"""


def ovms(*configs, **top):
    return json.dumps({"model_config_list": [{"config": x} for x in configs], **top}, indent=1)


def one(fields):
    return f"model_config_list {{\n config {{ name: 'm' base_path: '/m' {fields} }} }}"


def serialized(*configs):
    return Config(model_config_list={"config": configs}).SerializeToString()


@pytest.fixture
def load(tmp_path, cache):
    def load(content, name="models.config"):
        return load_spec(str(write_files(tmp_path / "site", {name: content}) / name), cache, {})

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("models.config", MODELS_CONFIG),
        ("list.pbtxt", b"\xef\xbb\xbf" + MODELS_CONFIG.replace("\n", "\r\n").encode()),
        ("MODELS", MODELS_CONFIG.replace("base_path", "Base_Path").encode("utf-16")),
    ],
)
def test_a_models_config_is_known_by_its_content(load, tmp_path, name, content):
    spec = load(content, name)
    assert [(x.name, x.path, x.choice) for x in spec.predictor.models.named] == [
        ("churn", "/models/churn", Choice(None, ("1", "2", "3"), (("stable", "1"),))),
        ("fraud", str(tmp_path / "site/fraud"), Choice(2)),
    ]
    assert spec.ignored_keys == ("model_platform", "logging_config", "model_type")
    assert (spec.name, spec.protocols.any_signature, spec.protocols.ovms) == ("site", True, False)


def test_an_ovms_config_gives_its_settings(load):
    first = {
        "name": "a",
        "base_path": "azure://models/a",
        "model_version_policy": {"all": {}},
        "batch_size": "Auto",
        "nireq": 4,
        "target_device": "auto:gpu,cpu",
        "plugin_config": {"CPU_THROUGHPUT_STREAMS": 2, "perf_count": False},
        "allow_cache": True,
    }
    second = {
        "name": "b",
        "base_path": "s3://models/b",
        "model_version_policy": '{"latest": {"num_versions": 3}}',
        "shape": {"x": "(1, -1, 2:8)", "y": [4], "z": "auto"},
        "layout": "nhwc:NCHW",
        "batch_size": 0,
    }
    spec = load(ovms(first, second, pipeline_config_list=[{}], monitoring={}), "config.json")
    a, b = spec.predictor.models.named
    properties = '{"NUM_STREAMS": "2", "PERF_COUNT": "NO"}'
    assert (a.path, a.choice, b.choice) == ("az://models/a", Choice(None), Choice(3))
    assert a.openvino == OpenVinoSpec("auto", (), (), 4, "AUTO:GPU,CPU", properties)
    assert b.openvino == OpenVinoSpec(
        shape=(("x", ((1, 1), (-1, -1), (2, 8))), ("y", ((4, 4),)), ("z", "auto")),
        layout=(("", ("NHWC", "NCHW")),),
    )
    assert (spec.predictor.type, spec.protocols.ovms) == ("openvino", True)
    assert spec.ignored_keys == ("allow_cache", "pipeline_config_list")
    assert pickle.loads(pickle.dumps(spec.predictor.models)) in {spec.predictor.models}


def test_our_own_file_takes_the_same_settings(load):
    paths = "[{name: a, path: a}, {name: b, path: b, nireq: 1}]"
    spec = load(f"predictor: {{models: {{batch_size: 8, nireq: 2, paths: {paths}}}}}", "c.yaml")
    assert spec.predictor.type == "openvino"
    assert [x.openvino for x in spec.predictor.models.named] == [
        OpenVinoSpec((8, 8), nireq=2),
        OpenVinoSpec((8, 8), nireq=1),
    ]
    with pytest.raises(SpecError, match='shape: it needs "type: openvino"'):
        load("predictor: {type: onnx, models: {path: a, shape: auto}}", "c.yaml")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("config { name: 'm' }", "expected it to start with model_config_list {"),
        ("model_config_list {\n config {", ':2: expected a field\'s name or "}", got the end'),
        ("model_config_list {\n config { name: 'm }}", ":2: a string is not closed"),
        ("model_config_list { config { name: \u201cm\u201d }}", "use straight quotes"),
        ("model_config_list { config { base_path: 'C:\\models' }}", "write a backslash as"),
        ("model_config_list {" + " a {" * 100, "nested more than 64"),
        ("model_config_list { confg {} }", 'expected "config" in model_config_list, got "confg"'),
        ("model_config_list { config { name: 'm' basepath: 'x' }}", 'is "basepath" meant?'),
        ("model_config_list {" + "config { name: 'm' base_path: 'x' }" * 2 + "}", "given twice"),
        ("model_config_list {" + "config {}" * 1001 + "}", "at most 1,000 models"),
        ("model_config_list { config { name: '../m' base_path: 'x' }}", "name: expected up to"),
        (one("model_version_policy { newest {} }"), ':2: model "m": model_version_policy: exp'),
        (one("model_version_policy { all {} latest {} }"), "model_version_policy: expected"),
        (one("model_version_policy { latest { num_versions: -1 } }"), "model_version_policy: e"),
        (one("version_labels { key: 'a' value: x }"), 'version_labels: "a": expected a number'),
        (one("name: 'n'"), "name: expected one text"),
        (ovms({"name": "m", "base_path": "hdfs://m"}), ':6: model "m": base_path: hdfs:// is not'),
        (ovms({"name": "m", "base_path": "m", "shape": "(1,x)"}), ':7: model "m": shape: exp'),
        (ovms({"name": "m", "base_path": "m", "batch_size": "8:2"}), "batch_size: expected"),
        (ovms({"name": "m", "base_path": "m", "nireq": -1}), "nireq: expected a whole number"),
        (ovms({"name": "m", "base_path": "m", "mean": "[1,2,3]"}), "mean: it is not supported"),
        ('{"model_config_list": [{"name": "m"}]}', 'expected [{"config": {"name"'),
    ],
)
def test_a_mistake_is_named(load, content, expected):
    with pytest.raises(SpecError) as raised:
        load(content)
    assert expected in str(raised.value)


def test_a_folder_stands_for_its_list_unless_it_is_a_model(tmp_path, cache):
    def is_a_list(files):
        spec = load_spec(str(write_files(tmp_path / "site", files)), cache, {})
        return not spec.predictor.models.is_single

    others = {"batching.config": "max_batch_size { value: 8 }", "config.json": '{"layers": 6}'}
    assert not is_a_list({"m/1/model.onnx": "", **others})
    assert is_a_list({"models.config": one("")})
    with pytest.raises(SpecError, match=r'lists of models: "config\.json", "models\.config"'):
        is_a_list({"config.json": ovms()})
    assert not is_a_list({"1/model.onnx": ""})


def test_a_list_in_s3_costs_what_any_spec_does(bucket, proxy, cache):
    url = bucket.put("site/config.json", ovms({"name": "m", "base_path": "m"}).encode())
    assert load_spec(url, cache, {}).predictor.models.named[0].path == f"{bucket.url}/site/m"
    assert [each.method for each in proxy.seen] == ["HEAD", "GET"]


def test_reading_a_list_imports_nothing_heavy(tmp_path):
    write_files(tmp_path, {"models.config": MODELS_CONFIG, "config.json": ovms()})
    script = """if True:
        import pathlib, sys, threading
        from cortex.config.target import DownloadCache, load_spec
        from cortex.lib.storage.stores import Stores
        for name in ("models.config", "config.json"):
            load_spec(name, DownloadCache(pathlib.Path("cache"), Stores()), {})
        print({"numpy", "google.protobuf", "openvino"} & {*sys.modules}, threading.active_count())
    """
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"set() 1\n"


def test_a_new_list_keeps_what_the_message_cannot_say(load):
    spec = load(ovms({"name": "a", "base_path": "a", "batch_size": 2}), "config.json")
    first = {"name": "a", "base_path": "/a", "version_labels": {"old": 1}}
    second = {"name": "b", "base_path": "s3://m/b", "model_version_policy": {"all": {}}}
    new = with_model_list(spec, serialized(first, second))
    assert [(x.name, x.path, x.choice, x.openvino) for x in new.predictor.models.named] == [
        ("a", "/a", Choice(1, (), (("old", "1"),)), OpenVinoSpec((2, 2))),
        ("b", "s3://m/b", Choice(None), OpenVinoSpec()),
    ]
    assert (new.name, new.id) == (spec.name, spec.id)


@pytest.mark.parametrize(
    ("predictor", "config", "expected"),
    [
        ("path: p.py", serialized(), "its predictor loads its own"),
        ("path: p.py, model: m", serialized(), "is written for one model"),
        ("tf_serving: {address: localhost}", serialized(), "a TF Serving runs them"),
        ("model: m", b"", "model_config_list is required"),
        ("model: m", b"\xff", "not a ModelServerConfig"),
        ("model: m", serialized({"name": "a", "base_path": "a"}), "expected an absolute path"),
        ("model: m", serialized({"base_path": "/a"}), "model 1: name: it is required"),
    ],
)
def test_a_new_list_that_makes_no_sense_is_refused(load, predictor, config, expected):
    with pytest.raises(SpecError, match=expected):
        with_model_list(load(f"predictor: {{{predictor}}}", "cortex.yaml"), config)


@settings(max_examples=100)
@given(
    st.lists(
        st.tuples(st.integers(0, len(MODELS_CONFIG)), st.text("{}<>[]:,'\"\\#x1 ", max_size=2)),
        max_size=3,
    )
)
def test_a_damaged_file_is_read_or_refused(load, edits):
    text = MODELS_CONFIG
    for at, piece in edits:
        text = text[:at] + piece + text[at + 1 :]
    with suppress(SpecError):
        assert all(model.name and model.path for model in load(text).predictor.models.named)
