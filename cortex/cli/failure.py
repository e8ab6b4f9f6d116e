"""How a command ends when it cannot do its work."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from cortex.lib.errors import HTTPError, StartError, TemporaryError
from cortex.lib.log import configure_logging, indent, logger


@contextmanager
def logged_and_explained(as_json: bool = False, access_log: bool = False) -> Iterator[None]:
    configure_logging(as_json, access=access_log)
    try:
        yield
    except (StartError, HTTPError) as error:
        if as_json:
            logger.error("error: %s", error)
        else:
            click.echo(f"error: {indent(str(error))}", err=True)
        raise SystemExit(os.EX_TEMPFAIL if isinstance(error, TemporaryError) else 1) from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Exit with 130 when interrupted. Click would exit with 1, which means "do not try again"."""
    try:
        yield
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        raise SystemExit(130) from None
