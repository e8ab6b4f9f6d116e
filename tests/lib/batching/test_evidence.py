from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cortex.lib.batching import evidence
from cortex.lib.batching.evidence import Mismatch, altered_copies, are_same, compare
from cortex.lib.batching.rows import layout_of

MODEL = SimpleNamespace(signature=SimpleNamespace(outputs=[SimpleNamespace(name="y")]))


@pytest.mark.parametrize(
    ("alone", "near", "far"),
    [
        (np.float64([1000]), np.float64([1000.009]), np.float64([1000.011])),
        (np.float64([0]), np.float64([0.9e-6]), np.float64([1.1e-6])),
        (np.float32([np.nan, np.inf]), np.float32([np.nan, np.inf]), np.float32([0, np.inf])),
        (np.int64([10**9]), np.int64([10**9]), np.int64([10**9 + 1])),
        (np.zeros((1, 2)), np.zeros((1, 2)), np.zeros((1, 1))),
        ([{"a": 0.5}], [{"a": 0.500001}], [{"b": 0.5}]),
    ],
)
def test_tolerance(alone, near, far):
    compare(MODEL, [alone], [near])
    with pytest.raises(Mismatch, match='"y" differs'):
        compare(MODEL, [alone], [far])


@given(
    st.sampled_from(["float16", "float32", "int8", "uint64", "bool"]).flatmap(
        lambda dtype: arrays.arrays(dtype, (2, 3))
    )
)
def test_altered_copies_differ_and_keep_their_layout(array):
    sample, by_row = {"x": array}, frozenset("x")
    for copy in altered_copies(sample):
        assert not are_same(copy, sample)
        assert layout_of(copy, by_row) == layout_of(sample, by_row)


@pytest.mark.parametrize(("cpu", "expected"), [(1, (4, 1)), (0.1, (4, 9))])
def test_trial_goes_by_processor_time_if_the_work_is_its_own(monkeypatch, cpu, expected):
    """Each batch is interrupted for 8 seconds."""
    clocks = {"perf_counter": 0, "thread_time": 0}
    for name in clocks:
        monkeypatch.setattr(evidence, name, partial(clocks.get, name))

    def run(inputs):
        clocks["perf_counter"] += 1 if len(inputs["x"]) == 1 else 9
        clocks["thread_time"] += cpu
        return [inputs["x"]]

    samples = [{"x": np.float32([at])} for at in range(4)]
    trial = evidence.try_out(SimpleNamespace(run=run, signature=MODEL.signature), samples)
    assert (trial.alone, trial.together) == expected


def test_inputs_with_no_first_axis_in_common_have_no_rows():
    x, by_row = np.zeros((2, 3)), frozenset("xy")
    assert layout_of({"x": x, "y": x[:, 0]}, by_row)[1] == 2
    assert layout_of({"x": x, "y": x[:1]}, by_row)[1] == layout_of({"x": x, "z": x}, by_row)[1] == 0
