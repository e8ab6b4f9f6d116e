"""TF Serving's own test models, its recorded replies and its official stubs, against our server."""

import json

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from conformance.test_tensorflow_models import TESTDATA, TF1, TF2, TWO_VERSIONS, needs_testdata
from tests.support.shared_server import shared_server

TWO = TWO_VERSIONS.name
CONFIG = """
  config {
    name: "%s"
    base_path: "%s"
    model_platform: "tensorflow"
    model_version_policy { all {} }
  }
"""
EXAMPLES = {
    "example_list": {
        "examples": [
            {"features": {"feature": {"x": {"float_list": {"value": [x]}}}}} for x in (1, 2, 5)
        ]
    }
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    paths = {"default": TF1, TWO: TWO_VERSIONS, "tf2": TF2}
    listed = "".join(CONFIG % (name, path) for name, path in paths.items())
    files = {"models.config": f"model_config_list {{{listed}}}"}
    with shared_server(tmp_path_factory, files) as server:
        server.stub = prediction_service_pb2_grpc.PredictionServiceStub(server.grpc.channel)
        yield server


@needs_testdata
@pytest.mark.parametrize(
    ("path", "file"),
    [
        ("default", "half_plus_two_model_metadata.json"),
        (f"{TWO}/versions/123", f"{TWO}_metadata.json"),
    ],
)
def test_metadata_is_what_tf_serving_gave(server, path, file):
    ours = server.request("GET", f"/v1/models/{path}/metadata").json()
    assert ours == json.loads((TESTDATA / file).read_text())


@needs_testdata
@pytest.mark.parametrize(
    ("verb", "body", "reply"),
    [
        ("predict", {"instances": [[1.0], [5.0]]}, {"predictions": [[2.5], [4.5]]}),
        ("predict", {"instances": [1.0, 2.0, 5.0]}, {"predictions": [2.5, 3.0, 4.5]}),
        ("predict", {"inputs": {"x": [[2.0]]}}, {"outputs": [[3.0]]}),
        ("predict", {"signature_name": "regress_x2_to_y3", "inputs": [[1]]}, {"outputs": [[3.5]]}),
        (
            "regress",
            {"signature_name": "regress_x_to_y", "examples": [{"x": 2.0}]},
            {"results": [3]},
        ),
        (
            "classify",
            {"signature_name": "classify_x_to_y", "examples": [{"x": 2.0}]},
            {"results": [[["", 3.0]]]},
        ),
    ],
)
def test_rest_replies(server, verb, body, reply):
    assert server.predict(body, f"/v1/models/default:{verb}") == reply


@needs_testdata
@pytest.mark.parametrize("name", ["default", TWO, "tf2"])
def test_official_stubs(server, name):
    def spec(signature=""):
        return {"name": name, "signature_name": signature}

    stub, version = server.stub, 124 if name == TWO else 123
    x = tf.make_tensor_proto(np.float32([1, 2, 5]))
    reply = stub.Predict(predict_pb2.PredictRequest(model_spec=spec(), inputs={"x": x}))
    assert tf.make_ndarray(reply.outputs["y"]).tolist() == [2.5, 3, 4.5]
    assert reply.model_spec.version.value == version

    asked = regression_pb2.RegressionRequest(model_spec=spec("regress_x_to_y2"), input=EXAMPLES)
    assert [x.value for x in stub.Regress(asked).result.regressions] == [3.5, 4, 5.5]
    asked = classification_pb2.ClassificationRequest(
        model_spec=spec("classify_x_to_y"), input=EXAMPLES
    )
    assert [x.classes[0].score for x in stub.Classify(asked).result.classifications] == [
        2.5,
        3,
        4.5,
    ]
    tasks = [
        {"model_spec": spec(f"{verb}_x_to_y"), "method_name": f"tensorflow/serving/{verb}"}
        for verb in ("regress", "classify")
    ]
    first, second = stub.MultiInference(
        inference_pb2.MultiInferenceRequest(tasks=tasks, input=EXAMPLES)
    ).results
    assert first.regression_result.regressions[2].value == 4.5
    assert second.classification_result.classifications[2].classes[0].score == 4.5

    asked = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec=spec(), metadata_field=["signature_def"]
    )
    definitions = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(asked).metadata["signature_def"].Unpack(definitions)
    assert list(definitions.signature_def["serving_default"].outputs) == ["y"]
    status = model_service_pb2_grpc.ModelServiceStub(server.grpc.channel).GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(model_spec=spec())
    )
    latest = status.model_version_status[0]
    assert (latest.version, latest.state) == (version, latest.AVAILABLE)
    for signature in ("absent", "__saved_model_init_op"):
        with pytest.raises(grpc.RpcError) as raised:
            stub.Predict(predict_pb2.PredictRequest(model_spec=spec(signature), inputs={"x": x}))
        assert raised.value.code() == grpc.StatusCode.FAILED_PRECONDITION


@needs_testdata
def test_every_signature_can_be_reached_through_a_second_server(server, serve, project):
    tf_serving = {"address": f"127.0.0.1:{server.side_port('gRPC')}", "model_name": "default"}
    front = serve(project(json.dumps({"name": "m", "predictor": {"tf_serving": tf_serving}})))
    body = {"signature_name": "regress_x_to_y2", "examples": [{"x": 2.0}]}
    assert front.predict(body, "/v1/models/m:regress") == {"results": [4]}
    assert front.predict([[2]]) == {"y": [[3]]}


@pytest.mark.parametrize("as_content", [False, True])
def test_tensorflow_reads_each_type_in_either_encoding(serve, project, as_content):
    code = "class PythonPredictor:\n  def predict(self, payload): return payload"
    spec = {"name": "m", "predictor": {"path": "predictor.py"}}
    server = serve(
        project(json.dumps(spec | {"protocols": {"tensor_content": as_content}}), code),
        "--grpc-port",
        0,
    )
    names = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    names += ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    arrays = {name: np.arange(6).reshape(2, 3).astype(name) for name in names}
    arrays["string"] = np.array([b"\xff", b""], object)
    inputs = {name: tf.make_tensor_proto(array) for name, array in arrays.items()}
    stub = prediction_service_pb2_grpc.PredictionServiceStub(server.grpc.channel)
    outputs = stub.Predict(
        predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs=inputs)
    ).outputs
    for name, array in arrays.items():
        np.testing.assert_array_equal(tf.make_ndarray(outputs[name]), array, strict=True)
    assert bool(outputs["float32"].tensor_content) == as_content
