"""`cortex replay`."""

import json
import math
from typing import Any

import click

from cortex.cli.options import exit_on_error, load_options, loading_options


def _tolerance(context: click.Context, parameter: click.Parameter, value: float | None) -> Any:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"expected a number that is not negative, got {value}")
    return value


@click.command()
@click.argument("file")
@click.argument("target", required=False)
@click.option(
    "--version",
    metavar="VERSION",
    help="A number or a label, whether or not it would pass the gate. Default: the newest.",
)
@click.option("--model", metavar="NAME", help="Which model --version is of, if there are several.")
@click.option(
    "--tolerance",
    type=float,
    callback=_tolerance,
    help="How far a number may move. Default: each line's own, or 1e-5.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@loading_options
def replay(file: str, target: str | None, as_json: bool, **flags: Any) -> None:
    """Run captured requests against a version, and report what has changed.

    FILE is a capture or an examples.jsonl, or a folder of them; local or s3://. TARGET is as for
    `cortex serve`. The exit status is 0 if nothing has changed, and otherwise 1.
    """
    from cortex.tools.replay import replay_file

    with exit_on_error():
        options = load_options(target, flags)
        report = replay_file(file, options, flags["model"], flags["version"], flags["tolerance"])
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    raise SystemExit(bool(report.changed))
