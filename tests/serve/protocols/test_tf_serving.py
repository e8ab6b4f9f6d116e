"""A running server answers TF Serving's calls over REST and gRPC."""

import pytest

from cortex.lib.protos.messages import message
from tests.support import models
from tests.support.grpc_caller import MODELS, PREDICTIONS
from tests.support.shared_server import shared_server

SPEC = """
    predictor:
      models:
        paths:
        - {name: times, path: times, versions: all, labels: {stable: 2}}
        - {name: mixed, path: mixed.onnx}
        - {name: broken, path: broken, versions: all}
    limits: {max_body_size: 100000}
"""
ROW = {"f": [1.5, 2], "i": 3, "s_bytes": "a", "b": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    kinds = {"f": ("float32", ["N", 2]), "i": ("int64", ["N"]), "b": ("bool", ["N"])}
    inputs = [models.tensor(name, *kind) for name, kind in kinds.items()]
    files = {"mixed.onnx": models.echo(*inputs, models.tensor("s_bytes", "object", ["N"]))}
    files |= {f"times/{factor}/m.onnx": models.times(factor) for factor in (2, 3)}
    files |= {"broken/1/m.onnx": models.times(1), "broken/2/m.onnx": b"not a model"}
    with shared_server(tmp_path_factory, files | {"cortex.yaml": SPEC}) as server:
        yield server


def get(server, path):
    return server.request("GET", f"/v1/models{path}")


def tensor(values, shape):
    return {"dtype": 1, "tensor_shape": {"dim": [{"size": x} for x in shape]}, "float_val": values}


def test_rows_and_columns_with_one_output(server):
    def predict(body, path=""):
        return server.post(f"/v1/models/times{path}:predict", data=body).text

    assert predict('{"instances": [1, 0.1]}') == '{"predictions":[3.0,0.3]}'
    assert predict('{"instances": [{"x": 1}], "signature_name": ""}') == '{"predictions":[3.0]}'
    assert predict('{"inputs": {"x": [1], "extra": 0}}', "/versions/2") == '{"outputs":[2.0]}'
    assert (
        predict('{"inputs": [NaN, -Infinity]}', "/labels/stable") == '{"outputs":[NaN,-Infinity]}'
    )
    assert predict('{"inputs": [1]}', "/versions/0") == '{"outputs":[3.0]}'


def test_rows_and_columns_with_several_outputs(server):
    rows = server.predict(
        {"instances": [ROW, ROW | {"s_bytes": {"b64": "Yg=="}}]}, "/v1/models/mixed:predict"
    )
    first = {"f_out": [1.5, 2], "i_out": 3, "b_out": True, "s_bytes_out": "a"}
    assert rows == {"predictions": [first, first | {"s_bytes_out": "b"}]}
    columns = server.predict(
        {"inputs": {k: [v] for k, v in ROW.items()}}, "/v1/models/mixed:predict"
    )
    assert columns == {"outputs": {key: [value] for key, value in first.items()}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"instances": [ROW | {"i": 1.0}]}, 'input "i" at [0]: expected a whole number'),
        ({"instances": [ROW | {"i": "1"}]}, 'got "1"'),
        ({"instances": [ROW | {"b": 1}]}, "expected true or false"),
        ({"instances": [ROW | {"f": [None, 1]}]}, "got null"),
        ({"instances": [ROW, ROW | {"f": [1]}]}, "all rows must be of one length"),
        ({"instances": [ROW | {"extra": 1}]}, 'no input "extra"'),
        ({"instances": [ROW, {"i": 1}]}, "instance 1: expected the keys"),
        ({"instances": [[1, 2]]}, "send each by name"),
        ({"instances": []}, "at least one row"),
        ({"inputs": {"i": [1]}}, 'missing input "f"'),
        ({"inputs": [], "instances": []}, 'one of "instances" and "inputs"'),
        ({"instances": [ROW], "signature_name": "other"}, 'no signature "other"'),
    ],
)
def test_bad_predict_is_named(server, body, words):
    response = server.post("/v1/models/mixed:predict", json=body)
    assert response.status_code == 400 and words in response.json()["error"]


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("POST", "/m:predict", 404, "Servable not found for request: Latest(m)"),
        ("POST", "/times/versions/1:predict", 404, "request: Specific(times, 1)"),
        ("GET", "/caf%C3%A9", 404, "Could not find any versions of model café"),
        ("GET", "/times/versions/9", 404, "Could not find version 9 of model times"),
        ("POST", "/times/labels/canary:predict", 400, 'no label "canary"'),
        ("POST", "/times/versions/two:predict", 400, "a version is a whole number"),
        ("POST", "/times:guess", 400, "Malformed request"),
        ("GET", "/times/more/than/this", 400, "Malformed request"),
        ("POST", "/times:explain", 501, "no explainer"),
    ],
)
def test_errors_have_the_text_that_callers_match(server, method, path, status, words):
    response = server.request(method, f"/v1/models{path}", json={"inputs": [1]})
    assert response.status_code == status and words in response.json()["error"]


def test_status_is_also_kserves(server):
    well = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert get(server, "/times").json() == {
        "model_version_status": [{"version": "3"} | well, {"version": "2"} | well],
        "name": "times",
        "ready": True,
    }
    assert get(server, "/times/labels/stable").json()["model_version_status"][0]["version"] == "2"
    failed = get(server, "/broken").json()["model_version_status"][0]
    assert (failed["state"], failed["status"]["error_code"]) == ("END", "UNKNOWN")
    assert get(server, "").json()["models"] == ["broken", "mixed", "times"]
    assert server.request("GET", "/").json()["status"] == "alive"
    reply = server.grpc.call(MODELS, "GetModelStatus", {"model_spec": {"name": "times"}})
    assert [(x.version, x.state) for x in reply.model_version_status] == [(3, 30), (2, 30)]


def test_metadata_is_in_camel_case_for_version_0(server):
    shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
    reply = get(server, "/times/versions/2/metadata").json()
    assert reply["model_spec"] == {"name": "times", "signature_name": "", "version": "2"}
    signature = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert signature["inputs"] == {"x": {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "x"}}
    reply = get(server, "/times/versions/0/metadata").json()
    signature = reply["metadata"]["signature_def"]["signatureDef"]["serving_default"]
    assert (reply["modelSpec"]["version"], list(signature["inputs"]["x"])[1]) == (
        "3",
        "tensorShape",
    )


def test_regress_takes_features_for_inputs(server):
    def regress(**body):
        return server.post("/v1/models/times:regress", json=body).json()

    assert regress(examples=[{"x": 1.0}, {"x": 2.0}]) == {"results": [3, 6]}
    assert regress(context={"x": 1.0}, examples=[{}, {"x": 2.0}]) == {"results": [3, 6]}
    assert "1 and 1.0 differ" in regress(examples=[{"x": [1, 2.0]}])["error"]
    assert "at least one" in regress(examples=[])["error"]
    example = {"features": {"feature": {"x": {"float_list": {"value": [2]}}}}}
    task = {"model_spec": {"name": "times"}, "method_name": "tensorflow/serving/regress"}
    request = {"tasks": [task], "input": {"example_list": {"examples": [example]}}}
    (result,) = server.grpc.call(PREDICTIONS, "MultiInference", request).results
    assert (result.regression_result.regressions[0].value, result.model_spec.version.value) == (
        6,
        3,
    )


def test_grpc_pads_a_short_list_and_names_what_answered(server):
    request = {"model_spec": {"name": "times", "version_label": "stable"}}
    reply = server.grpc.call(
        PREDICTIONS, "Predict", request | {"inputs": {"x": tensor([1, 2], [4])}}
    )
    assert reply.outputs["y"].float_val == [2, 4, 4, 4]
    expected = {"name": "times", "version": {"value": 2}, "signature_name": "serving_default"}
    assert reply.model_spec == message("tensorflow.serving.ModelSpec")(**expected)


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"model_spec": {}}, "INVALID_ARGUMENT", "Missing ModelSpec"),
        ({"model_spec": {"name": "m"}}, "NOT_FOUND", "Latest(m)"),
        ({"model_spec": {"name": "times", "signature_name": "s"}}, "FAILED_PRECONDITION", '"s"'),
        ({"inputs": {"x": tensor([1, 2], [1])}}, "INVALID_ARGUMENT", "2 values"),
        ({"inputs": {"x": tensor([], [-1])}}, "INVALID_ARGUMENT", "negative"),
        ({"inputs": {"x": tensor([1], [2**50])}}, "RESOURCE_EXHAUSTED", "max_tensor_elements"),
        ({"inputs": {"x": tensor([1], [99_000])}}, "RESOURCE_EXHAUSTED", "max_body_size"),
        ({"inputs": {"x": tensor([], [1]) | {"dtype": 2}}}, "INVALID_ARGUMENT", "got float64"),
        ({"output_filter": ["z"]}, "INVALID_ARGUMENT", 'no output "z"'),
        ({"output_filter": ["y", "y"]}, "INVALID_ARGUMENT", "given twice"),
    ],
)
def test_bad_grpc_predict_is_named(server, changes, code, words):
    request = {"model_spec": {"name": "times"}, "inputs": {"x": tensor([1], [1])}} | changes
    refusal = server.grpc.refusal(PREDICTIONS, "Predict", request)
    assert refusal[0] == code and words in refusal[1]


def test_reload_is_off_without_the_admin_key(server):
    code, words = server.grpc.refusal(MODELS, "HandleReloadConfigRequest")
    assert code == "PERMISSION_DENIED" and "CORTEX_ADMIN_KEY" in words


def test_our_own_tensorflow_client_can_use_this_server(server, serve, project):
    address = f"127.0.0.1:{server.side_port('gRPC')}"
    front = serve(
        project(f"predictor: {{tf_serving: {{address: '{address}', model_name: times}}}}")
    )
    assert front.predict([1, 2]) == {"y": [3, 6]}
    assert front.predict([1, 2], "/predict?version=2") == {"y": [2, 4]}
    assert front.predict({"instances": [2]}, "/v1/models/project:predict") == {"predictions": [6]}
