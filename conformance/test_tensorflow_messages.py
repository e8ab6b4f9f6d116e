"""Compares our messages with tensorflow-serving-api's, and our tensors with TensorFlow's."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pool
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorflow_serving.apis import model_service_pb2, prediction_service_pb2

import cortex.compat.seldon.grpc
from conformance.fake_tf_serving import in_typed_fields
from cortex.lib.protos.messages import DESCRIPTORS, POOL, message
from cortex.lib.tensor import binary as tensors
from cortex.lib.tensor.arrays import to_array

OFFICIAL = descriptor_pool.Default()
SERVICES = [
    prediction_service_pb2.DESCRIPTOR.services_by_name["PredictionService"],
    model_service_pb2.DESCRIPTOR.services_by_name["ModelService"],
]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
KINDS = pytest.mark.parametrize("kind", tensors.DATA_TYPES.values(), ids=lambda kind: kind.name)


@pytest.mark.parametrize(
    "compiled", [DESCRIPTORS, cortex.compat.seldon.grpc.DESCRIPTORS], ids=["lib", "Seldon"]
)
def test_descriptor_set_is_made_from_the_proto_files(tmp_path, compiled):
    names = sorted(path.name for path in compiled.parent.glob("*.proto"))
    options = "-I.", f"-I{DESCRIPTORS.parent}", f"-o{tmp_path}/made"
    command = [sys.executable, "-m", "grpc_tools.protoc", *options, *names]
    subprocess.run(command, cwd=compiled.parent, check=True)
    assert (tmp_path / "made").read_bytes() == compiled.read_bytes()


def compare(ours, theirs, seen):
    seen.add(ours.full_name)
    for field in ours.fields:
        other = theirs.fields_by_number[field.number]
        # An enum and an int32 are the same on the wire.
        kind = field.TYPE_ENUM if field.name == "error_code" else field.type
        oneofs = [each.containing_oneof and each.containing_oneof.name for each in (field, other)]
        assert (field.name, kind, field.is_repeated, field.is_packed, oneofs[0]) == (
            other.name,
            other.type,
            other.is_repeated,
            other.is_packed,
            oneofs[1],
        )
        if field.message_type:
            assert field.message_type.name == other.message_type.name
            compare(field.message_type, other.message_type, seen)
        for value in field.enum_type.values if field.enum_type else ():
            assert other.enum_type.values_by_number[value.number].name == value.name


def test_every_field_of_every_message():
    seen = set()
    for service in SERVICES:
        for method in POOL.FindServiceByName(service.full_name).methods:
            official = service.methods_by_name[method.name]
            compare(method.input_type, official.input_type, seen)
            compare(method.output_type, official.output_type, seen)
    name = "tensorflow.serving.SignatureDefMap"
    compare(POOL.FindMessageTypeByName(name), OFFICIAL.FindMessageTypeByName(name), seen)
    files = map(POOL.FindFileByName, ["tensorflow.proto", "tensorflow_serving.proto"])
    assert {
        each.full_name for file in files for each in file.message_types_by_name.values()
    } <= seen


def draw_array(kind, data):
    """Draw an array, and return it as TensorFlow holds it and as a predictor sees it."""
    elements = st.binary(max_size=3) if kind is tensors.STRING else None
    packed = data.draw(arrays.arrays(kind.packed, SHAPES, elements=elements))
    theirs = packed.view(tf.as_dtype(kind.number).as_numpy_dtype)
    return theirs, theirs.astype(np.float32) if kind is tensors.BFLOAT16 else packed


@KINDS
@given(st.data())
def test_tensorflow_reads_what_we_write(kind, data):
    theirs, ours = draw_array(kind, data)
    assert tf.as_dtype(kind.number).name == kind.name
    proto = message("tensorflow.TensorProto")()
    tensors.write_tensor(proto, tensors.pack("x", to_array(ours, kind.dtype), kind), kind)
    read = tf.make_ndarray(type(tf.make_tensor_proto(0)).FromString(proto.SerializeToString()))
    assert (read.shape, read.dtype) == (theirs.shape, theirs.dtype)
    plain = read.astype(np.float32) if kind is tensors.BFLOAT16 else read.view(kind.packed)
    np.testing.assert_array_equal(plain, ours)


@KINDS
@given(st.data())
def test_we_read_what_tensorflow_writes(kind, data):
    theirs, ours = draw_array(kind, data)
    for proto in (tf.make_tensor_proto(theirs, kind.number), in_typed_fields(theirs, kind.number)):
        read = tensors.read_tensor(
            message("tensorflow.TensorProto").FromString(proto.SerializeToString())
        )
        assert (read.shape, read.dtype) == (ours.shape, ours.dtype)
        np.testing.assert_array_equal(read, ours)


@pytest.mark.parametrize("values", [[1, 2], [1.5], [b"a", b"b"], [True], [1 + 2j]])
def test_short_list_is_padded_alike(values):
    proto = tf.make_tensor_proto(values, shape=[2, 2])
    ours = message("tensorflow.TensorProto").FromString(proto.SerializeToString())
    assert tensors.read_tensor(ours).tolist() == tf.make_ndarray(proto).tolist()


def test_bfloat16_rounds_alike():
    values = np.random.default_rng(0).normal(size=10_000).astype(np.float32)
    theirs = tf.cast(values, tf.bfloat16).numpy().view(np.uint16)
    np.testing.assert_array_equal(tensors.pack("x", values, tensors.BFLOAT16), theirs)
