from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.metrics.prometheus import Histogram


@given(st.lists(st.integers(0, 12).map(float)))
def test_histogram_counts_values_together_as_it_does_one_by_one(values):
    together, apart = Histogram([1.0, 2.5, 5.0, 10.0]), Histogram([1.0, 2.5, 5.0, 10.0])
    together.observe_all(values)
    for value in values:
        apart.observe(value)
    assert together.samples() == apart.samples()
