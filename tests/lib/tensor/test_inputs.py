import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.tensor import inputs

TEXT = st.text('[]{},"\\∢aé', max_size=5)
VALUES = st.recursive(
    st.integers() | TEXT, lambda x: st.lists(x, max_size=4) | st.dictionaries(TEXT, x, max_size=3)
)


def measure(value):
    """Return a value's depth, and how many values it holds."""
    if not isinstance(value, list | dict):
        return 0, 1
    inner = list(map(measure, value.values() if isinstance(value, dict) else value)) or [(0, 1)]
    return 1 + max(depth for depth, _ in inner), sum(count for _, count in inner)


def count_objects(value):
    if isinstance(value, dict):
        return count_objects([*value, *value.values()])
    return 1 + sum(map(count_objects, value)) if isinstance(value, list) else type(value) is str


def check(text, depth=1024, elements=10**6, objects=10**6):
    limits = SimpleNamespace(
        max_json_depth=depth, max_tensor_elements=elements, max_json_objects=objects
    )
    inputs.check_json(text, limits)


@given(st.lists(VALUES, max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.data())
def test_limits_are_those_of_the_parsed_value(monkeypatch, value, encoding, data):
    monkeypatch.setattr(inputs, "_CHUNK_BYTES", data.draw(st.integers(1, 50)))
    text = json.dumps(value, ensure_ascii=False, separators=",:").encode(encoding)
    depth, count = measure(value)
    check(text, depth, count, count_objects(value))
    with pytest.raises(InputError, match="max_json_depth"):
        check(text, depth=depth - 1)
    with pytest.raises(TooLarge, match="max_tensor_elements"):
        check(text, elements=count - 1)
    with pytest.raises(TooLarge, match="max_json_objects"):
        check(text, objects=count_objects(value) - 1)
