"""tritonclient and KServe's clients, unmodified, each in its own environment."""

from pathlib import Path

import pytest

from conformance.environments import program
from tests.support import models
from tests.support.process import Process
from tests.support.shared_server import shared_server

TYPES = ("bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64", "object")


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    files = {f"m/{name}/m.onnx": models.identity(name) for name in TYPES}
    files |= {f"m/times/{factor}/m.onnx": models.times(factor) for factor in (2, 3)}
    files["cortex.yaml"] = "predictor: {models: {dir: m, versions: all}}"
    env = {"CORTEX_ADMIN_KEY": "root", "CORTEX_ENGINE": engine}
    with shared_server(tmp_path_factory, files, env=env) as server:
        yield server


@pytest.mark.parametrize(
    ("environment", "script", "form"),
    [
        *(("tritonclient", "with_triton.py", form) for form in ("http", "grpc")),
        *(("kserve", "with_kserve.py", form) for form in ("v1", "v2", "grpc")),
    ],
)
def test_client_works(server, environment, script, form):
    port = server.side_port("gRPC") if form == "grpc" else server.port
    command = [program(environment), Path(__file__).with_name("callers") / script]
    with Process([*command, form, f"127.0.0.1:{port}"], {"no_proxy": "*"}) as client:
        assert client.wait() == 0 and "passed" in client.log, client.log
