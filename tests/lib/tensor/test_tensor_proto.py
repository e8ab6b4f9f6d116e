import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from cortex.lib.client.tensorflow import flat_list
from cortex.lib.protos.messages import message
from cortex.lib.tensor.arrays import ConversionError, to_array
from cortex.lib.tensor.binary import (
    BY_NAME,
    DATA_TYPES,
    STRING,
    pack,
    read_tensor,
    unpack,
    write_tensor,
)

TensorProto = message("tensorflow.TensorProto")
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


def proto(name, shape, **values):
    dims = {"dim": [{"size": size} for size in shape]}
    return TensorProto(dtype=BY_NAME[name].number, tensor_shape=dims, **values)


@given(st.sampled_from(list(DATA_TYPES.values())), st.data())
def test_every_type_comes_back_as_it_went(kind, data):
    elements = st.binary(max_size=3) if kind is STRING else None
    array = unpack(data.draw(hnp.arrays(kind.packed, SHAPES, elements=elements)), kind).T
    sent = TensorProto()
    write_tensor(sent, pack("x", to_array(array, kind.dtype), kind), kind)
    back = read_tensor(TensorProto.FromString(sent.SerializeToString()))
    assert (back.shape, back.dtype, back.flags.writeable) == (array.shape, array.dtype, True)
    np.testing.assert_array_equal(back, array)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (proto("int8", [4], int_val=[1, -2]), [1, -2, -2, -2]),
        (proto("uint8", [2]), [0, 0]),
        (proto("string", [2]), [b"", b""]),
        (proto("string", [3], string_val=[b"a", b"b\0"]), [b"a", b"b\0", b"b\0"]),
        (proto("float16", [], half_val=[15360]), 1.0),
        (proto("bfloat16", [1], half_val=[16256]), [1.0]),
        (proto("complex64", [2], scomplex_val=[1, 2]), [1 + 2j, 1 + 2j]),
        (proto("uint64", [1], uint64_val=[2**64 - 1]), [2**64 - 1]),
        (proto("int16", [1], int_val=[5], tensor_content=b"\1\1"), [257]),
        (proto("float32", [2, 0]), [[], []]),
    ],
)
def test_typed_fields(tensor, expected):
    assert read_tensor(tensor).tolist() == expected


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [
        (proto("float32", [1], float_val=[1, 2]), "2 values for a shape that holds 1"),
        (proto("float32", [-1]), "negative size"),
        (proto("float32", [2**20, 2**20]), "over the limit"),
        (proto("float32", [2], tensor_content=bytes(7)), "7 bytes are not 2 values"),
        (proto("uint8", [1], int_val=[256]), "do not fit uint8"),
        (proto("complex64", [1], scomplex_val=[1]), "not in pairs"),
        (TensorProto(dtype=21), "no form in NumPy"),
    ],
)
def test_malformed_tensor_is_refused(tensor, problem):
    with pytest.raises(ValueError, match=problem):
        read_tensor(tensor)


def test_imaginary_part_is_never_dropped():
    assert to_array([1, 2j], np.dtype("complex64")).tolist() == [1, 2j]
    with pytest.raises(ConversionError):
        to_array(np.array([2j]), np.dtype("float32"))


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.float32([[0.1, 1], [np.nan, -np.inf]]), [0.1, 1.0, "NaN", "-Infinity"]),
        (np.array(np.inf), ["Infinity"]),
        (np.float16([0.1]), [0.1]),
        (np.int64([[2**63 - 1]]), ["9223372036854775807"]),
        (np.uint8([255]), [255]),
        (np.array([True]), [True]),
        (np.array([b"2"], object), ["Mg=="]),
        (np.complex64([1 + 2j]), [1.0, 2.0]),
        (np.zeros((0, 3), np.float32), []),
    ],
)
def test_cortexs_flat_form(array, expected):
    assert repr(flat_list(array)) == repr(expected)
