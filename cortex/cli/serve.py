"""`cortex serve`."""

from typing import Any

import click
from msgspec.structs import asdict

from cortex.cli.options import (
    SERVER_DEFAULTS,
    exit_on_error,
    loading_options,
    option,
    path,
    run_options,
    running_options,
)
from cortex.config import plugins
from cortex.config.options import ProbeOptions, ServeOptions
from cortex.lib.log import logger


@click.command(context_settings=SERVER_DEFAULTS, epilog=plugins.TARGETS_HELP)
@click.argument("target", required=False)
@loading_options
@click.option("--context", help="--spec, as in Cortex 0.12 and earlier.", metavar="URL")
@click.option("--workload-id", hidden=True, expose_value=False)
@option(
    "--host",
    "CORTEX_HOST",
    "'*' is every IPv4 and IPv6 address. Default: 127.0.0.1; with --spec, 0.0.0.0.",
    metavar="HOST",
)
@option(
    "--port",
    "CORTEX_SERVING_PORT",
    "Default: 8888. With 0, the log gives the URL.",
    type=click.IntRange(0, 65535),
    metavar="PORT",
)
@option(
    "--grpc-port",
    "CORTEX_GRPC_PORT",
    "Also answer every protocol over gRPC. With 0, the log gives the port.",
    type=click.IntRange(0, 65535),
    metavar="PORT",
)
@option(
    "--flatbuffers-port",
    "CORTEX_FLATBUFFERS_PORT",
    "Also answer FlatBuffers frames over TCP.",
    type=click.IntRange(0, 65535),
    metavar="PORT",
)
@option(
    "--allow-host",
    "CORTEX_ALLOWED_HOSTS",
    "On loopback, a further name that callers may use, such as a proxy's. May be repeated.",
    multiple=True,
    metavar="NAME",
)
@option(
    "--workers",
    ["CORTEX_WORKERS", "CORTEX_PROCESSES_PER_REPLICA", "CORTEX_WORKERS_PER_REPLICA"],
    "How many processes serve, each with its own predictor. Default: 1.",
    type=click.IntRange(1, 100),
    metavar="N",
)
@option(
    "--threads",
    ["CORTEX_THREADS_PER_PROCESS", "CORTEX_THREADS_PER_WORKER"],
    "How many calls each predictor sees at once. Default: 1.",
    type=click.IntRange(1, 1024),
    metavar="N",
)
@option(
    "--engine",
    "CORTEX_ENGINE",
    "Default: waitress. fast costs less for each request, and needs the [fast] extra.",
    type=click.Choice(["waitress", "fast"], case_sensitive=False),
    default="waitress",
)
@option(
    "--batching",
    "CORTEX_BATCHING",
    "auto batches a model whose rows are known to be independent; on says that they are. "
    "Default: the spec's, or auto.",
    type=click.Choice(["auto", "on", "off"], case_sensitive=False),
)
@click.option("--reload", is_flag=True, help="Replace the workers when the project's files change.")
@option(
    "--job-workers",
    "CORTEX_JOB_WORKERS",
    "The most processes for jobs or async requests. 0 leaves the work to `cortex worker`.",
    type=click.IntRange(0, 100),
    metavar="N",
)
@running_options
@option("--access-log", "CORTEX_ACCESS_LOG", "Log a line for each request.", is_flag=True)
@option("--readiness-file", "CORTEX_READINESS_FILE", "Exists while ready.", metavar="FILE")
@option("--liveness-file", "CORTEX_LIVENESS_FILE", "Gets the time every 5 s.", metavar="FILE")
@option("--requests-dir", "CORTEX_REQUESTS_DIR", "Has a file per request in flight.", metavar="DIR")
@option(
    "--backlog", "CORTEX_SO_MAX_CONN", "", type=click.IntRange(1, 2**30), default=1024, hidden=True
)
def serve(target: str | None, **flags: Any) -> None:
    """Serve one API.

    TARGET is a project folder (default: this one), a cortex.yaml or API spec, a model (ONNX,
    TensorFlow, OpenVINO, scikit-learn or MLflow: its file, folder or archive), file.py:Class,
    a TF Serving models.config or an OVMS config.json. Specs may be s3:// URLs, and models also
    https://, gs://, az:// or hf://.
    """
    from cortex.config.resolution import (
        BATCHING_VARIABLE,  # not for --help
        THREADS_VARIABLE,
        WORKERS_VARIABLE,
    )
    from cortex.serve.start import start

    spec = flags["spec"] = flags["context"] or flags["spec"]
    as_variables = {
        WORKERS_VARIABLE: flags["workers"],
        THREADS_VARIABLE: flags["threads"],
        BATCHING_VARIABLE: flags["batching"],
    }
    options = ServeOptions(
        **asdict(run_options(target, flags, **as_variables)),
        host=flags["host"] or ("0.0.0.0" if spec and not target else "127.0.0.1"),
        port=flags["port"],
        backlog=flags["backlog"],
        engine=flags["engine"],
        allowed_hosts=tuple(filter(None, ",".join(flags["allow_host"]).split(","))),
        reload=flags["reload"],
        access_log=flags["access_log"],
        probes=ProbeOptions(*(path(flags[name]) for name in ProbeOptions.__struct_fields__)),
        is_host_given=bool(flags["host"]),
        grpc_port=flags["grpc_port"],
        flatbuffers_port=flags["flatbuffers_port"],
        job_workers=flags["job_workers"],
    )
    try:
        with exit_on_error(options.json_log, options.access_log):
            start(options)
    except KeyboardInterrupt:
        logger.info("stopped before it was serving")
