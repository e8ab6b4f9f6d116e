"""The findings of a run. `--json` prints a Report as it is."""

from msgspec import Struct

from cortex.tools.bench.breakdown import (
    Breakdown,
    NoBreakdown,
    Totals,
    breakdown,
    growth,
    mean_batch_size,
)
from cortex.tools.bench.plan import Plan
from cortex.tools.bench.tally import LATE_SECONDS, Tally

_BUSY_SHARE = 0.85
_LATE_SHARE = 0.01


class Latency(Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Report(Struct, frozen=True, kw_only=True):
    url: str
    rate: float | None
    connections: int
    seconds: float
    requests: int
    successes: int
    successes_per_second: float
    statuses: dict[int, int]
    failures: dict[str, int]
    latency_ms: Latency | None
    breakdown_ms: Breakdown | None
    why_no_breakdown: str | None
    mean_batch_size: float | None
    generator_cpu_share: float
    warnings: list[str]


def make_report(url: str, plan: Plan, tally: Tally, before: Totals, after: Totals) -> Report:
    parts = why_not = batch_size = None
    try:
        grown = growth(before, after, tally)
        batch_size = mean_batch_size(grown)
        parts = breakdown(grown, tally)
    except NoBreakdown as reason:
        why_not = str(reason)
    return Report(
        url=url,
        rate=plan.rate,
        connections=plan.connection_limit,
        seconds=round(tally.seconds, 3),
        requests=tally.sent + tally.unsent,
        successes=tally.successes,
        successes_per_second=round(tally.successes / tally.seconds, 3),
        statuses=dict(sorted(tally.statuses.items())),
        failures=dict(tally.failures) | ({"not sent": tally.unsent} if tally.unsent else {}),
        latency_ms=_latency(tally) if tally.successes else None,
        breakdown_ms=parts,
        why_no_breakdown=why_not,
        mean_batch_size=batch_size,
        generator_cpu_share=round(tally.cpu_share, 2),
        warnings=_warnings(plan, tally),
    )


def _latency(tally: Tally) -> Latency:
    mean = tally.total_latency / tally.successes
    seconds = (mean, *map(tally.percentile, (50, 90, 99)), tally.max_latency)
    return Latency(*(round(each * 1000, 4) for each in seconds))


def _warnings(plan: Plan, tally: Tally) -> list[str]:
    warnings = []
    if tally.cpu_share >= _BUSY_SHARE:
        warnings.append(
            f"cortex bench used {tally.cpu_share:.0%} of a core, so it may be the bottleneck; "
            "run several at once"
        )
    elif tally.cpu_share + tally.starved_share >= _BUSY_SHARE:
        warnings.append(
            f"cortex bench waited for a core {tally.starved_share:.0%} of the time, so it may be "
            "the bottleneck; give it one of its own"
        )
    if tally.unsent or tally.late > _LATE_SHARE * tally.sent:
        cause = (
            f"all {plan.connection_limit:,} connections were in use"
            if tally.ran_out_of_connections
            else "cortex bench was short of CPU"
        )
        warnings.append(
            f"the rate was not kept, as {cause}: {tally.late:,} requests were sent over "
            f"{LATE_SECONDS * 1000:g} ms late, and {tally.unsent:,} were not sent"
        )
    return warnings
