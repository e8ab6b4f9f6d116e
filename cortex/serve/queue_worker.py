"""Starts the workers that take jobs and async requests from queues, in a server or on their own."""

import ipaddress
import math
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic

from cortex.compat.cortex.probes import Probes
from cortex.config.options import ProbeOptions, RunOptions
from cortex.config.spec import ApiSpec
from cortex.jobs.async_requests import AsyncWorker, OnLoad
from cortex.jobs.scheduler import JobScheduler
from cortex.jobs.worker import BackgroundWorker, WorkerContext
from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import MetricsAggregator
from cortex.lib.processes import reap_all
from cortex.serve.access import Access
from cortex.serve.ports import bind, format_address

_TICK_SECONDS = 0.1
_RELEASE_SECONDS = 2.0  # the end of the grace period, for giving unfinished work back


def server_queue_worker(
    spec: ApiSpec,
    options: RunOptions,
    runners: int | None,
    runner_metrics: MetricsAggregator,
    on_load: OnLoad,
) -> BackgroundWorker:
    """Return the worker for a server's supervisor. `runners` is `--job-workers`, if given."""
    context = WorkerContext(spec, options, runner_metrics)
    logger.info("accepted work is kept in %s", context.store.root.url)
    if not spec.jobs.takes_requests:
        runners = spec.jobs.max_workers if runners is None else runners
        return JobScheduler(context, runners, is_server=True)
    if spec.kind == "async":
        return AsyncWorker(context, spec.predictor.workers if runners is None else runners, on_load)
    return AsyncWorker(context, 1 if runners is None else runners, None)


def run_queue_worker(
    spec: ApiSpec,
    options: RunOptions,
    runners: int,
    probe_options: ProbeOptions,
    metrics_address: tuple[str, int] | None = None,
) -> None:
    """Take work from queues, with no HTTP server, until it is stopped. Raises StartError."""
    context = WorkerContext(spec, options)
    process = _WorkerProcess(context, runners, Probes(probe_options, spec.probe_files))
    if metrics_address:
        _serve_metrics(context, *metrics_address)
    process.run()


class _WorkerProcess:
    """Runs the workers of a process with no HTTP server, and handles signals and readiness."""

    def __init__(self, context: WorkerContext, runners: int, probes: Probes) -> None:
        self._context, self._probes = context, probes
        self._events = SimpleQueue[Callable[[], None]]()  # from signal handlers and other threads
        self._problems: list[str] = []
        self._abort_at = math.inf
        self._workers = _create_workers(
            context, runners, lambda problem: self._events.put(partial(self._on_load, problem))
        )

    def run(self) -> None:
        spec = self._context.spec
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda n, _: self._events.put(partial(self._on_signal, n)))
        logger.info("working for %s; its state is in %s", spec.name, self._context.store.root.url)
        logger.setLevel(spec.log_level.upper())
        for worker in self._workers:
            worker.start()
        self._probes.set_ready(not spec.jobs.takes_requests)
        while not all(worker.done.is_set() for worker in self._workers):
            if monotonic() > self._abort_at + _RELEASE_SECONDS:
                break
            for worker in self._workers if monotonic() >= self._abort_at else ():
                worker.abort()
            with suppress(Empty):
                self._events.get(timeout=_TICK_SECONDS)()
            reap_all()  # a container's first process inherits the orphans
        self._probes.stop()
        if problems := self._problems + [x.problem for x in self._workers if x.problem]:
            raise StartError(problems[0])
        logger.info("stopped")

    def _on_load(self, problem: str | None) -> None:
        if problem:
            self._problems.append(problem)
            self._stop()
        else:
            self._probes.set_ready(True)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            for worker in self._workers:
                worker.reload()
        elif self._abort_at == math.inf:
            logger.info("stopping: finishing the work in hand")
            self._stop()
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait
            self._abort_at = monotonic()

    def _stop(self) -> None:
        grace = self._context.spec.limits.shutdown_grace
        self._abort_at = min(self._abort_at, monotonic() + grace - min(_RELEASE_SECONDS, grace / 2))
        for worker in self._workers:
            worker.stop()


def _create_workers(
    context: WorkerContext, runners: int, on_load: OnLoad
) -> list[BackgroundWorker]:
    if url := context.spec.jobs.operator:
        from cortex.compat.cortex.operator import operator_worker  # imports boto3

        return [operator_worker(context, url, on_load)]
    context.store.active()  # report a wrong setting now
    workers: list[BackgroundWorker] = [JobScheduler(context, runners, is_server=False)]
    if context.spec.jobs.takes_requests:
        workers.append(AsyncWorker(context, runners, on_load))
    return workers


def _serve_metrics(context: WorkerContext, host: str, port: int) -> None:
    from cortex.serve.metrics_port import serve_metrics  # http.server is slow to import

    listener = bind(host, port, "port for metrics", backlog=socket.SOMAXCONN)
    host, port = listener.getsockname()[:2]
    access = Access({}, ipaddress.ip_address(host).is_loopback, ())
    runners, jobs = context.runner_metrics, context.metrics
    serve_metrics(listener, "/metrics", access, lambda: runners.text(jobs.snapshot()))
    logger.info("the port for metrics is %s", format_address((host, port)))
