"""The `cortex` command. Its subcommands parse flags and print results, and do nothing else."""

import pkgutil
from collections import UserDict
from typing import Any

import click

from cortex.version import __version__

# Each subcommand's module in this package, and its line in `cortex --help`.
_COMMANDS = {
    "init": ("project", "Create a project that is ready to serve."),
    "serve": ("serve", "Serve a model or a project over HTTP."),
    "models": ("models", "List, roll back or pin a running server's model versions."),
    "check": ("project", "Test that an API loads and passes its examples."),
    "replay": ("project", "Run captured requests again, and compare the replies."),
    "bench": ("bench", "Measure throughput and latency."),
    "job": ("job", "Run a predictor over a file of rows, or run a task."),
    "worker": ("job", "Work on queued jobs and async requests."),
    "push": ("deploy", "Upload a project and its models to S3."),
    "image": ("deploy", "Build a container image of a project."),
    "manifests": ("deploy", "Print Kubernetes YAML for a project."),
    "prune": ("prune", "Remove unused downloads, ended jobs' state and old pushes."),
    "download": ("project", "Download a project and its models in an init container."),
    "schema": ("project", "Print the JSON Schema of cortex.yaml."),
}


class _LazyCommands(UserDict[str, Any]):
    """Maps names to commands, and imports each when it is asked for, so that starts are quick."""

    def __getitem__(self, name: str) -> Any:
        module, _ = self.data[name]
        return pkgutil.resolve_name(f"cortex.cli.{module}:{name}")


class _RootGroup(click.Group):
    """Lists its commands in `cortex --help` without importing them."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(
    cls=_RootGroup,
    commands=_LazyCommands(_COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="cortex")
def main() -> None:
    """Serve a model, and the Python around it, over HTTP."""
