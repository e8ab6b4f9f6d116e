import io
import json
import os
import re
import shutil
import zipfile

import boto3
import pytest

from cortex import load
from tests.support.boosters import ROW, answer_of, saved
from tests.support.manifests import Manifests
from tests.support.models import times, with_external_weights, write_files
from tests.support.server import ROOT

SPEC = "name: api\npredictor: {path: predictor.py, models: {path: model}}\n"
PREDICTOR = """
    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client = onnx_client

        def predict(self, payload):
            return self.client.predict(payload)[0]
"""
ECHO = """
    class PythonPredictor:
        def __init__(self, config):
            self.config = config

        def predict(self, payload):
            return [ascii(self.config)]
"""


@pytest.fixture
def push(cortex, bucket):
    def push(target, *flags):
        (url,) = cortex("push", target, f"{bucket.url}/ml", *flags).stdout.splitlines()
        return url

    return push


def packed(bucket):
    (archive,) = bucket.objects("ml/projects/").values()
    return zipfile.ZipFile(io.BytesIO(archive))


def written(proxy):
    return sorted(path for method, path, *_ in proxy.seen if method in ("PUT", "POST"))


def documented_roles(bucket):
    """The variables of a container, and of whoever pushes."""
    page = (ROOT / "docs/deploying.md").read_text().replace("my-bucket", bucket.name)
    for policy in re.findall(r"(?s)```json\n(.*?)```", page.replace("churn", "iris")):
        role = {"RoleArn": "arn:aws:iam::000000000000:role/test", "RoleSessionName": "test"}
        keys = boto3.client("sts").assume_role(**role, Policy=policy)["Credentials"]
        yield {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }


def test_example_answers_from_its_url_under_the_documented_policies(
    cortex, bucket, real_auth, serve, tmp_path
):
    container, pusher = documented_roles(bucket)
    folder = shutil.copytree(ROOT / "examples/iris", tmp_path / "iris")
    pushed = cortex("push", f"{bucket.url}/ml/", cwd=folder, env=os.environ | pusher)
    assert "checking iris" in pushed.stderr
    assert "uploading the project (files: 6" in pushed.stderr
    (folder / "notes.txt").touch()
    flags = {"cwd": folder, "env": os.environ | container, "status": 1}
    assert "s3:PutObject" in cortex("push", f"{bucket.url}/ml", "--no-check", **flags).stderr
    shutil.rmtree(folder)

    server = serve(env=container | {"CORTEX_API_SPEC": pushed.stdout.strip()})
    flower = {"sepal_length": 6.7, "sepal_width": 3.0, "petal_length": 5.9, "petal_width": 2.3}
    assert server.predict(flower)["species"] == "virginica"
    assert server.stop() == 0
    assert len(bucket.objects("ml/apis/iris/metadata/classes/")) == 1


def test_only_what_changed_is_sent_and_the_older_url_is_the_rollback(
    project, push, bucket, proxy, serve
):
    vocabulary = {"model/vocabulary.txt": os.urandom(100_000)}
    folder = project(SPEC, PREDICTOR, {"model/model.onnx": times(2), **vocabulary})
    first, before = push(folder, "--no-check"), bucket.objects("")

    proxy.seen.clear()
    os.utime(folder / "predictor.py", (1, 1))
    assert push(shutil.copytree(folder, folder.with_name("moved")), "--no-check") == first
    assert written(proxy) == []

    write_files(folder, {"notes.txt": "new"})
    push(folder, "--no-check")
    assert [path.split("/")[3] for path in written(proxy)] == ["apis", "projects"]

    write_files(folder, {"model/model.onnx": times(3)})
    second = push(folder, "--no-check")
    assert bucket.objects("").items() >= before.items()
    assert serve(second).predict({"x": [1]}) == [3]
    assert serve(first).predict({"x": [1]}) == [2]


def test_unchanged_weights_are_copied_within_s3(project, cortex, bucket):
    weights = {"model/1/saved_model.pb": "1", "model/1/variables/data": os.urandom(100_000)}
    folder = project("predictor: {type: tensorflow, models: {path: model}}", files=weights)
    cortex("push", folder, bucket.url, "--no-check")
    write_files(folder, {"model/1/saved_model.pb": "2"})
    log = cortex("push", folder, bucket.url, "--no-check").stderr
    assert "copied within S3: 1" in log
    assert "(files: 1, 1 " in log
    stored = bucket.objects("models/").values()
    assert list(stored).count(weights["model/1/variables/data"]) == 2


def test_secrets_captures_and_results_stay_here(project, push, bucket, tmp_path):
    never = [
        *(".env", ".git/config", "sub/.token", "__pycache__/a.pyc", "taken/x", "state/x"),
        *("api-20300102T030405.678Z-0123abcd.jsonl", "out/_job.json", "out/results-0.jsonl"),
        *("env/pyvenv.cfg", "env/lib/a.py", "data/big.csv", "a.log", "sub/b.log"),
    ]
    kept = ["data/keep.csv", "naïve file.txt", "run.sh", "sub/data/a.csv"]
    spec = "predictor: {path: predictor.py}\ncapture: {to: taken}\njobs: {state: state}"
    rules = {".cortexignore": "\ufeff# data\r\n/data/*\r\n!/data/keep.csv\r\n*.log\r\n"}
    folder = project(spec, ECHO, dict.fromkeys(never + kept, "x") | rules)
    (folder / "run.sh").chmod(0o700)
    (folder / "innocent").symlink_to(".env")
    (folder / "keys").symlink_to(write_files(tmp_path / ".aws", {"credentials": "x"}))
    (folder / "circle").symlink_to(".")
    push(folder, "--no-check")
    assert sorted(packed(bucket).namelist()) == sorted(["cortex.yaml", "predictor.py", *kept])
    assert packed(bucket).getinfo("run.sh").external_attr >> 16 == 0o100755


@pytest.mark.parametrize(
    ("predictor", "ignored", "error"),
    [
        ("raise ValueError('no good')", "", "no good"),
        ("import helper\n" + ECHO.replace("\n    ", "\n"), "helper.py", "No module named 'helper'"),
        (ECHO, "*.py", "predictor.py would be left out"),
    ],
)
def test_project_that_would_not_start_is_not_sent(
    project, cortex, bucket, predictor, ignored, error
):
    files = {".cortexignore": ignored, "helper.py": ""}
    folder = project("predictor: {path: predictor.py}", predictor, files)
    failed = cortex("push", folder, bucket.url, status=1)
    assert error in failed.stderr
    assert (failed.stdout, bucket.objects("")) == ("", {})


def test_each_api_of_a_cortex_file_behaves_as_it_did_here(project, push, serve):
    spec = """
        - name: a
          kind: RealtimeAPI
          predictor: {type: python, path: predictor.py, config: {0: cat, rate: 1e-5, id: "007"}}
          compute: {cpu: 1}
        - name: b
          kind: RealtimeAPI
          predictor: {type: onnx, path: model.py, model_path: model.onnx}
    """
    folder = project(spec, ECHO, {"model.py": PREDICTOR, **with_external_weights(5)})
    url = push(folder)
    here, there = serve(folder, "--api=a"), serve(url, "--api=a")
    assert there.predict({}) == here.predict({}) == ["{0: 'cat', 'rate': 1e-05, 'id': '007'}"]
    assert there.expect("starting .*")[0] == here.expect("starting .*")[0]
    assert serve(url, "--api=b").predict({"x": [1]}) == [5]


def test_model_with_no_code_takes_no_file_beside_it(push, bucket, serve, tmp_path):
    folder = write_files(tmp_path / "home", {"double.onnx": times(2), "diary.txt": "x"})
    url = push(folder / "double.onnx")
    assert sorted(key.split("/")[-1] for key in bucket.objects("")) == ["double.onnx", "spec.json"]
    assert serve(url).predict({"x": [1]}) == {"y": [2]}


def test_seldon_class_keeps_its_protocol(push, serve, tmp_path):
    code = "class Model:\n    def predict(self, X, features_names):\n        return X * 2"
    url = push(write_files(tmp_path / "old", {"Model.py": code}) / "Model.py")
    reply = serve(url).predict({"data": {"ndarray": [[1, 2]]}})
    assert reply["data"]["ndarray"] == [[2, 4]]


def test_model_in_s3_stays_where_it_is_and_is_still_polled(project, push, bucket):
    model = bucket.put("theirs/1/m.onnx", times(2)).removesuffix("1/m.onnx")
    push(project(f"predictor: {{models: {{path: '{model}'}}}}"), "--no-check")
    (spec,) = map(json.loads, bucket.objects("ml/").values())
    assert (spec["spec_version"], spec["predictor"]) == (1, {"models": {"path": model}})


@pytest.mark.parametrize(
    ("place", "status", "error"),
    [
        ("folder", 2, "say where it is to go"),
        ("s3://b/../c", 2, "not a plain bucket and prefix"),
        ("s3://no-such-bucket/ml", 1, "no-such-bucket"),
    ],
)
def test_wrong_place_is_reported_before_the_check(cortex, bucket, place, status, error):
    log = cortex("push", ROOT / "examples/iris", place, status=status).stderr
    assert error in log
    assert "checking" not in log


def test_booster_is_pushed_and_serves_from_its_stored_spec(push, tmp_path):
    folder = write_files(tmp_path / "m", {"m.json": saved("m.json"), "labels.txt": "a"})
    with load(push(folder / "m.json", "--no-check")) as api:
        reply = api.predict(ROW)
    assert reply["prediction"] == pytest.approx(answer_of("m.json")["prediction"])


def test_a_pipeline_is_pushed_built_and_deployed_with_what_it_calls(
    push, cortex, serve, project, tmp_path
):
    spec = """
        apis:
        - {name: double, predictor: {models: {path: m.onnx}}, compute: {cpu: 1}}
        - {name: outer, calls: [double], predictor: {path: predictor.py}, compute: {cpu: 2}}
    """
    predictor = """
        class PythonPredictor:
            def __init__(self, apis):
                self.double = apis["double"]

            def predict(self, payload):
                return self.double.predict(payload["x"])
    """
    files = {"m.onnx": times(2), "examples.jsonl": '{"request": {"x": [1]}}'}
    url = push(folder := project(spec, predictor, files))
    assert serve(url).predict({"x": [2]}, "/outer/predict") == {"y": [4]}

    manifests = Manifests(url)
    assert manifests.names("Deployment") == ["double", "outer"]
    assert manifests.pod("outer")["containers"][0]["resources"]["requests"]["cpu"] == "3000m"

    cortex("image", folder, "--api=outer", "--output", tmp_path / "context", "--no-build")
    assert "ENV CORTEX_API_NAME=outer" in (tmp_path / "context/Dockerfile").read_text()
