"""Starts `cortex serve`: reads the spec, binds the ports, and runs the supervisor.

The workers are forked from this process. So nothing that this module imports may start a thread,
or import NumPy, which sizes its thread pool on import.
"""

import gc
import logging
import shlex
import signal
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from cortex.compat.cortex.probes import Probes
from cortex.config.options import ServeOptions
from cortex.config.server import SERVE_APART, ServerSpec, load_server
from cortex.config.spec import ApiSpec
from cortex.core.startup import apply_log_config
from cortex.lib.errors import SpecError, StartError
from cortex.lib.log import logger
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing
from cortex.serve.access import Access
from cortex.serve.engines.tls import load_context
from cortex.serve.engines.waitress import configured_options, waitress_options
from cortex.serve.ports import open_ports
from cortex.serve.server_routes import ServerRoutes
from cortex.serve.workers.pool import Launcher
from cortex.serve.workers.supervisor import Supervisor


def start(options: ServeOptions) -> None:
    """Serve the APIs, and return once the server has stopped. Raises StartError."""
    # Until there is a server to drain, SIGTERM unwinds like Ctrl-C, and downloads clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.disable()  # imports make next to no garbage, and looking for it slows the start
    cache = DownloadCache(options.cache_dir)
    server = load_server(options, cache)
    spec = server.shared
    _log_specs(server)
    if len(server.names) > 1:
        if any(each.jobs.operator for each in server.served):
            raise SpecError("an operator's worker runs one API; choose it with --api NAME")
        if options.flatbuffers_port is not None:
            raise SpecError(f"FlatBuffers cannot name an API; do without its port, {SERVE_APART}")
    if spec.jobs.operator:  # another service fills its queue, so it needs no HTTP port
        from cortex.serve.queue_worker import run_queue_worker  # jobs are slow to import

        gc.enable()
        run_queue_worker(spec, options, 1, options.probes)
        return
    waitress_options(spec)  # so that a wrong key fails the start before a port is bound
    if options.engine == "fast":
        _check_fast_engine(options, spec)
    elif options.tls:
        raise StartError(
            "Waitress has no TLS. Install cortex-serve[fast] and pass --engine fast, "
            "or leave out --tls-cert and --tls-key and put a proxy in front"
        )
    if options.tls:
        load_context(options.tls)  # so that a wrong file fails the start before a model loads
    ports = open_ports(options, spec)
    port, options = ports.http, ports.options
    access = Access(options.variables, port.is_loopback(), options.allowed_hosts)
    url = port.url(has_tls=bool(options.tls))
    logger.info("listening on %s; not ready until the predictor has loaded", url)
    logger.setLevel(spec.log_level.upper())
    probes = Probes(options.probes, spec.probe_files)
    watcher = None
    if options.reload:
        from cortex.serve.workers.watcher import FileWatcher  # pathspec is slow to import

        watcher = FileWatcher(server, options)

    launcher = Launcher(options, port, spec.predictor.workers)
    first_workers = launcher.start_first(server, cache.used)
    gc.enable()
    if options.log_config and options.log_config.is_file():
        # The file may name the project's classes, which only a worker can import and report on.
        with suppress(StartError):
            apply_log_config(options.log_config)
    log_usage = partial(_log_usage, server, url, access.keys is not None)
    supervisor = Supervisor(server, options, access, port, launcher, probes, watcher, log_usage)
    if ports.metrics:
        from cortex.serve.metrics_port import serve_metrics  # http.server is slow to import

        serve_metrics(ports.metrics, spec.listeners.metrics_path, access, supervisor.ipc.scrape)
    supervisor.run(first_workers)


def _check_fast_engine(options: ServeOptions, spec: ApiSpec) -> None:
    if find_spec("uvloop") is None or find_spec("httptools") is None:
        raise StartError("--engine fast needs the [fast] extra: install cortex-serve[fast]")
    names = configured_options(spec.predictor.config).keys() - {"max_request_body_size"}
    if keys := [f"waitress_{name}" for name in sorted(names)]:
        logger.info("not acted on by the fast engine: %s", listing(keys))


def _log_specs(server: ServerSpec) -> None:
    for spec in server.apis:
        emulated = f", as {spec.emulates} would" if spec.emulates else ""
        logger.info("starting %s%s", spec.name, emulated)
        for note in spec.notes:
            logger.info("%s", note)
        if spec.ignored_keys:
            logger.info("not acted on: %s", ", ".join(spec.ignored_keys))
    for note in server.notes:
        logger.warning("%s", note)


def _log_usage(
    server: ServerSpec, base_url: str, needs_key: bool, examples: Mapping[str, str]
) -> None:
    """Log where the server listens and a command that calls each API, whatever the log level is."""
    usage = logger.getChild("usage")  # with `--port 0`, nothing else gives the URL
    usage.setLevel(logging.INFO)
    local_url = base_url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//127.0.0.1:")
    for spec in server.served:
        prefix, example = f"/{spec.name}" if len(server.names) > 1 else "", examples.get(spec.name)
        has_summary = spec.protocols.predict == "cortex"
        path = "/predict" if has_summary or example else "/metadata"
        command = ["curl", local_url + prefix + path]
        if needs_key:
            command += ["-H", "Authorization: Bearer KEY"]
        if example is not None:
            command += ["-H", "Content-Type: application/json", "-d", example]
        url = f"{base_url}{prefix}/predict"
        usage.info("serving %s at %s; try:\n%s", spec.name, url, shlex.join(command))
    for splitter in server.splitters:
        usage.info("splitting %s%s among its APIs", base_url, splitter.endpoint)
    if ServerRoutes(server).has_console:
        usage.info("or open %s/console", local_url)
