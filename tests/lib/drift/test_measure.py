"""The distance and the test, against SciPy's, and the alarms that they give."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.stats import chi2_contingency

from benchmarks.drift.alarms import rates
from cortex.lib.drift.measure import distance, p_value

COUNTS = st.integers(0, 5) | st.integers(0, 100_000)


@given(st.lists(st.tuples(COUNTS, COUNTS).filter(any), min_size=2, max_size=25))
def test_distance_and_p_value_are_scipys(pairs):
    one, other = zip(*pairs, strict=True)
    assume(sum(one) and sum(other))
    expected = jensenshannon(one, other) ** 2  # which is NaN if rounding makes it negative
    assert distance(one, other) ** 2 == pytest.approx(max(0, expected), abs=1e-12)
    test = chi2_contingency([one, other], correction=False, lambda_="log-likelihood")
    assert p_value([*one, 0], [*other, 0]) == pytest.approx(test.pvalue, rel=1e-6, abs=1e-5)


@pytest.mark.parametrize("reference_rows", [150, 2000])
def test_alarms_are_rare_without_a_change_and_certain_with_one(reference_rows):
    found = rates(reference_rows, references=8, windows=25)
    assert found["the reference"] < 0.01 > found["its source"]
    assert found["up by 1 SD"] == found["down by 1 SD"] == found["times 1000"] == 1
    # Of 150 rows, the column that is mostly zero has only 45 that other units change.
    assert found["times 2.54"] >= (1 if reference_rows > 150 else 0.9)
