"""The `cortex` command. Each subcommand parses and prints, and decides nothing."""

import click

from cortex import __version__
from cortex.cli.bench import bench
from cortex.cli.check import check
from cortex.cli.download import download
from cortex.cli.image import image
from cortex.cli.init import init, schema
from cortex.cli.job import job, worker
from cortex.cli.manifests import manifests
from cortex.cli.push import push
from cortex.cli.replay import replay
from cortex.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="cortex")
def main() -> None:
    """Serve a model, and the Python around it, over HTTP."""


main.add_command(init)
main.add_command(serve)
main.add_command(check)
main.add_command(job)
main.add_command(worker)
main.add_command(replay)
main.add_command(bench)
main.add_command(push)
main.add_command(image)
main.add_command(manifests)
main.add_command(download)
main.add_command(schema)
