import json
from importlib.util import find_spec

import pytest

from tests.support.grpc_caller import MODELS
from tests.support.models import times, write_files

ADMIN = [("authorization", "Bearer secret")]
RELOAD = MODELS, "HandleReloadConfigRequest"

without_openvino = pytest.mark.skipif(bool(find_spec("openvino")), reason="OpenVINO is installed")


@pytest.fixture
def site(tmp_path):
    files = {f"a/{number}/model.onnx": times(number) for number in (1, 2, 3)}
    files |= {"b/1/model.onnx": times(10), "b/2/model.onnx": times(20), "bad/1/model.onnx": "x"}
    return write_files(tmp_path / "site", files)


def ask(server, model):
    """What it makes of 1, or the status."""
    reply = server.post(f"/v1/models/{model}:predict", json={"instances": [1]})
    return reply.json()["predictions"][0] if reply.ok else reply.status_code


def test_a_models_config_is_served_with_its_policies_and_labels(serve, site):
    config = """
        model_config_list {
          config {
            name: "a" base_path: "a" model_platform: "tensorflow"
            model_version_policy { specific { versions: 1 versions: 2 } }
            version_labels { key: "stable" value: 1 }
          }
          config { name: "b" base_path: "b" logging_config {} }
        }
    """
    server = serve(write_files(site, {"models.config": config}))
    asked = ["a", "a/labels/stable", "a/versions/3", "b", "b/versions/1", "bad"]
    assert [ask(server, each) for each in asked] == [2, 1, 404, 20, 404, 404]
    assert server.predict([1], "/predict?model=a&version=stable") == {"y": [1]}
    assert server.post(json=[1]).status_code == 400
    assert "not acted on: model_platform, logging_config" in server.log


def test_an_administrator_replaces_the_list(serve, site):
    write_files(site, {"models.config": "model_config_list {}"})
    flags = "--grpc-port=0", "--workers=2"
    server = serve(site / "models.config", *flags, env={"CORTEX_ADMIN_KEY": "secret"})

    def listing(*names, **more):
        configs = [{"name": x, "base_path": str(site / x), **more} for x in names]
        return {"config": {"model_config_list": {"config": configs}}}

    assert (server.status("/readyz"), ask(server, "a")) == (200, 404)
    assert server.grpc.refusal(*RELOAD, listing("a"))[0] == "UNAUTHENTICATED"

    reply = server.grpc.call(*RELOAD, listing("a", version_labels={"old": 1}), metadata=ADMIN)
    assert reply.status.error_code == 0
    assert (ask(server, "a"), ask(server, "a/labels/old"), ask(server, "b")) == (3, 1, 404)
    assert server.predict([1]) == {"y": [3]}
    assert server.predict([1], "/predict?version=old") == {"y": [1]}

    for names, cause in ((["b", "bad"], "cannot load model.onnx"), (["b", "b"], "given twice")):
        code, details = server.grpc.refusal(*RELOAD, listing(*names), metadata=ADMIN)
        assert (code, cause in details) == ("INVALID_ARGUMENT", True), details
        assert (ask(server, "a"), ask(server, "b")) == (3, 404)

    server.grpc.call(*RELOAD, listing(), metadata=ADMIN)
    assert (server.status("/readyz"), ask(server, "a")) == (200, 404)
    assert server.request("GET", "/models").json() == {"models": []}


def ovms(site, **settings):
    config = {"model_config_list": [{"config": {"name": "b", "base_path": "b", **settings}}]}
    return write_files(site, {"config.json": json.dumps(config)}) / "config.json"


@without_openvino
def test_onnx_runtime_is_used_in_place_of_openvino(serve, site):
    server = serve(ovms(site, nireq=2, model_version_policy={"all": {}}))
    assert (ask(server, "b/versions/0"), ask(server, "b/versions/1")) == (20, 10)
    assert server.request("GET", "/v1/models/b/metadata").json()["modelSpec"]["version"] == "2"
    assert "OpenVINO is not installed, so ONNX Runtime runs" in server.log


@without_openvino
def test_what_needs_openvino_says_so(refused, site):
    assert "batch_size needs the [openvino] extra" in refused(ovms(site, batch_size=2))
    write_files(site, {"ir/1/m.xml": '<net version="11"/>', "ir/1/m.bin": "0"})
    assert "needs the [openvino] extra" in refused(site / "ir")
