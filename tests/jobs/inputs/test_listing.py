import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.jobs.inputs.listing import MAX_GLOB_LENGTH, Glob

AS_REGEX = {
    "a": "a",
    "b": "b",
    "/": "/",
    "\\*": "\\*",
    "?": "[^/]",
    "*a": "[^/]*a",
    "**b": ".*b",
    "[a-b]": "[a-b]",
    "[!a]": "[^a]",
    "{a,b*,}": "(a|b[^/]*|)",
}


@given(st.lists(st.sampled_from(list(AS_REGEX)), max_size=4), st.data())
def test_glob_matches_what_its_regex_does(tokens, data):
    regex = re.compile("".join(map(AS_REGEX.get, tokens)))
    near = st.lists(
        st.sampled_from(["a", "b", "/", "*", "ab", ""]), min_size=len(tokens), max_size=5
    )
    for text in map("".join, data.draw(st.lists(near, min_size=3, max_size=3))):
        assert Glob("".join(tokens)).matches(text) == bool(regex.fullmatch(text))


@pytest.mark.parametrize(
    ("pattern", "text", "matches"),
    [
        ("**.json", "s3://b/x/a.json", True),
        ("s3://b/*.json", "s3://b/x/a.json", False),
        ("**/part-[0-9].{csv,json}", "/d/part-3.csv", True),
        ("*.csv", "a.CSV", False),
        ("*a" * 120 + "b", "a" * 500, False),
    ],
    ids=range(5),
)
def test_glob(pattern, text, matches):
    assert Glob(pattern).matches(text) == matches


@pytest.mark.parametrize("pattern", ["[a", "{a", "{a,{b}}", "a\\", "a" * (MAX_GLOB_LENGTH + 1)])
def test_malformed_glob_is_refused(pattern):
    with pytest.raises(ValueError, match="is no glob of up to 256 characters"):
        Glob(pattern)
