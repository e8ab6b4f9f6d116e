import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from cortex.lib.errors import InputError
from cortex.lib.tensor.binary import read_npy, write_npy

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
