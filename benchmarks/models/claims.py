"""A figure with its target, and a table of them."""

from dataclasses import dataclass

from benchmarks.tables import print_table


@dataclass(frozen=True)
class Claim:
    """With no target, it is only reported."""

    measure: str
    result: object
    target: str = ""
    is_met: bool = True

    def __str__(self):
        result = f"{self.result:,}" if isinstance(self.result, int) else str(self.result)
        return result if self.is_met else f"{result}: MISSED"


def exactly(measure, count, wanted):
    return Claim(measure, count, f"{wanted:,}", count == wanted)


def at_most(measure, figure, limit, shown=None):
    return Claim(measure, shown or figure, f"at most {limit}", figure <= limit)


def print_claims(title, columns):
    """Each column has the same measures. Gives whether all are met."""
    rows = [[row[0].measure, *row, row[0].target] for row in zip(*columns.values(), strict=True)]
    print_table(title, ["Measure", *columns, "Target"], rows)
    return all(claim.is_met for claims in columns.values() for claim in claims)
