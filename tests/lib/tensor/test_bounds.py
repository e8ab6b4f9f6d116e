import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.tensor import bounds

TEXT = st.text('[]{},"\\∢aé', max_size=5)
VALUES = st.recursive(
    st.integers() | TEXT, lambda x: st.lists(x, max_size=4) | st.dictionaries(TEXT, x, max_size=3)
)


def measure(value):
    """Depth and count."""
    if not isinstance(value, list | dict):
        return 0, 1
    inner = list(map(measure, value.values() if isinstance(value, dict) else value)) or [(0, 1)]
    return 1 + max(depth for depth, _ in inner), sum(count for _, count in inner)


@given(st.lists(VALUES, max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.data())
def test_limits_are_those_of_the_parsed_value(monkeypatch, value, encoding, data):
    monkeypatch.setattr(bounds, "_PIECE", data.draw(st.integers(1, 50)))
    text = json.dumps(value, ensure_ascii=False, separators=",:").encode(encoding)
    depth, count = measure(value)
    bounds.check_json(text, depth, count)
    with pytest.raises(InputError, match="max_json_depth"):
        bounds.check_json(text, depth - 1, 10**6)
    with pytest.raises(TooLarge, match="max_tensor_elements"):
        bounds.check_json(text, 1024, count - 1)
