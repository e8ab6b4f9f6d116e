"""`cortex worker`."""

import signal
from typing import Any

import click

from cortex.cli.options import (
    SERVER_DEFAULTS,
    exit_on_error,
    loading_options,
    option,
    path,
    run_options,
    running_options,
)
from cortex.lib.log import logger
from cortex.serve.options import ProbeOptions


@click.command(context_settings=SERVER_DEFAULTS)
@click.argument("target", required=False)
@option(
    "--workers",
    "CORTEX_JOB_WORKERS",
    "How many batches or requests it works on at once, each in a process. Default: 1.",
    type=click.IntRange(1, 100),
    default=1,
    metavar="N",
)
@option(
    "--metrics-port",
    "CORTEX_METRICS_PORT",
    "Serve /metrics. With 0, the log gives the port.",
    type=click.IntRange(0, 65535),
    metavar="PORT",
)
@option("--host", "CORTEX_HOST", "For that port. Default: 127.0.0.1.", metavar="HOST")
@option("--readiness-file", "CORTEX_READINESS_FILE", "Exists while ready.", metavar="FILE")
@running_options
@loading_options
def worker(target: str | None, **flags: Any) -> None:
    """Work on an API's jobs and async requests, with no HTTP server, until stopped.

    TARGET is as for `cortex serve`. With an SQS queue and state in S3, any number of machines can
    share the work.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or as process 1 it is ignored
    from cortex.jobs.attendance import spec_of
    from cortex.serve.queue_worker import work

    options, port = run_options(target, flags), flags["metrics_port"]
    probes = ProbeOptions(path(flags["readiness_file"]), None, None)
    metrics = None if port is None else (flags["host"] or "127.0.0.1", port)
    try:
        with exit_on_error(options.json_log):
            work(spec_of(options), options, flags["workers"], probes, metrics)
    except KeyboardInterrupt:
        logger.info("stopped before it was working")
