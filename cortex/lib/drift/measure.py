"""Measures how far apart two histograms are, and whether chance can explain that."""

import math
from collections.abc import Sequence

MEASURE = "Jensen-Shannon distance"
MAX_DISTANCE = math.sqrt(math.log(2))  # of two histograms that share no bin


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Return the Jensen-Shannon distance, with natural logarithms as in SciPy's `jensenshannon`."""
    if not (sum(one) and sum(other)):
        return MAX_DISTANCE if sum(one) or sum(other) else 0.0
    return math.sqrt(_g_statistic(_shares(one), _shares(other)) / 4)


def p_value(one: Sequence[float], other: Sequence[float]) -> float:
    """Return the p-value of the G-test that both histograms come from one distribution."""
    freedom = sum(bool(x or y) for x, y in zip(one, other, strict=True)) - 1
    if freedom < 1 or not (sum(one) and sum(other)):
        return 1.0
    return _chi_square_tail(_g_statistic(one, other), freedom)


def _shares(counts: Sequence[float]) -> list[float]:
    total = sum(counts)
    return [count / total for count in counts]


def _g_statistic(one: Sequence[float], other: Sequence[float]) -> float:
    total, statistic = sum(one) + sum(other), 0.0
    for counts in (one, other):
        share = sum(counts) / total
        for count, x, y in zip(counts, one, other, strict=True):
            statistic += count and 2 * count * math.log(count / (share * (x + y)))
    return max(statistic, 0.0)


def _chi_square_tail(statistic: float, freedom: int) -> float:
    """Return the chance of a larger value, by the finite series for whole degrees of freedom."""
    if (half := statistic / 2) == 0:
        return 1.0
    powers = (freedom / 2 - step for step in range(1, freedom // 2 + 1))
    terms = (math.exp(x * math.log(half) - half - math.lgamma(x + 1)) for x in powers)
    return min(sum(terms) + (math.erfc(math.sqrt(half)) if freedom % 2 else 0), 1.0)
