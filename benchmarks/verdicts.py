"""A ratio, and whether it meets its target."""

import operator
from dataclasses import dataclass
from statistics import median

_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}


@dataclass(frozen=True)
class Ratio:
    """Taken round by round, since the machine's speed drifts."""

    ours: list[float]
    theirs: list[float]

    @property
    def rounds(self):
        return [a / b for a, b in zip(self.ours, self.theirs, strict=True)]

    @property
    def median(self):
        return median(self.rounds)

    def __str__(self):
        return f"{self.median:.2f} ({min(self.rounds):.2f} to {max(self.rounds):.2f})"


@dataclass(frozen=True)
class Verdict:
    engine: str
    workload: str
    measure: str
    against: str
    ratio: Ratio
    bound: str
    target: float

    @property
    def is_met(self):
        return _BOUNDS[self.bound](self.ratio.median, self.target)
