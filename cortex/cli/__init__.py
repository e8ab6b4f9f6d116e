"""Defines the `cortex` command. Each subcommand parses and prints, and decides nothing."""

import pkgutil

import click

from cortex import __version__

# The module in this package that defines each subcommand, under the subcommand's name.
_COMMANDS = {
    "bench": "bench",
    "check": "check",
    "download": "download",
    "image": "image",
    "init": "init",
    "job": "job",
    "manifests": "manifests",
    "push": "push",
    "replay": "replay",
    "schema": "init",
    "serve": "serve",
    "worker": "job",
}


class _LazyGroup(click.Group):
    """Imports a subcommand only when it is used, so that none pays for the others' imports."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the subcommands' names."""
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        """Import and return a subcommand, or return None if there is no such one."""
        module = _COMMANDS.get(name)
        return pkgutil.resolve_name(f"cortex.cli.{module}:{name}") if module else None


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="cortex")
def main() -> None:
    """Serve a model, and the Python around it, over HTTP."""
