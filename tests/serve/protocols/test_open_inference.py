"""A running server answers Open Inference (V2) over REST and gRPC."""

import gzip
import json
import uuid
import zlib

import numpy as np
import pytest

from tests.support import models
from tests.support.grpc_caller import V2
from tests.support.shared_server import shared_server

LENGTH = "Inference-Header-Content-Length"
INFER = "/v2/models/pair/infer"
ADMIN = {"X-API-Key": "root"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    pair = models.echo(models.tensor("a", shape=["N", 2]), models.tensor("b", "int32", ["N"]))
    spec = """
        predictor: {models: {dir: m, versions: all, poll_interval: 0}}
        limits: {max_body_size: 100000, max_tensor_elements: 5000}
    """
    files = {"cortex.yaml": spec, "m/pair/1/m.onnx": pair}
    files |= {f"m/times/{factor}/m.onnx": models.times(factor) for factor in (2, 3)}
    env = {"CORTEX_ADMIN_KEY": "root", "CORTEX_ENGINE": engine}
    workers = 2 if engine == "waitress" else 1
    with shared_server(tmp_path_factory, files, "--workers", workers, env=env) as server:
        yield server


def pair(**changes):
    a = {"name": "a", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]} | changes
    a = {key: value for key, value in a.items() if value is not ...}
    return {"inputs": [a, {"name": "b", "datatype": "INT32", "shape": [2], "data": [5, 6]}]}


def times(server, path="/v2/models/times/infer"):
    given = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    return server.post(path, json=given)


def test_flat_and_nested_data_get_the_same_flat_answer(server):
    expected = {
        "model_name": "pair",
        "model_version": "1",
        "id": "r1",
        "outputs": [
            {"name": "a_out", "shape": [2, 2], "datatype": "FP32", "data": [1, 2, 3, 4]},
            {"name": "b_out", "shape": [2], "datatype": "INT32", "data": [5, 6]},
        ],
    }
    for data in ([1, 2, 3, 4], [[1, 2], [3, 4]]):
        assert server.predict(pair(data=data) | {"id": "r1"}, INFER) == expected


def test_request_needs_no_content_type_or_id(server):
    body = pair(datatype="fp32", shape=[2.0, "2"]) | {
        "model_name": "pair",
        "id": None,
        "outputs": None,
    }
    reply = server.post(INFER, data=b"\xef\xbb\xbf" + json.dumps(body).encode() + b"\r\n").json()
    assert uuid.UUID(reply["id"]).version == 4
    assert reply["outputs"][0]["data"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (pair(shape=[-1, 2]), 400, 'input "a": its shape [-1, 2] has a negative size'),
        (pair(data=[1, 2, 3]), 400, "its data has 3 values, and its shape [2, 2] needs 4"),
        (pair(data=[[1], [2], [3], [4]]), 400, "the shape [4, 1]"),
        (pair(data=[[1, 2, 3], [4]]), 400, "all rows must be of one length"),
        (pair(shape=[4]), 400, "expected shape [N, 2], got [4]"),
        (pair(shape=[2**40, 2**40]), 413, "limits.max_tensor_elements"),
        (pair(shape=[0, 2**40], data=[]), 413, "limits.max_tensor_elements"),
        (pair(shape=[1] * 33), 400, "more than 32 dimensions"),
        (pair(shape=[2.5]), 400, "inputs[0].shape[0]"),
        (pair(datatype="INT322"), 400, 'unknown datatype "INT322"; did you mean "INT32"?'),
        (pair(datatype="INT8", data=[1, 2, 3, 400]), 400, "400 does not fit int8"),
        (pair(data=...), 400, 'no "data"'),
        (pair(name="c"), 400, 'missing input "a"'),
        (pair(name="b"), 400, 'the input "b" is given twice'),
        (pair() | {"outputs": [{"name": "a_oot"}]}, 400, 'did you mean "a_out"?'),
        ({}, 400, 'missing required field "inputs"'),
        ([], 400, "not an inference request"),
    ],
)
def test_bad_request_is_named(server, body, status, words):
    response = server.post(INFER, json=body)
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/json")
    assert words in response.json()["error"]


def test_binary_and_json_tensors_mix_both_ways(server):
    body = pair(data=..., parameters={"binary_data_size": 16})
    body["parameters"] = {"binary_data_output": True}
    body["outputs"] = [{"name": "b_out"}, {"name": "a_out", "parameters": {"binary_data": False}}]
    head, raw = json.dumps(body).encode(), np.float32([1, 2, 3, 4]).tobytes()
    response = server.post(INFER, data=head + raw, headers={LENGTH: str(len(head))})
    at = int(response.headers[LENGTH])
    b, a = json.loads(response.content[:at])["outputs"]
    assert (b["parameters"], a["data"]) == ({"binary_data_size": 8}, [1, 2, 3, 4])
    assert response.content[at:] == np.int32([5, 6]).tobytes()
    assert response.headers["Content-Type"] == "application/octet-stream"
    for data, length, words in [
        (head + raw + b"!", len(head), "1 bytes that no input's"),
        (head + raw[:-1], len(head), "15 bytes are left"),
        (head + raw, 10**6, "expected a number up to"),
        (head + raw, "-1", "expected a number up to"),
    ]:
        assert words in server.post(INFER, data=data, headers={LENGTH: str(length)}).json()["error"]


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compression_both_ways_and_the_limit_after_inflating(server, coding, pack):
    headers = {"Content-Encoding": coding, "Accept-Encoding": coding}
    response = server.post(INFER, data=pack(json.dumps(pair()).encode()), headers=headers)
    assert response.headers["Content-Encoding"] == coding
    assert response.json()["outputs"][1]["data"] == [5, 6]
    assert server.post(INFER, data=pack(b" " * 100_001), headers=headers).status_code == 413
    assert server.post(INFER, data=pack(b"{}")[:-3], headers=headers).status_code == 400


def test_versions_metadata_and_health(server):
    assert times(server).json()["outputs"][0]["data"] == [3]
    older = times(server, "/v2/models/times/versions/2/generate").json()
    assert (older["model_version"], older["outputs"][0]["data"]) == ("2", [2])
    missing = times(server, "/v2/models/times/versions/9/infer")
    assert (missing.status_code, missing.json()) == (
        404,
        {"error": "Model times with version 9 not found"},
    )
    assert times(server, "/v2/models/m/infer").json() == {"error": "Model m not found"}
    get = lambda path: server.request("GET", path).json()  # noqa: E731
    assert get("/v2/models/times") == {
        "name": "times",
        "versions": ["2", "3"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1]}],
    }
    assert get("/v2/models/times/versions/2/ready") == {"name": "times", "ready": True}
    assert (get("/v2/health/live"), get("/v2/health/ready")) == ({"live": True}, {"ready": True})
    assert get("/v2")["extensions"] == ["binary_tensor_data", "model_repository"]
    assert server.request("GET", INFER).headers["Allow"] == "POST, OPTIONS"


def test_model_that_cannot_stream_gives_one_event(server):
    response = times(server, "/v2/models/times/infer_stream")
    assert response.headers["Content-Type"].startswith("text/event-stream")
    event, end = response.text.split("\n\n")
    assert (json.loads(event.removeprefix("data: "))["outputs"][0]["data"], end) == ([3], "")


def test_unload_and_load_reach_every_worker_and_read_storage_again(server):
    def index(**body):
        listed = server.post("/v2/repository/index", json=body or None).json()
        return {each["version"]: each["state"] for each in listed if each["name"] == "new"}

    load, unload = (f"/v2/repository/models/new/{word}" for word in ("load", "unload"))
    assert server.post(load).status_code == 401
    assert server.post(load, headers=ADMIN).json() == {"error": "Model new not found"}
    for factor in (4, 5):
        models.write_files(server.folder, {f"m/new/{factor}/m.onnx": models.times(factor)})
        assert server.post(load, headers=ADMIN, json={"parameters": {}}).status_code == 200
        answers = [times(server, "/v2/models/new/infer").json() for _ in range(4)]
        assert [each["outputs"][0]["data"] for each in answers] == [[factor]] * 4
    loaded = server.metrics()["cortex_models_in_memory"]
    assert server.post(unload, headers=ADMIN).status_code == 200
    assert {times(server, "/v2/models/new/infer").status_code for _ in range(4)} == {404}
    assert (index(), index(ready=True)) == ({"4": "UNAVAILABLE", "5": "UNAVAILABLE"}, {})
    assert server.request("GET", "/v2/models/new/ready").status_code == 400
    assert server.metrics()["cortex_models_in_memory"] < loaded
    key = [("x-api-key", "root")]
    server.grpc.call(V2, "RepositoryModelLoad", {"repository_name": "new"}, metadata=key)
    assert index() == {"4": "READY", "5": "READY"}


def test_grpc_metadata_and_errors(server):
    caller = server.grpc
    assert caller.call(V2, "ServerLive").live and caller.call(V2, "ServerReady").ready
    assert caller.call(V2, "ModelReady", {"name": "times", "version": "2"}).ready
    assert caller.call(V2, "ModelMetadata", {"name": "pair"}).inputs[0].shape == [-1, 2]
    listed = caller.call("inference.model_repository.ModelRepositoryService", "RepositoryIndex")
    assert ("pair", "1", "READY") in [(x.name, x.version, x.state) for x in listed.models]
    assert caller.refusal(V2, "ModelInfer", {"model_name": "m"}) == (
        "NOT_FOUND",
        "Model m not found",
    )
    assert (
        caller.refusal(V2, "RepositoryModelUnload", {"model_name": "pair"})[0] == "UNAUTHENTICATED"
    )
    x = {"name": "x", "datatype": "FP32", "shape": [2]}
    for more, code, words in [
        ({"inputs": [x], "raw_input_contents": [b"1234"]}, "INVALID_ARGUMENT", "its 4 bytes"),
        ({"inputs": [x], "raw_input_contents": [b"", b""]}, "INVALID_ARGUMENT", "2 entries"),
        ({"inputs": [x | {"contents": {"int_contents": [1]}}]}, "INVALID_ARGUMENT", "1 values"),
        ({"inputs": [x | {"shape": [2**40]}]}, "RESOURCE_EXHAUSTED", "max_tensor_elements"),
        ({"raw_input_contents": [bytes(100_001)]}, "RESOURCE_EXHAUSTED", "100000"),
    ]:
        refusal = caller.refusal(V2, "ModelInfer", {"model_name": "times"} | more)
        assert refusal[0] == code and words in refusal[1]
    assert server.metrics()["cortex_queued_bytes"] == 0


def test_grpc_stream_wraps_each_answer_and_outlives_an_error(server):
    x = {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [2]}}
    names = {"1": "times", "2": "absent", "3": "times"}
    requests = ({"model_name": name, "id": key, "inputs": [x]} for key, name in names.items())
    assert [
        (
            x.error_message,
            x.infer_response.id,
            [y.contents.fp32_contents for y in x.infer_response.outputs],
        )
        for x in server.grpc.call(V2, "ModelStreamInfer", requests)
    ] == [("", "1", [[6]]), ("Model absent not found", "2", []), ("", "3", [[6]])]
