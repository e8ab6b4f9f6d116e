"""What user code gets from a tensor protocol, and what becomes of its result."""

import json
from typing import TypedDict

import numpy as np
import pandas as pd
import pytest
from numpy.typing import NDArray

from cortex.config.target import load_spec
from cortex.core.payloads.annotations import declared_signature, read_annotations
from cortex.lib.errors import InputError, SpecError, UnwritableResult
from cortex.lib.tensor.results import to_tensors
from cortex.lib.tensor.signature import describe
from cortex.serve.protocols.tf_serving import PredictBody
from tests.support.grpc_caller import PREDICTIONS, V2
from tests.support.shared_server import shared_server
from tests.support.tensor_callers import CALLERS, Refused

PREDICTOR = """
    from datetime import timedelta

    import cortex
    import numpy as np

    class PythonPredictor:
        def predict(self, payload, headers):
            if isinstance(payload, dict) and "text_input" in payload:
                words = payload["text_input"].item().split()[: payload["max_tokens"].item()]
                return (x for x in words) if "x-mode" in headers else " ".join(words)
            x = payload["x"] if isinstance(payload, dict) and "x" in payload else payload
            if (mode := headers.get("x-mode")) == "kinds":
                return {"named": x is not payload, "dtype": str(x.dtype), "own": x.flags.owndata}
            if mode == "examples":
                return {"outputs": x + len(payload["inputs"][0]) * 0.0}
            if mode == "stream":
                return self.count(x)
            if mode == "wait":
                return np.array([90], "m8[s]")
            if mode == "teapot":
                raise cortex.HTTPError(422, "no tea")
            if x.dtype == np.int16:
                return {"y": [timedelta(minutes=int(n)) for n in x], "z": x.astype("m8[s]")}
            if x.dtype != object:
                x += x
            return {"y": x}

        def count(self, x):
            yield x
            yield x + 1
            raise ValueError("secret")
"""
X = {"name": "x", "datatype": "INT32", "shape": [1]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    spec = "name: p\npredictor: {path: predictor.py}\nprotocols: {stream_replies: bare}"
    with shared_server(
        tmp_path_factory, {"cortex.yaml": spec, "predictor.py": PREDICTOR}
    ) as server:
        yield server


@pytest.mark.parametrize("form", CALLERS)
def test_predictor_may_write_to_its_input_and_gets_bytes_whole(server, form):
    x = np.arange(6000.0).reshape(2, -1)
    assert (CALLERS[form](server, "p", x)["y"] == 2 * x).all()
    strings = np.array([b"\xff\0", b""], object)
    if form == "V2 JSON":
        with pytest.raises(Refused):
            CALLERS[form](server, "p", strings)
    else:
        assert CALLERS[form](server, "p", strings)["y"].tolist() == strings.tolist()


@pytest.mark.parametrize("form", [name for name in CALLERS if "TF" not in name or "gRPC" in name])
def test_timedelta_in_a_result_is_text(server, form):
    outputs = CALLERS[form](server, "p", np.int16([90]))
    assert (outputs["y"].tolist(), outputs["z"].tolist()) == ([b"P0DT1H30M0S"], [b"P0DT0H1M30S"])


def test_timedelta_is_text_in_the_other_protocols(server):
    def ask(path, body):
        return server.post(path, json=body, headers={"x-mode": "wait"}).json()

    text = ["P0DT0H1M30S"]
    assert ask("/predict", [1]) == text
    assert ask("/invocations", {"inputs": [1]}) == {"predictions": text}
    assert ask("/v1/models/p:predict", {"instances": [1]}) == {"predictions": text}
    assert ask("/api/v1.0/predictions", {"data": {"ndarray": [1]}})["data"]["ndarray"] == text


def test_types_come_from_the_request_and_a_nameless_input_is_the_array(server):
    def kinds(body):
        reply = server.post(
            "/v1/models/p/versions/1:predict", json=body, headers={"x-mode": "kinds"}
        )
        return reply.json()["outputs"]["named"], reply.json()["outputs"]["dtype"]

    assert kinds({"inputs": [1, 2]}) == (False, "int64")
    assert kinds({"inputs": {"x": [1, 2.5]}}) == (True, "float64")
    assert kinds({"inputs": ["a"]}) == (False, "object")
    body, headers = {"examples": [{"x": 2.0}]}, {"x-mode": "examples"}
    assert server.post("/v1/models/p:regress", json=body, headers=headers).json() == {
        "results": [2]
    }


def test_generate_takes_and_gives_plain_text(server):
    body = {"id": "7", "text_input": "a b c", "parameters": {"max_tokens": 2}}
    reply = server.predict(body, "/v2/models/p/generate")
    assert reply == {"id": "7", "model_name": "p", "model_version": "", "text_output": "a b"}
    body = {"text_input": "a b c", "max_tokens": 2, "logit_bias": {}}
    events = server.post("/v2/models/p/generate_stream", json=body, headers={"x-mode": "stream"})
    chunks = [json.loads(x.removeprefix("data: ")) for x in events.text.strip().split("\n\n")]
    assert [each["text_output"] for each in chunks] == ["a", "b"]
    for wrong in ({"text_input": 1}, body | {"parameters": []}, body | {"parameters": body}):
        assert server.post("/v2/models/p/generate", json=wrong).status_code == 400
    assert "outputs" in server.predict({"inputs": [X | {"data": [1]}]}, "/v2/models/p/generate")


def test_predictor_with_no_model_has_no_version_or_version_1(server):
    reply = server.predict({"inputs": [X | {"data": [1]}]}, "/v2/models/p/infer")
    assert "model_version" not in reply
    assert server.request("GET", "/v1/models/p").json()["model_version_status"][0]["version"] == "1"
    assert server.post("/v1/models/p/versions/2:predict", json={"inputs": 1}).status_code == 404
    request = {"model_spec": {"name": "p"}, "metadata_field": ["signature_def"]}
    assert server.grpc.call(PREDICTIONS, "GetModelMetadata", request).model_spec.version.value == 1


def test_generator_streams_events_and_messages_and_then_its_failure(server):
    body, headers = {"id": "s", "inputs": [X | {"data": [1]}]}, {"x-mode": "stream"}
    assert server.post("/v2/models/p/infer", json=body, headers=headers).status_code == 501
    response, text = (
        server.post("/v2/models/p/infer_stream", json=body, headers=headers, stream=True),
        b"",
    )
    with pytest.raises(Exception, match=r"prematurely|broken"):
        for piece in response.iter_content(None):
            text += piece
    *events, failure, _ = text.decode().split("\n\n")
    replies = [json.loads(each.removeprefix("data: ")) for each in events]
    assert [(x["id"], x["outputs"][0]["data"]) for x in replies] == [("s", [1]), ("s", [2])]
    assert failure.startswith("event: error") and "secret" not in failure

    request = {"model_name": "p", "inputs": [X | {"contents": {"int_contents": [1]}}]}
    stream = server.grpc.method(V2, "ModelStreamInfer", "inference.ModelInferResponse")
    replies = stream(iter([request]), metadata=list(headers.items()))
    assert [next(replies).outputs[0].contents.int_contents for _ in range(2)] == [[1], [2]]
    assert replies.code().name == "INTERNAL"
    replies = stream(iter([request | {"id": "first"}, request | {"id": "second"}]))
    assert [each.id for each in replies] == ["first", "first"]
    refusal = server.grpc.refusal(V2, "ModelInfer", request, metadata=[("x-mode", "teapot")])
    assert refusal == ("FAILED_PRECONDITION", "no tea")


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (2, {"output": ("int64", 2)}),
        ([[1, 2.5]], {"output": ("float64", [[1, 2.5]])}),
        ([np.float32(0.5)], {"output": ("float32", [0.5])}),
        ([np.int8([1]), np.int8([2])], {"output": ("int8", [[1], [2]])}),
        ([2**63], {"output": ("uint64", [2**63])}),
        ({"a": np.array(["x"]), 1: True}, {"a": ("string", ["x"]), "1": ("bool", True)}),
        ([{"a": 1}, {"a": 2}], {"a": ("int64", [1, 2])}),
        (pd.DataFrame({"a": [1], "b": ["x"]}), {"a": ("int64", [1]), "b": ("string", ["x"])}),
    ],
)
def test_result_becomes_tensors(result, expected):
    assert {x.name: (x.type, x.array.tolist()) for x in to_tensors(result)} == expected


@pytest.mark.parametrize(
    "result",
    [None, [1, "a"], [[1], [1, 2]], {"a": {"b": 1}}, [2**53 + 1, 0.5], [2**64], [-1, 2**63]],
)
def test_result_that_would_change_on_the_way_is_refused(result):
    with pytest.raises(UnwritableResult, match="has no tensor form"):
        to_tensors(result)


class Question(TypedDict):
    text: str
    weights: NDArray[np.float32]


@pytest.fixture
def declared(project, cache):
    def declared(signature="null", predict=None):
        folder = project(f"predictor: {{path: predictor.py, signature: {signature}}}")
        annotations = predict and read_annotations(predict, "predict", takes_lists=False)
        return declared_signature(load_spec(str(folder), cache, {}).predictor, annotations)

    return declared


def test_signature_in_the_spec_types_and_checks_both_ways(declared):
    ours = declared(
        "{inputs: {x: {type: FP32, shape: [-1, 2]}}, outputs: [{name: n, dtype: int8}]}"
    )
    assert describe(ours.signature.inputs) == {"x": {"shape": [None, 2], "type": "float32"}}
    assert PredictBody(b'{"instances": [[1, 2]]}', ours).payload().dtype == np.float32
    with pytest.raises(InputError, match=r"expected shape \[any, 2\]"):
        PredictBody(b'{"instances": [[1]]}', ours).payload()
    assert [(x.name, x.type) for x in to_tensors([1], ours.outputs)] == [("n", "int8")]
    with pytest.raises(UnwritableResult, match="does not fit int8"):
        to_tensors([300], ours.outputs)
    with pytest.raises(SpecError, match=r'signature: inputs: "x": unknown type "flaot32"; did you'):
        declared("{inputs: {x: flaot32}}")


def test_annotations_give_the_signature_and_the_payloads_form(declared):
    def by_name(payload: Question) -> list[float]: ...
    def texts(payload: list[str]): ...
    def anything(payload: "NotImported") -> dict: ...  # noqa: F821

    ours = declared(predict=by_name)
    payload = PredictBody(b'{"inputs": {"text": "a", "weights": [1]}}', ours).payload()
    assert (payload["text"], payload["weights"].dtype) == ("a", np.float32)
    assert describe(ours.outputs) == {"output": {"shape": [None], "type": "float64"}}
    assert PredictBody(b'{"instances": ["a"]}', declared(predict=texts)).payload() == ["a"]
    assert declared(predict=anything).signature.inputs == ()
