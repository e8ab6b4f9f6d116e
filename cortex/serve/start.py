"""Wires a server process together. Reads in the order of the start-up log."""

import gc
import os
import signal

from msgspec.structs import replace

from cortex.lib.cpu import limit_threads, usable_cpus
from cortex.lib.log import logger
from cortex.lib.project.preparation import prepare_project
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.spec.target import load_spec
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.serve.listener import listen
from cortex.serve.log_config import apply_log_config
from cortex.serve.options import ServeOptions
from cortex.serve.probes import Probes


def start(options: ServeOptions) -> None:
    """Returns once the server has stopped. Raises StartError."""
    # Until there is a server to drain, SIGTERM unwinds like Ctrl-C, and downloads clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.disable()  # imports make next to no garbage, and looking for it slows the start
    stores = Stores()
    cache = DownloadCache(options.cache_dir, stores)
    spec = load_spec(options.target, cache, options.variables, options.api)
    if options.threads:
        spec = replace(spec, predictor=replace(spec.predictor, threads=options.threads))
    _announce(spec)
    port = spec.port if options.port is None else options.port
    listener = listen(options.host, port, options.backlog)
    probes = Probes(options.probes, spec.dialect)

    os.environ.update(spec.predictor.env)
    project = prepare_project(
        spec.predictor,
        cache,
        options.project_dir,
        install=options.install,
        allow_pickle=options.allow_pickle,
    )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # for user code that imports it itself
    cpus = usable_cpus()
    compute_threads = limit_threads(os.environ, spec.predictor.compute_threads, cpus)
    logger.info("compute threads: %d (usable CPUs: %g)", compute_threads, cpus)

    # NumPy sizes its thread pool when it is imported, so all that imports it comes only now.
    from cortex.lib.loading import load_api
    from cortex.lib.metrics.setup import start_recorder
    from cortex.serve.app import create_app
    from cortex.serve.engine.waitress import WaitressEngine
    from cortex.serve.greeting import greet

    gc.freeze()
    gc.enable()

    if options.log_config:
        apply_log_config(options.log_config)
    statsd = options.statsd_host, options.statsd_port or spec.dialect.statsd_port
    recorder = start_recorder(spec, statsd, stores, options.state_dir)
    api = load_api(spec, cache, recorder, compute_threads, project, options.model_dir)
    engine = WaitressEngine(create_app(api, probes.in_flight), spec, listener, options.backlog)

    def stop(*_: object) -> None:
        api.ready = False
        probes.stopping()
        engine.stop()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    probes.serving()
    greet(api, listener)
    time_left = engine.run()
    if unfinished := api.background.wait(time_left):
        logger.warning("post_predict calls and background tasks left unfinished: %d", unfinished)
    probes.stopped()
    recorder.close()
    logger.info("stopped")


def _announce(spec: ApiSpec) -> None:
    release = spec.dialect.release
    logger.info("starting %s%s", spec.name, f", as Cortex {release} would" if release else "")
    if spec.dialect.is_guess:
        logger.info("that release is a guess from the keys; state it with compat or CORTEX_VERSION")
    if spec.ignored_keys:
        logger.info("not acted on: %s", ", ".join(spec.ignored_keys))
    logger.setLevel(spec.log_level.upper())
