"""Turns a load test's counts, and the server's /metrics before and after it, into a report."""

import math
from collections import defaultdict

from msgspec import Struct
from msgspec.structs import asdict
from prometheus_client.parser import text_string_to_metric_families

from cortex.tools.bench.load import LATE_SECONDS, LoadSettings, LoadStats

Totals = dict[tuple[str, str], float]  # by a sample's name and its stage, if it has one

_REQUEST = "cortex_request_duration_seconds"
_STAGE = "cortex_stage_duration_seconds"
_BATCH = "cortex_batch_size"
_SAMPLE_NAMES = tuple(
    name + end for name in (_REQUEST, _STAGE, _BATCH) for end in ("_sum", "_count")
)
# A share of the mean latency: the two sides read their clocks at different times.
_CLOCK_SLACK = 0.02
_BUSY_SHARE = 0.85
_LATE_SHARE = 0.01


class Report(Struct, kw_only=True):
    """Holds the findings of a load test. `--json` prints these fields, with null for unknown.

    Throughput and latency are of the 2xx replies only.
    """

    url: str
    rate: float | None
    connections: int
    seconds: float
    requests: int
    successes: int
    successes_per_second: float
    statuses: dict[int, int]  # how many replies had each status
    failures: dict[str, int]  # how many requests got no reply, by the reason
    latency_ms: "Latency | None" = None
    breakdown_ms: "Breakdown | None" = None
    why_no_breakdown: str | None = None
    mean_batch_size: float | None = None  # requests in a batch, if the server ran any
    generator_cpu_share: float  # as a share of one core
    warnings: list[str]

    def as_text(self) -> str:
        """Return the report as it is shown to a person."""
        load = f"{self.connections:,} connections" if self.connections > 1 else "1 connection"
        if self.rate:
            load = f"{self.rate:,.10g} a second on up to {load}"
        counts = [f"{count:,} got {status}" for status, count in self.statuses.items()]
        counts += (f"{count:,} {failure}" for failure, count in self.failures.items())
        lines = [
            f"POST {self.url} for {self.seconds:.1f} s, {load}\n",
            f"throughput  {self.successes_per_second:,.1f} successful requests a second",
            f"requests    {self.requests:,}: {', '.join(counts)}",
        ]
        if latency := self.latency_ms:
            figures = (f"{name} {ms:,.2f}" for name, ms in asdict(latency).items())
            lines.append("latency ms  " + "  ".join(figures))
        if self.mean_batch_size:
            lines.append(f"batch size  {self.mean_batch_size:.1f} requests on average")
        if latency and self.breakdown_ms:
            lines.append("\nwhere the time went     mean ms")
            lines += (
                f"  {part.replace('_', ' '):<19}{ms:>10,.3f}{ms / latency.mean:>6.0%}"
                for part, ms in asdict(self.breakdown_ms).items()
                if self.rate or part != "waiting_to_send"
            )
        else:
            lines.append(f"\nwhere the time went is not known: {self.why_no_breakdown}")
        return "\n".join([*lines, *(f"\nwarning: {warning}" for warning in self.warnings)])


class Latency(Struct, frozen=True):
    """Holds the mean, percentiles and maximum of the latency, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Breakdown(Struct, frozen=True):
    """Holds the parts that add up to the mean latency, in milliseconds."""

    waiting_to_send: float  # with a rate, from the due time until there was CPU and a connection
    decode: float
    queue: float  # including the wait for a batch
    predict_less_model: float  # the time in the predictor that is not the model's
    model: float
    encode: float
    rest_of_server: float  # the remainder of the time from the request's headers to its reply
    outside_server: float  # the network, waiting to be read, sending, and the generator itself


def make_report(
    url: str, settings: LoadSettings, stats: LoadStats, before: Totals, after: Totals
) -> Report:
    """Return the report of a run. `before` and `after` are readings of the server's /metrics."""
    report = Report(
        url=url,
        rate=settings.rate,
        connections=settings.connection_limit,
        seconds=round(stats.seconds, 3),
        requests=stats.sent + stats.unsent,
        successes=stats.successes,
        successes_per_second=round(stats.successes / stats.seconds, 3),
        statuses=dict(sorted(stats.statuses.items())),
        failures=dict(stats.failures) | ({"not sent": stats.unsent} if stats.unsent else {}),
        generator_cpu_share=round(stats.cpu_share, 2),
        warnings=_warnings(settings, stats),
    )
    if stats.successes:
        mean = stats.total_latency / stats.successes
        seconds = (mean, *map(stats.percentile, (50, 90, 99)), stats.max_latency)
        report.latency_ms = Latency(*(round(value * 1000, 4) for value in seconds))
    added = {key: value - before.get(key, 0) for key, value in after.items()}
    report.why_no_breakdown = _why_metrics_mislead(before, added, stats)
    if not report.why_no_breakdown:
        if batches := added.get((f"{_BATCH}_count", "")):
            report.mean_batch_size = round(added.get((f"{_BATCH}_sum", ""), 0) / batches, 2)
        report.breakdown_ms = _breakdown(added, stats)
        if report.breakdown_ms is None:
            report.why_no_breakdown = (
                "the server's stages overlap, as with streams or models run in parallel"
            )
    return report


def read_totals(metrics: bytes, api: str | None = None) -> Totals:
    """Return the sums and counts of one API or of all, or {} unless they are a Cortex server's."""
    lines = (x for x in metrics.decode(errors="replace").split("\n") if x.startswith(_SAMPLE_NAMES))
    totals: Totals = defaultdict(float)
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in (x for x in family.samples if api in (None, x.labels.get("api"))):
                totals[sample.name, sample.labels.get("stage", "")] += sample.value
    except (ValueError, IndexError, OverflowError):
        return {}
    return dict(totals) if all(map(math.isfinite, totals.values())) else {}


def _why_metrics_mislead(before: Totals, added: Totals, stats: LoadStats) -> str | None:
    """Return None if the server counted exactly this run's successes, and otherwise why not."""
    if not stats.successes:
        return "no request succeeded"
    if not before and not added:
        return "the server has no Cortex metrics at /metrics"
    if not before or not added:
        return "one of the two readings of /metrics failed"
    if min(added.values()) < 0:
        return "/metrics fell, so the server restarted or there are other replicas"
    counted = round(added.get((f"{_REQUEST}_count", ""), 0))
    if counted == stats.successes:
        return None
    if counted < stats.successes:
        cause = "other replicas answered the rest, or a worker was lost"
    elif counted > stats.sent:
        cause = "it includes other traffic"
    else:
        cause = "it includes requests that failed"
    return f"/metrics counts {counted:,} for {stats.successes:,} successes, so {cause}"


def _breakdown(added: Totals, stats: LoadStats) -> Breakdown | None:
    """Return where the time went, or None if the parts come to more than the whole."""
    decode, queue, predict, model, encode = (
        added.get((f"{_STAGE}_sum", stage), 0)
        for stage in ("decode", "queue", "predict", "model", "encode")
    )
    server = added.get((f"{_REQUEST}_sum", ""), 0)
    rest = server - decode - queue - predict - encode
    outside = stats.total_latency - stats.total_delay - server
    parts = (stats.total_delay, decode, queue, predict - model, model, encode, rest, outside)
    if min(parts) < -_CLOCK_SLACK * stats.total_latency:
        return None
    return Breakdown(*(round(max(part, 0) * 1000 / stats.successes, 4) for part in parts))


def _warnings(settings: LoadSettings, stats: LoadStats) -> list[str]:
    """Return the signs that the generator, and not the server, limited the load."""
    warnings = []
    if stats.cpu_share >= _BUSY_SHARE:
        warnings.append(
            f"cortex bench used {stats.cpu_share:.0%} of a core, so it may be the bottleneck; "
            "run several at once"
        )
    elif stats.cpu_share + stats.starved_share >= _BUSY_SHARE:
        warnings.append(
            f"cortex bench waited for a core {stats.starved_share:.0%} of the time, so it may be "
            "the bottleneck; give it one of its own"
        )
    if stats.unsent or stats.late > _LATE_SHARE * stats.sent:
        cause = (
            f"all {settings.connection_limit:,} connections were in use"
            if stats.ran_out_of_connections
            else "cortex bench was short of CPU"
        )
        warnings.append(
            f"the rate was not kept, as {cause}: {stats.late:,} requests were sent over "
            f"{LATE_SECONDS * 1000:g} ms late, and {stats.unsent:,} were not sent"
        )
    return warnings
