import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.config.predictor_spec import Choice
from cortex.models.policy import chosen, first_step, next_step
from cortex.models.protocol import Plan
from cortex.models.records import Record
from cortex.models.state import ModelState
from cortex.models.version import Revision

LATEST, TWO, ALL = Choice(), Choice(2), Choice(None)


def editions(text):
    """Each is its number, and a letter for new files under that number."""
    return tuple(Revision("m", key.rstrip("ab"), key, None, "", (), 0) for key in text.split())


def keys(found):
    return " ".join(each.key for each in found)


@pytest.mark.parametrize(
    ("choice", "offered", "serving", "barred", "kept", "trial"),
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
def test_next_step(choice, offered, serving, barred, kept, trial):
    step = next_step(choice, editions(offered), editions(serving), barred.split())
    assert (keys(step.serving), step.trial and step.trial.key) == (kept, trial)


@pytest.mark.parametrize(
    ("offered", "barred", "resumed", "expected"),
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
def test_first_step(offered, barred, resumed, expected):
    before = next(iter(editions(resumed)), None)
    assert keys(first_step(LATEST, editions(offered), barred.split(), before)) == expected


SOME = st.dictionaries(st.integers(1, 6), st.sampled_from("ab"), min_size=1).map(
    lambda found: editions(" ".join(f"{n}{found[n]}" for n in sorted(found)))
)


@given(st.sampled_from([LATEST, TWO, ALL, Choice(1, (), (("old", "2"),))]), SOME, SOME, SOME)
def test_it_comes_to_rest_and_is_never_without_a_version(choice, offered, serving, broken):
    barred, before = {each.key for each in broken}, set(serving)
    for _ in range(10):
        step = next_step(choice, offered, serving, barred)
        assert step.serving
        assert all(each in before or each.key not in barred for each in step.serving)
        if step.trial is None:
            break
        serving = chosen(ALL, [*step.serving, step.trial])
    assert step.trial is None
    if barred.isdisjoint(each.key for each in offered):
        assert step.serving == chosen(choice, offered)


def test_change_waits_for_a_second_listing():
    track = ModelState("m", LATEST, None, Record())
    track.offer(editions("1 2"), is_settled=True)
    track.start()
    trials = []
    for listed in ("1 2 3a", "1 2 3b", "1 2 3b", "1", "1 2", "1", "1"):
        track.offer(editions(listed))
        track.advance(["worker"])
        trials.append(track.plan.trial and track.plan.trial.key)
    assert trials == [None, None, "3b", None, None, None, "1"]


@pytest.mark.parametrize("serving", ["3", ""])
def test_rollback_returns_to_a_version_that_has_been_current(serving):
    track = ModelState("m", LATEST, None, Record(former=("1", "3")))
    track.plan = Plan(editions(serving))
    track.offer(editions("1 2"), is_settled=True)
    track.advance(["worker"])
    assert track.plan.trial.key == "1"
    track.passed.add("worker")
    track.advance(["worker"])
    assert (keys(track.plan.serving), track.plan.trial.key) == ("1", "2")
