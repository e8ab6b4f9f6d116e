"""ovmsclient, unmodified, against an OVMS config.json."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from conformance.environments import program
from conformance.ovms.networks import WEIGHTS, dense, pair, rows
from tests.support.models import write_files

CLIENT = Path(__file__).with_name("ovms") / "client.py"
CONFIGS = [
    {"name": "dense", "base_path": "dense", "batch_size": 2, "model_version_policy": {"all": {}}},
    {"name": "pair", "base_path": "pair", "batch_size": "auto"},
]
AVAILABLE = {"state": "AVAILABLE", "error_code": 0, "error_message": ""}


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_ovmsclient_works_unmodified(serve, tmp_path, transport):
    files = dense("dense/1/") | dense("dense/2/", factor=2) | pair("pair/1/")
    files["pair/1/mapping_config.json"] = '{"inputs": {"a": "left"}, "outputs": {"sum": "total"}}'
    files["config.json"] = json.dumps({"model_config_list": [{"config": x} for x in CONFIGS]})
    server = serve(write_files(tmp_path / "site", files) / "config.json", "--grpc-port=0")
    port = server.port if transport == "http" else server.side_port("gRPC")

    def call(method, name, **arguments):
        given = json.dumps({"model_name": name, **arguments})
        command = [program("ovmsclient"), CLIENT, transport, f"127.0.0.1:{port}", method, given]
        return json.loads(subprocess.check_output(command))

    assert call("get_model_status", "dense") == {"1": AVAILABLE, "2": AVAILABLE}
    assert call("get_model_status", "dense", model_version=1) == {"1": AVAILABLE}
    assert call("get_model_metadata", "dense") == {
        "model_version": 2,
        "inputs": {"x": {"dtype": "DT_FLOAT", "shape": [2, 64]}},
        "outputs": {"y": {"dtype": "DT_FLOAT", "shape": [2, 8]}},
    }
    assert call("get_model_metadata", "pair")["inputs"]["left"]["shape"] == [-1, 2]

    inputs = {"x": rows(2).tolist()}
    latest = np.float32(call("predict", "dense", inputs=inputs))
    np.testing.assert_allclose(latest, rows(2) @ WEIGHTS * 2, atol=1e-4)
    assert (latest == np.float32(server.predict(inputs, "/predict?model=dense")["y"])).all()
    assert (
        np.float32(call("predict", "dense", inputs=inputs, model_version=1)) * 2 == latest
    ).all()
    assert call("predict", "pair", inputs={"left": [[3, 4]] * 3, "b": [[1, 2]] * 3}) == {
        "total": [[4, 6]] * 3,
        "less": [[2, 2]] * 3,
    }

    refusal = call("predict", "dense", inputs={"x": rows(3).tolist()})
    assert refusal.startswith("InvalidInputError")
    assert "expected shape [2, 64], got [3, 64]" in refusal
    assert call("predict", "dense", inputs=inputs, model_version=3).startswith("ModelNotFound")
    for method in ("get_model_status", "get_model_metadata"):
        assert call(method, "absent").startswith("ModelNotFoundError")
