"""Every spelling that Cortex had, and which release each is taken for."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.errors import SpecError
from tests.support.specs import read

APP = "- {kind: deployment, name: shop}\n- {kind: api, name: a, "


def listed(keys, top=""):
    return f"- {{name: a, {top} predictor: {{path: p.py, {keys}}}}}"


@pytest.mark.parametrize(
    ("text", "release"),
    [
        (APP + "model: s3://b/m, request_handler: p.py, tf_signature_key: k}", "0.9"),
        (APP + "tensorflow: {model: s3://b/m, request_handler: p.py, signature_key: k}}", "0.11"),
        (
            APP + "predictor: {type: tensorflow, path: p.py, model: s3://b/m, signature_key: k}}",
            "0.12",
        ),
        (listed("type: tensorflow, model: s3://b/m, signature_key: k"), "0.13"),
        (listed("type: tensorflow, model_path: s3://b/m, signature_key: k"), "0.18"),
        (
            listed("type: tensorflow, models: [{name: n, model_path: s3://b/m, signature_key: k}]"),
            "0.18",
        ),
        (
            listed(
                "type: tensorflow, models: {signature_key: k, paths: [{name: n, model_path: s3://b/m}]}",
                "kind: RealtimeAPI,",
            ),
            "0.33",
        ),
        (
            listed(
                "type: TensorFlow, models: {signature_key: j, "
                "paths: [{name: n, path: s3://b/m, signature_key: k}]}",
                "Kind: realtimeapi,",
            ),
            "0.33",
        ),
        (
            listed(
                "type: tensorflow, models: {path: s3://b/m, signature_key: k}", "kind: SyncAPI,"
            ),
            "0.33",
        ),
    ],
)
def test_every_spelling_names_the_same_model(text, release):
    spec = read(text)
    (model,) = spec.predictor.models.named
    assert (spec.emulates, spec.predictor.type) == (f"Cortex {release}", "tensorflow")
    assert (spec.predictor.code.path, model.path, model.signature_key) == ("p.py", "s3://b/m", "k")


def test_keys_that_moved():
    top = "endpoint: /e, local_port: 1, monitoring: {model_type: regression},"
    spec = read(listed("type: python", top + "autoscaling: {threads_per_worker: 3, window: 60s},"))
    assert (spec.endpoint, spec.port, spec.tracker.model_type) == ("/e", 1, "regression")
    assert (spec.predictor.threads, spec.ignored_keys) == (3, ("autoscaling.window",))
    assert read(listed("config: {waitress_max_request_body_size: 9}")).limits.max_body_size == 9
    assert read(APP + "model: m.ONNX}").predictor.type == "onnx"
    assert read(listed("multi_model_reloading: {dir: m}")).predictor.models.folder == "/project/m"


def test_mistake_is_reported_under_the_files_own_key():
    with pytest.raises(SpecError, match=r"yaml:2: onnx\.request_handler: expected a path inside"):
        read(APP + "onnx: {model: m.onnx, request_handler: ../p.py}}")


@pytest.mark.parametrize(
    ("stated", "release"),
    [
        ("0.10.3", "0.10"),
        ("v0.20.0", "0.20"),
        ("0.4.0", "0.9"),
        ("0.42.1", "0.33"),
        ("master", "0.13"),
    ],
)
def test_no_release_is_refused(stated, release):
    assert read(listed(""), CORTEX_VERSION=stated).compat == release


def test_compat_beats_the_variable_and_keeps_its_zero():
    assert read(listed("", "compat: 0.20,"), CORTEX_VERSION="0.33.0").compat == "0.20"


def test_the_whole_file_decides_and_a_splitter_is_no_api():
    spec = read(listed("") + "\n- {name: s, kind: TrafficSplitter, apis: [{name: a, weight: 100}]}")
    assert (spec.name, spec.compat, spec.predictor.threads) == ("a", "0.33", 1)
    assert (spec.metrics.statsd_port, read(listed("image: i")).metrics.statsd_port) == (9125, 8125)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            "- {name: a, kind: RealtimeAPI, handler: {path: h.py}}",
            'Rename "handler" to "predictor"',
        ),
        ("- {name: a, kind: RealtimeAPI, pod: {containers: []}}", 'Replace "pod" with "predictor'),
    ],
)
def test_file_that_cannot_be_served_says_why(text, advice):
    with pytest.raises(SpecError, match=advice):
        read(text)


def test_variables_beat_the_file():
    spec = read(
        listed("type: tensorflow, python_path: lib, log_level: error, tf_serving: {address: far}"),
        CORTEX_TF_SERVING_HOST="::1",
        CORTEX_PYTHON_PATH="/mnt/project/src",
        CORTEX_LOG_LEVEL="DEBUG",
        CORTEX_DEPENDENCIES_PIP="more.txt",
        CORTEX_PROCESSES_PER_REPLICA="2",
    )
    code = spec.predictor.code
    assert (spec.predictor.tf_serving.address, spec.log_level) == ("[::1]:9000", "debug")
    assert (code.python_path, code.dependencies.pip) == ("/mnt/project/src", "more.txt")
    assert (spec.predictor.workers, spec.ignored_keys) == (2, ())
    assert read(listed("tf_serving: {address: far}")).predictor.tf_serving.address == "far:8500"


def test_metric_names_and_tags_can_be_set():
    statsd = read(listed("", "statsd: {latency: api.ms, tags: {api: '{name}', team: 7}},")).statsd
    assert (statsd.names.latency, statsd.names.status) == ("api.ms", "StatusCode")
    assert statsd.tag_sets == (("api:a", "team:7"),)


CONTEXT = {
    "id": "c",
    "key": "k",
    "project_key": "p.zip",
    "app": {"name": "shop"},
    "cluster_config": {"api_version": "0.11.0"},
    "apis": {"a": {"id": "a1", "onnx": {"model": "s3://b/m.onnx", "request_handler": "h.py"}}},
}
ANY = st.recursive(
    st.none() | st.booleans() | st.integers(0, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@given(st.data(), ANY)
def test_context_with_any_value_loads_or_is_refused(data, value):
    context = json.loads(json.dumps(CONTEXT))
    api = context["apis"]["a"]
    section = data.draw(
        st.sampled_from([context, context["app"], context["apis"], api, api["onnx"]])
    )
    section[data.draw(st.sampled_from(sorted(section)))] = value
    try:
        assert read(msgspec.msgpack.encode(context)).name
    except SpecError as error:
        assert str(error).startswith("cortex.yaml")
