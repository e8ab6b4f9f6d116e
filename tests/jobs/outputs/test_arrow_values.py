"""A column of Parquet results gets the narrowest type that alters none of its values."""

import json
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.jobs.outputs.arrow_values import CsvColumn, JsonColumn
from cortex.jobs.outputs.values import Digits

LONG = "12345678901234567.89"


def converted(column, values):
    """Show the column one value at a time, as if each were a chunk, and convert them all."""
    for value in values:
        column.add([value])
    array = column.array(values, column.arrow_type())
    array.validate(full=True)
    return array


@pytest.mark.parametrize(
    ("text", "kind", "values"),
    [
        ("[1, null, -9223372036854775808]", pa.int64(), None),
        ("[18446744073709551615, 0]", pa.uint64(), None),
        ("[18446744073709551615, -1]", pa.string(), ["18446744073709551615", "-1"]),
        ("[1, 0.10000000000000001, 1.50, 5.684341886080802E-14]", pa.float64(), None),
        ("[9007199254740993, 0.5]", pa.string(), ["9007199254740993", "0.5"]),
        (f"[{LONG}, 1]", pa.string(), [LONG, "1"]),
        ("[1e-400]", pa.string(), ["1e-400"]),
        ("[true, null]", pa.bool_(), None),
        ('[true, 1, "a", [1.50]]', pa.string(), ["true", "1", "a", "[1.50]"]),
        ('["2024-01-31", null]', pa.string(), None),
        ("[null]", pa.string(), None),
        ("[[], null, [1, null], [0.5]]", pa.list_(pa.float64()), None),
        ('[{"a": [1]}, null, {"a": null}]', pa.struct({"a": pa.list_(pa.int64())}), None),
        ("[{}]", pa.string(), ["{}"]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_type_of_json_values(text, kind, values):
    array = converted(JsonColumn(), json.loads(text, parse_float=Digits))
    assert (array.type, array.to_pylist()) == (kind, values or json.loads(text))


def test_very_wide_or_deep_objects_are_json_text():
    assert converted(JsonColumn(), [{str(n): 1} for n in range(1001)])[7].as_py() == '{"7":1}'
    deep = converted(JsonColumn(), [json.loads("[" * 17 + "]" * 17)])
    assert json.dumps(deep[0].as_py()) == "[" * 16 + '"[]"' + "]" * 16


def is_same(got, sent):
    if isinstance(got, str) and type(sent) is not str:
        return json.loads(got, parse_float=Digits) == sent
    if isinstance(sent, dict):
        return sent.keys() <= got.keys() and all(is_same(x, sent.get(k)) for k, x in got.items())
    if isinstance(sent, list):
        return len(got) == len(sent) and all(map(is_same, got, sent))
    return Decimal(repr(got)) == Decimal(sent) if type(sent) is Digits else got == sent


NUMBERS = st.floats(allow_nan=False, allow_infinity=False).map(repr).map(Digits) | st.integers()
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@settings(max_examples=100)
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_no_json_value_is_altered(values):
    assert is_same(converted(JsonColumn(), values).to_pylist(), values)


@pytest.mark.parametrize(
    ("cells", "kind", "decimals", "values"),
    [
        (["NA", "1", "", None], None, [""], [None, 1, None, None]),
        (["1", "2.50", "1.000000000000000056e-01"], None, [""], [1.0, 2.5, 0.1]),
        (["TRUE", "false"], None, [""], [True, False]),
        (["1.234,5", "2"], None, [","], [1234.5, 2.0]),
        (["1.234", "2"], None, [",", "."], ["1.234", "2"]),
        (["10115", "NA", "", "00123"], None, [""], ["10115", "NA", None, "00123"]),
        (["1", "12x"], None, [""], ["1", "12x"]),
        (["1", "2", "TRUE"], None, [""], ["1", "2", "TRUE"]),
        (["true", "false", "1"], None, [""], ["true", "false", "1"]),
        (["true", "0", ""], "boolean", [""], [True, False, None]),
        (["0.5", LONG], None, [""], ["0.5", LONG]),
        (["0.5", "9007199254740993"], None, [""], ["0.5", "9007199254740993"]),
        (["9" * 30], None, [""], ["9" * 30]),
        (["10115"], "text", [""], ["10115"]),
        (["007"], "integer", [""], [7]),
    ],
    ids=str,
)
def test_type_of_csv_cells(cells, kind, decimals, values):
    assert repr(converted(CsvColumn(kind, decimals), cells).to_pylist()) == repr(values)
    (at_once := CsvColumn(kind, decimals)).add(cells)
    assert repr(at_once.array(cells, at_once.arrow_type()).to_pylist()) == repr(values)
