"""The flags that several commands share, and the way in which a command exits on failure."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec.structs import asdict

from cortex.config.options import (
    CACHE_DAYS,
    STATE_DIR_VARIABLE,
    LoadOptions,
    RunOptions,
    cache_folder,
    state_folder,
    statsd_address,
)
from cortex.config.predictor import TF_PORT_VARIABLE
from cortex.config.resolution import STATE_VARIABLE
from cortex.lib.errors import HTTPError, StartError, TemporaryError
from cortex.lib.log import configure_logging, indent, logger

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]

# The `context_settings` of a command that runs as a server.
SERVER_DEFAULTS = {"default_map": {"own_tf_serving": True}}


@contextmanager
def exit_on_error(as_json: bool = False, access_log: bool = False) -> Iterator[None]:
    """Set up logging. On an error, print it and exit with 75 if it is temporary, or else 1."""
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


def option(flag: str, variable: str | list[str], help: str, **settings: Any) -> Callable[[F], F]:
    """Return a click option that an environment variable can also set."""
    return click.option(flag, envvar=variable, show_envvar=True, help=help, **settings)


def parsed_by(parse: Callable[[Any], object]) -> Callable[..., object]:
    """Return an option's callback, which parses a given value and reports any ValueError."""

    def callback(context: click.Context, parameter: click.Parameter, given: Any) -> object:
        try:
            return None if given is None else parse(given)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def choice_type(*choices: str) -> Any:
    """Return the type of an option that takes one of these words, in any case."""
    return click.Choice(choices, case_sensitive=False)


def absolute_path(given: str | None) -> Path | None:
    """Make a flag's path absolute, since the project later becomes the working directory."""
    return Path(os.path.abspath(os.path.expanduser(given))) if given else None


def add_options(options: list[Decorator], command: F) -> F:
    """Add several options to a command, in the order in which its help is to list them."""
    for add in reversed(options):
        command = add(command)
    return command


cache_dir_option: Decorator = option(
    "--cache-dir",
    "CORTEX_CACHE_DIR",
    "The folder for downloads, copies of models and installed packages. "
    "Default: $XDG_CACHE_HOME/cortex, or else ~/.cache/cortex.",
    metavar="DIR",
)
state_dir_option: Decorator = option(
    "--state-dir",
    "CORTEX_STATE_DIR",
    "The folder for what must outlast a restart: tracked classes, verdicts and pins of model "
    "versions, and jobs. Default: $XDG_STATE_HOME/cortex, or else ~/.local/state/cortex.",
    metavar="DIR",
)
install_option: Decorator = option(
    "--install",
    "CORTEX_INSTALL",
    "Before loading the project, run its dependencies.sh and install its requirements.txt, "
    "into a virtual environment below --cache-dir.",
    is_flag=True,
)
allow_pickle_option: Decorator = option(
    "--allow-pickle",
    "CORTEX_ALLOW_PICKLE",
    "Allow a pickled model or predictor, or a Hugging Face model with code of its own. Loading "
    "either runs code, so use only one you trust.",
    is_flag=True,
)
_LOADING: list[Decorator] = [
    option(
        "--spec",
        "CORTEX_API_SPEC",
        "The path or s3:// URL of an API spec, to use when there is no TARGET.",
        metavar="URL",
    ),
    option(
        "--api",
        "CORTEX_API_NAME",
        "Use only this one of the file's APIs, with those that it calls. Default: all of them for "
        "`serve` and `check`, and otherwise the file's only API.",
        metavar="NAME",
    ),
    cache_dir_option,
    click.option(
        "--tf-serve-port",
        help="Run TensorFlow models in the TF Serving that has this gRPC port, on "
        "$CORTEX_TF_SERVING_HOST or localhost. Default: $CORTEX_TF_BASE_SERVING_PORT, or else "
        "$CORTEX_TF_SERVING_PORT, or else the spec's.",
        type=click.IntRange(1, 65535),
        metavar="PORT",
    ),
    click.option(
        "--own-tf-serving/--no-own-tf-serving",
        help="When on, the spec's models replace all the models in its TF Serving. When off, "
        "TF Serving's models are left alone, and a model that has a path runs in TensorFlow in "
        "this process. Default: on for `serve` and `worker`, and otherwise off.",
    ),
    option(
        "--project-dir",
        "CORTEX_PROJECT_DIR",
        "The folder that holds the project, or in which a downloaded project is to appear.",
        metavar="DIR",
    ),
    option(
        "--model-dir",
        "CORTEX_MODEL_DIR",
        "The folder in which `cortex download` put the models, or one that is shared with "
        "TF Serving.",
        metavar="DIR",
    ),
    install_option,
    allow_pickle_option,
    option(
        "--parameters",
        "PREDICTIVE_UNIT_PARAMETERS",
        "Constructor arguments for a class that was written for another server, as a JSON list "
        'of {"name", "value", "type"}.',
        metavar="JSON",
    ),
    click.option(
        "--tracing",
        help="Turn on tracing for a class that was written for another server, as TRACING=1 does.",
        is_flag=True,
    ),
]
_RUNNING: list[Decorator] = [
    option(
        "--log-format",
        "CORTEX_LOG_FORMAT",
        "Write the log as text or as JSON lines. Default: text on a terminal, and otherwise json.",
        type=choice_type("text", "json"),
    ),
    option(
        "--statsd",
        "CORTEX_STATSD",
        "Where to send statsd metrics. The default host is $HOST_IP, or else $DD_AGENT_HOST, or "
        "else 127.0.0.1. The default port is $CORTEX_STATSD_PORT, or else 8125; it is 9125 for a "
        "spec from a Cortex release that used that port.",
        default="",
        callback=parsed_by(statsd_address),
        metavar="HOST:PORT",
    ),
    state_dir_option,
    option(
        "--cache-days",
        "CORTEX_CACHE_DAYS",
        "Remove the downloads and installs in --cache-dir that no process has used for so many "
        f"days. 0 keeps them. Default: {CACHE_DAYS}.",
        type=click.IntRange(0, 36_500),
        default=CACHE_DAYS,
        metavar="DAYS",
    ),
    option(
        "--job-state",
        "CORTEX_JOB_STATE",
        "The folder or s3:// prefix for the state of jobs and async requests. "
        "Default: the spec's jobs.state.",
        metavar="DIR_OR_S3",
    ),
]


def loading_options(command: F) -> F:
    """Add the flags of a command that loads an API. `load_options` reads them."""
    return add_options(_LOADING, command)


def running_options(command: F) -> F:
    """Add the further flags of a command that runs an API. `run_options` reads them."""
    return add_options(_RUNNING, command)


def load_options(target: str | None, flags: dict[str, Any], **variables: object) -> LoadOptions:
    """Return what a command's flags say about loading an API. Only `cache_dir` is required.

    A flag that overrides a key of the spec is passed on as that key's environment variable, and
    `variables` has more such values. So a flag beats its variable, which beats the spec.
    """
    project_dir = absolute_path(flags.get("project_dir"))
    variables |= {
        TF_PORT_VARIABLE: flags.get("tf_serve_port"),
        "CORTEX_PROJECT_DIR": project_dir,
        "PREDICTIVE_UNIT_PARAMETERS": flags.get("parameters"),
        "TRACING": "1" if flags.get("tracing") else None,
    }
    return LoadOptions(
        target=target or flags.get("spec") or str(project_dir or "."),
        api=flags.get("api"),
        cache_dir=cache_folder(flags["cache_dir"]),
        project_dir=project_dir,
        model_dir=absolute_path(flags.get("model_dir")),
        install=bool(flags.get("install")),
        allow_pickle=bool(flags.get("allow_pickle")),
        owns_tf_serving=bool(flags.get("own_tf_serving")),
        variables={**os.environ, **{name: str(x) for name, x in variables.items() if x}},
        more_targets=tuple(flags.get("more_targets", ())),
        has_siblings=False,
    )


def run_options(target: str | None, flags: dict[str, Any], **variables: object) -> RunOptions:
    """Return what a command's flags say about loading an API and running it."""
    variables |= {STATE_VARIABLE: flags["job_state"], STATE_DIR_VARIABLE: flags["state_dir"]}
    return RunOptions(
        **asdict(load_options(target, flags, **variables)),
        statsd_host=flags["statsd"][0],
        statsd_port=flags["statsd"][1],
        state_dir=state_folder(flags["state_dir"]),
        json_log=flags["log_format"] == "json" if flags["log_format"] else not os.isatty(2),
        log_config=absolute_path(os.environ.get("CORTEX_LOG_CONFIG_FILE")),
        keeps_stdout=False,
        cache_days=flags["cache_days"],
    )
