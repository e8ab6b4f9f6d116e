"""Which APIs one server may hold, and the errors that stop its start."""

import pytest

from cortex.config.server import load_server
from cortex.embed import _options
from cortex.lib.errors import SpecError

CODE = "predictor: {path: predictor.py}"


@pytest.fixture
def load(project, cache):
    def load(text, api=None):
        return load_server(_options(project(text, "pass"), api, False, is_server=False), cache)

    return load


def apis(*entries):
    return "apis:\n" + "".join(f"- {{{each}}}\n" for each in entries)


def test_one_api_is_served_with_those_that_it_calls(load):
    text = apis(
        f"name: a, calls: [b], {CODE}",
        f"name: b, calls: [c], {CODE}",
        f"name: c, {CODE}",
        f"name: d, {CODE}",
    )
    server = load(text, "a")
    assert ([spec.name for spec in server.apis], server.names) == (["c", "b", "a"], ("a",))
    assert load(text).names == ("a", "b", "c", "d")


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        (
            [f"name: a, calls: [b], {CODE}", f"name: b, calls: [a], {CODE}"],
            r"cortex.yaml:3: .*cycle: a -> b -> a",
        ),
        ([f"name: a, calls: [a], {CODE}"], "cycle: a -> a"),
        (
            [f"name: a, calls: [embd], {CODE}", f"name: embed, {CODE}"],
            r'cortex.yaml:2: .*no API named "embd"; did you mean "embed"',
        ),
        ([f"name: a, calls: [b], {CODE}", f"name: b, kind: BatchAPI, {CODE}"], "not a realtime"),
        (
            ["name: a, calls: [b], predictor: {models: {path: m.onnx}}", f"name: b, {CODE}"],
            "calls: .*predictor",
        ),
        ([f"name: a, {CODE}", f"name: a, {CODE}"], '"a"'),
        ([f"name: a, {CODE}", CODE], "name"),
        (
            [f"name: {x}, predictor: {{path: predictor.py, env: {{K: {x}}}}}" for x in "ab"],
            '"a" and "b" give K different values',
        ),
        (
            [f"name: {x}, networking: {{endpoint: same}}, {CODE}" for x in "ab"],
            '"a" and "b" have the same endpoint',
        ),
        ([f"name: a{n}, {CODE}" for n in range(65)], "at most 64 APIs"),
    ],
)
def test_apis_that_cannot_share_a_server_stop_the_start(load, entries, problem):
    with pytest.raises(SpecError, match=problem):
        load(apis(*entries))
