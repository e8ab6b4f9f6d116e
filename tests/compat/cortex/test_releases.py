"""A project for each generation of Cortex and each predictor type, with the exact bytes it gave.

Each model doubles `x`. Each predictor says whether the first result is small or large.
"""

import base64
import json
import textwrap

import msgspec
import pytest
import yaml

from tests.support import models
from tests.support.process import Process
from tests.support.server import CORTEX
from tests.support.tf_serving import export, times

TEXT = "text/plain; charset=utf-8"
JSON = "application/json"
FILES = {
    "onnx": {"m/double.onnx": models.times(2)},
    "tensorflow": export(2, "m/1571234567/"),
    "python": {"m/factor.txt": "2"},
}
MODEL = {"onnx": "m/double.onnx", "tensorflow": "m", "python": "m/factor.txt"}
TRACKER = {"model_type": "classification", "key": "size"}
VERDICT = """
def verdict(y):
    return {"y": y, "size": "small" if y[0] < 10 else "large"}
"""
HANDLERS = {
    "onnx": """
        def pre_inference(sample, signature{metadata}):
            return {{signature[0].name: sample["values"]}}

        def post_inference(prediction, signature{metadata}):
            assert signature[0].name == "y"{check}
            return verdict(prediction[0])
    """,
    "tensorflow": """
        def pre_inference(sample, signature{metadata}):
            (name,) = signature["serving_default"]["inputs"]
            return {{name: sample["values"]}}

        def post_inference(prediction, signature{metadata}):
            assert signature["serving_default"]["outputs"]["y"]["dtype"] == "DT_FLOAT"{check}
            return verdict(prediction["y"])
    """,
}
MODULE = """
    state = {}

    def init(model_path, metadata):
        state["factor"] = float(open(model_path).read()) * metadata["one"]

    def predict(sample, metadata):
        return verdict([value * state["factor"] for value in sample["values"]])
"""
CLASSES = {
    "onnx": """
        class ONNXPredictor:
            def __init__(self, onnx_client, config):
                self.run = lambda values: onnx_client.predict(values)[0]
    """,
    "tensorflow": """
        class TensorFlowPredictor:
            def __init__(self, tensorflow_client, config):
                self.run = lambda values: tensorflow_client.predict({"x": values})["y"]
    """,
    "python": """
        class PythonPredictor:
            def __init__(self, config):
                self.run = lambda values: [value * 2.0 * config["one"] for value in values]
    """,
}
PREDICT = """
    def predict(self, payload):
        return "hello" if payload == "greet" else verdict(self.run(payload["values"]))
"""


def class_code(kind):
    return VERDICT + textwrap.dedent(CLASSES[kind]) + PREDICT


def handler_code(kind, **parts):
    return VERDICT + textwrap.dedent(HANDLERS[kind]).format(**parts)


def put(bucket, files):
    for name, content in files.items():
        bucket.put(name, content if isinstance(content, bytes) else content.encode())


def reply(response):
    return response.status_code, response.headers["Content-Type"], response.text


def converse(server, path):
    """The replies to a good request, a failing one and a malformed one. Then it is stopped."""
    replies = [
        server.post(path, json={"values": [1, 2.5]}),
        server.post(path, json={}),
        server.post(path, data="{", headers={"Content-Type": JSON}),
    ]
    assert server.stop() == 0
    return list(map(reply, replies))


def early_replies(place):
    return [
        (200, JSON, '{"size":"small","y":[2.0,5.0]}\n'),
        (406, TEXT, f"prediction failed: error: {place}: 'values': runtime exception"),
        (400, TEXT, "malformed json"),
    ]


MALFORMED = "malformed JSON at line 1, column 2: expecting property name enclosed in double quotes"
LATE_REPLIES = [
    (200, JSON, '{"y":[2.0,5.0],"size":"small"}'),
    (500, TEXT, "internal server error"),
    (400, JSON, f'{{"error":"{MALFORMED}"}}'),
]


def early_lines(tags):
    return [
        f"StatusCode:1|c|#{tags},Code:2XX",
        f"Latency:MS|h|#{tags}",
        f"Prediction:1|c|#{tags},Class:small",
        *[f"StatusCode:1|c|#{tags},Code:4XX", f"Latency:MS|h|#{tags}"] * 2,
    ]


def late_lines(tag_sets, status="StatusCode", latency="Latency", code="Code", tracked=True):
    lines = []
    for family in "254":
        lines += [f"{status}:1|c|#{tags},{code}:{family}XX" for tags in tag_sets]
        lines += [f"{latency}:MS|h|#{tags}" for tags in tag_sets]
        if tracked and family == "2":
            lines += [f"Prediction:1|c|#{tags},Class:small" for tags in tag_sets]
    return lines


def run_downloader(items):
    encoded = base64.urlsafe_b64encode(json.dumps(items).encode()).decode()
    with Process([CORTEX, "download", f"--download={encoded}"]) as process:
        assert process.wait() == 0, process.log


@pytest.fixture
def pod(bucket, proxy, tmp_path, tf_serving, serve):
    """As Cortex ran it up to 0.13: an init container, a TF Serving beside it, and flags."""

    def pod(kind, code, *flags):
        put(bucket, FILES[kind] | {"projects/p1.zip": models.zipped({"predictor.py": code})})
        project, model = tmp_path / "mnt/project", tmp_path / "mnt/model"
        items = [
            {"from": f"{bucket.url}/projects/p1.zip", "to": str(project), "unzip": True},
            {"from": f"{bucket.url}/{MODEL[kind]}", "to": str(model)},
        ]
        if kind == "tensorflow":
            items[1]["tf_model_version_rename"] = str(model / "1")
            flags += (f"--tf-serve-port={tf_serving.start({'model': {1: times(2)}}).port}",)
        run_downloader(items)
        assert kind != "tensorflow" or (model / "1/saved_model.pb").is_file()
        before = len(proxy.downloads)
        server = serve(*flags, "--port=0", f"--project-dir={project}", f"--model-dir={model}")
        assert len(proxy.downloads) == before + 1  # the spec
        assert tf_serving.reloads == []
        return server

    return pod


def context_flags(bucket, api, cluster):
    context = {
        "id": "c1",
        "key": "apps/shop/contexts/c1.msgpack",
        "root": "apps/shop",
        "metadata_root": "apps/shop/deployments/d1/metadata",
        "status_prefix": "apps/shop/statuses",
        "deployment_version": "d1",
        "project_id": "p1",
        "project_key": "projects/p1.zip",
        "app": {"name": "shop"},
        "apis": {
            "other": {"name": "other", "id": "b2", "model": "s3://elsewhere/m.onnx"},
            "sizer": {"name": "sizer", "id": "a1", "workload_id": "w1", "tracker": TRACKER, **api},
        },
        **cluster,
    }
    url = bucket.put(context["key"], msgspec.msgpack.encode(context))
    return f"--context={url}", "--api=a1", "--workload-id=w1"


@pytest.mark.parametrize("kind", ["onnx", "tensorflow"])
def test_0_9_handlers_from_a_context(pod, bucket, statsd, kind):
    api = {
        "model": f"{bucket.url}/{MODEL[kind]}",
        "model_format": kind,
        "request_handler": "predictor.py",
        "tf_signature_key": None,
    }
    flags = context_flags(bucket, api, {"cortex_config": {"api_version": "0.9.1"}})
    server = pod(kind, handler_code(kind, metadata="", check=""), *flags)
    shape = '["N"]' if kind == "onnx" else "[-1]"
    signature = f'{{"signature":{{"x":{{"shape":{shape},"type":"float32"}}}}}}\n'
    assert server.request("GET", "/shop/sizer/signature").text == signature
    assert server.request("GET", "/healthz").json() == {"ok": True}
    place = "predictor.py: pre_inference request handler"
    assert converse(server, "/shop/sizer") == early_replies(place)
    assert sorted(statsd.rest()) == sorted(early_lines("AppName:shop,APIName:sizer,APIID:a1"))
    assert list(bucket.objects("apps/shop/deployments")) == [
        "apps/shop/deployments/d1/metadata/a1/classes/c21hbGw="
    ]


@pytest.mark.parametrize("kind", ["onnx", "tensorflow", "python"])
def test_0_11_functions_from_a_context(pod, bucket, statsd, kind):
    block = {"model": f"{bucket.url}/{MODEL[kind]}", "metadata": {"one": 1}, "python_path": None}
    api = dict.fromkeys(["onnx", "tensorflow", "predictor"])
    if kind == "python":
        api["predictor"] = block | {"path": "predictor.py"}
        code, place = VERDICT + textwrap.dedent(MODULE), "predictor.py: predict"
    else:
        api[kind] = block | {"request_handler": "predictor.py"}
        code = handler_code(kind, metadata=", metadata", check=' and metadata == {"one": 1}')
        place = "predictor.py: pre_inference request handler"
    flags = context_flags(bucket, api, {"cluster_config": {"api_version": "0.11.0"}})
    server = pod(kind, code, *flags)
    assert server.request("GET", "/predict").json()["message"].endswith("with a json sample")
    assert converse(server, "/predict?debug=TRUE") == early_replies(place)
    assert sorted(statsd.rest()) == sorted(early_lines("AppName:shop,APIName:sizer,APIID:a1"))
    stages = ["sample", *["pre_inference", "inference", "post_inference"] * (kind != "python")]
    assert all(f"] {stage}: " in server.log for stage in [*stages, "prediction"])


@pytest.mark.parametrize("kind", ["onnx", "tensorflow", "python"])
def test_0_13_class_from_a_msgpack_spec(pod, bucket, statsd, kind):
    model = None if kind == "python" else f"{bucket.url}/{MODEL[kind]}"
    spec = {
        "name": "sizer",
        "id": "a1",
        "key": "apis/sizer/a1/spec.msgpack",
        "project_key": "projects/p1.zip",
        "metadata_root": "apis/sizer/a1/metadata",
        "endpoint": "/sizer",
        "tracker": TRACKER,
        "predictor": {"type": kind, "path": "predictor.py", "model": model, "config": {"one": 1}},
    }
    server = pod(
        kind, class_code(kind), f"--spec={bucket.put(spec['key'], msgspec.msgpack.encode(spec))}"
    )
    assert converse(server, "/sizer") == early_replies("predictor.py: predict")
    assert sorted(statsd.rest()) == sorted(early_lines("APIName:sizer,APIID:a1"))


def stored_spec(bucket, release, predictor, **top):
    spec = {
        "name": "sizer",
        "kind": "RealtimeAPI",
        "id": "a1",
        "predictor_id": "p2",
        "deployment_id": "d3",
        "key": f"apis/sizer/api/a1/{release}-spec.json",
        "project_key": "projects/p1.zip",
        "metadata_root": "apis/sizer/metadata",
        "networking": {"endpoint": "/sizer", "local_port": None, "api_gateway": "public"},
        "autoscaling": {"min_replicas": 1, "window": 60_000_000_000},
        "predictor": {"path": "predictor.py", "config": {"one": 1}, "image": "a/b", **predictor},
        **top,
    }
    return bucket.put(spec["key"], json.dumps(spec).encode())


@pytest.mark.parametrize("kind", ["onnx", "tensorflow", "python"])
def test_0_20_class_from_the_environment(bucket, tmp_path, tf_serving, serve, statsd, kind):
    put(
        bucket, FILES[kind] | {"projects/p1.zip": models.zipped({"predictor.py": class_code(kind)})}
    )
    predictor, path = {"type": kind}, f"{bucket.url}/{MODEL[kind]}"
    project, model = tmp_path / "mnt/project", tmp_path / "mnt/model"
    items = [{"from": f"{bucket.url}/projects/p1.zip", "to": str(project), "unzip": True}]
    if kind != "python":
        predictor |= {
            "model_path": path,
            "models": [{"name": "_cortex_default", "model_path": path}],
        }
        rename = str(model / "_cortex_default/1") if kind == "tensorflow" else ""
        items.append(
            {"from": path, "to": str(model / "_cortex_default"), "tf_model_version_rename": rename}
        )
    run_downloader({"download_args": items})
    environment = {
        "CORTEX_API_SPEC": stored_spec(bucket, "0.20.0", predictor, monitoring=TRACKER),
        "CORTEX_PROJECT_DIR": project,
        "CORTEX_MODEL_DIR": model,
        "CORTEX_TF_BASE_SERVING_PORT": tf_serving.start().port,
        "CORTEX_MODELS": "_cortex_default",
    }
    server = serve(env=environment)
    assert server.log.count("downloading") == 1  # the spec
    assert tf_serving.reloads == [["_cortex_default"]] * (kind == "tensorflow")
    assert converse(server, "/predict") == LATE_REPLIES
    assert "KeyError: 'values'" in server.log
    tag_sets = ["APIName:sizer", "APIName:sizer,PredictorID:p2,DeploymentID:d3"]
    assert sorted(statsd.rest()) == sorted(late_lines(tag_sets))
    assert list(bucket.objects("apis/sizer/metadata")) == ["apis/sizer/metadata/classes/c21hbGw="]


@pytest.mark.parametrize("kind", ["onnx", "tensorflow", "python"])
def test_0_33_class_from_the_environment(bucket, tf_serving, serve, statsd, kind):
    put(
        bucket, FILES[kind] | {"projects/p1.zip": models.zipped({"predictor.py": class_code(kind)})}
    )
    layout = {"path": f"{bucket.url}/m/", "paths": None, "dir": None, "cache_size": None}
    predictor = {"type": kind, "models": None if kind == "python" else layout, "log_level": "info"}
    environment = {
        "CORTEX_API_SPEC": stored_spec(bucket, "0.33.0", predictor),
        "CORTEX_VERSION": "0.33.0",
        "CORTEX_TF_SERVING_HOST": "127.0.0.1",
        "CORTEX_TF_BASE_SERVING_PORT": tf_serving.start().port,
    }
    server = serve(env=environment)
    assert converse(server, "/predict") == LATE_REPLIES
    tag_sets = ["api_name:sizer", "api_name:sizer,api_id:a1,predictor_id:p2,deployment_id:d3"]
    names = "cortex_status_code", "cortex_latency", "response_code"
    assert sorted(statsd.rest()) == sorted(late_lines(tag_sets, *names, tracked=False))
    ignored = (
        "networking.api_gateway, autoscaling.min_replicas, autoscaling.window, predictor.image"
    )
    assert [x.partition("INFO ")[2] for x in server.log.splitlines() if "not acted on" in x] == [
        f"not acted on: {ignored}"
    ]
    if kind == "tensorflow":
        assert tf_serving.asked[0].version.value == 1571234567


@pytest.mark.parametrize(
    ("release", "text_reply", "tag_sets"),
    [
        ("0.14", (200, JSON, '"hello"'), ["APIName:sizer,APIID:a1"]),
        ("0.16", (200, TEXT, "hello"), ["APIName:sizer,APIID:a1"]),
        ("0.17", (200, TEXT, "hello"), ["APIName:sizer", "APIName:sizer,APIID:a1"]),
    ],
)
def test_releases_between(project, serve, statsd, release, text_reply, tag_sets):
    predictor = {"type": "python", "path": "predictor.py", "config": {"one": 1}}
    spec = [{"name": "sizer", "id": "a1", "predictor": predictor, "tracker": TRACKER}]
    folder = project(yaml.safe_dump(spec), class_code("python"))
    assert converse(serve(folder, env={"CORTEX_VERSION": release}), "/") == LATE_REPLIES
    assert sorted(statsd.rest()) == sorted(late_lines(tag_sets))
    assert reply(serve(folder, env={"CORTEX_VERSION": release}).post(json="greet")) == text_reply


def test_old_projects_on_a_laptop(project, serve, tf_serving):
    spec = """
        - {kind: deployment, name: shop}
        - {kind: api, name: plain, onnx: {model: m/double.onnx}}
        - {kind: api, name: flat, tensorflow: {model: t}}
        - kind: api
          name: module
          predictor: {path: predictor.py, model: m/factor.txt, metadata: {one: 1}}
    """
    files = FILES["onnx"] | FILES["python"] | export(2, "t/")
    folder = project(spec, VERDICT + textwrap.dedent(MODULE), files)
    plain = serve(folder, "--api", "plain")
    assert plain.post("/shop/plain", json=[1, 2]).text == "[[2.0,4.0]]\n"
    assert reply(plain.post(json={"z": 1}))[0] == 406
    assert serve(folder, "--api", "module").predict({"values": [6]}) == {"y": [12], "size": "large"}
    flat = serve(folder, "--api", "flat", "--tf-serve-port", tf_serving.start().port)
    assert flat.post(json={"x": [[1], [2]]}).text == '{"y":[2.0,4.0]}\n'
    assert 'no input "z"' in flat.post(json={"x": [1], "z": 1}).text
    assert tf_serving.reloads == [["model"]]
