"""A Seldon class is recognised as a target, and Seldon's variables reach the spec."""

import json
import subprocess
import sys

import pytest

from cortex.compat.seldon import settings
from cortex.config.spec import SidePort
from cortex.config.target import load_spec
from cortex.lib.errors import SpecError
from tests.support.models import times, write_files

FOO = "class Foo:\n    def predict(self, X, names):\n        return X\n"
YAML = "predictor:\n  type: seldon\n  path: Foo.py\n"
HTTP, GRPC, SINGLE = (f"PREDICTIVE_UNIT_{x}SERVICE_PORT" for x in ("HTTP_", "GRPC_", ""))
USUAL_GRPC = SidePort(5000, is_optional=True)


@pytest.fixture
def load(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(settings, "ANNOTATIONS", tmp_path / "annotations")
    monkeypatch.chdir(tmp_path)

    def load(target="Foo", files=None, **environ):
        write_files(tmp_path, {"Foo.py": FOO} | (files or {}))
        return load_spec(target, cache, environ)

    return load


def parameters(*entries):
    listed = [dict(zip(("name", "value", "type"), each, strict=False)) for each in entries]
    return {"PREDICTIVE_UNIT_PARAMETERS": json.dumps(listed)}


@pytest.mark.parametrize(
    ("target", "files", "environ", "path"),
    [
        ("Foo", {}, {}, "Foo.py"),
        ("Foo.py", {"Foo.py": b"\xef\xbb\xbf" + FOO.replace("\n", "\r\n").encode()}, {}, "Foo.py"),
        ("other.py:Foo", {"other.py": FOO}, {}, "other.py"),
        ("pkg.mod.Foo", {"pkg/mod.py": FOO}, {}, "pkg/mod.py"),
        ("pkg.Foo", {"pkg/__init__.py": "from .mod import Foo"}, {}, "pkg/__init__.py"),
        (".", {}, {"MODEL_NAME": "Foo\r"}, "Foo.py"),
        (".", {"cortex.yaml": YAML}, {}, "Foo.py"),
        ("Foo.py", {"Foo.py": "class Foo(SeldonComponent):\n def route(s, X, n): 0"}, {}, "Foo.py"),
        ("b.py:Foo", {"b.py": FOO.replace("Foo", "Base") + "class Foo(Base): 0"}, {}, "b.py"),
    ],
)
def test_a_class_is_found(load, target, files, environ, path):
    spec = load(target, files, **environ)
    assert (spec.predictor.code.path, spec.predictor.code.class_name) == (path, "Foo")
    assert (spec.predictor.convention.name, spec.protocols.predict) == ("seldon", "seldon")


@pytest.mark.parametrize(
    ("target", "code"),
    [
        ("Foo.py", FOO + "from elsewhere import PythonPredictor"),
        ("Foo.py:Foo", "class Foo:\n def predict(self, payload, headers): 0\n def route(self): 0"),
        ("Foo.py:Foo", "class Foo:\n def predict(self, misnamed): 0"),
        ("Foo.py:Foo", "class Foo:\n def predict_batch(self, payloads): 0\n def aggregate(s): 0"),
        ("Foo.py:Foo", "class Foo(elsewhere.Base):\n def transform_input(self, x): 0"),
        ("Foo.py:Foo", "class Foo(:"),
    ],
)
def test_what_may_be_a_cortex_class_stays_one(load, target, code):
    assert load(target, {"Foo.py": code}).predictor.convention is None


def test_other_targets_are_not_recognised(load):
    assert load("m", {"m/1/model.onnx": times(1)}, MODEL_NAME="m").predictor.code is None
    with pytest.raises(SpecError, match="does not exist"):
        load("model.onnx", {"model.py": "import onnx"})


def test_parameters_get_their_types_and_the_files_own_win(load):
    given = parameters(
        ("a", "3", "INT"), ("b", 1, "double"), ("c", "YES", "BOOL"), ("d", "", "STRING")
    )
    found = load(**given).predictor.convention.parameters
    assert repr(dict(found)) == "{'a': 3, 'b': 1.0, 'c': True, 'd': ''}"
    spec = load(".", {"cortex.yaml": YAML + "  config: {a: [4]}"}, **given)
    assert spec.predictor.convention.parameters["a"] == [4]


@pytest.mark.parametrize(
    ("files", "environ", "is_old"),
    [
        ({}, {"API_TYPE": "REST"}, False),
        ({}, {"API_TYPE": "fbs"}, True),
        ({}, {"API_TYPE": "FBS", "SELDON_GENERATION": "new"}, False),
        ({}, {"SELDON_GENERATION": "Old"}, True),
        ({"requirements.txt": "numpy\nseldon-core==0.2.5\n"}, {}, True),
        ({"requirements.txt": "seldon-core==1.17.1\n"}, {}, False),
        ({"Foo.py": "from seldon_core.microservice import x\n" + FOO}, {}, True),
    ],
)
def test_the_generation_decides_what_false_means(load, files, environ, is_old):
    found = load("Foo", files, **environ, **parameters(("b", "false", "BOOL"))).predictor.convention
    assert found.is_old is found.parameters["b"] is is_old


@pytest.mark.parametrize(
    ("environ", "http", "grpc", "flatbuffers", "host"),
    [
        ({}, 9000, USUAL_GRPC, None, None),
        ({HTTP: "1", GRPC: "2", SINGLE: "3", "API_TYPE": "GRPC"}, 1, SidePort(2), None, "0.0.0.0"),
        ({"API_TYPE": "REST"}, 5000, None, None, None),
        ({SINGLE: "3"}, 3, USUAL_GRPC, None, "0.0.0.0"),
        ({SINGLE: "9000", "API_TYPE": "GRPC"}, 9001, SidePort(9000), None, "0.0.0.0"),
        ({"API_TYPE": "FBS"}, 9000, None, SidePort(5000), None),
    ],
)
def test_ports(load, environ, http, grpc, flatbuffers, host):
    spec = load(**environ)
    found = spec.listeners
    assert (spec.port, found.grpc, found.flatbuffers, found.host) == (http, grpc, flatbuffers, host)
    assert found.metrics == SidePort(6000, is_optional=True)


def test_variables_and_annotations_give_way_to_the_files_keys(load):
    lines = 'other="a=b"\r\nseldon.io/rest-timeout="1500"\r\nseldon.io/grpc-max-message-size="99"'
    environ = {"SELDON_LOG_LEVEL": "Warn", HTTP: "1", "GUNICORN_WORKERS": "3", "PERSISTENCE": "1"}

    def summary(spec):
        return spec.limits.timeout, spec.log_level, spec.port, spec.predictor.workers

    spec = load("Foo", {"annotations": lines}, **environ)
    assert (summary(spec), spec.cors_origins) == ((1.5, "warning", 1, 3), ("*",))
    assert (spec.listeners.max_message_size, spec.ignored_keys) == (99, ("PERSISTENCE",))
    keys = "  log_level: debug\n  processes_per_replica: 2\nlimits: {timeout: 9s}\n"
    keys += "networking: {local_port: 2}\ncors: {origins: []}"
    spec = load(".", {"cortex.yaml": YAML + keys}, **environ)
    assert (summary(spec), spec.cors_origins) == ((9, "debug", 2, 2), ())


def test_tracing_settings_become_opentelemetrys(load):
    assert not load(JAEGER_AGENT_HOST="agent").predictor.env
    assert load(TRACING="1", JAEGER_AGENT_HOST="agent").predictor.env == {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://agent:4318",
        "OTEL_SERVICE_NAME": "Foo",
    }
    config = "sampler: {type: probabilistic, param: 0.25}\nlocal_agent: {reporting_host: '::1'}\n"
    environ = {"TRACING": "1", "JAEGER_CONFIG_PATH": "jaeger.yml", "OTEL_SERVICE_NAME": "ours"}
    assert load("Foo", {"jaeger.yml": config + "tags: {team: 'a,b'}"}, **environ).predictor.env == {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://[::1]:4318",
        "OTEL_RESOURCE_ATTRIBUTES": "team=a%2Cb",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.25",
    }
    with pytest.raises(SpecError, match="or set OTEL_TRACES_SAMPLER"):
        load("Foo", {"jaeger.yml": "sampler: {type: remote}"}, **environ)


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({"PREDICTIVE_UNIT_PARAMETERS": "{"}, "expected JSON such as"),
        (parameters(("k",)), "expected entries as in"),
        (parameters(("k", "1", "LIST")), '"k": expected a type among'),
        (parameters(("k", "1.5", "INT")), '"k": "1.5" is not of type INT'),
        (parameters(("k", "maybe", "BOOL")), "is not of type BOOL"),
        ({HTTP: "tcp://10.0.0.1:80"}, "from 0 to 65535"),
        ({"API_TYPE": "SOAP"}, "API_TYPE: expected one of"),
        ({"SELDON_LOG_LEVEL": "loud"}, "SELDON_LOG_LEVEL: expected one of"),
        ({"SELDON_GENERATION": "2"}, 'expected "old" or "new"'),
        ({"TRACING": "2"}, "TRACING: expected true or false"),
    ],
)
def test_a_wrong_variable_is_named(load, environ, words):
    with pytest.raises(SpecError, match=words):
        load(**environ)


def test_settings_and_routes_import_nothing_heavy():
    code = "import sys, cortex.compat.seldon.settings, cortex.serve.routes; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", "google.protobuf", "flatbuffers"}.isdisjoint(loaded)
