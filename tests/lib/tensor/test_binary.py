import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from cortex.lib.client.tensorflow import flat_list
from cortex.lib.errors import InputError
from cortex.lib.protos.messages import message
from cortex.lib.tensor.arrays import ConversionError, to_array
from cortex.lib.tensor.binary import (
    DATA_TYPES,
    DATA_TYPES_BY_NAME,
    STRING,
    pack,
    read_npy,
    read_tensor,
    unpack,
    write_npy,
    write_tensor,
)

NPY_DTYPES = hnp.floating_dtypes() | hnp.integer_dtypes() | hnp.boolean_dtypes()


def npy_header(shape, descr="<f4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@given(hnp.arrays(NPY_DTYPES, hnp.array_shapes(min_dims=0, min_side=0)), st.booleans())
def test_npy_round_trip(array, transposed):
    array = array.T if transposed else array
    np.testing.assert_array_equal(read_npy(write_npy(array)), array, strict=True)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (npy_header((10**12,)), "promises 4000000000000 bytes"),
        (npy_header((10**12, 0)), "empty .npy array"),
        (npy_header((1,), "|O") + bytes(8), "not object"),
        (npy_header((1,), "<U1") + b"\xff" * 4, "cannot be read"),
        (b"[1, 2]", "not a .npy file"),
    ],
)
def test_npy_header_is_not_trusted(data, problem):
    with pytest.raises(InputError, match=problem):
        read_npy(data)


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 140), st.binary(max_size=2))
def test_damaged_npy_file_is_refused_or_read_as_numpy_does(at, noise):
    whole = write_npy(np.float32([[1, 2], [3, 4]]))
    data = whole[:at] + noise + whole[at + len(noise) :]
    try:
        array = read_npy(data)
    except InputError:
        return
    np.testing.assert_array_equal(array, np.load(io.BytesIO(data)))


TensorProto = message("tensorflow.TensorProto")
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


def proto(name, shape, **values):
    dims = {"dim": [{"size": size} for size in shape]}
    return TensorProto(dtype=DATA_TYPES_BY_NAME[name].number, tensor_shape=dims, **values)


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
