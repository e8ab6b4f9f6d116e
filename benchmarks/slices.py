"""Times two things in short turns, so that the machine's drift falls on both alike."""

import time
from statistics import median

from benchmarks.verdicts import Ratio


def alternate(ours, theirs, turns, seconds):
    """Each is a call that gives the seconds it took. Gives the ratio of each turn's p50, in ms."""
    for call in (ours, theirs):
        _p50_ms(call, 1)  # to warm up
    figures = {ours: [], theirs: []}
    for turn in range(turns):
        for call in (ours, theirs) if turn % 2 else (theirs, ours):
            figures[call].append(_p50_ms(call, seconds))
    return Ratio(figures[ours], figures[theirs])


def _p50_ms(call, seconds):
    times, until = [call()], time.perf_counter() + seconds
    while time.perf_counter() < until:
        times.append(call())
    return median(times) * 1000
