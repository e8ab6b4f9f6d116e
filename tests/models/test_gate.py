"""What a version has to show before it takes traffic, in a server and in `cortex check`."""

import numpy as np
import pytest
from onnx import helper

from cortex.lib.tensor.signature import Field, Signature, TensorType
from cortex.models.gate import breaking_changes
from tests.support import models
from tests.support.publishing import doubling, inside, lines, publish, spec, traffic, version
from tests.support.server import CORTEX

WRAPPING = """
    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client = onnx_client

        def predict(self, payload, query_params):
            if isinstance(payload, bytes):
                payload = list(payload)
            return {"y": self.client.predict(payload, query_params.get("which"))[0]}

        def post_predict(self):
            print("side effect", flush=True)
"""
WITH_CODE = "path: predictor.py"


@pytest.fixture
def check(launch):
    def check(*arguments):
        process = launch(*arguments, command=(CORTEX, "check"))
        return process.wait(), process.log

    return check


def test_mismatch_leaves_the_old_version_and_names_both_values(project, serve):
    folder = project(spec(predictor=WITH_CODE), WRAPPING, inside("m/1", version(2)))
    server = serve(folder, "--workers", 2)
    near = {"request": [1], "response": {"y": [3.04]}, "tolerance": 0.05}
    raw = {"file": "data/two.bin", "content_type": "image/png", "response": {"y": [6]}}
    wrong = {"request": [1, 2], "response": {"y": [3, 7]}}
    with traffic(server, [1]) as seen:
        publish(folder / "m/2", version(3, near, raw, wrong) | {"data/two.bin": b"\2"})
        assert server.error_of("2") == (
            "1 of 3 examples failed: version 2's examples.jsonl:3: "
            "response.y[1]: expected 7, got 6.0"
        )
    assert seen <= {(200, "1", '{"y":[2.0]}')}
    assert server.post("/predict?version=2", json=[1]).status_code == 404
    publish(folder / "m/2", {"examples.jsonl": lines(near, raw, doubling(3))})
    server.until_states({"2": "serving"})


def test_projects_examples_hold_every_version_and_are_not_requests(project, serve, check):
    files = inside("m/1", version(2)) | {"examples.jsonl": lines(doubling())}
    server = serve(folder := project(spec(predictor=WITH_CODE), WRAPPING, files))
    assert check(folder)[0] == 0
    publish(folder / "m/2", version(3, doubling(3)))
    problem = "examples.jsonl:1: response.y[0]: expected 2, got 3.0"
    assert server.error_of("2").endswith(f"failed: {problem}")
    assert server.metrics()['cortex_requests_total{code="200"}'] == 0
    assert "side effect" not in server.log

    status, log = check(folder)
    assert (status, problem in log.splitlines()[-1]) == (1, True)
    assert serve(folder).states() == {"1": "serving", "2": "failed"}


KEEPING = """
    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client, self.session = onnx_client, onnx_client.session

        def predict(self, payload, query_params):
            if "pinned" in query_params:
                return {"y": self.client.predict(payload, None, "1")[0]}
            return {"y": self.session.run(None, {"x": payload})[0]}
"""


def test_examples_must_reach_the_candidate_and_a_kept_session_follows_it(project, serve):
    folder = project(spec(predictor=WITH_CODE), KEEPING, inside("m/1", version(2, doubling())))
    server = serve(folder)
    publish(folder / "m/2", version(3, doubling(query={"pinned": 1})))
    assert "none of its examples used version 2" in server.error_of("2")
    assert server.post(json=[1]).headers["X-Model-Version"] == "1"
    (folder / "m/2/examples.jsonl").unlink()
    server.until_states({"2": "serving"})
    reply = server.post(json=[1])
    assert (reply.json(), reply.headers["X-Model-Version"]) == ({"y": [3]}, "2")


def test_projects_examples_hold_the_models_that_they_use(project, serve):
    files = inside("all/a/1", version(2)) | inside("all/a/2", version(3))
    files |= inside("all/b/1", version(5))
    files["Examples.JSONL"] = lines(doubling(query={"which": "a"}))
    server = serve(folder := project(spec("dir: all", predictor=WITH_CODE), WRAPPING, files))
    assert server.states("a") == {"1": "serving", "2": "failed"}
    publish(folder / "all/b/2", version(6))
    server.until_states({"2": "serving"}, "b")
    publish(folder / "all/b/3", version(7, doubling(7)))
    server.until_states({"3": "serving"}, "b")
    assert server.predict([1], "/predict?model=b") == {"y": [7]}

    refusing = helper.make_node("Reshape", ["x", "k"], ["y"])
    fields = [models.tensor("x", shape=["N"])], [models.tensor("y")]
    publish(folder / "all/a/3", {"model.onnx": models.graph([refusing], *fields, k=np.int64([3]))})
    assert "examples.jsonl:1: status: expected 200, got 400" in server.error_of("3", "a")


def test_signature_change_is_refused_unless_allowed(project, serve, check):
    renamed = {"model.onnx": models.echo(models.tensor("v", shape=["N"]))}
    folder = project(spec(), files=inside("m/1", version(2)))
    strict = serve(folder)
    allowing = serve(project(spec("path: m, allow_signature_change: true")))
    publish(folder / "m/2", renamed)
    assert 'the input "x" is gone' in strict.error_of("2")
    allowing.until_states({"2": "serving"})
    assert check(folder)[0] == 0
    status, log = check(folder / "m")
    assert (status, "would break the callers of version 1" in log) == (1, True)


def test_predictor_with_no_model_is_held_to_the_examples(project, refused, check):
    code = "class PythonPredictor:\n    def predict(self, payload): yield from [1 / payload, 'end']"
    streamed = {"request": 2, "response": [0.5, "end"]}
    files = {"examples.jsonl": lines(streamed, {"request": 0, "status": 500}, {"request": "a"})}
    folder = project("predictor: {path: predictor.py}", code, files)
    problem = (
        "1 of 3 examples failed: examples.jsonl:3: status: expected 200, got 500 (predictor.py"
    )
    assert problem in refused(folder)
    (folder / "examples.jsonl").write_text(lines(streamed))
    status, log = check(folder)
    assert (status, log.splitlines()[-1]) == (0, "project has passed")


def test_examples_beside_a_model_file_count_though_protobuf_data_lies_there(tmp_path, check):
    folder = models.write_files(tmp_path / "m", version(3, doubling()) | {"input_0.pb": ""})
    status, log = check(folder / "model.onnx")
    assert status == 1 and "expected 2, got 3" in log


def test_check_compares_with_the_last_version_that_loads(project, check):
    later = {"m/2/model.onnx": b"junk", "m/3/model.onnx": models.identity("int64", ["N", 2])}
    status, log = check(project(spec(), files=inside("m/1", version(2)) | later))
    assert status == 1 and "version 3 would break the callers of version 1" in log


def field(name, dtype="float32", shape=("N", 2), required=True):
    return Field(name, TensorType(dtype, np.dtype(dtype), shape), required)


@pytest.mark.parametrize(
    ("inputs", "outputs", "problem"),
    [
        ([field("x", "float64", (None, None)), field("k", required=False)], "yzw", None),
        ([field("v")], "yz", 'the input "x" is gone'),
        ([field("x"), field("k")], "yz", 'the input "k" is newly required'),
        ([field("x", shape=(1, 2))], "yz", 'the input "x" was float32[N, 2] and is now'),
        ([field("x", "int64")], "yz", "is now int64[N, 2]"),
        ([field("x")], "y", 'the output "z" is gone'),
        ([field("x")], "zy", 'the output "y" has moved'),
        ([field("x")], [field("y", shape=("N", 3)), field("z")], "is now float32[N, 3]"),
        ([field("x")], [field("y", "int64"), field("z")], "is now int64[N, 2]"),
    ],
)
def test_signature_changes(inputs, outputs, problem):
    old = Signature((field("x"),), (field("y"), field("z")))
    outputs = tuple(field(each) if isinstance(each, str) else each for each in outputs)
    found = list(breaking_changes(old, Signature(tuple(inputs), outputs), outputs_by_position=True))
    assert (problem in found[0]) if problem else found == []
