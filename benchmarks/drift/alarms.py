"""Counts false alarms and missed changes, in seeded windows of made-up rows."""

import numpy as np

from benchmarks import tables
from cortex.lib.drift.reference import Reference
from cortex.lib.drift.report import MIN_ROWS, Profile, compare, count_bins
from cortex.lib.drift.windows import WINDOW_ROWS

REFERENCE_ROWS = (50, 150, 1000, 10_000)
NUMBERS = {
    "normal": lambda random, n: random.normal(50, 10, n),
    "uniform": lambda random, n: random.uniform(0, 1, n),
    "skewed": lambda random, n: random.lognormal(3, 1, n),
    "counts": lambda random, n: random.poisson(3, n),
    "mostly zero": lambda random, n: random.exponential(9, n) * (random.random(n) < 0.3),
    "with gaps": lambda random, n: np.where(random.random(n) < 0.1, np.nan, random.normal(5, 1, n)),
}
TEXTS = {
    "category": lambda random, n: random.choice(list("abcd"), n, p=[0.6, 0.3, 0.09, 0.01]),
    "long tail": lambda random, n: np.char.add("c", random.zipf(1.5, n).astype(str)),
}
CHANGES = {
    "up by 1 SD": lambda values, deviation: values + deviation,
    "down by 1 SD": lambda values, deviation: values - deviation,
    "times 1000": lambda values, deviation: values * 1000,
    "times 2.54": lambda values, deviation: values * 2.54,
}


def draw(random, rows):
    return {name: make(random, rows) for name, make in (NUMBERS | TEXTS).items()}


def drifted(reference, columns):
    """Return the names of the columns that a window of these rows is said to have drifted in."""
    cells = {name: values.tolist() for name, values in columns.items()}
    (rows,), profile = reference.bin_rows([(cells, ())]), Profile("", "", "", "", reference.columns)
    report = compare(profile, count_bins(profile, rows), len(rows), "rows")
    return {name for name, each in report.features.items() if each.drifted}


def rates(reference_rows, references, windows):
    """Return the share of false alarms for each source of rows, and of each change named."""
    random, found = np.random.default_rng(reference_rows), {}
    for _ in range(references):
        sample = draw(random, reference_rows)
        reference = Reference({name: values.tolist() for name, values in sample.items()})
        for size in np.linspace(MIN_ROWS, WINDOW_ROWS, windows, dtype=int):
            chosen = random.integers(reference_rows, size=size)
            again = {name: values[chosen] for name, values in sample.items()}
            found.setdefault("the reference", []).append(bool(drifted(reference, again)))
            found.setdefault("its source", []).append(bool(drifted(reference, draw(random, size))))
        for title, change in CHANGES.items():
            window = draw(random, WINDOW_ROWS)
            for name in NUMBERS:
                changed = window | {name: change(window[name], np.nanstd(sample[name]))}
                found.setdefault(title, []).append(name in drifted(reference, changed))
    return {title: float(np.mean(outcomes)) for title, outcomes in found.items()}


def measure(rounds):
    by_size = {rows: rates(rows, 20 * rounds, 20) for rows in REFERENCE_ROWS}
    heads = ["Reference rows", "False alarms: rows from the reference", "from its source"]
    rows = [[f"{n:,}", *(f"{x:.2%}" for x in each.values())] for n, each in by_size.items()]
    title = (
        f"{400 * rounds:,} windows for each false alarm rate, and {120 * rounds} for each change"
    )
    tables.print_table(title, [*heads, *(f"Named: {x}" for x in CHANGES)], rows)
    is_quiet = all(x["the reference"] < 0.01 and x["its source"] < 0.01 for x in by_size.values())
    return is_quiet and all(x[y] > 0.99 for n, x in by_size.items() if n >= 1000 for y in CHANGES)
