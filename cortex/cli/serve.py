"""Defines `cortex serve`."""

from typing import Any

import click
from msgspec.structs import asdict

from cortex.cli.options import (
    SERVER_DEFAULTS,
    absolute_path,
    choice_type,
    exit_on_error,
    loading_options,
    option,
    run_options,
    running_options,
)
from cortex.config import plugins
from cortex.config.options import ProbeOptions, ServeOptions, TlsFiles
from cortex.config.resolution import BATCHING_VARIABLE, THREADS_VARIABLE, WORKERS_VARIABLE
from cortex.lib.log import logger
from cortex.serve.start import start

_PORT: dict[str, Any] = {"type": click.IntRange(0, 65535), "metavar": "PORT"}


@click.command(context_settings=SERVER_DEFAULTS, epilog=plugins.TARGETS_HELP)
@click.argument("target", required=False)
@click.argument("more_targets", nargs=-1, metavar="[TARGET]...")
@option(
    "--host",
    "CORTEX_HOST",
    "The address to listen on; '*' is every IPv4 and IPv6 address. "
    "Default: 127.0.0.1, or 0.0.0.0 with --spec.",
    metavar="HOST",
)
@option(
    "--port",
    "CORTEX_SERVING_PORT",
    "The HTTP port. 0 picks a free one, which the log gives. Default: 8888.",
    **_PORT,
)
@option(
    "--grpc-port",
    "CORTEX_GRPC_PORT",
    "Also answer gRPC, on this port. 0 picks a free one, which the log gives. Default: off.",
    **_PORT,
)
@option(
    "--flatbuffers-port",
    "CORTEX_FLATBUFFERS_PORT",
    "Also answer FlatBuffers messages over TCP, on this port. Default: off.",
    **_PORT,
)
@option(
    "--tls-cert",
    "CORTEX_TLS_CERT",
    "Serve HTTPS, and gRPC over TLS, with the certificate chain in this PEM file. SIGHUP reads it "
    "again. It needs --tls-key and --engine fast.",
    metavar="FILE",
)
@option("--tls-key", "CORTEX_TLS_KEY", "The PEM file with its private key.", metavar="FILE")
@option(
    "--allow-host",
    "CORTEX_ALLOWED_HOSTS",
    "A server on loopback refuses a Host header that names another machine. Accept this name too, "
    "such as a proxy's, or '*' for any. May be repeated, or be a list with commas.",
    multiple=True,
    metavar="NAME",
)
@option(
    "--workers",
    ["CORTEX_WORKERS", "CORTEX_PROCESSES_PER_REPLICA", "CORTEX_WORKERS_PER_REPLICA"],
    "The number of processes that serve, each with its own predictor and models. "
    "Default: the spec's, or 1.",
    type=click.IntRange(1, 100),
    metavar="N",
)
@option(
    "--threads",
    ["CORTEX_THREADS_PER_PROCESS", "CORTEX_THREADS_PER_WORKER"],
    "The number of calls that each process's predictor runs at once. Default: the spec's, or 1.",
    type=click.IntRange(1, 1024),
    metavar="N",
)
@option(
    "--engine",
    "CORTEX_ENGINE",
    "The HTTP server. fast uses less CPU for each request, and needs the [fast] extra. "
    "Default: waitress.",
    type=choice_type("waitress", "fast"),
    default="waitress",
)
@option(
    "--batching",
    "CORTEX_BATCHING",
    "Whether requests that wait together run as one batch. auto batches only a model whose rows "
    "are known to be independent; on is your promise that they are. Default: the spec's, or auto.",
    type=choice_type("auto", "on", "off"),
)
@click.option(
    "--reload",
    is_flag=True,
    help="Restart the workers when a file of the project changes, unless .cortexignore names it.",
)
@option(
    "--job-workers",
    "CORTEX_JOB_WORKERS",
    "The most processes that work on jobs and async requests. 0 leaves that work to "
    "`cortex worker`. Default: the spec's.",
    type=click.IntRange(0, 100),
    metavar="N",
)
@loading_options
@click.option("--context", help="An older name for --spec.", metavar="URL")
@running_options
@option("--access-log", "CORTEX_ACCESS_LOG", "Log a line for each request.", is_flag=True)
@option(
    "--readiness-file",
    "CORTEX_READINESS_FILE",
    "For a readiness probe: a file that exists only while the server is ready.",
    metavar="FILE",
)
@option(
    "--liveness-file",
    "CORTEX_LIVENESS_FILE",
    "For a liveness probe: a file that gets the time, in seconds since the epoch, every 5 s.",
    metavar="FILE",
)
@option(
    "--requests-dir",
    "CORTEX_REQUESTS_DIR",
    "For an autoscaler: a folder that has one file for each request in flight.",
    metavar="DIR",
)
@option(
    "--backlog",
    "CORTEX_SO_MAX_CONN",
    "The number of connections that may wait to be accepted. Default: 1024.",
    type=click.IntRange(1, 2**30),
    default=1024,
    hidden=True,
)
@click.option("--workload-id", hidden=True, expose_value=False, help="Accepted and ignored.")
def serve(target: str | None, **flags: Any) -> None:
    """Serve a model or a project over HTTP.

    TARGET is a project folder, a cortex.yaml or API spec, a model with no code (ONNX, TensorFlow,
    OpenVINO, scikit-learn, XGBoost, LightGBM, MLflow or Hugging Face: its file, folder or archive),
    file.py:Class, a TF Serving models.config or an OVMS config.json. The default is --spec, or else
    --project-dir, or else this folder. A spec may be an s3:// URL, and a model may also be at
    https://, gs://, az:// or hf://.

    Several targets, or a file with several APIs, are served on one port, each at /NAME/predict.

    A flag beats its environment variable, which beats the spec. The exit status is 75 if the start
    may work later, as when storage does not answer, and 1 if it would fail again.
    """
    spec = flags["spec"] = flags["context"] or flags["spec"]
    variables = {
        WORKERS_VARIABLE: flags["workers"],
        THREADS_VARIABLE: flags["threads"],
        BATCHING_VARIABLE: flags["batching"],
    }
    certificate, key = absolute_path(flags["tls_cert"]), absolute_path(flags["tls_key"])
    if bool(certificate) != bool(key):
        raise click.UsageError("give both --tls-cert and --tls-key; they may name one file")
    options = ServeOptions(
        **asdict(run_options(target, flags, **variables)),
        host=flags["host"] or ("0.0.0.0" if spec and not target else "127.0.0.1"),
        port=flags["port"],
        backlog=flags["backlog"],
        engine=flags["engine"],
        allowed_hosts=tuple(filter(None, ",".join(flags["allow_host"]).split(","))),
        reload=flags["reload"],
        access_log=flags["access_log"],
        probes=ProbeOptions(
            *(absolute_path(flags[name]) for name in ProbeOptions.__struct_fields__)
        ),
        is_host_given=bool(flags["host"]),
        grpc_port=flags["grpc_port"],
        flatbuffers_port=flags["flatbuffers_port"],
        tls=TlsFiles(certificate, key) if certificate and key else None,
        job_workers=flags["job_workers"],
    )
    try:
        with exit_on_error(options.json_log, options.access_log):
            start(options)
    except KeyboardInterrupt:
        logger.info("stopped before it was serving")
