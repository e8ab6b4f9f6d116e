"""Reading a cortex.yaml or a stored spec: defaults, formats, ids and the messages for mistakes."""

import json

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cortex.config.keys import Duration, Section, Size, keys_of
from cortex.config.predictor_spec import ModelKeys, NamedModelKeys
from cortex.config.spec import Limits
from cortex.config.target import load_spec
from cortex.lib.errors import SpecError, StorageError
from tests.support.specs import error_of, read

OWN = """\
name: iris
predictor:
  type: onnx
  path: predictor.py
  models:
    path: s3://models/iris/
  config: {threshold: 0.5}
tracker: {model_type: classification, key: label}
"""
STORED = {
    "name": "iris",
    "id": "a1",
    "key": "apis/iris/a1/spec.msgpack",
    "project_key": "projects/p1.zip",
    "metadata_root": "apis/iris/a1/metadata",
    "endpoint": "/iris",
    "file_path": "cortex.yaml",
    "tracker": None,
    "compute": {"cpu": "200m", "mem": None},
    "predictor": {
        "type": "onnx",
        "path": "predictor.py",
        "model": "s3://models/iris.onnx",
        "signature_key": None,
        "python_path": None,
        "config": {},
        "env": {},
    },
}


def test_own_spec_gets_our_defaults_and_is_frozen():
    spec = read(OWN)
    assert (spec.name, spec.compat, spec.port, spec.debug) == ("iris", None, 8888, True)
    assert (spec.limits.max_body_size, spec.limits.timeout) == (64 * 2**20, 60)
    assert (spec.predictor.threads, spec.predictor.missing_values) == (1, "auto")
    assert (spec.predictor.code.project, spec.cors_origins) == ("/project", ())
    with pytest.raises(AttributeError):
        spec.name = "other"
    with pytest.raises(TypeError):
        spec.predictor.config["threshold"] = 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (OWN, (32, 0, True)),
        (OWN + "batching: AUTO", (32, 0, True)),
        (OWN + "batching: on", (32, 0, False)),
        (OWN + "batching: 'On'", (32, 0, False)),
        (OWN + "batching: off", None),
        (OWN + "batching: 'Off'", None),
        (OWN + "batching: {max_wait: 2ms}", (32, 0.002, False)),
        ("- {name: a, predictor: {type: python, path: p.py}}", None),
        ("- {name: a, predictor: {type: python, path: p.py}, batching: auto}", (32, 0, True)),
    ],
)
def test_batching(text, expected):
    found = read(text).batching
    assert (found and (found.max_batch_size, found.max_wait, found.is_auto)) == expected


@pytest.mark.parametrize(
    ("keys", "top", "problem"),
    [
        ("", "batching: {max_batch_size: 0}", "a whole number from 1 to 1024"),
        ("", "batching: {max_wait: 2m}", "at most 60s"),
        ("", "batching: {max_size: 2}", 'did you mean "max_batch_size"'),
        ("", "batching: sometimes", "batching"),
        ("server_side_batching: {max_batch_size: 2, batch_interval: 1s}", "batching: off", "both"),
        ("server_side_batching: {max_batch_size: x, batch_interval: 1s}", "", "1 to 1024"),
        ("server_side_batching: {max_batch_size: 2, batch_interval: x}", "", "batch_interval"),
    ],
)
def test_wrong_batching_is_named(keys, top, problem):
    assert problem in error_of(f"predictor: {{path: p.py, {keys}}}\n{top}")


@pytest.mark.parametrize(
    "data",
    [
        OWN.encode("utf-8-sig"),
        OWN.encode("utf-16"),
        OWN.replace("\n", "\r\n").encode(),
        ("---\n" + OWN + "---\n").encode(),
        OWN.replace("type: onnx", "Type: ONNX").replace("model_type", "Model-Type").encode(),
        json.dumps(yaml.safe_load(OWN), indent="\t").encode(),
        msgspec.msgpack.encode(yaml.safe_load(OWN)),
    ],
)
def test_every_spelling_gives_the_same_spec(data):
    assert read(data) == read(OWN)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "  treads_per_process: 2",
            'cortex.yaml:3: unknown key "treads_per_process" in predictor; '
            'did you mean "threads_per_process"?',
        ),
        ("config: {}", 'cortex.yaml:3: unknown key "config"; it belongs under "predictor"'),
        (
            "  tracker: {}",
            'cortex.yaml:3: unknown key "tracker" in predictor; it belongs beside',
        ),
        (
            "  type: onxx",
            '"xgboost", got "onxx"; did you mean "onnx"?',
        ),
        (
            "  threads_per_process: 0",
            ":3: predictor.threads_per_process: expected a whole number from 1",
        ),
        ("tracker:\n  key: a", ':3: tracker: the key "model_type" is required'),
        ("limits:\n  timeout: 60", ":4: limits.timeout: expected a duration with its unit"),
        ("limits:\n  max_body_size: big", ":4: limits.max_body_size: expected a size"),
        ("  path: q.py", ':3: malformed YAML: the key "path" is given twice'),
        ("name:\xa0iris\ndebug: true", "the file has no-break spaces"),
        ("\ttype: onnx", "use spaces, not tabs"),
        ("  env: {CORTEX_X: 1}", ':3: predictor.env: "CORTEX_X": the prefix CORTEX_ is reserved'),
        ("  python_path: ../lib", ":3: predictor.python_path: expected a path inside the project"),
        ("  type: onnx", ':1: predictor: type onnx needs "models'),
        ("  models: {path: 'gcs://b/m'}", ":3: predictor.models.path: gcs:// is not supported"),
        ("  models: {path: 's3:/b/m'}", "write s3://bucket/key"),
        ("  protobuf_path: ../a.proto", ":3: predictor.protobuf_path: expected a path inside"),
        ("  server_side_batching: {max_batch_size: 2}", 'expected "max_batch_size" and "batch_int'),
        ("  models: {dir: m, path: n}", ':3: predictor.models: give one of "model", "path"'),
        ("  models: {file: m.onnx}", ':3: predictor.models: one of "path", "paths" and "dir"'),
        ("  models: {dir: m, cache_size: 3, disk_cache_size: 2}", "that is at least as large"),
        ("  models: [{name: a, path: m}, {name: a, path: n}]", 'the name "a" is given twice'),
        ("  models:\n  - {name: a, pth: m}", ':4: unknown key "pth" in predictor.models; did you'),
        ("  models: [{name: ../a, path: m}]", "predictor.models.name: expected up to 128 letters"),
        ("  model: a\n  model_path: b", ':4: predictor.model_path: give "model" or "model_path"'),
        ("  type: tensorflow", 'type tensorflow needs "models: {path: ...}" or "tf_serving'),
        ("  tf_serving: {address: 'http://a:8501'}", "address: expected the host and gRPC port"),
        ("  tf_serving: {address: 8500}", "address: expected the host and gRPC port"),
        ("  tf_serving: {model_name: m}", '"address" or --tf-serve-port is required'),
        ("model: m.onnx", ":3: model: this is a key of Cortex 0.11 or earlier; say it under"),
        ("statsd: {tags: [{a: '{nme}'}]}", ":3: statsd.tags: expected one of {app}, {name}"),
        ("limits: {drain_delay: 9s, shutdown_grace: 9s}", "more than drain_delay (9s)"),
        ("limits: {read_timeout: 0}", ":3: limits.read_timeout: expected a duration above zero"),
        ("limits: {max_json_depth: 2000}", "expected a whole number from 1 to 1024"),
        ("cors: {origins: [app.example]}", ':3: cors.origins: expected "*" or an origin'),
        ("name: a b", ":3: name: expected up to 128 letters"),
        ("endpoint: /healthz", ":3: endpoint: /healthz is a route of the server's"),
        ("spec_version: 2", ":3: spec_version is 2, and this Cortex Serve reads 1; upgrade it"),
        ("compat: old", ':3: compat: expected a release of Cortex from "0.9" to "0.33"'),
    ],
)
def test_mistake_gives_file_line_and_way_out(lines, message):
    assert message in error_of(f"predictor:\n  path: p.py\n{lines}\n")


def test_mistake_in_json_gives_its_line():
    text = '{\n\t"predictor": {\n\t\t"pth": "p.py"\n\t}\n}'
    assert error_of(text, source="spec.json").startswith('spec.json:3: unknown key "pth"')
    assert error_of('{\n"a": 1,,\n}', source="spec.json").startswith("spec.json:2: malformed JSON")


def test_unquoted_values_mean_what_they_say():
    spec = read("""
        name: 007
        predictor:
          path: p.py
          env: {RELEASE: 1.10, FLAG: true}
          config: {rate: 1e-5, at: 12:30, day: 2024-01-02, zip: 01234}
    """)
    assert spec.name == "007"
    assert spec.predictor.env == {"RELEASE": "1.10", "FLAG": "true"}
    assert spec.predictor.config == {
        "rate": 1e-5,
        "at": "12:30",
        "day": "2024-01-02",
        "zip": "01234",
    }


def test_providers_take_options():
    spec = read("predictor: {model: m.onnx, providers: [{cuda: {device_id: 1}}, cpu]}")
    assert spec.predictor.providers == (("cuda", {"device_id": "1"}), ("cpu", {}))


def test_list_is_a_cortex_file():
    text = """
        - {name: a, predictor: {type: python, path: a.py}, compute: {cpu: 1}}
        - {name: b, predictor: {type: python, path: b.py, config: {waitress_threads: 1}}}
    """
    spec = read(text, api="a")
    assert (spec.compat, spec.endpoint, spec.ignored_keys) == ("0.13", "/a", ("compute",))
    assert (spec.predictor.threads, spec.predictor.missing_values) == (4, "nan")
    assert (spec.limits.timeout, spec.cors_origins) == (None, ("*",))
    assert read(text, api="b").predictor.threads == 1
    assert read(text, api="a", CORTEX_VERSION="0.12.0").compat == "0.12"
    assert 'holds the APIs "a", "b"; choose one with --api' in error_of(text)
    assert 'no API named "c"' in error_of(text, api="c")


def test_deployment_entry_means_0_12():
    spec = read("""
        - {kind: deployment, name: shop}
        - {kind: api, name: a, predictor: {type: python, path: a.py}}
    """)
    assert (spec.compat, spec.app_name, spec.endpoint) == ("0.12", "shop", "/shop/a")


def test_workers_and_their_share_of_cortexs_concurrency():
    plain = "- {name: a, kind: RealtimeAPI, predictor: {type: python, path: p.py%s}%s}"
    scaled = plain % (", processes_per_replica: 3", ", autoscaling: {max_replica_concurrency: 10}")
    older = plain % ("", ", autoscaling: {workers_per_replica: 2}")
    specs = [read(text) for text in (plain % ("", ""), scaled, older)]
    assert [(x.predictor.workers, x.limits.max_in_flight) for x in specs] == [
        (1, 1025),
        (3, 4),
        (2, 1025),
    ]
    assert {(x.id, x.ignored_keys) for x in specs} == {(specs[0].id, ())}


@pytest.mark.parametrize(
    ("limits", "hang_timeout", "grace"),
    [
        ("", 300, 30),
        ("timeout: 10m, drain_delay: 45s", 1200, 75),
        ("timeout: 0", None, 30),
        ("hang_timeout: 2s, shutdown_grace: 5s", 2, 5),
        ("hang_timeout: 0", None, 30),
    ],
)
def test_default_time_limits_leave_room_for_those_that_are_set(limits, hang_timeout, grace):
    found = read(f"{OWN}limits: {{{limits}}}").limits
    assert (found.hang_timeout, found.shutdown_grace) == (hang_timeout, grace)
    assert found.idle_timeout == 120  # longer than the 60 s of AWS's balancers and nginx


def test_default_id_outlasts_additions_to_the_schema():
    """An id must not change, as dashboards and stored classes are filed under it."""
    assert read("predictor: {path: p.py}").id == "a553bc8675562c95"
    assert (
        read("{name: b, predictor: {models: {path: m}}, limits: {timeout: 1s}}").id
        == "85af4a94850b3901"
    )
    assert read("predictor: {path: p.py, signature_key: k}").id != "a553bc8675562c95"


@pytest.mark.parametrize(
    ("text", "api_id"),
    [
        ("predictor: {path: p.py, models: [{name: a, path: m, nireq: 1}]}", "e0d8a7b01169f91a"),
        ("predictor: {tf_serving: {address: a, tls: {ca_file: c}}}", "54431b8457249fb2"),
        (
            "predictor: {path: p.py, threads_per_process: 1, dependencies: {pip: r}}",
            "f278e3c30510bb91",
        ),
        (
            "{predictor: {model: m}, batching: {max_wait: 1ms}, rollout: {mode: shadow}}",
            "50b54f5c1ef62c73",
        ),
        ("{predictor: {model: m}, capture: {to: c}, cors: {origins: ['*']}}", "31dee60e449e759a"),
        (
            "{predictor: {model: m}, async: true, queue: {lease: 2s}, jobs: {max_tries: 3}}",
            "f41d7792b5023994",
        ),
        (
            "{predictor: {model: m}, statsd: {status: s}, protocols: {ovms: true}}",
            "384f84616d5745c6",
        ),
        (
            "[{onnx: {model: m}, local_port: 1, monitoring: {model_type: regression}}]",
            "fafd0446fd7c0add",
        ),
    ],
)
def test_default_id_outlasts_renamed_classes_and_fields(text, api_id):
    assert read(text).id == api_id


@pytest.mark.parametrize("keys", ["home: /x", "limits: {max_in_flight: 1}", "port: 1", "http: {}"])
def test_field_that_loading_works_out_is_no_key(keys):
    assert "unknown key" in error_of(OWN + keys)


@pytest.mark.parametrize("encode", [msgspec.msgpack.encode, msgspec.json.encode])
def test_stored_spec_is_told_by_content_and_follows_its_keys(encode, bucket, cache):
    spec = load_spec(bucket.put("apis/iris/a1/spec", encode(STORED)), cache, {})
    assert (spec.compat, spec.id) == ("0.13", "a1")
    assert spec.predictor.code.project == f"{bucket.url}/projects/p1.zip"
    assert spec.metadata_root == f"{bucket.url}/apis/iris/a1/metadata"


def test_stored_spec_in_a_local_copy_of_the_bucket():
    spec = read(json.dumps(STORED), folder="/copy/apis/iris/a1")
    assert spec.predictor.code.project == "/copy/projects/p1.zip"


def test_spec_version_makes_a_stored_spec_ours():
    stored = {key: value for key, value in STORED.items() if key != "file_path"}
    assert read(json.dumps(stored | {"spec_version": 1})).compat is None
    assert 'unknown key "file_path"' in error_of(json.dumps(STORED | {"spec_version": 1}))


def test_large_object_is_not_downloaded_as_a_spec(bucket, cache):
    with pytest.raises(StorageError, match="too large for a spec"):
        load_spec(bucket.put("model", bytes(2**20 + 1)), cache, {})


def test_models_and_classes_are_named_after_their_files(tmp_path, cache):
    (tmp_path / "churn/3").mkdir(parents=True)
    for name in ("churn/3/model.onnx", "My Model.ONNX", "app.py"):
        (tmp_path / name).touch()
    assert load_spec(str(tmp_path / "My Model.ONNX"), cache, {}).name == "My-Model"
    assert load_spec(str(tmp_path / "churn/3"), cache, {}).name == "churn"
    spec = load_spec(f"{tmp_path}/app.py:Scorer", cache, {})
    assert (spec.name, spec.predictor.code.class_name) == ("app", "Scorer")


def test_small_file_cannot_stand_for_a_huge_one():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "more than 200,000 values" in error_of("\n".join(["l0: &l0 [1]", *levels]))
    merges = [f"l{n}: &l{n} {{<<: [{', '.join([f'*l{n - 1}'] * 9)}]}}" for n in range(1, 12)]
    assert 'unknown key "l0"' in error_of("\n".join(["l0: &l0 {a: 1}", *merges]))
    assert "levels deep" in error_of("a: &a [*a]")
    assert "levels deep" in error_of("[" * 5000)


def test_units():
    assert [Duration.parse(x) for x in ("0", "50ms", "1m30s", "0.5H")] == [0, 0.05, 90, 1800]
    assert [Size.parse(x) for x in (10, "1k", "64Mi", "1.5 GB")] == [10, 1000, 2**26, 1.5e9]


SECTIONS = [
    each for each in Section.__subclasses__() if each.__module__.startswith("cortex.config")
]
SECTIONS += [ModelKeys, NamedModelKeys]
KEYS = st.sampled_from(sorted({key for each in SECTIONS for key in keys_of(each)}))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def loads_or_names_the_file(data):
    try:
        assert read(data).name
    except SpecError as error:
        assert str(error).startswith("cortex.yaml")


@given(KEYS, VALUES, st.booleans(), st.booleans())
def test_any_value_under_any_key_loads_or_is_refused(key, value, in_predictor, as_list):
    entry = {"name": "a", "predictor": {"path": "p.py"}}
    (entry["predictor"] if in_predictor else entry)[key] = value
    loads_or_names_the_file(yaml.safe_dump([entry] if as_list else entry).encode())


@given(
    st.dictionaries(
        st.sampled_from(list(keys_of(Limits))),
        st.sampled_from([0, 1, -1, 10**30, "0s", "1ns", "1h", "1Ki", "0.1", "9" * 15 + "Ti"])
        | VALUES,
        max_size=2,
    )
)
def test_any_limits_load_or_are_refused(limits):
    loads_or_names_the_file(OWN.encode() + yaml.safe_dump({"limits": limits}).encode())


@given(st.sampled_from([OWN.encode(), msgspec.msgpack.encode(STORED)]), st.data())
def test_damaged_file_loads_or_is_refused(whole, data):
    at = data.draw(st.integers(0, len(whole)))
    loads_or_names_the_file(whole[:at] + data.draw(st.binary(max_size=4)) + whole[at + 1 :])
