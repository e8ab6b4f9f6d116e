"""`cortex serve`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from cortex.cli.failure import logged_and_explained
from cortex.lib.log import logger
from cortex.serve.options import ProbeOptions, ServeOptions

F = TypeVar("F", bound=Callable[..., Any])

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))?(?::([0-9]{1,5}))?")


def _statsd_address(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[str, int | None]:
    host = os.environ.get("HOST_IP") or os.environ.get("DD_AGENT_HOST") or "127.0.0.1"
    match = _ADDRESS.fullmatch((text or "").strip().removeprefix("udp://"))
    if not match or (match[2] or "").isdecimal() or not 0 < int(match[3] or 1) < 65536:
        raise click.BadParameter(f"expected HOST:PORT, such as 127.0.0.1:8125, got {text!r}")
    return match[1] or match[2] or host, int(match[3]) if match[3] else None


def _option(flag: str, variable: str | list[str], help: str, **settings: Any) -> Callable[[F], F]:
    return click.option(flag, envvar=variable, show_envvar=True, help=help, **settings)


def _path(given: str | None) -> Path | None:
    """Absolute, as the project becomes the working directory."""
    return Path(os.path.abspath(os.path.expanduser(given))) if given else None


def _folder(given: str | None, xdg_variable: str, fallback: str) -> Path:
    default = os.path.join(os.environ.get(xdg_variable) or fallback, "cortex")
    return Path(os.path.abspath(os.path.expanduser(given or default)))


@click.command()
@click.argument("target", required=False)
@_option("--spec", "CORTEX_API_SPEC", "An API spec, in place of TARGET.", metavar="URL")
@click.option("--context", help="The same, in Cortex 0.12 and earlier.", metavar="URL")
@click.option("--workload-id", hidden=True, expose_value=False)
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
    "--allow-host",
    "CORTEX_ALLOWED_HOSTS",
    "On loopback, a further name that callers may use, such as a proxy's. May be repeated.",
    multiple=True,
    metavar="NAME",
)
@_option(
    "--workers",
    ["CORTEX_WORKERS", "CORTEX_PROCESSES_PER_REPLICA", "CORTEX_WORKERS_PER_REPLICA"],
    "How many processes serve, each with its own predictor. Default: 1.",
    type=click.IntRange(1, 100),
    metavar="N",
)
@_option(
    "--threads",
    ["CORTEX_THREADS_PER_PROCESS", "CORTEX_THREADS_PER_WORKER"],
    "How many calls each predictor sees at once. Default: 1.",
    type=click.IntRange(1, 1024),
    metavar="N",
)
@_option(
    "--engine",
    "CORTEX_ENGINE",
    "Default: waitress. granian is faster, and needs the [fast] extra.",
    type=click.Choice(["waitress", "granian"], case_sensitive=False),
    default="waitress",
)
@_option(
    "--batching",
    "CORTEX_BATCHING",
    "Default: the spec's, which for a bare model is auto.",
    type=click.Choice(["auto", "off"], case_sensitive=False),
)
@click.option("--reload", is_flag=True, help="Replace the workers when the project's files change.")
@_option(
    "--log-format",
    "CORTEX_LOG_FORMAT",
    "Default: text on a terminal, and JSON lines elsewhere.",
    type=click.Choice(["text", "json"], case_sensitive=False),
)
@_option("--access-log", "CORTEX_ACCESS_LOG", "Log a line for each request.", is_flag=True)
@_option(
    "--statsd",
    "CORTEX_STATSD",
    "Default: $HOST_IP, else $DD_AGENT_HOST, else 127.0.0.1; port 8125, or from Cortex 0.28, 9125.",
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
@click.option(
    "--tf-serve-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="TF Serving's gRPC port, on $CORTEX_TF_SERVING_HOST or localhost. "
    "A model that has a path replaces all of that server's.",
)
@_option("--project-dir", "CORTEX_PROJECT_DIR", "Where the project is, or is to be.", metavar="DIR")
@_option(
    "--model-dir",
    "CORTEX_MODEL_DIR",
    "Where `cortex download` put the models, or where TF Serving can see them.",
    metavar="DIR",
)
@_option(
    "--install",
    "CORTEX_INSTALL",
    "Run the project's dependencies.sh and install its requirements.txt.",
    is_flag=True,
)
@_option("--allow-pickle", "CORTEX_ALLOW_PICKLE", "Load a pickled predictor.", is_flag=True)
@_option("--readiness-file", "CORTEX_READINESS_FILE", "Exists while ready.", metavar="FILE")
@_option("--liveness-file", "CORTEX_LIVENESS_FILE", "Gets the time every 5 s.", metavar="FILE")
@_option(
    "--requests-dir", "CORTEX_REQUESTS_DIR", "Has a file per request in flight.", metavar="DIR"
)
@_option(
    "--backlog", "CORTEX_SO_MAX_CONN", "", type=click.IntRange(1, 2**30), default=1024, hidden=True
)
def serve(target: str | None, **flags: Any) -> None:
    """Serve one API.

    TARGET is a project folder (default: this one), a cortex.yaml or API spec, an ONNX model or a
    SavedModel (its file, folder or archive), or file.py:Class. Specs and models may be s3:// URLs.
    """
    from cortex.lib.spec.batching import BATCHING_VARIABLE  # not for --help
    from cortex.lib.spec.capacity import THREADS_VARIABLE, WORKERS_VARIABLE
    from cortex.lib.spec.models import TF_PORT_VARIABLE
    from cortex.serve.start import start

    spec, project_dir = flags["context"] or flags["spec"], _path(flags["project_dir"])
    as_variables = {
        TF_PORT_VARIABLE: flags["tf_serve_port"],
        "CORTEX_PROJECT_DIR": project_dir,
        WORKERS_VARIABLE: flags["workers"],
        THREADS_VARIABLE: flags["threads"],
        BATCHING_VARIABLE: flags["batching"],
    }
    options = ServeOptions(
        target=target or spec or str(project_dir or "."),
        api=flags["api"],
        host=flags["host"] or ("0.0.0.0" if spec and not target else "127.0.0.1"),
        port=flags["port"],
        backlog=flags["backlog"],
        engine=flags["engine"],
        allowed_hosts=tuple(filter(None, ",".join(flags["allow_host"]).split(","))),
        reload=flags["reload"],
        statsd_host=flags["statsd"][0],
        statsd_port=flags["statsd"][1],
        cache_dir=_folder(flags["cache_dir"], "XDG_CACHE_HOME", "~/.cache"),
        state_dir=_folder(flags["state_dir"], "XDG_STATE_HOME", "~/.local/state"),
        project_dir=project_dir,
        model_dir=_path(flags["model_dir"]),
        install=flags["install"],
        allow_pickle=flags["allow_pickle"],
        json_log=flags["log_format"] == "json" if flags["log_format"] else not os.isatty(2),
        access_log=flags["access_log"],
        log_config=_path(os.environ.get("CORTEX_LOG_CONFIG_FILE")),
        probes=ProbeOptions(*(_path(flags[name]) for name in ProbeOptions.__struct_fields__)),
        variables={**os.environ, **{name: str(x) for name, x in as_variables.items() if x}},
    )
    try:
        with logged_and_explained(options.json_log, options.access_log):
            start(options)
    except KeyboardInterrupt:
        logger.info("stopped before it was serving")
