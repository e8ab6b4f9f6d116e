"""`cortex bench`."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import click

from cortex.cli.options import exit_on_error

F = TypeVar("F", bound=Callable[..., Any])

_DAY = 24 * 3600


def _time(flag: str, default: str, least: float, help: str) -> Callable[[F], F]:
    def seconds(context: click.Context, parameter: click.Parameter, given: str) -> float:
        from cortex.config.keys import Duration  # not for --help

        for text in (given, f"{given}s"):
            with suppress(ValueError):
                if least <= (value := float(Duration.parse(text))) <= _DAY:
                    return value
        raise click.BadParameter(f"expected {least:g}s to 24h, such as 10s, got {given!r}")

    return click.option(flag, default=default, callback=seconds, metavar="TIME", help=help)


def _not_nan(context: click.Context, parameter: click.Parameter, rate: float | None) -> object:
    if rate and math.isnan(rate):  # it passes any range
        raise click.BadParameter("expected a number")
    return rate


@contextmanager
def _progress_line() -> Iterator[Callable[[str], None]]:
    def show(text: str) -> None:
        if sys.stderr.isatty():
            with suppress(OSError):  # the terminal has hung up
                click.echo(f"\r{text}\x1b[K", err=True, nl=False)

    try:
        yield show
    finally:
        show("")


@click.command(context_settings={"show_default": True})
@click.argument("target", required=False)
@click.option(
    "-d",
    "--data",
    metavar="TEXT|@FILE",
    help="The body. A .jsonl file's requests are sent in turn. Default: the server's example.",
)
@click.option("--content-type", metavar="TYPE", help="Default: guessed from the body.")
@click.option("-H", "--header", multiple=True, metavar="'NAME: VALUE'", help="May be repeated.")
@click.option(
    "-c",
    "--connections",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="How many requests are in flight (default: 16), or with --rate, may be (512).",
)
@click.option(
    "--rate",
    type=click.FloatRange(0.01, 1_000_000),
    callback=_not_nan,
    metavar="R",
    help="Send R requests a second, whether or not the server keeps up.",
)
@_time("--duration", "10s", least=0.1, help="How long to measure.")
@_time("--warmup", "1s", least=0, help="Unmeasured load before that.")
@_time("--timeout", "30s", least=0.01, help="For each request.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--api", metavar="NAME", help="As for `cortex serve`.")
@click.option("--workers", type=click.IntRange(1, 100), metavar="N", help="As for `cortex serve`.")
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="As for `cortex serve`.")
@click.option("--engine", type=click.Choice(["waitress", "fast"]), help="As for `cortex serve`.")
@click.option("--batching", type=click.Choice(["auto", "on", "off"]), help="As for `cortex serve`.")
def bench(target: str | None, as_json: bool, **flags: Any) -> None:
    """Measure throughput and latency, and where the time goes.

    TARGET is the http:// or https:// URL of any server, or whatever `cortex serve` takes (default:
    this folder), which is then served for as long as the test runs.
    """
    from msgspec.json import encode

    from cortex.tools.bench.errors import BadArgument  # not for --help
    from cortex.tools.bench.plan import Plan
    from cortex.tools.bench.run import run
    from cortex.tools.bench.text import as_text

    for_serve = ("api", "workers", "threads", "engine", "batching")
    with exit_on_error(), _progress_line() as progress:
        try:
            report = run(
                target,
                Plan(**{name: flags[name] for name in Plan.__struct_fields__}),
                serve_flags={name: flags[name] for name in for_serve if flags[name]},
                data=flags["data"],
                content_type=flags["content_type"],
                header_lines=flags["header"],
                progress=progress,
            )
        except BadArgument as error:
            raise click.UsageError(str(error)) from None
    click.echo(encode(report) if as_json else as_text(report))
    if not report.successes:
        raise SystemExit(1)
