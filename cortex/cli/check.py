"""`cortex check`."""

from typing import Any

import click

from cortex.cli.options import exit_on_error, load_options, loading_options


@click.command()
@click.argument("target", required=False)
@loading_options
def check(target: str | None, **flags: Any) -> None:
    """Load an API, and hold each version that it would serve to the gate.

    TARGET is as for `cortex serve`. The exit status is 0 if all pass, and otherwise 1.
    """
    from cortex.tools.check import check_api

    with exit_on_error():
        lines = check_api(load_options(target, flags))
    click.echo("\n".join(lines))
