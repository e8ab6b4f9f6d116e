"""The keys for versions, rollouts and capture."""

import pytest

from cortex.config.predictor_spec import Choice
from cortex.config.target import load_spec
from cortex.lib.errors import SpecError


@pytest.fixture
def read(project, cache):
    def read(keys="", top=""):
        return load_spec(
            str(project(f"predictor: {{models: {{path: m, {keys}}}}}\n{top}")), cache, {}
        )

    return read


@pytest.mark.parametrize(
    ("keys", "choice"),
    [
        ("", Choice(1)),
        ("versions: Latest 3", Choice(3)),
        ("versions: {latest: 3}", Choice(3)),
        ("versions: ALL, labels: {Blue: 007}", Choice(None, (), (("blue", "7"),))),
        ("versions: [3, '04']", Choice(None, ("3", "4"))),
        ("versions: 3", Choice(None, ("3",))),
    ],
)
def test_versions(read, keys, choice):
    assert read(keys).predictor.models.named[0].choice == choice


@pytest.mark.parametrize(
    ("keys", "top", "problem"),
    [
        ("versions: newest", "", 'predictor.models.versions: expected "latest"'),
        ("versions: []", "", "predictor.models.versions: expected"),
        ("versions: [true]", "", "predictor.models.versions: expected"),
        ("labels: {latest: 1}", "", '"latest" is reserved'),
        ("labels: {'2': 1}", "", "the first a letter"),
        ("labels: {a: b}", "", '"a": expected a number'),
        ("versions: [1], labels: {a: 2}", "", 'which "versions" leaves out'),
        ("sha256: abc", "", "expected 64 hexadecimal digits"),
        ("poll_interval: 1ms", "", "10ms or more"),
        ("poll_interval: 0", "rollout: {mode: shadow}", "poll_interval above zero"),
        ("", "rollout: {mode: shadow, share: 10}", "rollout.share: expected a number above 0"),
        ("", "rollout: {mode: shadow, min_agreement: .nan}", "a number from 0 to 1"),
        ("", "capture: {to: 'gs://b/logs'}", "a local folder or s3://"),
    ],
)
def test_mistake_is_named(read, keys, top, problem):
    with pytest.raises(SpecError, match=r"cortex\.yaml:\d") as raised:
        read(keys, top)
    assert problem in str(raised.value)


@pytest.mark.parametrize(("release", "seconds"), [("0.21", None), ("0.22", 10), (None, 10)])
def test_which_releases_poll(read, release, seconds):
    top = f"compat: '{release}'" if release else ""
    assert read(top=top).predictor.models.poll_interval == seconds
