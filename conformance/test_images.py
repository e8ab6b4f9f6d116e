"""The images, built with buildah and run."""

import base64
import json
import os
import shutil
import socket
from contextlib import ExitStack

import pytest
import yaml

from conformance.containers import BASE, Builder, Container, Image, children_of
from conformance.tools import output, tool
from tests.support.manifests import Manifests, variables
from tests.support.models import read_files, times
from tests.support.process import eventually, free_port
from tests.support.s3 import Bucket, S3Server
from tests.support.server import CORTEX, ROOT, reply_on

FLOWER = {"sepal_length": 6.7, "sepal_width": 3.0, "petal_length": 5.9, "petal_width": 2.3}
SPEC = """
    name: api
    predictor: {path: predictor.py, models: {path: "%s"}}
    tracker: {model_type: classification, key: label}
"""
PREDICTOR = """
    import os, socket, subprocess

    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client = onnx_client

        def predict(self, payload):
            if "latch" in payload:
                print("waiting for the latch")
                socket.create_connection(("127.0.0.1", payload["latch"])).recv(1)
            if "orphan" in payload:
                subprocess.run(["sh", "-c", "true &"])
            return {
                "y": self.client.predict({"x": [1]})[0],
                "label": "a",
                "user": os.getuid(),
                "writable": [x for x in ("/", "/opt/venv", "/tmp") if os.access(x, os.W_OK)],
            }
"""
EXPORT = """
import tensorflow as tf

triple = tf.function(lambda x: {"y": 3 * x}, input_signature=[tf.TensorSpec([None], name="x")])
tf.saved_model.save(tf.Module(), "/mnt/1", signatures=triple.get_concrete_function())
"""
ANSWER = {"y": [2], "label": "a", "user": 65532, "writable": ["/tmp"]}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    yield Builder(folder := tmp_path_factory.mktemp("images"))
    shutil.rmtree(folder)  # it is many gigabytes


@pytest.fixture(scope="module")
def onnx(builder):
    return builder.target("onnx-cpu")


@pytest.fixture
def run(statsd):
    """With the AWS settings that the test has by then."""
    with ExitStack() as stack:

        def run(image, env=None, **options):
            usual = {name: x for name, x in os.environ.items() if name.startswith("AWS_")}
            usual |= {"CORTEX_SERVING_PORT": str(free_port()), "CORTEX_STATSD": statsd.address}
            usual.pop("AWS_CA_BUNDLE", None)
            return stack.enter_context(Container(image, usual | (env or {}), **options))

        yield run


@pytest.fixture
def cortex(tmp_path, builder):
    def cortex(*arguments):
        env = os.environ | builder.variables | {"CORTEX_CACHE_DIR": str(tmp_path / "cache")}
        return output(CORTEX, *arguments, env=env, cwd=tmp_path)

    return cortex


@pytest.fixture
def pushed(project, cortex, bucket):
    return cortex("push", project(SPEC % "m.onnx", PREDICTOR, {"m.onnx": times(2)}), bucket.url)


def test_hadolint_accepts_the_dockerfile():
    assert output(tool("hadolint"), ROOT / "images/Dockerfile") == ""


def test_onnx_image_adds_under_300_mb(builder, onnx):
    added = onnx.size - Image(builder, BASE).size
    print(f"\nthe ONNX image adds {added / 1e6:.0f} MB to its base")
    assert 100e6 < added < 300e6


def test_onnx_image_serves_a_pushed_project_and_drains(onnx, pushed, run, statsd, engine):
    settings = {"CORTEX_API_SPEC": pushed, "CORTEX_ENGINE": engine, "CORTEX_DRAIN_DELAY": "5s"}
    container = run(onnx, settings).ready()
    assert container.predict({}) == ANSWER
    assert (engine == "fast") == ("uvloop" in loaded_by_the_worker(container))
    assert "Class:a" in statsd.expect("Prediction")[0]
    assert "Code:2XX" in statsd.expect("StatusCode")[0]
    assert container.metrics()['cortex_requests_total{code="200"}'] == 1
    assert container.health() == 0

    before = children_of(container.first_process)
    container.predict({"orphan": True})
    eventually(lambda: children_of(container.first_process) == before)

    with socket.create_server(("127.0.0.1", 0)) as latch:
        waiting = container.send({"latch": latch.getsockname()[1]})
        held, _ = latch.accept()
        container.terminate()
        eventually(lambda: container.status("/readyz") == 503)
        assert container.health() == 1
        held.close()
    reply = reply_on(waiting)
    assert (reply.status, json.loads(reply.text)) == (200, ANSWER)
    assert container.wait() == 0, container.log


def loaded_by_the_worker(container):
    (worker,) = children_of(container.first_process)
    with open(f"/proc/{worker}/maps") as maps:
        return maps.read()


def test_rendered_container_runs_in_the_image(onnx, pushed, run):
    pod = Manifests(
        pushed, "--env=CORTEX_HOST=127.0.0.1", f"--env=CORTEX_SERVING_PORT={free_port()}"
    ).pod()
    assert f"{pod['securityContext']['runAsUser']}:65532" == onnx.config["User"]
    container = run(onnx, variables(pod), words=pod["containers"][0]["command"]).ready()
    assert container.predict({}) == ANSWER


def test_baked_image_answers_with_s3_stopped(builder, project, cortex, run, tmp_path, monkeypatch):
    files = {"requirements.txt": "iniconfig\n", "dependencies.sh": "echo made > /etc/made\n"}
    code = "    import iniconfig\n    assert open('/etc/made').read()" + PREDICTOR
    with S3Server(tmp_path / "s3") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        folder = project(SPEC % Bucket(server, "models").put("m.onnx", times(2)), code, files)
        tag = cortex("image", folder, "--bake-model", f"--base={BASE}", "--builder=buildah")
    shutil.rmtree(folder)
    container = run(Image(builder, tag), {"PIP_NO_INDEX": "1"}).ready()
    assert container.predict({}) == ANSWER
    assert container.health() == 0
    container.terminate()
    assert container.wait() == 0
    assert "WARNING" not in container.log


def test_python_image_serves_with_no_onnx_runtime(builder, project, cortex, bucket, run):
    code = """
        from importlib.util import find_spec

        class PythonPredictor:
            def predict(self, payload):
                return [find_spec("onnxruntime") is None]
    """
    url = cortex("push", project("predictor: {path: predictor.py}", code), bucket.url)
    assert run(builder.target("python"), {"CORTEX_API_SPEC": url}).ready().predict({}) == [True]


def test_downloader_image_fetches_a_model(builder, bucket, run, tmp_path):
    image, url = builder.target("downloader"), bucket.put("m.onnx", times(2))
    (volume := tmp_path / "volume").mkdir()
    volume.chmod(0o777)
    order = base64.urlsafe_b64encode(json.dumps([{"from": url, "to": "/mnt/model"}]).encode())
    words = [*image.config["Entrypoint"], f"--download={order.decode()}"]
    container = run(image, words=words, mounts={"/mnt": volume})
    assert container.wait() == 0, container.log
    assert read_files(volume) == {"model/m.onnx": times(2)}


def test_compose_file_is_valid_and_its_commands_bring_the_api_up(onnx, run, tmp_path, monkeypatch):
    command = [tool("docker-compose"), "-f", ROOT / "images/compose.yaml", "config"]
    compose = yaml.safe_load(output(*command))
    (tmp_path / "scrapes.yml").write_text(compose["configs"]["scrapes"]["content"])
    output(tool("promtool"), "check", "config", tmp_path / "scrapes.yml")
    (volume := tmp_path / "spec").mkdir()
    volume.chmod(0o777)

    def up(name, **own):
        service = compose["services"][name]
        mounts = {
            x["target"]: x["source"] if x["type"] == "bind" else volume for x in service["volumes"]
        }
        words = [each.replace("$$", "$") for each in service["entrypoint"]]
        return run(onnx, service["environment"] | own, words=words, mounts=mounts)

    minio = compose["services"]["minio"]["environment"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio["MINIO_ROOT_USER"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio["MINIO_ROOT_PASSWORD"])
    (tmp_path / "s3/data/cortex").mkdir(parents=True)  # as that service makes its bucket
    with S3Server(tmp_path / "s3") as server:
        here = {"AWS_ENDPOINT_URL": server.url, "CORTEX_STATSD": "127.0.0.1:1"}
        push = up("push", **here)
        assert push.wait() == 0, push.log
        assert up("api", **here).ready().predict(FLOWER)["species"] == "virginica"


def test_tensorflow_image_runs_a_saved_model(builder, cortex, bucket, run, tmp_path):
    image, code = builder.target("tensorflow"), ["python", "-c", EXPORT]
    (volume := tmp_path / "triple").mkdir()
    volume.chmod(0o777)
    export = run(image, words=code, mounts={"/mnt": volume})
    assert export.wait() == 0, export.log
    url = cortex("push", volume, bucket.url, "--no-check")
    assert run(image, {"CORTEX_API_SPEC": url}).ready().predict({"x": [1]}) == {"y": [3]}
