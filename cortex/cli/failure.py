"""How a command ends when it cannot do its work."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from cortex.lib.errors import HTTPError, StartError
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
        raise SystemExit(1) from None
