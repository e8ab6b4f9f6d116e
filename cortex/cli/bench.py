"""Defines `cortex bench`."""

import math
import sys
from contextlib import suppress
from typing import Any

import click
from msgspec.json import encode

from cortex.cli.options import Decorator, exit_on_error, parsed_by
from cortex.config.keys import Duration
from cortex.tools.bench.client import BadArgument
from cortex.tools.bench.load import LoadSettings
from cortex.tools.bench.run import run_load_test

_SERVE_FLAGS = ("api", "workers", "threads", "engine", "batching", "allow_pickle")


def _time_option(flag: str, default: str, least: float, help: str) -> Decorator:
    """Return an option that takes a duration, or a number of seconds, of up to a day."""

    def seconds(given: str) -> float:
        for text in (given, f"{given}s"):
            with suppress(ValueError):
                if least <= (value := float(Duration.parse(text))) <= 24 * 3600:
                    return value
        raise ValueError(f"expected {least:g}s to 24h, such as 10s, got {given!r}")

    help = f"{help} From {least:g}s to 24h. Default: {default}."
    return click.option(
        flag, default=default, callback=parsed_by(seconds), metavar="TIME", help=help
    )


def _serve_option(name: str, **settings: Any) -> Decorator:
    help = f"Start the server with this --{name}, as for `cortex serve`. Not for a URL."
    return click.option(f"--{name}", help=help, **settings)


def _not_nan(rate: float) -> float:
    if math.isnan(rate):  # NaN passes click's range check.
        raise ValueError("expected a number")
    return rate


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        with suppress(OSError):  # The terminal has hung up.
            click.echo(f"\r{text}\x1b[K", err=True, nl=False)


@click.command()
@click.argument("target", required=False)
@click.option(
    "-d",
    "--data",
    help="The body to POST: text, or @FILE of up to 256 MiB. From a .jsonl file, the value of "
    '"request" in each line is sent in turn. Default: the example that the server gives.',
    metavar="TEXT|@FILE",
)
@click.option(
    "--content-type",
    help="The body's Content-Type. Default: JSON or application/x-npy if it looks like that, and "
    "otherwise text/plain for text and application/octet-stream for a file.",
    metavar="TYPE",
)
@click.option(
    "-H",
    "--header",
    help="Add or replace a request header, which is never printed. May be repeated.",
    multiple=True,
    metavar="'NAME: VALUE'",
)
@click.option(
    "-c",
    "--connections",
    help="The number of requests in flight, or with --rate, the most. "
    "Default: 16, or 512 with --rate.",
    type=click.IntRange(1, 10_000),
    metavar="N",
)
@click.option(
    "--rate",
    help="Send this many requests a second, evenly spaced, whether or not the server keeps up. "
    "Default: each connection sends again as soon as it is answered.",
    type=click.FloatRange(0.01, 1_000_000),
    callback=parsed_by(_not_nan),
    metavar="R",
)
@_time_option("--duration", "10s", least=0.1, help="How long to measure.")
@_time_option("--warmup", "1s", least=0, help="How long to send the same load before measuring.")
@_time_option("--timeout", "30s", least=0.01, help="How long to wait for each whole reply.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@_serve_option("api", metavar="NAME")
@_serve_option("workers", type=click.IntRange(1, 100), metavar="N")
@_serve_option("threads", type=click.IntRange(1, 1024), metavar="N")
@_serve_option("engine", type=click.Choice(["waitress", "fast"]))
@_serve_option("batching", type=click.Choice(["auto", "on", "off"]))
@_serve_option("allow-pickle", is_flag=True)
def bench(target: str | None, as_json: bool, **flags: Any) -> None:
    """Measure throughput and latency, and show where the time goes.

    TARGET is the http:// or https:// URL of any server; with no path, it means /predict. Or it is
    anything that `cortex serve` takes (default: this folder), which is then served for the length
    of the test. The exit status is 1 if the test cannot start or no request succeeds.
    """
    serve_flags = {name.replace("_", "-"): flags[name] for name in _SERVE_FLAGS if flags[name]}
    with exit_on_error():
        try:
            report = run_load_test(
                target or "",
                LoadSettings(**{name: flags[name] for name in LoadSettings.__struct_fields__}),
                serve_flags=serve_flags,
                data=flags["data"],
                content_type=flags["content_type"],
                header_lines=flags["header"],
                progress=_show_progress,
            )
        except BadArgument as error:
            raise click.UsageError(str(error)) from None
        finally:
            _show_progress("")
    click.echo(encode(report) if as_json else report.as_text())
    if not report.successes:
        raise SystemExit(1)
