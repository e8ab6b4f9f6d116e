"""How a command ends when it cannot do its work."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from cortex.lib.errors import HTTPError, StartError
from cortex.lib.log import configure_logging, indent


@contextmanager
def logged_and_explained() -> Iterator[None]:
    configure_logging()
    try:
        yield
    except (StartError, HTTPError) as error:
        click.echo(f"error: {indent(str(error))}", err=True)
        raise SystemExit(1) from None
