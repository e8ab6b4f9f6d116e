"""Large binary tensors reach the model without being copied."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cortex.config.target import load_spec
from cortex.core.open_inference import InferBody
from cortex.lib.protos import wire
from cortex.lib.protos.messages import message
from cortex.lib.tensor.binding import UNDECLARED, Binder
from cortex.lib.tensor.signature import Field, TensorType
from cortex.serve.protocols import open_inference, open_inference_grpc
from cortex.serve.protocols.tf_serving_grpc import TensorProtoBody, parse_predict

X = np.arange(10_000, dtype=np.float32)
V2_INPUT = {"name": "x", "datatype": "FP32", "shape": [len(X)]}
REQUEST = message("inference.ModelInferRequest")


def test_no_binary_form_is_copied_for_a_model_or_for_user_code(project, cache):
    spec = load_spec(str(project("predictor: {path: p.py}")), cache, {})
    binder = Binder((Field("x", TensorType("float32", X.dtype, ("N",))),))
    head = json.dumps({"inputs": [V2_INPUT | {"parameters": {"binary_data_size": X.nbytes}}]})
    rest = head.encode() + X.tobytes()
    v2 = REQUEST(inputs=[V2_INPUT], raw_input_contents=[X.tobytes()]).SerializeToString()
    proto = {"dtype": 1, "tensor_shape": {"dim": [{"size": len(X)}]}, "tensor_content": X.tobytes()}
    tf = message("tensorflow.serving.PredictRequest")(inputs={"x": proto}).SerializeToString()
    for data, body in [
        (rest, InferBody(open_inference.read_request(rest, str(len(head)), spec), 10**6)),
        (
            v2,
            InferBody(
                open_inference_grpc.read_request(*open_inference_grpc.parse_request(v2)), 10**6
            ),
        ),
        (tf, TensorProtoBody(*parse_predict(tf), spec.limits, UNDECLARED)),
    ]:
        for array in (binder.bind(body.tensors(binder.reader)).values["x"], body.payload()["x"]):
            assert np.shares_memory(array, np.frombuffer(data, np.uint8))
            assert (array == X).all()
        assert body.payload()["x"].flags.writeable


@given(st.text(), st.lists(st.binary(max_size=200)), st.binary(max_size=6))
def test_split_agrees_with_protobufs_parser(name, raw, tail):
    data = REQUEST(model_name=name, raw_input_contents=raw).SerializeToString() + tail
    try:
        rest, values = wire.split_field(memoryview(data), 7)
    except wire.UnsupportedEncoding:
        assert tail
        return
    again = rest + b"".join(wire.encode_field(7, bytes(each)) for each in values)
    assert parsed(again) == parsed(data)
    assert tail or list(map(bytes, values)) == raw


def parsed(data):
    try:
        return REQUEST.FromString(data)
    except Exception as error:
        return type(error)
