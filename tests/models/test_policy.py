"""The pure functions that choose which versions serve, and that judge a rollout."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cortex.config.predictor_spec import Choice
from cortex.config.spec import RolloutSpec
from cortex.models.policy import Plan, RunCounts, Score, first_step, judge, next_step, select
from cortex.models.records import ModelHistory, ModelRecord
from cortex.models.state import ModelState
from cortex.models.version import Revision

LATEST, TWO, ALL = Choice(), Choice(2), Choice(None)


def revisions(text):
    """Return a revision for each word: a number, and a letter for new files under it."""
    return tuple(Revision("m", key.rstrip("ab"), key, None, "", (), 0) for key in text.split())


def keys(found):
    return " ".join(each.key for each in found)


@pytest.mark.parametrize(
    ("choice", "stored", "serving", "skipped", "kept", "trial"),
    [
        (LATEST, "9 10", "9", "", "9", "10"),
        (LATEST, "9 10", "9 10", "", "10", None),
        (LATEST, "1 2 3", "1", "3", "1", "2"),
        (LATEST, "1 2 3", "2", "3", "2", None),
        (LATEST, "1", "2", "", "2", "1"),  # a rollback loads first
        (LATEST, "1", "1 2", "", "1", None),
        (LATEST, "1", "2", "1", "2", None),  # and never leaves it with none
        (LATEST, "1 2b", "2a", "", "2a", "2b"),
        (LATEST, "1 2b", "2a", "2b", "2a", None),
        (LATEST, "2", "1", "", "1", "2"),
        (TWO, "1 2 3", "1 2", "", "1 2", "3"),
        (TWO, "1 2 3", "1 2 3", "", "2 3", None),
        (TWO, "1 2", "2 3", "", "2", "1"),
        (ALL, "1 2 3 4", "2", "", "2", "1"),
        (ALL, "1 2 3 4", "1 2", "", "1 2", "4"),
        (ALL, "1 3", "1 2", "", "1 2", "3"),  # "latest" does not fall to 1 on its way to 3
        (Choice(None, ("1", "3")), "1 2 3 4", "1", "", "1", "3"),
        (Choice(1, (), (("old", "1"),)), "1 2 3", "1 2 3", "", "1 3", None),
    ],
)
def test_next_step(choice, stored, serving, skipped, kept, trial):
    step = next_step(choice, revisions(stored), revisions(serving), skipped.split())
    assert (keys(step.serving), step.trial and step.trial.key) == (kept, trial)


@pytest.mark.parametrize(
    ("stored", "skipped", "resumed", "expected"),
    [
        ("1 2 3", "", "", "3"),
        ("1 2 3", "3", "", "2"),
        ("1 2 3", "", "2", "2"),
        ("1 2b", "", "2a", "2a"),
        ("1 3", "", "2", "1"),
        ("3", "", "2", "2"),
        ("3", "2", "2", "3"),
        ("1 2b 3", "2a", "2a", "2b"),  # local files that have been copied
        ("3", "2 3", "2", ""),
        ("1 2 3 4 5 6 7 8 9 10 11 12", "2 3 4 5 6 7 8 9 10 11 12", "", ""),
    ],
)
def test_first_step(stored, skipped, resumed, expected):
    before = next(iter(revisions(resumed)), None)
    assert keys(first_step(LATEST, revisions(stored), skipped.split(), before)) == expected


SOME = st.dictionaries(st.integers(1, 6), st.sampled_from("ab"), min_size=1).map(
    lambda found: revisions(" ".join(f"{n}{found[n]}" for n in sorted(found)))
)


@given(st.sampled_from([LATEST, TWO, ALL, Choice(1, (), (("old", "2"),))]), SOME, SOME, SOME)
def test_it_converges_and_is_never_without_a_version(choice, stored, serving, broken):
    skipped, before = {each.key for each in broken}, set(serving)
    for _ in range(10):
        step = next_step(choice, stored, serving, skipped)
        assert step.serving
        assert all(each in before or each.key not in skipped for each in step.serving)
        if step.trial is None:
            break
        serving = select(ALL, [*step.serving, step.trial])
    assert step.trial is None
    if skipped.isdisjoint(each.key for each in stored):
        assert step.serving == select(choice, stored)


def test_change_waits_for_a_second_listing():
    model = ModelState("m", "m", LATEST, None, ModelHistory(ModelRecord(), None))
    model.set_stored(revisions("1 2"), is_confirmed=True)
    model.start()
    trials = []
    for listed in ("1 2 3a", "1 2 3b", "1 2 3b", "1", "1 2", "1", "1"):
        model.set_stored(revisions(listed))
        model.advance(["worker"])
        trials.append(model.plan.trial and model.plan.trial.key)
    assert trials == [None, None, "3b", None, None, None, "1"]


@pytest.mark.parametrize("serving", ["3", ""])
def test_rollback_returns_to_a_version_that_has_been_current(serving):
    history = ModelHistory(ModelRecord(former=("1", "3")), None)
    model = ModelState("m", "m", LATEST, SHADOW, history)
    model.plan = Plan(revisions(serving))
    model.set_stored(revisions("1 2"), is_confirmed=True)
    model.advance(["worker"])
    assert model.plan.trial.key == "1"
    model.passed.add("worker")
    model.advance(["worker"])
    assert (keys(model.plan.serving), model.plan.trial.key) == ("1", "2")


SHADOW = RolloutSpec("shadow", 1, 100, 0.99, 0.01, None, 1e-5, "auto", True)
CANARY = replace(SHADOW, mode="canary")


@pytest.mark.parametrize(
    ("spec", "new", "old", "agreed", "expected"),
    [
        (SHADOW, RunCounts(99), RunCounts(99), 0, None),
        (SHADOW, RunCounts(100), RunCounts(100), 99, True),
        (SHADOW, RunCounts(100), RunCounts(100), 98, False),
        (SHADOW, RunCounts(100, 2), RunCounts(100), 100, False),
        (SHADOW, RunCounts(100, 5), RunCounts(100, 5), 100, True),
        (CANARY, RunCounts(1, 1), RunCounts(9), 0, None),
        (CANARY, RunCounts(2, 2), RunCounts(18), 0, False),
        (CANARY, RunCounts(8, 3), RunCounts(8), 0, None),
        (CANARY, RunCounts(100, 24), RunCounts(900, 180), 100, True),
        (CANARY, RunCounts(100, 40), RunCounts(900, 180), 100, False),
        (CANARY, RunCounts(100, 2), RunCounts(100), 100, False),
        (
            replace(SHADOW, max_latency_ratio=2),
            RunCounts(100, 0, 3),
            RunCounts(100, 0, 1),
            100,
            False,
        ),
        (
            replace(SHADOW, max_latency_ratio=2),
            RunCounts(100, 0, 3),
            RunCounts(100, 0, 2),
            100,
            True,
        ),
    ],
)
def test_verdict(spec, new, old, agreed, expected):
    verdict = judge(spec, Score(new, old, new.requests, agreed), can_compare=True)
    assert (verdict and verdict.is_promoted) == expected


def test_canary_waits_for_its_comparisons_if_there_can_be_any():
    score = Score(RunCounts(500), RunCounts(5000), 99, 99)
    assert judge(CANARY, score, can_compare=True) is None
    assert judge(CANARY, score, can_compare=False).is_promoted
