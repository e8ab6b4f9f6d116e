"""A report, for people."""

from collections.abc import Iterator

from msgspec.structs import asdict

from cortex.tools.bench.report import Report


def as_text(report: Report) -> str:
    return "\n".join(_lines(report))


def _lines(report: Report) -> Iterator[str]:
    connections = f"{report.connections:,} connection{'s' * (report.connections > 1)}"
    load = f"{report.rate:,.10g} a second on up to {connections}" if report.rate else connections
    counts = [f"{count:,} got {status}" for status, count in report.statuses.items()]
    counts += (f"{count:,} {failure}" for failure, count in report.failures.items())
    yield f"POST {report.url} for {report.seconds:.1f} s, {load}"
    yield ""
    yield f"throughput  {report.successes_per_second:,.1f} successful requests a second"
    yield f"requests    {report.requests:,}: {', '.join(counts)}"
    if latency := report.latency_ms:
        yield "latency ms  " + "  ".join(f"{k} {ms:,.2f}" for k, ms in asdict(latency).items())
    if report.mean_batch_size:
        yield f"batch size  {report.mean_batch_size:.1f} requests on average"
    yield ""
    if latency and report.breakdown_ms:
        yield "where the time went     mean ms"
        for part, ms in asdict(report.breakdown_ms).items():
            if report.rate or part != "waiting_to_send":
                yield f"  {part.replace('_', ' '):<19}{ms:>10,.3f}{ms / latency.mean:>6.0%}"
    else:
        yield f"where the time went is not known: {report.why_no_breakdown}"
    yield from (f"\nwarning: {warning}" for warning in report.warnings)
