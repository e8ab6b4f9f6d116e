"""Prometheus's metrics as plain values, which pass between processes and can be added up."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

OURS = "cortex_"
# Of the predictor's own metrics, in one worker and in all together. A bucket is a series.
MAX_OWN_SERIES = 10_000

Labels = tuple[tuple[str, str], ...]
Series = tuple[str, Labels]  # what follows the family's name, such as "_sum", and the labels


class Family(Struct):
    kind: str
    help: str
    samples: dict[Series, float] = {}


Snapshot = dict[str, Family]


class Histogram:
    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def observe_all(self, values: Sequence[float]) -> None:
        ordered, below = sorted(values), 0
        while below < len(ordered):
            bucket = bisect_left(self._bounds, ordered[below])
            bound = self._bounds[bucket] if bucket < len(self._bounds) else math.inf
            self._counts[bucket] += (above := bisect_right(ordered, bound, below + 1)) - below
            below = above
        self._sum += sum(ordered)

    def samples(self, labels: Labels = ()) -> dict[Series, float]:
        samples: dict[Series, float] = {}
        total = 0
        for bound, count in zip([*map(str, self._bounds), "+Inf"], self._counts, strict=True):
            total += count
            samples["_bucket", (*labels, ("le", bound))] = total
        return samples | {("_count", labels): total, ("_sum", labels): self._sum}


def steps(low: int, high: int) -> list[float]:
    """1, 2.5 and 5 times each power of ten from `low`, up to 10**`high`."""
    return [float(f"{x}e{power}") for power in range(low, high + 1) for x in (1, 2.5, 5)][:-2]


def gauge(help: str, value: float) -> Family:
    return Family("gauge", help, {("", ()): value})


def counter(help: str, label: str, counts: dict[str, int]) -> Family:
    return Family("counter", help, {("_total", ((label, key),)): n for key, n in counts.items()})


# How one request ended.

STAGES = ("decode", "queue", "predict", "model", "encode")


class Outcome(Struct, frozen=True):
    status: int
    seconds: float
    tracked: Sequence[Any] = ()
    stages: Sequence[float] = ()  # seconds for each of STAGES, if it reached the predictor
    was_admitted: bool = True
