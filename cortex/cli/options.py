"""What the commands that load an API have in common."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec.structs import asdict

from cortex.config.options import (
    STATE_DIR_VARIABLE,
    LoadOptions,
    RunOptions,
    cache_folder,
    state_folder,
    statsd_address,
)
from cortex.lib.errors import HTTPError, StartError, TemporaryError
from cortex.lib.log import configure_logging, indent, logger
from cortex.tools.deploy import IMAGE_NAME

F = TypeVar("F", bound=Callable[..., Any])


def _statsd_address(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[str, int | None]:
    try:
        return statsd_address(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def option(flag: str, variable: str | list[str], help: str, **settings: Any) -> Callable[[F], F]:
    return click.option(flag, envvar=variable, show_envvar=True, help=help, **settings)


def path(given: str | None) -> Path | None:
    """Absolute, as the project becomes the working directory."""
    return Path(os.path.abspath(os.path.expanduser(given))) if given else None


def stacked(options: list[Callable[[Any], Any]], command: F) -> F:
    for add in reversed(options):
        command = add(command)
    return command


def loading_options(command: F) -> F:
    return stacked(_LOADING, command)


def target_options(command: F) -> F:
    """For a command that reads a target, and does not load it."""
    return stacked(_TARGET, command)


def running_options(command: F) -> F:
    return stacked(_RUNNING, command)


def read_options(target: str | None, flags: dict[str, Any]) -> LoadOptions:
    """Of a command with `target_options`."""
    return LoadOptions(
        target=target or ".",
        api=flags["api"],
        cache_dir=cache_folder(flags["cache_dir"]),
        project_dir=None,
        model_dir=None,
        install=bool(flags.get("install")),
        allow_pickle=bool(flags.get("allow_pickle")),
        owns_tf_serving=False,
        variables=dict(os.environ),
    )


def image_name(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.match(IMAGE_NAME, text := text.strip()):
        raise click.BadParameter(f"expected a name such as team/iris:3, got {text!r}")
    return text


def load_options(target: str | None, flags: dict[str, Any], **variables: object) -> LoadOptions:
    """`variables` are the command's own flags that bear on the spec."""
    from cortex.config.predictor import TF_PORT_VARIABLE  # not for --help

    project_dir = path(flags["project_dir"])
    variables |= {TF_PORT_VARIABLE: flags["tf_serve_port"], "CORTEX_PROJECT_DIR": project_dir}
    variables |= {
        "PREDICTIVE_UNIT_PARAMETERS": flags["parameters"],
        "TRACING": flags["tracing"] and 1,
    }
    return LoadOptions(
        target=target or flags["spec"] or str(project_dir or "."),
        api=flags["api"],
        cache_dir=cache_folder(flags["cache_dir"]),
        project_dir=project_dir,
        model_dir=path(flags["model_dir"]),
        install=flags["install"],
        allow_pickle=flags["allow_pickle"],
        owns_tf_serving=flags["own_tf_serving"],
        variables={**os.environ, **{name: str(x) for name, x in variables.items() if x}},
    )


def run_options(target: str | None, flags: dict[str, Any], **variables: object) -> RunOptions:
    from cortex.config.resolution import STATE_VARIABLE

    variables |= {STATE_VARIABLE: flags["job_state"], STATE_DIR_VARIABLE: flags["state_dir"]}
    return RunOptions(
        **asdict(load_options(target, flags, **variables)),
        statsd_host=flags["statsd"][0],
        statsd_port=flags["statsd"][1],
        state_dir=state_folder(flags["state_dir"]),
        json_log=flags["log_format"] == "json" if flags["log_format"] else not os.isatty(2),
        log_config=path(os.environ.get("CORTEX_LOG_CONFIG_FILE")),
        keeps_stdout=False,
    )


# The `context_settings` of a command that is a server.
SERVER_DEFAULTS = {"default_map": {"own_tf_serving": True}}
_RUNNING: list[Callable[[Any], Any]] = [
    option(
        "--log-format",
        "CORTEX_LOG_FORMAT",
        "Default: text on a terminal, and JSON lines elsewhere.",
        type=click.Choice(["text", "json"], case_sensitive=False),
    ),
    option(
        "--statsd",
        "CORTEX_STATSD",
        "Default: $HOST_IP, else $DD_AGENT_HOST, else 127.0.0.1; "
        "port 8125, or from Cortex 0.28, 9125.",
        callback=_statsd_address,
        metavar="HOST:PORT",
    ),
    option(
        "--state-dir",
        "CORTEX_STATE_DIR",
        "For predicted classes, verdicts on versions and jobs. Default: ~/.local/state/cortex.",
        metavar="DIR",
    ),
    option("--job-state", "CORTEX_JOB_STATE", "In place of jobs.state.", metavar="DIR_OR_S3"),
]
CACHE_DIR: Callable[[Any], Any] = option(
    "--cache-dir", "CORTEX_CACHE_DIR", "For downloads. Default: ~/.cache/cortex.", metavar="DIR"
)
ALLOW_PICKLE: Callable[[Any], Any] = option(
    "--allow-pickle", "CORTEX_ALLOW_PICKLE", "Load a pickled model or predictor.", is_flag=True
)
_TARGET: list[Callable[[Any], Any]] = [
    click.option("--api", help="Only this API, if the file has several.", metavar="NAME"),
    CACHE_DIR,
]
_LOADING: list[Callable[[Any], Any]] = [
    option("--spec", "CORTEX_API_SPEC", "An API spec, in place of TARGET.", metavar="URL"),
    option("--api", "CORTEX_API_NAME", "Which API, if the file has several.", metavar="NAME"),
    CACHE_DIR,
    click.option(
        "--tf-serve-port",
        type=click.IntRange(1, 65535),
        metavar="PORT",
        help="TF Serving's gRPC port, on $CORTEX_TF_SERVING_HOST or localhost.",
    ),
    click.option(
        "--own-tf-serving/--no-own-tf-serving",
        help="Load the models that have a path into TF Serving, in place of all that it has; or "
        "run them in TensorFlow here. Default: on for `serve` and `worker` only.",
    ),
    option(
        "--project-dir", "CORTEX_PROJECT_DIR", "Where the project is, or is to be.", metavar="DIR"
    ),
    option(
        "--model-dir",
        "CORTEX_MODEL_DIR",
        "Where `cortex download` put the models, or where TF Serving can see them.",
        metavar="DIR",
    ),
    option(
        "--install",
        "CORTEX_INSTALL",
        "Run the project's dependencies.sh and install its requirements.txt.",
        is_flag=True,
    ),
    ALLOW_PICKLE,
    click.option("--parameters", help="The same as PREDICTIVE_UNIT_PARAMETERS.", metavar="JSON"),
    click.option("--tracing", is_flag=True, help="The same as TRACING=1."),
]


# How a command ends when it cannot do its work.


@contextmanager
def exit_on_error(as_json: bool = False, access_log: bool = False) -> Iterator[None]:
    configure_logging(as_json, access=access_log)
    try:
        yield
    except (StartError, HTTPError) as error:
        if as_json:
            logger.error("error: %s", error)
        else:
            click.echo(f"error: {indent(str(error))}", err=True)
        raise SystemExit(os.EX_TEMPFAIL if isinstance(error, TemporaryError) else 1) from None


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exit with 130 when interrupted. Click would exit with 1, which means "do not try again"."""
    try:
        yield
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        raise SystemExit(130) from None
