"""Projects written for Cortex 0.12 and 0.13 get the replies and metrics that they had."""

import msgspec
import pytest

from tests.support import models
from tests.support.server import ROOT

PREDICTOR = """
    from labels import LABELS

    class ONNXPredictor:
        def __init__(self, onnx_client, config):
            self.client = onnx_client

        def predict(self, payload):
            (rows,) = self.client.predict(payload["values"])
            return {"rows": rows, "label": LABELS[len(rows)]}
"""
CODE = {"predictor.py": PREDICTOR, "labels.py": "LABELS = {1: 'one', 2: 'two'}"}
MODEL = models.identity(shape=["N", 2])


@pytest.fixture
def spec_url(bucket):
    spec = {
        "name": "pairs",
        "id": "a1",
        "key": "apis/pairs/a1/spec.msgpack",
        "project_key": "projects/p1.zip",
        "metadata_root": "apis/pairs/a1/metadata",
        "endpoint": "/shop/pairs",
        "tracker": {"key": "label", "model_type": "classification"},
        "predictor": {
            "type": "onnx",
            "path": "predictor.py",
            "model": bucket.put("models/pairs.onnx", MODEL),
            "config": {"waitress_ident": "custom"},
        },
    }
    bucket.put("projects/p1.zip", models.zipped(CODE))
    return bucket.put(spec["key"], msgspec.msgpack.encode(spec))


def test_start_up_script_serves_a_spec_from_s3(spec_url, serve, statsd, bucket):
    server = serve(command=[ROOT / "cortex/serve/run.sh"], env={"CORTEX_API_SPEC": spec_url})
    for path in ("/predict?model=theirs", "/", "/shop/pairs"):
        response = server.post(path, json={"values": [1, 2, 3, None]})
        assert response.text == '{"label":"two","rows":[[1.0,2.0],[3.0,null]]}\n'
    assert response.headers["Server"] == "custom"

    failed, malformed = server.post(json={}), server.post(data="{")
    assert (failed.status_code, failed.headers["Content-Type"]) == (
        406,
        "text/plain; charset=utf-8",
    )
    assert (
        failed.text
        == "prediction failed: error: predictor.py: predict: 'values': runtime exception"
    )
    assert (malformed.status_code, malformed.text) == (400, "malformed json")
    assert "expected shape [N, 2], got [3]" in server.post(json={"values": [1, 2, 3]}).text
    assert server.request("OPTIONS", "/predict").status_code == 200
    summary = server.request("GET", "/predict").json()
    assert summary["message"].endswith("post request to this endpoint with a json payload")
    assert summary["model_signature"] == {"x": {"shape": ["N", 2], "type": "float32"}}

    assert server.stop() == 0
    tags = "APIName:pairs,APIID:a1"
    assert statsd.expect("Prediction") == [f"Prediction:1|c|#{tags},Class:two"]
    assert statsd.expect("StatusCode", 4)[2:] == [
        f"StatusCode:1|c|#{tags},Code:{n}XX" for n in (2, 4)
    ]
    assert bucket.objects("apis/pairs/a1/metadata") == {
        "apis/pairs/a1/metadata/a1/classes/dHdv": b'""'
    }


def test_restart_fetches_nothing_and_survives_an_outage(spec_url, proxy, serve):
    serve(spec_url).stop()
    assert len(proxy.downloads) == 3
    assert "WARNING" not in serve(spec_url).log
    assert len(proxy.downloads) == 3
    proxy.fault = lambda request: "drop"
    server = serve(spec_url, env={"AWS_MAX_ATTEMPTS": "1"})
    assert server.predict({"values": [1, 2]})["label"] == "one"
    assert server.log.count("WARNING using a cached copy") == 3


def test_project_zipped_with_its_folder(spec_url, bucket, serve):
    bucket.put(
        "projects/p1.zip", models.zipped({f"pairs/{name}": code for name, code in CODE.items()})
    )
    assert serve(spec_url).predict({"values": [1, 2]})["label"] == "one"


def test_0_12_project(project, serve, statsd):
    spec = """
        - {kind: deployment, name: shop}
        - kind: api
          name: pairs
          predictor: {type: onnx, path: predictor.py, model: m.onnx}
          compute: {cpu: 200m}
    """
    server = serve(project(spec, files=CODE | {"m.onnx": MODEL}))
    assert server.predict({"values": [1, 2]}, "/shop/pairs")["label"] == "one"
    assert statsd.expect("StatusCode")[0].startswith(
        "StatusCode:1|c|#AppName:shop,APIName:pairs,APIID:"
    )
    assert "not acted on: compute" in server.log
