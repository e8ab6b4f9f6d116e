import dataclasses
import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from cortex.compat.seldon.messages import lenient_json
from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor import json_codec
from cortex.lib.tensor.json_codec import TensorReader, read_json, write_json
from cortex.lib.tensor.signature import Field, TensorType

ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
NESTED = st.recursive(st.integers(-3, 3), lambda inner: st.lists(inner, max_size=2), max_leaves=8)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Run a test with the parser of small bodies, and with that of large ones."""
    if request.param == "large":
        monkeypatch.setattr(json_codec, "_LARGE_BYTES", 0)


def read_tensors(text, dtype="f4", padding=4096):
    """Read JSON that is padded, so that the reader takes it for a large body."""
    reader = TensorReader((Field("x", TensorType(dtype, np.dtype(dtype), None)),))
    return reader.read(text.encode() + b" " * padding)


@given(ANY_JSON)
def test_any_json_survives_both_ways(any_size, value):
    assert read_json(json.dumps(value).encode()) == value
    assert json.loads(write_json(value)) == value


@given(
    st.binary(max_size=30)
    | st.text('[]{}",:0123456789.eE-NaInfity\\u ', max_size=12).map(str.encode)
)
def test_any_bytes_are_read_as_the_standard_library_does_or_refused(any_size, data):
    try:
        value = read_json(data)
    except InputError:
        return
    assert repr(value) == repr(json.loads(data))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b'{"a": 1,\n"b": }', "line 2, column 6"),
        (b"[" * 1100 + b"NaN" + b"]" * 1100, "nested too deeply"),
        (b"[" * 1_000_000, "nested too deeply"),
        (b"[1e999]", "too large"),
        (b"1" * 5000, "too large"),
        (b'"\\ud800"', "not valid UTF-8"),
        (b'"caf\xe9"', "not valid UTF-8"),
    ],
    ids=range(7),
)
def test_bad_json_names_its_fault(any_size, data, problem):
    with pytest.raises(InputError, match=problem):
        read_json(data)


def test_large_tensor_is_read_without_lists():
    for padding in (4096, 100_000, 100_000):
        read = read_tensors('{"note": ["a"], "x": [[9007199254740993], [2]]}', "i8", padding)
        assert (read["note"], read["x"].tolist()) == (["a"], [[2**53 + 1], [2]])


def test_list_of_over_16_million_items_keeps_them_all():
    read = read_tensors("[" + "0," * 2**24 + "1]")
    assert (len(read), read[-1]) == (2**24 + 1, 1)


@given(NESTED | ANY_JSON, st.booleans())
def test_arrays_hold_exactly_what_lists_would(any_size, value, named):
    read = read_tensors(json.dumps({"x": value} if named else value), "i8")
    if isinstance(read, dict):
        read = {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in read.items()}
    assert (read.tolist() if isinstance(read, np.ndarray) else read) == (
        {"x": value} if named else value
    )


@pytest.mark.parametrize(
    "text",
    [
        "[[1, [2]], [3, 4]]",
        "[[1, []], [3, [4, 5]]]",
        "[[1, 2, 3], [4]]",
        "[1, [2]]",
        '{"x": [1], "x": [2]}',
    ],
)
def test_what_a_buffer_would_flatten_stays_lists(text):
    assert repr(read_tensors(text, padding=100_000)) == repr(json.loads(text))


@given(hnp.arrays(hnp.floating_dtypes() | hnp.integer_dtypes(), hnp.array_shapes(min_dims=0)))
def test_arrays_are_written_exactly_and_non_finite_as_null(array):
    for each in (array, array.T):
        written = np.array(json.loads(write_json(each)), object)
        finite = np.isfinite(each)
        assert np.array_equal(written == None, ~finite)  # noqa: E711
        assert np.array_equal(written[finite].astype(each.dtype), each[finite])


def test_floats_get_their_shortest_digits():
    values = [np.float16(0.1), np.float32(0.1), 0.1, np.float16([0.3]), np.float32([[1 / 3]])]
    assert write_json(values) == b"[0.1,0.1,0.1,[0.3],[[0.33333334]]]"


class TorchLike:
    """A tensor that needs gradients: PyTorch refuses to make an array of it directly."""

    dtype = "torch.float32"

    def __array__(self, *_, **__):
        raise RuntimeError("requires grad")

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return np.float32([0.1])


@dataclasses.dataclass
class Point:
    x: object


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize(
    ("value", "text"),
    [
        (TorchLike(), "[0.1]"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", None]}), '[[1,"x"],[2,null]]'),
        ([pd.NA, pd.NaT, pd.Series([0.5])], "[null,null,[0.5]]"),
        (np.ma.array(np.float32([0.1, 2]), mask=[0, 1]), "[0.1,null]"),
        (pd.DataFrame({"id": [2**53 + 1], "p": np.float32([0.1])}), "[[9007199254740993,0.1]]"),
        (pd.Series([2**53 + 1, None], dtype="Int64"), "[9007199254740993,null]"),
        (pd.Series(["a", None], dtype="category"), '["a",null]'),
        (np.array(["2024-01-02", "NaT"], "M8[D]"), '["2024-01-02",null]'),
        ([datetime.date(2024, 1, 2), decimal.Decimal("1.10"), {3}], '["2024-01-02",1.10,[3]]'),
        (datetime.timedelta(1, 7200, 5), '"P1DT2H0M0.000005S"'),
        ([pd.Timedelta(-1), np.timedelta64(2, "W")], '["-P0DT0H0M0.000000001S","P14DT0H0M0S"]'),
        (np.array([[1], ["NaT"]], "m8[Y]"), '[["P12M0DT0H0M0S"],[null]]'),
        (pd.DataFrame({"n": [1], "t": pd.to_timedelta([90], "s")}), '[[1,"P0DT0H1M30S"]]'),
        (Point(np.array(["a"])), '{"x":["a"]}'),
        ({np.float32(0.5): 1, None: 2, np.True_: 3}, '{"0.5":1,"null":2,"true":3}'),
    ],
)
def test_other_values(value, text, slow):
    """A huge integer beside the value sends it down the slow path."""
    first = 2**70 if slow else 0
    assert write_json([first, value]).decode() == f"[{first},{text}]"


KEYS = st.sampled_from([1, "1", 2, 2.5, "2.5", None, "null", False, "false", np.int8(2)])


@given(st.dictionaries(KEYS, st.just(0)), st.sampled_from([list, tuple, np.array, Point]))
def test_mapping_keeps_every_key_or_is_refused(mapping, container):
    texts = {x if isinstance(x, str) else write_json(x).decode() for x in mapping}
    for write in (write_json, lenient_json):
        if len(texts) < len(mapping):
            with pytest.raises(UnwritableResult, match="two keys"):
                write({1: container([mapping])})
        else:
            assert write({1: container([mapping])}).count(b":0") == len(mapping)


def test_value_that_holds_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(UnwritableResult, match="holds itself"):
        write_json(value)


def test_key_with_a_nul_character_keeps_its_own_value(any_size):
    read = read_tensors(r'{"x": [1], "x\u0000": 2, "\u0000": 3}', "i8")
    assert (list(read["x"]), read["x\0"], read["\0"]) == ([1], 2, 3)
