"""`cortex serve`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from cortex.lib.errors import StartError
from cortex.lib.log import configure_logging, indent
from cortex.serve.options import Address, ServeOptions

F = TypeVar("F", bound=Callable[..., Any])

_STATSD_PORT = 8125
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))?(?::([0-9]{1,5}))?")


def _statsd_address(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> Address:
    host = os.environ.get("HOST_IP") or os.environ.get("DD_AGENT_HOST") or "127.0.0.1"
    match = _ADDRESS.fullmatch((text or "").strip().removeprefix("udp://"))
    if not match or (match[2] or "").isdecimal() or not 0 < int(match[3] or _STATSD_PORT) < 65536:
        raise click.BadParameter(f"expected HOST:PORT, such as 127.0.0.1:8125, got {text!r}")
    return match[1] or match[2] or host, int(match[3] or _STATSD_PORT)


def _option(flag: str, variable: str, help: str, **settings: Any) -> Callable[[F], F]:
    return click.option(flag, envvar=variable, show_envvar=True, help=help, **settings)


def _folder(given: str | None, xdg_variable: str, fallback: str) -> Path:
    default = os.path.join(os.environ.get(xdg_variable) or fallback, "cortex")
    return Path(os.path.abspath(os.path.expanduser(given or default)))


@click.command()
@click.argument("target", required=False)
@_option("--spec", "CORTEX_API_SPEC", "An API spec, in place of TARGET.", metavar="URL")
@_option("--api", "CORTEX_API_NAME", "Which API, if the file has several.", metavar="NAME")
@_option("--host", "CORTEX_HOST", "Default: 127.0.0.1; with --spec, 0.0.0.0.", metavar="HOST")
@_option(
    "--port",
    "CORTEX_SERVING_PORT",
    "Default: 8888. With 0, the log gives the URL.",
    type=click.IntRange(0, 65535),
    metavar="PORT",
)
@_option(
    "--threads",
    "CORTEX_THREADS_PER_PROCESS",
    "How many calls the predictor sees at once. Default: 1.",
    type=click.IntRange(1, 1024),
    metavar="N",
)
@_option(
    "--statsd",
    "CORTEX_STATSD",
    "Default: port 8125 of $HOST_IP, else of $DD_AGENT_HOST, else of 127.0.0.1.",
    callback=_statsd_address,
    metavar="HOST:PORT",
)
@_option(
    "--cache-dir", "CORTEX_CACHE_DIR", "For downloads. Default: ~/.cache/cortex.", metavar="DIR"
)
@_option(
    "--state-dir",
    "CORTEX_STATE_DIR",
    "For predicted classes. Default: ~/.local/state/cortex.",
    metavar="DIR",
)
def serve(
    target: str | None,
    spec: str | None,
    api: str | None,
    host: str | None,
    port: int | None,
    threads: int | None,
    statsd: Address,
    cache_dir: str | None,
    state_dir: str | None,
) -> None:
    """Serve one API.

    TARGET is a project folder (default: this one), a cortex.yaml or API spec, an ONNX model's
    file, folder or archive, or file.py:Class. Specs and models may be s3:// URLs.
    """
    from cortex.serve.start import start  # --help need not wait for it

    options = ServeOptions(
        target=target or spec or ".",
        api=api,
        host=host or ("0.0.0.0" if spec and not target else "127.0.0.1"),
        port=port,
        threads=threads,
        statsd=statsd,
        cache_dir=_folder(cache_dir, "XDG_CACHE_HOME", "~/.cache"),
        state_dir=_folder(state_dir, "XDG_STATE_HOME", "~/.local/state"),
    )
    configure_logging()
    try:
        start(options)
    except StartError as error:
        click.echo(f"error: {indent(str(error))}", err=True)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        click.echo("stopped before it was serving", err=True)
