"""What Cortex's later releases offered to a predictor class."""

import gzip
import json
import re
import subprocess
import sys
import textwrap
import time

import pytest

from tests.support import models
from tests.support.tf_serving import export


def api(keys="type: python"):
    return f"- {{name: a, kind: RealtimeAPI, predictor: {{path: predictor.py, {keys}}}}}"


def test_every_optional_argument(project, serve, statsd):
    predictor = r"""
        import numpy as np

        class PythonPredictor:
            def __init__(self, proto_module_pb2, metrics_client, job_spec, config):
                self.absent, self.metrics = [proto_module_pb2, job_spec], metrics_client

            def predict(self, batch_id, headers, query_params, payload):
                self.metrics.increment("calls", tags={"who": payload})
                self.metrics.gauge(metric="odd|name\n", value=np.float32(0.5))
                self.metrics.histogram("sizes", float("nan"))
                self.metrics.histogram("sizes", 3, {"n": 1})
                if query_params:
                    self.metrics.increment("cortex_mine")
                keys = [headers["API_key"], headers["api-key"], dict(headers)["api_key"]]
                return [*self.absent, batch_id, *keys]
    """
    server = serve(project(api(), predictor))
    headers = {"api_key": "under", "api-key": "dash"}
    response = server.post(json="a,b|c\nd:1|c", headers=headers)
    assert response.json() == [None, None, None, "under", "dash", "under"]
    assert server.post("/predict?reserved=1", json="", headers=headers).status_code == 500
    statsd.expect("sizes")
    assert statsd.lines[:3] == ["calls:1|c|#who:a_b_c_d:1_c", "odd_name_:0.5|g", "sizes:3|h|#n:1"]


def test_post_predict_follows_the_reply_and_is_never_lost(project, serve, tmp_path):
    predictor = """
        import os, threading

        class PythonPredictor:
            def predict(self, payload):
                self.thread = threading.get_ident()
                return {1 / payload}

            def post_predict(self, query_params, response, payload, headers):
                if "wait" in query_params:
                    open("latch").read()
                print("after", response, payload, self.thread == threading.get_ident(), flush=True)
                raise ValueError("late")
    """
    folder = project(api(), predictor)
    subprocess.run(["mkfifo", folder / "latch"], check=True)
    server = serve(folder)
    assert server.post(json=0).status_code == 500
    assert server.predict(2) == [0.5]
    server.expect(r"predictor.py: post_predict failed:(.|\n)*ValueError: late")
    assert server.predict(4, "/predict?wait") == [0.25]
    server.popen.terminate()
    server.expect("stopping")
    (folder / "latch").write_text("")
    assert server.wait() == 0
    assert re.findall("^after .*", server.log, re.M) == [
        "after {0.5} 2 True",
        "after {0.25} 4 True",
    ]


ECHO = """
    class PythonPredictor:
        def predict(self, payload):
            if hasattr(payload, "getlist"):
                payload = [
                    (v.filename, v.content_type, v.file.read()) if hasattr(v, "file") else v
                    for v in payload.getlist("k")
                ]
            return ascii(payload)
"""


def test_each_content_type_gives_its_kind_of_payload(project, serve):
    server = serve(project(api(), ECHO))

    def payload(data, kind, **headers):
        return server.post(data=data, headers={"Content-Type": kind, **headers}).text

    assert payload(b"[1]", "Application/JSON; charset=utf-8") == "[1]"
    assert payload(b"\xe9", "text/plain; charset=latin-1") == r"'\xe9'"
    assert payload(b"k=1&k=2", "application/x-www-form-urlencoded") == "['1', '2']"
    for kind in (None, "image/png", "application/x-npy", "application/ld+json"):
        assert payload(b"[1]", kind) == "b'[1]'"
    packed = gzip.compress(b"[1]")
    assert payload(packed, None, **{"Content-Encoding": "gzip"}) == ascii(packed)
    assert payload(packed, "application/json", **{"Content-Encoding": "gzip"}) == "[1]"
    upload = server.post(data={"k": "v"}, files={"k": ("a.png", b"\x89", "image/png")})
    assert upload.text == r"['v', ('a.png', 'image/png', b'\x89')]"
    bad = server.post(data=b"a", headers={"Content-Type": "text/plain; charset=nope"})
    assert (bad.status_code, bad.text) == (400, 'unknown charset "nope"; send UTF-8')
    assert server.request("OPTIONS", "/predict").status_code == 204


@pytest.mark.parametrize(("stated", "expected"), [("0.24.0", "b'hi'"), (None, "'hi'")])
def test_text_is_bytes_only_where_that_release_is_stated(project, serve, stated, expected):
    folder = project("- {name: a, predictor: {path: predictor.py, image: i}}", ECHO)
    server = serve(folder, env={"CORTEX_VERSION": stated})
    assert server.post(data="hi", headers={"Content-Type": "text/plain"}).text == expected


def test_each_kind_of_result_gets_its_content_type(project, serve):
    predictor = """
        import numpy as np

        class PythonPredictor:
            def predict(self, payload):
                return [b"\\0", {"b": np.float32([0.1, np.nan]), "a": "é"}, object()][payload]
    """
    server = serve(project(api(), predictor))
    replies = [server.post(json=index) for index in range(3)]
    assert [(x.status_code, x.headers["Content-Type"], x.content.decode()) for x in replies] == [
        (200, "application/octet-stream", "\0"),
        (200, "application/json", '{"b":[0.1,null],"a":"é"}'),
        (500, "text/plain; charset=utf-8", "internal server error"),
    ]
    server.expect("has no JSON form")


def test_imports_that_predictors_use(project, serve):
    predictor = """
        import boto3, numpy, requests
        from cortex.lib.exceptions import UserException, UserRuntimeException
        from cortex.lib.log import cx_logger
        from cortex_internal.lib.log import logger

        class PythonPredictor:
            def predict(self, payload):
                logger.debug("hidden")
                logger.info("saw %s", payload, extra={"score": numpy.float32(0.1), "odd": int})
                cx_logger().info("older")
                try:
                    raise UserRuntimeException("a", "b")
                except UserException as error:
                    return str(error)
    """
    server = serve(project(api(), predictor))
    assert server.post(json="x\ny").text == "a: b: runtime exception"
    line = json.loads(server.expect(r'(?m)^\{"asctime.*')[0])
    assert line.pop("asctime") and line.pop("process")
    assert line == {
        "levelname": "INFO",
        "message": "saw x\ny",
        "score": 0.1,
        "odd": "<class 'int'>",
    }
    server.expect(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}:cortex:INFO:older$")
    assert "hidden" not in server.log


def test_log_config_file(project, serve, tmp_path):
    config = """
        version: 1
        formatters: {mine: {format: "mine %(message)s"}}
        handlers: {out: {class: logging.StreamHandler, formatter: mine}}
        root: {handlers: [out], level: INFO}
    """
    predictor = "import logging; logging.info('hello')\n" + textwrap.dedent(ECHO)
    folder = project(api(), predictor, {"log.yaml": config})
    assert "mine hello" in serve(folder, env={"CORTEX_LOG_CONFIG_FILE": folder / "log.yaml"}).log


@pytest.mark.parametrize("dumped", ["Mine", "{'PythonPredictor': Mine}"])
def test_pickled_predictor_needs_allow_pickle(project, serve, refused, dumped):
    script = (
        "import dill, sys\nclass Mine:\n  def predict(self, payload): return payload + 1\n"
        f"sys.stdout.buffer.write(dill.dumps({dumped}))"
    )
    files = {"p.pickle": subprocess.check_output([sys.executable, "-c", script])}
    folder = project(
        api().replace("predictor.py", "p.pickle"), files=files | {".env": "CORTEX_ALLOW_PICKLE=1"}
    )
    assert "start with --allow-pickle" in refused(folder)
    assert serve(folder, "--allow-pickle").predict(1) == 2


def test_onnx_client_with_several_models(project, serve, bucket):
    predictor = """
        class ONNXPredictor:
            def __init__(self, onnx_client):
                self.client = onnx_client

            def predict(self, payload):
                if payload:
                    return self.client.predict([1], *payload)
                model = self.client.get_model("a", "9")
                return [
                    model["session"].run(None, {model["signatures"][0].name: [1]}),
                    model["input_signatures"] == self.client.input_signatures["b"],
                    list(self.client.sessions),
                    self.client.caching,
                ]
    """
    for key, factor in {"a/9/m.onnx": 9, "a/10/m.onnx": 10, "b/m.onnx": 2}.items():
        bucket.put(f"all/{key}", models.times(factor))
    bucket.put("all/notes/readme.txt", b"no model")
    server = serve(project(api(f"type: onnx, models: {{dir: {bucket.url}/all}}"), predictor))
    assert "passed over" in server.log
    assert [server.predict(x) for x in (["a"], ["a", "9"], ["b"])] == [[[10]], [[9]], [[2]]]
    assert server.post(json=["a", "9"]).headers["X-Model-Version"] == "9"
    assert server.predict([]) == [[[9]], True, ["a", "b"], False]
    for wrong in ([None], ["c"], ["a", "3"]):
        assert server.post(json=wrong).status_code == 500
    server.expect('no model named "c"')
    metadata = server.request("GET", "/predict").json()["model_metadata"]
    assert {name: each["versions"] for name, each in metadata.items()} == {
        "a": ["9", "10"],
        "b": ["1"],
    }
    assert metadata["b"]["timestamps"] == [pytest.approx(time.time(), abs=600)]


def test_python_client_loads_each_version_once(project, serve, refused):
    predictor = """
        class PythonPredictor:
            def __init__(self, config, python_client):
                self.client, self.loads = python_client, 0

            def load_model(self, model_path):
                self.loads += 1
                return open(model_path + "/w.txt").read()

            def predict(self, payload):
                return [self.client.get_model(model_version=payload), self.loads]
    """
    spec = api("type: python, multi_model_reloading: {path: m}")
    server = serve(project(spec, predictor, {"m/1/w.txt": "old", "m/2/w.txt": "new"}))
    assert [server.predict(x) for x in ("latest", "2", "1")] == [["new", 1], ["new", 1], ["old", 2]]
    assert "has no load_model method" in refused(
        project(spec, predictor.replace("load_model", "f"))
    )


def test_tensorflow_client_with_several_models(project, serve, tf_serving):
    predictor = """
        from cortex.lib.protos.messages import message

        class TensorFlowPredictor:
            def __init__(self, tensorflow_client):
                self.client = tensorflow_client

            def predict(self, payload):
                if payload:
                    return self.client.predict({"x": [1]}, *payload)
                ask = message("tensorflow.serving.GetModelMetadataRequest")()
                ask.model_spec.name = "a"
                return [
                    self.client.stub.GetModelMetadata(ask, timeout=60).model_spec.version.value,
                    self.client.input_signatures["b"],
                    sorted(self.client.metadata["a-9"]),
                ]
    """
    spec = api("type: tensorflow, models: {paths: [{name: a, path: a}, {name: b, path: b}]}")
    files = export(9, "a/9/") | export(10, "a/10/") | export(2, "b/")
    server = serve(project(spec, predictor, files), "--tf-serve-port", tf_serving.start().port)
    assert [server.predict(x)["y"] for x in (["a"], ["a", "9"], ["b"])] == [[10], [9], [2]]
    assert server.predict([]) == [
        10,
        {"x": {"shape": [-1], "type": "float32"}},
        ["disk_path", "input_signatures", "signature_def", "signature_key"],
    ]
    summary = server.request("GET", "/predict")
    assert list(summary.json()["model_metadata"]) == ["a-9", "a-10", "b-1"]
    assert "disk_path" not in summary.text
