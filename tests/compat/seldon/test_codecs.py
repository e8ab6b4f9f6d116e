"""Seldon's messages survive each codec, and malformed ones are refused."""

import json
import struct
from contextlib import suppress

import flatbuffers
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from msgspec.structs import replace

from cortex.compat.seldon import grpc, rest
from cortex.compat.seldon.flatbuffers import read_request, write_result
from cortex.compat.seldon.messages import AGGREGATE, FEEDBACK, SeldonMessage, as_doubles
from cortex.config.spec import Limits
from cortex.lib.errors import HTTPError, InputError, TooLarge, UnwritableResult
from cortex.lib.tensor.json_codec import read_json

LIMITS = replace(
    Limits(*[0] * len(Limits.__struct_fields__)), max_body_size=10_000, max_tensor_elements=1000
)
SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, max_side=3)
DOUBLES = arrays.arrays(np.float64, SHAPES)
WORDS = ("data", "ndarray", "tensor", "tftensor", "shape", "values", "names", "meta", "tags")
WORDS += ("binData", "strData", "request", "response", "reward", "seldonMessages", "dtype")
quick = settings(max_examples=60)


def values(leaves, keys):
    return st.recursive(
        st.none() | st.booleans() | st.text(max_size=4) | leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=8,
    )


def through_json(message):
    given = read_json(rest.write_message(message))
    return rest.JsonMessageReader(LIMITS).read("predict", given)


def through_protobuf(message):
    written = grpc.write_proto(message)
    given = type(written).FromString(written.SerializeToString())
    return grpc.ProtoMessageReader(LIMITS).read("predict", given)


def request_frame(array, names):
    """Return a SeldonRPC that points at the message of a reply."""
    reply = write_result(array, names)
    builder = flatbuffers.Builder(0)
    start = builder.CreateByteVector(reply + bytes(-len(reply) % 8)) - 4
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(2, start - struct.unpack_from("<I", reply)[0], 0)
    builder.PrependUint8Slot(1, 1, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


@pytest.mark.parametrize("through", [through_json, through_protobuf])
class TestRoundTrips:
    @quick
    @given(DOUBLES, st.sampled_from(["tensor", "ndarray", "tftensor"]), st.lists(st.text()))
    def test_doubles(self, through, array, form, names):
        back = through(SeldonMessage(form, array, names))
        assert (back.form, back.names, back.value.shape) == (form, names, array.shape)
        np.testing.assert_array_equal(back.value, array)

    @quick
    @given(arrays.arrays(st.sampled_from(["i1", "u2", "i8", "u8", "f2", "f4"]), SHAPES))
    def test_a_tftensor_keeps_its_type(self, through, array):
        back = through(SeldonMessage("tftensor", array, [])).value
        np.testing.assert_array_equal(back, array, strict=True)

    @quick
    @given(values(st.floats() | st.integers(-(2**53), 2**53).map(float), st.text(max_size=3)))
    def test_json_data_and_tags(self, through, value):
        back = through(SeldonMessage("jsonData", value, None, {"tags": {"t": value}}))
        texts = {json.dumps(x, sort_keys=True) for x in (value, back.value, back.meta["tags"]["t"])}
        assert len(texts) == 1


@given(st.integers(-(2**63), 2**63 - 1) | st.integers(2**53 - 2, 2**53 + 4))
def test_an_integer_is_exact_or_refused(number):
    array = np.array([number])
    assert through_json(SeldonMessage("tensor", array, [])).value.tolist() == [number]
    if float(number) == number:
        assert as_doubles(array).tolist() == [number]
    else:
        with pytest.raises(UnwritableResult):
            as_doubles(array)


@given(
    st.sampled_from(["predict", FEEDBACK, AGGREGATE]),
    values(st.integers() | st.floats(), st.sampled_from(WORDS)),
    st.sampled_from([None, "tensor", "ndarray", "tftensor"]),
)
def test_any_json_is_read_or_refused_as_the_callers_fault(operation, value, form):
    try:
        read = rest.JsonMessageReader(LIMITS).read(
            operation, {"data": {form: value}} if form else value
        )
    except HTTPError as error:
        assert error.status in (400, 413)
    else:
        assert operation != "predict" or read.form


@quick
@given(DOUBLES, st.lists(st.text(max_size=5), max_size=3))
def test_a_frame_comes_back(array, names):
    back = read_request(request_frame(array, names), LIMITS)
    assert (back.names, back.value.shape) == (names, array.shape)
    assert back.value.tobytes() == array.tobytes()


def test_a_damaged_frame_is_read_or_refused():
    frame, read = request_frame(np.ones((1, 2)), ["a", "b"]), 0
    for at in range(len(frame)):
        for byte in (0, 1, 0x7F, 0xFF):
            for damaged in (frame[:at] + bytes([byte]) + frame[at + 1 :], frame[:at]):
                with suppress(InputError, TooLarge):
                    assert read_request(damaged, LIMITS).value.size <= 2
                    read += 1
    assert 0 < read < 4 * len(frame)


@pytest.mark.parametrize("form", ["ndarray", "tensor", "tftensor", "jsonData"])
def test_protobuf_is_held_to_the_count_of_values(form):
    through_protobuf(SeldonMessage(form, np.ones((10, 100)), []))
    with pytest.raises(TooLarge):
        through_protobuf(SeldonMessage(form, np.ones((10, 101)), []))
