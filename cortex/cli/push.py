"""`cortex push`."""

import signal
from typing import Any

import click

from cortex.cli.options import exit_on_error, option, read_options, target_options


@click.command()
@click.argument("places", nargs=-1, metavar="[TARGET] s3://BUCKET/PREFIX")
@target_options
@click.option("--no-check", is_flag=True, help="Upload without loading the project here.")
@option("--install", "CORTEX_INSTALL", "For the check, as for `cortex serve`.", is_flag=True)
@option("--allow-pickle", "CORTEX_ALLOW_PICKLE", "The same.", is_flag=True)
def push(places: tuple[str, ...], **flags: Any) -> None:
    """Check a project, upload it with its local models, and print its spec's URL.

    TARGET is a project folder (default: this one), or anything else on this machine that
    `cortex serve` takes. Only what has changed is sent, and every earlier URL stays valid.
    """
    from cortex.lib.storage import urls
    from cortex.tools.deploy.push import push

    if not 1 <= len(places) <= 2 or not urls.is_s3(places[-1]) or urls.problem(places[-1]):
        raise click.UsageError("say where it is to go: cortex push [TARGET] s3://BUCKET/PREFIX")
    parts = [part for part in places[-1].partition("://")[2].split("/") if part]
    if {".", ".."} & set(parts) or not places[-1].isprintable():
        raise click.UsageError(f"{places[-1]!r} is not a plain bucket and prefix")
    options = read_options(places[0] if len(places) == 2 else None, flags)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    with exit_on_error():
        url = push(options, "s3://" + "/".join(parts), checks=not flags["no_check"])
    click.echo(url)
