"""Recognising an MLServer folder and reading its settings, neither of which needs MLServer."""

import json
from importlib.util import find_spec

import pytest

from cortex.compat.mlserver.settings import MlServerSettings, find
from cortex.config.spec import Listeners, SidePort
from cortex.config.target import load_spec
from cortex.lib.errors import SpecError
from tests.support import models

MODEL = {"a/model-settings.json": '{"implementation": "model.Model"}'}
without_the_extra = pytest.mark.skipif(bool(find_spec("mlserver")), reason="mlserver is installed")


@pytest.fixture
def folder(tmp_path):
    return lambda files: models.write_files(tmp_path / "shop", files)


@pytest.fixture
def read(folder, cache):
    def read(files=MODEL, settings=None, target="", **environ):
        given = {} if settings is None else {"settings.json": json.dumps(settings, indent=1)}
        return load_spec(str(folder(files | given) / target), cache, environ)

    return read


def test_folder_takes_the_default_ports_and_its_only_models_name(read):
    spec = read()
    assert (spec.name, spec.port, spec.predictor.workers) == ("a", 8080, 1)
    assert spec.listeners == Listeners(grpc=SidePort(8081, True), metrics=SidePort(8082, True))
    assert spec.predictor.convention == MlServerSettings("mlserver")
    assert (spec.predictor.threads, spec.limits.max_in_flight) == (64, 64 + 1024)
    assert read({"b/1/model-settings.json": '{"name": "b"}'}).name == "shop"


@pytest.mark.parametrize(
    ("target", "project", "path"),
    [("settings.json", "shop", "."), ("a/model-settings.json", "a", "model-settings.json")],
)
def test_either_file_is_a_target(read, target, project, path):
    code = read(settings={}, target=target).predictor.code
    assert (code.project.rpartition("/")[2], code.path) == (project, path)


def test_variable_alone_names_a_model(read):
    assert read({"model.py": ""}, mlserver_model_implementation="model.Model").port == 8080


def test_other_folders_are_not_recognised(folder):
    hidden = {f"{x}/model-settings.json": "{}" for x in (".git", "v/site-packages", "d/" * 17)}
    root = folder(hidden | {"settings.json": "{}"})
    (root / "loop").symlink_to(root)
    for target in (root, root / "settings.json", root / "absent", "s3://bucket/shop"):
        assert find(str(target), None, {}) is None


def test_settings_reach_the_spec(read):
    settings = {
        "host": "::1",
        "http_port": 1,
        "grpc_port": 2,
        "metrics_port": 3,
        "metrics_endpoint": "/m",
        "grpc_max_message_length": 10**8,
        "server_name": "till",
        "server_version": "7",
        "extensions": ["prices"],
        "load_models_at_startup": False,
        "gzip_enabled": False,
        "parallel_workers": 3,
        "cors_settings": {"allow_origins": ["https://App.example/"], "max_age": 5},
        "kafka_enabled": True,
        "cache_enabled": False,
    }
    spec = read(settings=settings, MLSERVER_TRACING_SERVER="jaeger", MLSERVER_MODEL_URI="m")
    assert spec.listeners == Listeners("::1", SidePort(2), None, SidePort(3), "/m", 10**8)
    assert (spec.port, spec.predictor.workers, spec.limits.max_body_size) == (1, 3, 10**8)
    assert spec.predictor.convention == MlServerSettings("mlserver", False, "till")
    protocols = spec.protocols
    assert (protocols.server_name, protocols.server_version) == ("till", "7")
    assert (protocols.extensions, protocols.compresses) == (("prices",), False)
    assert spec.cors_origins == ("https://app.example",)
    assert spec.ignored_keys == (
        "MLSERVER_TRACING_SERVER",
        "cors_settings.max_age",
        "kafka_enabled",
    )


def test_file_beats_variables(read):
    spec = read(
        MODEL | {".env": "MLSERVER_GRPC_PORT=5"},
        {"http_port": 1, "metrics_endpoint": None},
        MLSERVER_HTTP_PORT="2",
        MLSERVER_GZIP_ENABLED="False",
        MLSERVER_CORS_SETTINGS='{"allow_origins": ["*"]}',
    )
    assert (spec.port, spec.listeners) == (1, Listeners(grpc=SidePort(5)))
    assert (spec.protocols.compresses, spec.cors_origins) == (False, ("*",))


def test_our_keys_and_variables_beat_mlservers(read):
    settings = {"http_port": 1, "parallel_workers": 3, "cors_settings": {"allow_origins": ["*"]}}
    own = """
        predictor: {type: mlserver, path: ., processes_per_replica: 2, threads_per_process: 5}
        networking: {local_port: 9}
        cors: {origins: []}
    """
    spec = read(MODEL | {"cortex.yaml": own}, settings)
    assert (spec.port, spec.cors_origins) == (9, ())
    assert (spec.predictor.workers, spec.predictor.threads) == (2, 5)
    assert read(CORTEX_PROCESSES_PER_REPLICA="4").predictor.workers == 4


@pytest.mark.parametrize(("size", "threads"), [(10, 64), (100, 200), (10**6, 1024), ("many", 64)])
def test_threads_let_two_batches_fill(read, size, threads):
    files = {"model-settings.json": json.dumps({"max_batch_size": size})}
    assert read(files).predictor.threads == threads


def test_settings_in_any_case_or_encoding_are_read(read):
    text = '\ufeff{\r\n"HTTP_PORT": "81",\r\n"server_version": 1.10, "host": null}'
    spec = read(MODEL | {"Settings.JSON": text.encode("utf-16-le")})
    assert (spec.port, spec.protocols.server_version) == (81, "1.10")


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"settings": {"http_port": 70000}}, "settings.json:2: http_port: expected a port"),
        ({"settings": []}, "settings.json:1: expected a JSON object"),
        ({"files": MODEL | {"settings.json": "{,}"}}, "settings.json:1: malformed JSON"),
        ({"MLSERVER_PARALLEL_WORKERS": "-1"}, "MLSERVER_PARALLEL_WORKERS: .* from 0 to 100"),
        ({"MLSERVER_GRPC_PORT": "tcp://x:1"}, "MLSERVER_GRPC_PORT: grpc_port: expected a port"),
    ],
)
def test_bad_setting_is_named(read, given, error):
    with pytest.raises(SpecError, match=error):
        read(**given)


@pytest.mark.parametrize(
    ("limit", "error"), [("MAX_MODELS", "over 1 model-settings"), ("MAX_ENTRIES", "to search")]
)
def test_search_has_limits(read, monkeypatch, limit, error):
    monkeypatch.setattr(f"cortex.compat.mlserver.settings.{limit}", 1)
    with pytest.raises(SpecError, match=error):
        read(MODEL | {"model-settings.json": "{}"}, MLSERVER_MODEL_IMPLEMENTATION="model.Model")


@without_the_extra
def test_missing_extra_is_named(refused, folder):
    log = refused(folder(MODEL | {"mlserver/notes.txt": ""}))
    assert "needs the [mlserver] extra: install cortex-serve[mlserver]" in log
    assert "Traceback" not in log


@without_the_extra
def test_model_with_no_code_is_still_served_without_the_extra(serve, folder):
    server = serve(folder({"model-settings.json": "{}", "model.onnx": models.times(2)}))
    assert server.predict({"x": [2]}) == {"y": [4]}
    assert "its MLServer settings need the [mlserver] extra" in server.log
