"""The pure decisions of the gate and of rollouts."""

import numpy as np
import pytest
from msgspec.structs import replace

from cortex.config.spec import RolloutSpec
from cortex.lib.tensor.signature import Field, Signature, TensorType
from cortex.models.gate import breaks
from cortex.models.policy import Score, Side, judge
from cortex.models.rollout import compare

SHADOW = RolloutSpec("shadow", 1, 100, 0.99, 0.01, None, 1e-5, "auto", True)
CANARY = replace(SHADOW, mode="canary")


@pytest.mark.parametrize(
    ("spec", "new", "old", "agreed", "expected"),
    [
        (SHADOW, Side(99), Side(99), 0, None),
        (SHADOW, Side(100), Side(100), 99, True),
        (SHADOW, Side(100), Side(100), 98, False),
        (SHADOW, Side(100, 2), Side(100), 100, False),
        (SHADOW, Side(100, 5), Side(100, 5), 100, True),
        (CANARY, Side(1, 1), Side(9), 0, None),
        (CANARY, Side(2, 2), Side(18), 0, False),
        (CANARY, Side(8, 3), Side(8), 0, None),
        (CANARY, Side(100, 24), Side(900, 180), 100, True),
        (CANARY, Side(100, 40), Side(900, 180), 100, False),
        (CANARY, Side(100, 2), Side(100), 100, False),
        (replace(SHADOW, max_latency_ratio=2), Side(100, 0, 3), Side(100, 0, 1), 100, False),
        (replace(SHADOW, max_latency_ratio=2), Side(100, 0, 3), Side(100, 0, 2), 100, True),
    ],
)
def test_verdict(spec, new, old, agreed, expected):
    verdict = judge(spec, Score(new, old, new.requests, agreed), can_compare=True)
    assert (verdict and verdict.is_promoted) == expected


def test_canary_waits_for_its_comparisons_if_there_can_be_any():
    score = Score(Side(500), Side(5000), 99, 99)
    assert judge(CANARY, score, can_compare=True) is None
    assert judge(CANARY, score, can_compare=False).is_promoted


@pytest.mark.parametrize(
    ("old", "new", "options", "agrees", "largest"),
    [
        ([1.0, 2.0], [1.0, 2.000001], {}, True, 1e-6),
        ([1.0, 2.0], [2.0, 4.0], {}, False, 2),
        ([1.0, 2.0], [2.0, 4.0], {"compare": "classes"}, True, 2),
        ([1.0, 2.0], [1.0, 2.5], {"tolerance": 0.5}, True, 0.5),
        ([[0.2, 0.8]], [[0.4, 0.6]], {}, True, 0.2),
        ([[0.2, 0.8]], [[0.4, 0.6]], {"compare": "values"}, False, 0.2),
        ([[0.2, 0.8], [0.4, 0.6]], [[0.2, 0.8], [0.6, 0.4]], {}, False, 0.2),
        ([1.0, 2.0], [1.0, np.nan], {"compare": "classes"}, False, 0),
        ([np.nan, np.inf], [np.nan, np.inf], {}, True, 0),
        ([2**60], [2**60 + 1], {}, False, 0),
        (["a"], ["b"], {}, False, 0),
        ([1.0], [1.0, 1.0], {}, False, 0),
    ],
)
def test_agreement(old, new, options, agrees, largest):
    found = compare({"y": np.array(old)}, {"y": np.array(new)}, replace(SHADOW, **options))
    assert found == (agrees, pytest.approx(largest))


def test_maps_are_compared_by_their_keys():
    old = {"p": [{"a": 0.9, "b": 0.1}]}
    assert compare(old, {"p": [{"b": 0.2, "a": 0.8}], "new": 1}, SHADOW)[0]
    assert not compare(old, {"p": [{"b": 0.9, "a": 0.1}]}, SHADOW)[0]
    assert not compare(old, {"p": [{"a": 0.9, "c": 0.1}]}, SHADOW)[0]
    assert not compare(old, {}, SHADOW)[0]


def field(name, dtype="float32", shape=("N", 2), required=True):
    return Field(name, TensorType(dtype, np.dtype(dtype), shape), required)


@pytest.mark.parametrize(
    ("inputs", "outputs", "problem"),
    [
        ([field("x", "float64", (None, None)), field("k", required=False)], "yzw", None),
        ([field("v")], "yz", 'the input "x" is gone'),
        ([field("x"), field("k")], "yz", 'the input "k" is newly required'),
        ([field("x", shape=(1, 2))], "yz", 'the input "x" was float32[N, 2] and is now'),
        ([field("x", "int64")], "yz", "is now int64[N, 2]"),
        ([field("x")], "y", 'the output "z" is gone'),
        ([field("x")], "zy", 'the output "y" has moved'),
        ([field("x")], [field("y", shape=("N", 3)), field("z")], "is now float32[N, 3]"),
        ([field("x")], [field("y", "int64"), field("z")], "is now int64[N, 2]"),
    ],
)
def test_signature_changes(inputs, outputs, problem):
    old = Signature((field("x"),), (field("y"), field("z")))
    outputs = tuple(field(each) if isinstance(each, str) else each for each in outputs)
    found = breaks(old, Signature(tuple(inputs), outputs), outputs_by_place=True)
    assert (problem in found[0]) if problem else found == []
