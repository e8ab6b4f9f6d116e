"""`cortex init` and `cortex schema`."""

import logging
import os
import shlex
from pathlib import Path
from typing import Any

import click

from cortex.cli.options import ALLOW_PICKLE, CACHE_DIR, exit_on_error, read_options
from cortex.lib.log import logger


@click.command()
@click.argument("folder", default=".", metavar="[DIR]")
@click.option("--model", help="A model, as for `cortex serve`, to fit it to.", metavar="FILE")
@ALLOW_PICKLE
@CACHE_DIR
def init(folder: str, model: str | None, **flags: Any) -> None:
    """Write a project that runs, in DIR (default: this folder)."""
    from cortex.tools.scaffold import write_project

    options = read_options(model, flags | {"api": None}) if model else None
    with exit_on_error():
        logger.setLevel(logging.WARNING)
        names = write_project(Path(os.path.abspath(folder)), options)
    is_pickle = "predictor.py" not in names
    command = ["cortex", "serve", *[folder] * (folder != "."), *["--allow-pickle"] * is_pickle]
    click.echo(f"wrote {', '.join(names)}\nnext: {shlex.join(command)}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of cortex.yaml, for editors."""
    from cortex.tools.json_schema import json_schema

    click.echo(json_schema().encode(), nl=False)
