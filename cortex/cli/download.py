"""`cortex download`."""

import signal

import click

from cortex.cli.options import exit_on_error, exit_on_interrupt
from cortex.lib.errors import SpecError


@click.command()
@click.option("--download", "encoded", required=True, metavar="BASE64", help="What goes where.")
@exit_on_interrupt()
def download(encoded: str) -> None:
    """Fetch a project and its models, as Cortex's init container did.

    BASE64 is URL-safe base64 of {"download_args": [{"from": URL, "to": FOLDER}, ...]}.
    """
    from cortex.compat.cortex.downloader import read_downloads, run_downloads
    from cortex.lib.storage.stores import Stores

    try:
        downloads = read_downloads(encoded)
    except SpecError as error:
        raise click.BadParameter(str(error), param_hint="--download") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    with exit_on_error():
        run_downloads(downloads, Stores())
