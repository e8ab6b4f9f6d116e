"""Bodies that would take many times their size once decoded, under the default limits."""

import gzip
import io
import struct
from urllib.parse import parse_qsl

import grpc
import numpy as np
import pytest
from google.protobuf.struct_pb2 import ListValue
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from cortex.core.http import parse_fields
from cortex.lib.protos import wire
from tests.support import models
from tests.support.grpc_caller import PREDICTIONS, V2
from tests.support.process import TIMEOUT
from tests.support.server import reply_on
from tests.support.shared_server import shared_server

STRINGS = 4_000_001


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model counts the values of its input."""
    size = helper.make_node("Size", ["x"], ["y"])
    model = models.graph([size], [models.tensor("x", "uint8")], [models.tensor("y", "int64")])
    files = {"cortex.yaml": "predictor: {model: m.onnx}", "m.onnx": model}
    with shared_server(tmp_path_factory, files) as server:
        yield server


def post_npy(server, array):
    np.save(file := io.BytesIO(), array)
    return server.post(data=file.getvalue(), headers={"Content-Type": "application/x-npy"})


@pytest.mark.parametrize(
    "path", ["/predict", "/v1/models/project:predict", "/v2/models/project/infer", "/route"]
)
def test_json_with_millions_of_objects_is_refused_on_every_route(server, path):
    response = server.post(path, data=b'{"x": [1], "other": [' + b"{}," * 6_000_000 + b"{}]}")
    assert (response.status_code, "limits.max_json_objects" in response.text) == (413, True)


@pytest.mark.parametrize("rest", [b"", b', "other": [{}]'])
def test_large_tensor_is_answered(server, rest):
    body = b'{"x": [' + b"123, " * 3_999_999 + b"4]" + rest + b"}"
    assert server.post(data=body).json() == {"y": 4_000_000}


def test_bad_value_in_a_large_array_is_found(server):
    array = np.zeros((50_000, 3), np.int8)
    array[40_000, 1] = -1
    assert "at [40000, 1]: -1 does not fit uint8" in post_npy(server, array).text


def test_millions_of_strings_or_examples_are_refused(server):
    assert "send at most 4,000,000" in post_npy(server, np.full(STRINGS, b"a")).text
    padded = {"dtype": 7, "tensor_shape": {"dim": [{"size": STRINGS}]}, "string_val": [b"a"]}
    request = {"model_spec": {"name": "project"}, "inputs": {"x": padded}}
    assert "send at most 4,000,000" in server.grpc.refusal(PREDICTIONS, "Predict", request)[1]
    request = {
        "model_name": "project",
        "inputs": [{"name": "x", "datatype": "BYTES", "shape": [STRINGS]}],
        "raw_input_contents": [struct.pack("<I", 0) * STRINGS],
    }
    assert "send at most 4,000,000" in server.grpc.refusal(V2, "ModelInfer", request)[1]
    response = server.post("/v1/models/project:classify", json={"examples": [{}] * 100_001})
    assert (response.status_code, "at most 100,000" in response.text) == (413, True)


def test_message_with_millions_of_fields_is_refused(server):
    infer = server.grpc.channel.unary_unary(f"/{V2}/ModelInfer")
    with pytest.raises(grpc.RpcError, match="more than 4,000,000 fields"):
        infer(wire.encode_field(5, b"") * 4_000_001, timeout=TIMEOUT)


def test_part_of_a_form_with_endless_headers_is_refused(server):
    part = b'Content-Disposition: form-data; name="x"\r\n' + b"a:\r\n" * 2000 + b"\r\n1"
    kind = {"Content-Type": "multipart/form-data; boundary=b"}
    response = server.post(data=b"--b\r\n" + part + b"\r\n--b--\r\n", headers=kind)
    assert (response.status_code, "4096 bytes of headers" in response.text) == (413, True)


def test_compressed_body_counts_at_its_inflated_size(scripted, serve):
    project = scripted("limits: {max_queued_bytes: 1Mi}")
    server = serve(project)
    held = server.send({"wait": 1})
    server.expect("waiting for the latch")
    body = gzip.compress(b"{}".ljust(2**21))
    for path in ("/predict", "/v2/models/project/infer"):
        response = server.post(path, data=body, headers={"Content-Encoding": "gzip"})
        assert (response.status_code, "max_queued_bytes" in response.text) == (503, True)
    project.open_latch()
    assert reply_on(held).status == 200


@settings(max_examples=50)
@given(st.text("%&=+C3A9aé", max_size=20), st.integers(0, 3))
def test_fields_are_read_as_urllib_reads_them(text, short):
    for each in (text, "x" * (65_536 - short) + text):
        assert list(parse_fields(each).multi_items()) == parse_qsl(each, keep_blank_values=True)


@settings(max_examples=50)
@given(st.recursive(st.floats() | st.sampled_from([True, "", "x" * 200]), st.lists, max_leaves=8))
def test_fields_of_a_message_are_counted_at_every_depth(value):
    def count(item):
        return 2 + (sum(map(count, item)) if isinstance(item, list) else 0)

    (listed := ListValue()).append(value)
    data, kind = listed.SerializeToString(), listed.DESCRIPTOR
    assert not wire.has_more_fields(data, kind, count(value))
    assert wire.has_more_fields(data, kind, count(value) - 1)
