import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from cortex.lib.tensor.arrays import ConversionError, to_array
from cortex.lib.tensor.signature import fit_shape

WHOLE = st.sampled_from(
    [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)] + [np.dtype(bool)]
)
FLOATS = st.sampled_from([np.dtype(name) for name in ("f2", "f4", "f8")])
EDGES = st.sampled_from([2**n + d for n in (7, 8, 31, 53, 63, 64) for d in (-1, 0, 1)])
CELLS = st.integers() | EDGES | EDGES.map(lambda n: -n) | st.floats() | st.booleans()


@given(st.lists(CELLS | CELLS.map(str), min_size=1, max_size=3), WHOLE)
def test_whole_numbers_arrive_exactly_or_not_at_all(cells, dtype):
    try:
        array = to_array(cells, dtype)
    except ConversionError:
        return
    assert array.dtype == dtype
    assert array.tolist() == list(map(Fraction, cells))


@given(st.lists(CELLS, min_size=1, max_size=3), FLOATS)
def test_floats_lose_only_precision(cells, dtype):
    with np.errstate(over="ignore"):
        expected = np.array(cells, np.float64).astype(dtype)
    if any(math.isfinite(cell) and np.isinf(x) for cell, x in zip(cells, expected, strict=True)):
        with pytest.raises(ConversionError):
            to_array(cells, dtype)
    else:
        np.testing.assert_array_equal(to_array(cells, dtype), expected, strict=True)


@given(
    hnp.arrays(hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes(), 2),
    WHOLE,
)
def test_arrays_are_cast_exactly_or_not_at_all(source, dtype):
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if all(low <= x <= high and x == int(x) for x in source.tolist()):
        array = to_array(source, dtype)
        assert (array.dtype, array.tolist()) == (dtype, source.tolist())
    else:
        with pytest.raises(ConversionError):
            to_array(source, dtype)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([" 5.1", "1e2"], "f8", [5.1, 100]),
        ([2**53 + 1, 1.0, "3.0"], "i8", [2**53 + 1, 1, 3]),
        ([0, 1.0, True], "?", [False, True, True]),
        (np.array([1.5], ">f4"), "f4", [1.5]),
        ([np.float32([1, 2]), (3, np.int8(4)), range(5, 7)], "i4", [[1, 2], [3, 4], [5, 6]]),
        (pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}), "f4", [[1, 0.5], [2, 1.5]]),
        (pd.DataFrame({"a": [2**53 + 1], "b": [1.0]}), "i8", [[2**53 + 1, 1]]),
        ([b"caf\xc3\xa9", "a\0"], "O", ["café", "a\0"]),
        (np.array(["a", "bc"]), "O", ["a", "bc"]),
    ],
)
def test_values_are_read_as_meant(value, dtype, expected):
    array = to_array(value, np.dtype(dtype))
    assert (array.dtype, array.tolist()) == (np.dtype(dtype), expected)


def test_gap_in_a_pandas_column_is_a_null():
    assert to_array(pd.Series([1, None], dtype="Int64"), np.dtype("i8"), fill=7).tolist() == [1, 7]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (["1_000"], "f4"),
        (["5,1"], "f4"),
        ([""], "f4"),
        (["1e400"], "f8"),
        ([10**400], "f8"),
        ([1e18], "i8"),
        ([2], "?"),
        ([3], "O"),
        ([{"a": 1}], "f4"),
        (np.array([1j]), "f4"),
        (np.array(["2024-01-01"], "M8[ns]"), "i8"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "f4"),
    ],
)
def test_doubtful_values_are_refused(value, dtype):
    with pytest.raises(ConversionError):
        to_array(value, np.dtype(dtype))


@pytest.mark.parametrize(
    ("got", "declared", "options", "expected"),
    [
        ((), ("N", 1), {}, (1, 1)),
        ((3,), ("N", 1), {}, (3, 1)),
        ((3,), ("N", "M"), {}, (1, 3)),
        ((3,), ("N", "M"), {"rows": True}, (3, 1)),
        ((4,), ("N", 4), {"rows": True}, None),
        ((0,), ("N", 4), {}, (0, 4)),
        ((2, 2), ("N", 4), {"fold": True}, None),
        ((8,), ("N", 4), {}, None),
        ((8,), ("N", 4), {"fold": True}, (2, 4)),
        ((4,), ("N", 2, 2), {"fold": True}, (1, 2, 2)),
        ((8,), ("N", "M", 4), {"fold": True}, None),
    ],
)
def test_fit(got, declared, options, expected):
    assert fit_shape(got, declared, **options) == expected
