"""Reading `examples.jsonl`, and comparing replies with it."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.errors import SpecError
from cortex.lib.examples import ExampleResult, differences, each_example


def read(data, folder=None):
    return list(each_example(io.BytesIO(data), "e.jsonl", folder))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_untidy_file(encoding, end):
    text = (
        f'{end}{{"Request": "é\u2028", "RESPONSE": null, "note": 1}}{end} {end}{{"request": NaN}}'
    )
    first, second = read(text.encode(encoding))
    assert (first.place, json.loads(first.body), first.has_response) == (
        "e.jsonl:2",
        "é\u2028",
        True,
    )
    assert (second.place, second.body, second.has_response) == ("e.jsonl:4", b"NaN", False)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("[1]", "expected {"),
        ('{"request": 1', "write one example a line"),
        ('{"response": 1}', 'give one of "request" and "file"'),
        ('{"request": 1, "respone": 1}', 'did you mean "response"'),
        ('{"request": 1, "response": 1, "source": "a"}', 'unknown key "source"'),
        ('{"request": 1, "tolerance": NaN}', "tolerance: expected a number"),
        ('{"request": 1, "status": "200"}', "status: expected"),
        ('{"request": 1, "format": 2}', "a later release"),
        ('{"file": "../secret"}', "points outside its folder"),
        ('{"file": "absent.png"}', "does not exist"),
        ('{"file": "data:;base64,!"}', "base64"),
    ],
)
def test_bad_line_is_named(tmp_path, line, problem):
    with pytest.raises(SpecError, match=r"^e\.jsonl:2: ") as raised:
        read(b'{"request": 1}\n' + line.encode(), tmp_path)
    assert problem in str(raised.value)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)
KEYS = st.sampled_from(["request", "file", "query", "status", "tolerance", "content_type", "x"])


@given(st.binary(max_size=20) | st.dictionaries(KEYS, VALUES).map(json.dumps).map(str.encode))
def test_any_line_is_read_or_refused_by_its_place(data):
    try:
        assert all(isinstance(each.body, bytes) for each in read(data))
    except SpecError as error:
        assert str(error).startswith("e.jsonl:")


def found(expected, got, **more):
    (example,) = read(json.dumps({"request": 0, "response": expected, **more}).encode())
    return list(map(str, differences(example, ExampleResult(200, got))))


@given(VALUES)
def test_value_agrees_with_itself_and_not_with_a_list_of_it(value):
    assert found(value, value) == []
    assert found(value, [value]) != []


@pytest.mark.parametrize(
    ("expected", "got", "report"),
    [
        ({"a": [1, 2]}, {"a": [1.000001, 2]}, []),
        ({"a": [1, 2]}, {"a": [1, 2.1]}, ["response.a[1]: expected 2, got 2.1"]),
        ({"a b": 1}, {}, ['response["a b"]: expected 1, got nothing']),
        ({}, {"a": None}, ["response.a: expected nothing, got null"]),
        ([1], [1, 1], ["response: expected [1], got [1, 1] (2 items, not 1)"]),
        (1, True, ["response: expected 1, got true"]),
        (2**60, 2**60 + 1, [f"response: expected {2**60}, got {2**60 + 1}"]),
        (0.5, None, ["response: expected 0.5, got null"]),
        (float("nan"), 0.5, ["response: expected nan, got 0.5"]),
        (float("nan"), None, []),
        ({"email": "[masked]"}, {"email": "a@b"}, []),
    ],
)
def test_differences(expected, got, report):
    assert found(expected, got) == report
