"""Prints the results as Markdown."""

from statistics import median

from benchmarks.comparison import DIRECT_BATCH
from benchmarks.targets import MEASURES
from benchmarks.verdicts import Ratio


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def fastest_first(comparison):
    return sorted(comparison.trials, key=lambda name: -median(comparison.figures(name, "rate")))


def print_comparison(comparison):
    heads = ["server", *MEASURES.values()]
    has_recipe = "recipe" in comparison.trials
    rows = []
    for name in fastest_first(comparison):
        row = [comparison.title(name)]
        row += [number(median(comparison.figures(name, measure))) for measure in MEASURES]
        if has_recipe:
            row.append(Ratio(*(comparison.figures(each, "rate") for each in (name, "recipe"))))
        rows.append(row)
    print_table(comparison.workload, heads + ["rate to plain Flask's (range)"] * has_recipe, rows)
    if comparison.direct_rates:
        rate = number(median(comparison.direct_rates))
        print(f"The model alone makes {rate} rows a second in batches of {DIRECT_BATCH}.\n")


def print_verdicts(verdicts):
    heads = ["Engine", "Workload", "Measure", "Against", "Ours", "Theirs", "Ratio (range)"]
    rows = [
        [
            *(each.engine, each.workload, each.measure, each.against),
            *(number(median(figures)) for figures in (each.ratio.ours, each.ratio.theirs)),
            each.ratio,
            f"{each.bound} {each.target:g}{'' if each.is_met else ': MISSED'}",
        ]
        for each in verdicts
    ]
    print_table("Targets", [*heads, "Target"], rows)


def print_table(title, heads, rows):
    print(f"### {title}\n")
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
