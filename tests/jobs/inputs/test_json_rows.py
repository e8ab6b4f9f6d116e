"""JSON as lines, as an array, and as values that follow one another."""

import json
from math import nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.jobs.inputs import json_rows
from tests.jobs.inputs.reading import Failed, exactly

ROWS = [{"a": "Zoë\u2028"}, {"a": [1, 2.5]}]
ONE, TWO = (json.dumps(row, ensure_ascii=False) for row in ROWS)
PRETTY = json.dumps(ROWS, indent=2)
FORMS = {
    "lines": f"{ONE}\n{TWO}\n",
    "CRLF and blank lines": f"\r\n{ONE}\r\n \r\n{TWO}",
    "CR": f"{ONE}\r{TWO}\r",
    "joined files, each with a mark": f"\ufeff{ONE}\n\ufeff{TWO}\n\x1a",
    "UTF-16": f"{ONE}\r\n{TWO}\r\n".encode("utf-16"),
    "indented array": PRETTY,
    "array with a mark": PRETTY.encode("utf-8-sig"),
    "an item on each line": f"[{ONE},\n{TWO}]",
    "comma after the last item": f"[\n{ONE},\n{TWO},\n]",
    "indented values, as from jq": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt"])
@pytest.mark.parametrize("form", FORMS)
def test_form_is_told_whatever_the_name(read, form, name):
    exactly(read(FORMS[form], name), ROWS)


@pytest.mark.parametrize(
    ("name", "data", "rows"),
    [
        ("a.json", "[1, 2]\n", [1, 2]),
        ("a.jsonl", "[1, 2]\n", [[1, 2]]),
        ("a.json", "[1, 2]\n[3, 4]\n", [[1, 2], [3, 4]]),
        ("a.json", '{"a": [1, 2]}', [{"a": [1, 2]}]),
        ("a.json", '{"a":1}{"a":2} 3 "b"', [{"a": 1}, {"a": 2}, 3, "b"]),
        ("a.json", "[NaN, 18446744073709551617, null]", [nan, 2**64 + 1, None]),
    ],
)
def test_rows(read, name, data, rows):
    exactly(read(data, name), rows)


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        ("[1, 2]", [[1, 2]]),
        ("[\n1]\n[2]", [[1], [2]]),
        ('1\n{"a":2}{"a":3}', [1, {"a": 2}, {"a": 3}]),
    ],
)
def test_in_cortexs_own_format_an_array_is_one_row(read, data, rows):
    exactly(read(data, "a.json", usual_format="values"), rows)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (b'{"a": ', "malformed JSON at column 6: expecting value"),
        (b"// a comment", "malformed JSON at column 1: expecting value"),
        (b'"Zo\xeb"', "malformed JSON: the text is not valid UTF-8"),
        (b"1e999", "a number in the JSON is too large to read"),
        (b"[" * 200_000, "the JSON is nested too deeply; the limit is 1024"),
    ],
    ids=range(5),
)
def test_bad_line_fails_alone(read, line, error):
    exactly(read(b"%b\n1\n%b\n2\n" % (line, line), "a.jsonl"), [Failed(error), 1, Failed(error), 2])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "has no rows"),
        ("[]", "has no rows"),
        ("[1,\n2", "malformed JSON at line 2: the array is not closed"),
        ("[1,\n2\n3]", "malformed JSON at line 3: expected , or ]"),
        ('[1,\n"a', "malformed JSON at line 2: unterminated string starting"),
        ("[1,\n,2]", "malformed JSON at line 2: expecting value"),
        ("007", "malformed JSON at line 1: it is no number; text needs double quotes"),
        ("2024-01-31", "malformed JSON at line 1: it is no number; text needs double quotes"),
        ("[" * 200_000, "malformed JSON at line 1: it is nested too deeply"),
        (
            "[\n1]\n[2]",
            "malformed JSON at line 3: more follows the array; "
            "for a row on each line, name it .jsonl",
        ),
    ],
    ids=range(10),
)
def test_fault_is_named(fault, data, message):
    assert fault(data, "a.json") == message


@pytest.mark.parametrize("start", ["// rows", "```json"])
def test_comment_or_fence_is_named(fault, start):
    assert "JSON has no comments or Markdown fences" in fault(f"{start}\n[1]", "a.json")


def test_line_of_a_fault_is_counted_across_reads(fault, monkeypatch):
    monkeypatch.setattr(json_rows, "HEAD_BYTES", 7)
    assert fault("[\n" + "12,\n" * 200 + "x]", "a.json").startswith("malformed JSON at line 202:")


def test_columns_choose_keys(read):
    rows = read('{"a":1,"b":2,"c":3}\n{"a":1}\n', "a.jsonl", columns=("b", "a"))
    exactly(rows, [{"b": 2, "a": 1}, Failed('missing key "b"')])


@pytest.mark.parametrize(
    ("data", "hint"), [('{"ids": 1}', 'did you mean "ids"?'), ("[1]", "its rows are not objects")]
)
def test_key_that_is_asked_for_must_be_there(fault, data, hint):
    assert fault(data, "a.jsonl", keep=("id",)) == f'it has no key "id"; {hint}'


TEXT = st.text('[]{},"\\\n aé\N{GRINNING FACE}', max_size=30)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100)
@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_rows_are_the_same_wherever_a_read_ends(read, monkeypatch, rows, size, indent):
    monkeypatch.setattr(json_rows, "HEAD_BYTES", size)
    exactly(read(json.dumps(rows, indent=indent), "a.json"), rows)
    joined = " ".join(json.dumps(row, indent=indent) for row in rows)
    exactly(read(joined, "a.json", format="values"), rows)
