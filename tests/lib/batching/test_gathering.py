import pytest

from cortex.lib.batching.gathering import Gatherer, RunTimes
from cortex.lib.spec.api_spec import BatchingSpec


@pytest.mark.parametrize(
    ("runs", "fixed"),
    [
        ([], 0),
        ([(1, 10), (4, 13)], 9),
        ([(1, 10), (4, 40)], 0),
        ([(1, 10), (4, 13), (16, 900)], 9),  # one slow run must not end the lingering
        ([(1, 10), (4, 8)], 10),
    ],
)
def test_what_one_run_fewer_saves(runs, fixed):
    times = RunTimes()
    for run in runs:
        times.add(*run)
    assert times.fixed() == fixed


def test_batch_takes_what_fits_and_a_lone_request_does_not_wait(monkeypatch):
    gatherer = Gatherer(BatchingSpec(4, 0.0), 4, in_turns=True)
    gatherer.timed(1, 10.0)
    monkeypatch.setattr(gatherer._changed, "wait", pytest.fail)
    assert not gatherer.follow("early", 1)
    first = gatherer.join("a", 2, lambda: 2)
    assert gatherer.follow("b", 1)
    second = gatherer.join("c", 2, lambda: 0)
    assert gatherer.close(first) == ["a", "b"]
    gatherer.ended(first)
    assert gatherer.close(second) == ["c"]
