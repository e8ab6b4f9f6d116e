"""Rows that are written by columns get the text that the standard library gives each one."""

import json
from decimal import Decimal

from hypothesis import example, given, settings
from hypothesis import strategies as st

from cortex.jobs.inputs.table_json import rows_as_json

numbers = st.none() | st.integers() | st.floats() | st.floats(1e-6, 1e17) | st.floats(-9, 9)
others = st.booleans() | st.text(max_size=3) | st.lists(numbers, max_size=2)
row = st.tuples(numbers, st.floats(1e-6, 1e-3), numbers | others)


@settings(max_examples=100)
@given(st.lists(row, max_size=5) | st.lists(st.lists(numbers, max_size=2), max_size=5))
@example([(x, 1) for x in (0.5, None, float("nan"), 2**70)])
@example([(1.0, 1.0, 1.0, 1.0), (1e-4, 9e-5, 1e16, 9e15), (-0.0, 1.0, 1.0, None)])
def test_each_row_has_its_own_text(rows):
    assert list(rows_as_json(iter(rows))) == [json.dumps(x, separators=(",", ":")) for x in rows]


def test_decimal_keeps_every_digit():
    rows = [(number := Decimal("0.12345678901234567890123"), {"a": [number]})] * 3
    assert list(rows_as_json(iter(rows))) == [f'[{number},{{"a":[{number}]}}]'] * 3
