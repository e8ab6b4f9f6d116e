"""Defines `cortex init`, `schema`, `check`, `replay` and `download`.

Each command imports its implementation when it runs, because `init` needs NumPy, and `check` and
`replay` must set NumPy's number of threads before it is imported.
"""

import json
import logging
import math
import os
import shlex
import signal
from pathlib import Path
from typing import Any

import click

from cortex.cli.options import (
    allow_pickle_option,
    cache_dir_option,
    exit_on_error,
    exit_on_interrupt,
    load_options,
    loading_options,
    parsed_by,
)
from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.storage.stores import Stores


@click.command()
@click.argument("folder", default=".", metavar="[DIR]")
@click.option(
    "--model",
    help="Write the project around this model, which stays where it is: a file, folder, archive "
    "or URL. Default: a small Python predictor with no model.",
    metavar="FILE",
)
@allow_pickle_option
@cache_dir_option
def init(folder: str, model: str | None, **flags: Any) -> None:
    """Create a project that is ready to serve.

    It writes a cortex.yaml, a predictor and an example request in DIR (default: this folder), and
    overwrites none of your files. A pickle or a Hugging Face model gets no predictor.
    """
    from cortex.tools.scaffold import write_project  # imports NumPy

    with exit_on_error():
        logger.setLevel(logging.WARNING)
        options = load_options(model, flags) if model else None
        names = write_project(Path(os.path.abspath(folder)), options)
    command = ["cortex", "serve"] if folder == "." else ["cortex", "serve", folder]
    if flags["allow_pickle"]:
        command.append("--allow-pickle")
    click.echo(f"wrote {', '.join(names)}\nnext: {shlex.join(command)}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of cortex.yaml, with which an editor can complete and check it."""
    from cortex.tools.json_schema import json_schema

    click.echo(json_schema().encode(), nl=False)


@click.command()
@click.argument("target", required=False)
@click.argument("more_targets", nargs=-1, metavar="[TARGET]...")
@loading_options
def check(target: str | None, **flags: Any) -> None:
    """Test that each API loads, and that each model version it would serve passes its examples.

    TARGET is anything that `cortex serve` takes (default: this folder). No port is opened, and no
    metrics, captures or verdicts are written. A server's earlier refusals are not looked at. The
    exit status is 0 if all pass, and otherwise 1.
    """
    from cortex.tools.check import check_apis

    with exit_on_error():
        lines = check_apis(load_options(target, flags))
    click.echo("\n".join(lines))


def _tolerance(value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"expected a number that is not negative, got {value}")
    return value


@click.command()
@click.argument("file")
@click.argument("target", required=False)
@click.option(
    "--version",
    help="The model version to run: a label, or any number in storage, even one that fails its "
    "examples. Default: the newest, even if a server has refused it.",
    metavar="VERSION",
)
@click.option(
    "--model", help="The model that --version is of, if there are several.", metavar="NAME"
)
@click.option(
    "--tolerance",
    help="How far a number may differ and still count as unchanged. "
    "Default: each line's own tolerance, or 1e-5.",
    type=float,
    callback=parsed_by(_tolerance),
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@loading_options
def replay(file: str, target: str | None, as_json: bool, **flags: Any) -> None:
    """Run captured requests again, and report the replies that have changed.

    FILE is a capture or an examples.jsonl, or a folder of them, local or in S3. TARGET is anything
    that `cortex serve` takes (default: this folder). The exit status is 0 if nothing has changed,
    and otherwise 1.
    """
    from cortex.tools.check import replay_file

    with exit_on_error():
        options = load_options(target, flags)
        report = replay_file(file, options, flags["model"], flags["version"], flags["tolerance"])
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    raise SystemExit(bool(report.changed))


@click.command()
@click.option(
    "--download",
    "encoded",
    help='What to download: URL-safe base64 of {"download_args": [{"from": URL, "to": FOLDER}]}. '
    'An item with "unzip": true is unpacked.',
    required=True,
    metavar="BASE64",
)
@exit_on_interrupt()
def download(encoded: str) -> None:
    """Download a project and its models, as the init container of a Cortex pod did."""
    from cortex.compat.cortex.downloader import (
        read_downloads,
        run_downloads,
    )

    try:
        downloads = read_downloads(encoded)
    except SpecError as error:
        raise click.BadParameter(str(error), param_hint="--download") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up, as after Ctrl-C.
    with exit_on_error():
        run_downloads(downloads, Stores())
