"""What the commands that load an API have in common."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from cortex.serve.options import LoadOptions

F = TypeVar("F", bound=Callable[..., Any])


def option(flag: str, variable: str | list[str], help: str, **settings: Any) -> Callable[[F], F]:
    return click.option(flag, envvar=variable, show_envvar=True, help=help, **settings)


def path(given: str | None) -> Path | None:
    """Absolute, as the project becomes the working directory."""
    return Path(os.path.abspath(os.path.expanduser(given))) if given else None


def folder(given: str | None, xdg_variable: str, fallback: str) -> Path:
    default = os.path.join(os.environ.get(xdg_variable) or fallback, "cortex")
    return Path(os.path.abspath(os.path.expanduser(given or default)))


def loading_options(command: F) -> F:
    for add in reversed(_LOADING):
        command = add(command)
    return command


def load_options(target: str | None, flags: dict[str, Any], **variables: object) -> LoadOptions:
    """`variables` are the command's own flags that bear on the spec."""
    from cortex.lib.spec.models import TF_PORT_VARIABLE  # not for --help

    project_dir = path(flags["project_dir"])
    variables |= {TF_PORT_VARIABLE: flags["tf_serve_port"], "CORTEX_PROJECT_DIR": project_dir}
    variables |= {
        "PREDICTIVE_UNIT_PARAMETERS": flags["parameters"],
        "TRACING": flags["tracing"] and 1,
    }
    return LoadOptions(
        target=target or flags["spec"] or str(project_dir or "."),
        api=flags["api"],
        cache_dir=folder(flags["cache_dir"], "XDG_CACHE_HOME", "~/.cache"),
        project_dir=project_dir,
        model_dir=path(flags["model_dir"]),
        install=flags["install"],
        allow_pickle=flags["allow_pickle"],
        variables={**os.environ, **{name: str(x) for name, x in variables.items() if x}},
    )


_LOADING: list[Callable[[Any], Any]] = [
    option("--spec", "CORTEX_API_SPEC", "An API spec, in place of TARGET.", metavar="URL"),
    option("--api", "CORTEX_API_NAME", "Which API, if the file has several.", metavar="NAME"),
    option(
        "--cache-dir", "CORTEX_CACHE_DIR", "For downloads. Default: ~/.cache/cortex.", metavar="DIR"
    ),
    click.option(
        "--tf-serve-port",
        type=click.IntRange(1, 65535),
        metavar="PORT",
        help="TF Serving's gRPC port, on $CORTEX_TF_SERVING_HOST or localhost. "
        "A model that has a path replaces all of that server's.",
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
    option("--allow-pickle", "CORTEX_ALLOW_PICKLE", "Load a pickled predictor.", is_flag=True),
    click.option("--parameters", help="For a Seldon class, as Seldon took them.", metavar="JSON"),
    click.option("--tracing", is_flag=True, help="For a Seldon class: the same as TRACING=1."),
]
