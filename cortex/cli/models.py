"""Defines `cortex models`."""

from collections.abc import Mapping
from typing import Any

import click
from msgspec.json import encode

from cortex.cli.options import Decorator, F, add_options, exit_on_error, option
from cortex.lib.log import escape
from cortex.tools.admin import AdminClient, ModelStatus, by_title

_SERVER: list[Decorator] = [
    option(
        "--url",
        "CORTEX_URL",
        "The running server. Default: http://127.0.0.1:8888.",
        default="http://127.0.0.1:8888",
        metavar="URL",
    ),
    option(
        "--admin-key",
        "CORTEX_ADMIN_KEY",
        "The server's admin key. Prefer the variable, as other users can see a command's flags.",
        metavar="KEY",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the models as JSON."),
]
_model_option: Decorator = click.option(
    "--model", help="Which of the server's models. Default: its only one.", metavar="NAME"
)


def _server_options(command: F) -> F:
    return add_options(_SERVER, command)


@click.group()
def models() -> None:
    """See and change which versions a running server serves."""


@models.command("list")
@_server_options
def list_(url: str, admin_key: str | None, as_json: bool) -> None:
    """Show which versions serve, and why the others do not."""
    with exit_on_error():
        _print(by_title(AdminClient(url, admin_key).models()), as_json)


@models.command()
@_model_option
@_server_options
def rollback(**flags: Any) -> None:
    """Go back to the version that served before, and pin it."""
    _change("rollback", None, flags)


@models.command()
@click.argument("version")
@_model_option
@_server_options
def pin(version: str, **flags: Any) -> None:
    """Serve VERSION as the latest, whatever is uploaded, until `unpin`."""
    if not version.strip().isdecimal():
        raise click.BadParameter("expected a number, such as 2", param_hint="VERSION")
    _change("pin", version, flags)


@models.command()
@_model_option
@_server_options
def unpin(**flags: Any) -> None:
    """Serve the newest version again, after a `rollback` or a `pin`."""
    _change("unpin", None, flags)


def _change(action: str, version: str | None, flags: dict[str, Any]) -> None:
    with exit_on_error():
        status = AdminClient(flags["url"], flags["admin_key"]).change(
            flags["model"], action, version
        )
    _print({status.name: status}, flags["as_json"])


def _print(listed: Mapping[str, ModelStatus], as_json: bool) -> None:
    if as_json:
        click.echo(encode({"models": list(listed.values())}))
        return
    rows = [("MODEL", "VERSION", "STATE", "NOTE")]
    rows += [(name, *row) for name, model in listed.items() for row in model.rows()]
    widths = [max(len(row[at]) for row in rows) for at in range(3)]
    for row in rows:
        click.echo(escape("  ".join([*map(str.ljust, row, widths), row[3]]).rstrip()))
    for name, model in listed.items():
        if model.error:
            click.echo(escape(f"{name} could not be listed in storage: {model.error}"))
        if model.pinned:
            click.echo(escape(f"No newer version of {name} serves until `cortex models unpin`."))
