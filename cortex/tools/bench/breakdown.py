"""Where the time went, from a server's `/metrics` before and after a run."""

import math
from collections import defaultdict

from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from cortex.tools.bench.tally import Tally

# By a sample's name and its stage, if it has one.
Totals = dict[tuple[str, str], float]

_REQUEST = "cortex_request_duration_seconds"
_STAGE = "cortex_stage_duration_seconds"
_BATCH = "cortex_batch_size"
_WANTED = tuple(name + end for name in (_REQUEST, _STAGE, _BATCH) for end in ("_sum", "_count"))
_SLACK = 0.02  # of the mean latency, as the two sides read their clocks at different moments


class Breakdown(Struct, frozen=True):
    """Mean milliseconds, which add up to the mean latency."""

    waiting_to_send: float
    decode: float
    queue: float
    predict_less_model: float
    model: float
    encode: float
    rest_of_server: float
    outside_server: float


class NoBreakdown(Exception):
    """The numbers would mislead. The message says why."""


def read_totals(metrics: bytes) -> Totals:
    """Empty if the text is not a Cortex server's."""
    lines = (x for x in metrics.decode(errors="replace").split("\n") if x.startswith(_WANTED))
    totals: Totals = defaultdict(float)
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                totals[sample.name, sample.labels.get("stage", "")] += sample.value
    except (ValueError, IndexError, OverflowError):
        return {}
    return dict(totals) if all(map(math.isfinite, totals.values())) else {}


def growth(before: Totals, after: Totals, tally: Tally) -> Totals:
    """What the run's successes added. Raises NoBreakdown unless they alone were counted."""
    if not tally.successes:
        raise NoBreakdown("no request succeeded")
    if not before and not after:
        raise NoBreakdown("the server has no Cortex metrics at /metrics")
    if not before or not after:
        raise NoBreakdown("one of the two readings of /metrics failed")
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    counted = round(grown.get((f"{_REQUEST}_count", ""), 0))
    if min(grown.values()) < 0:
        raise NoBreakdown("/metrics fell, so the server restarted or there are other replicas")
    if counted < tally.successes:
        cause = "other replicas answered the rest, or a worker was lost"
    elif counted > tally.sent:
        cause = "it includes other traffic"
    elif counted > tally.successes:
        cause = "it includes requests that failed"
    else:
        return grown
    raise NoBreakdown(f"/metrics counts {counted:,} for {tally.successes:,} successes, so {cause}")


def breakdown(grown: Totals, tally: Tally) -> Breakdown:
    decode, queue, predict, model, encode = (
        grown.get((f"{_STAGE}_sum", stage), 0)
        for stage in ("decode", "queue", "predict", "model", "encode")
    )
    server = grown.get((f"{_REQUEST}_sum", ""), 0)
    rest = server - decode - queue - predict - encode
    outside = tally.total_latency - tally.total_delay - server
    parts = (tally.total_delay, decode, queue, predict - model, model, encode, rest, outside)
    if min(parts) < -_SLACK * tally.total_latency:
        raise NoBreakdown("the server's stages overlap, as with streams or models run in parallel")
    return Breakdown(*(round(max(part, 0) * 1000 / tally.successes, 4) for part in parts))


def mean_batch_size(grown: Totals) -> float | None:
    runs = grown.get((f"{_BATCH}_count", ""))
    return round(grown.get((f"{_BATCH}_sum", ""), 0) / runs, 2) if runs else None
