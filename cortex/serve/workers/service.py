"""Serves a worker's loaded APIs: runs its servers, reports its health, and drains it."""

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from time import monotonic
from typing import Protocol

from cortex.compat.cortex.probes import in_flight_files
from cortex.config.options import ServeOptions
from cortex.core.api import Api
from cortex.core.group import ApiGroup
from cortex.core.http import ENVIRON_KEY
from cortex.lib.cpu import use_batch_scheduling
from cortex.lib.errors import TimedOut, Unavailable
from cortex.lib.log import log_request, logger, user_stack
from cortex.lib.metrics.prometheus import Outcome, Snapshot, gauge
from cortex.lib.metrics.recorder import MAX_BACKLOG
from cortex.lib.processes import keep_freed_blocks, resident_bytes
from cortex.lib.storage.stores import Stores
from cortex.lib.tensor.json_codec import write_json
from cortex.serve.access import Access
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.connection import Engine
from cortex.serve.engines.server import HttpServer
from cortex.serve.engines.tls import load_context, read_pem
from cortex.serve.engines.waitress import WaitressEngine
from cortex.serve.ports import SharedPort
from cortex.serve.served_api import prepare_to_serve, process_metrics
from cortex.serve.tracing import start_tracing
from cortex.serve.workers.fixed_settings import fixed_settings
from cortex.serve.workers.ipc import Drained, IpcClient, Loaded, Recycle
from cortex.serve.workers.status import TF_SERVING_DOWN, THREADS_STUCK, StatusRow

_Running = dict[int, tuple[float, str]]  # by thread, when its call began and for which request

_TF_SERVING_POLL_SECONDS = 1.0
# The engine gives up the GIL in each system call. User code that computes then keeps it for
# Python's switch interval, so we shorten that.
_SWITCH_SECONDS = 0.00005
_FLUSH_SECONDS = 3.0
_STREAM_ERROR_SECONDS = 0.2  # after the drain's deadline, for streams to send their error


class Transport(Protocol):
    """Serves a port beside the HTTP one, such as gRPC's. It listens as soon as it is created."""

    def start(self) -> None:
        """Begin to serve, on threads of its own."""

    def tick(self, now: float) -> None:
        """Enforce the time limits. This is called every tenth of a second."""

    def drain(self) -> None:
        """Accept no more connections, and send the clients away. It may be called again."""

    def is_empty(self) -> bool:
        """Tell whether the process could end without losing a request."""

    def close(self) -> None:
        """End the connections that are still open."""


class WorkerService:
    """Runs a worker from its first request to its last. It implements the dispatcher's `Host`."""

    def __init__(
        self,
        group: ApiGroup,
        stores: Stores,
        options: ServeOptions,
        port: SharedPort,
        ipc: IpcClient,
        status: StatusRow,
    ) -> None:
        spec, table = group.server.shared, status.table
        self.why_not_ready = table.why_not_ready
        self.scrape = ipc.scrape
        self._group, self._spec = group, spec
        self._ipc = ipc
        self._status = status
        self._limits = spec.limits
        self._max_memory = spec.limits.max_worker_memory
        self._problem: str | None = None
        self._hung_threads: set[int] = set()
        self._is_recycling = self._has_cancelled_all = False

        self._tracing = start_tracing(spec.name)
        prepare_to_serve(group, options, stores, self._tracing)
        access = Access(options.variables, port.is_loopback(), options.allowed_hosts)
        files = in_flight_files(options.probes, spec.probe_files)
        self._dispatcher = Dispatcher(
            group.server, access, self, group.served, self._tracing, files
        )
        tls = load_context(options.tls) if options.tls else None
        self._transports = self._open_transports(options)
        engine = self._create_engine(options.engine, port)
        self._server = HttpServer(engine, self._dispatcher, port, status, table.is_stopping, tls)

    def run(self, pins: dict[str, str]) -> None:
        """Tell the supervisor that the worker has loaded, and serve until it has drained."""
        group, ipc, apis = self._group, self._ipc, self._group.apis.values()
        if any(api.predictor().has_code for api in apis):
            sys.setswitchinterval(min(_SWITCH_SECONDS, sys.getswitchinterval()))
        if self._max_memory and resident_bytes() > self._max_memory:
            logger.warning("limits.max_worker_memory is less than a new worker needs; it is off")
            self._max_memory = None
        if any(api.spec.predictor.tf_serving for api in apis):
            threading.Thread(target=self._poll_tf_serving, name="cortex-ready", daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: self._recycle("signal"))
        ipc.on_instruction, ipc.collect_metrics = self._on_instruction, self._collect_metrics
        for name, api in group.apis.items():
            api.drift.connect(partial(ipc.drift, name))
        examples = {api.spec.name: api.predictor().example() for api in group.served}
        self._status.heartbeat(None, 0)
        texts = {name: write_json(x).decode() for name, x in examples.items() if x is not None}
        with_queue = [spec.name for spec in group.server.served if spec.has_queue]
        ipc.channel.send(Loaded(texts, pins, fixed_settings(group.server), with_queue))

        ipc.has_instruction.wait()  # to start serving, or else to drain
        self._on_instruction()
        for api in group.served:
            for _ in range(min(ipc.refused.get(api.spec.name, 0), MAX_BACKLOG // 2)):
                api.recorder.record(Outcome(503, 0.0, was_admitted=False))
        if ipc.drain_deadline is None:
            group.follow()
        if len(group.served) == 1:  # With several, a quick API's threads must not wait their turn.
            use_batch_scheduling()
            for api in apis:  # An executor's first thread began before that call.
                api.executor.run_task(use_batch_scheduling)
        keep_freed_blocks()
        for transport in self._transports:
            transport.start()
        self._server.run(self._tick, self._is_drained)
        self._status.heartbeat(self._problem, 0)
        self._close()

    def _create_engine(self, name: str, port: SharedPort) -> Engine:
        """Return the HTTP engine of that name. Only its own libraries are imported."""
        if name == "fast":
            from cortex.serve.engines.fast import FastEngine  # it needs the [fast] extra

            return FastEngine(self._dispatcher)
        from cortex.serve.app import create_app  # the fast engine does without Flask

        app = create_app(self._dispatcher, itemgetter(ENVIRON_KEY))
        return WaitressEngine(self._spec, self._dispatcher, app, port.number())

    def _open_transports(self, options: ServeOptions) -> list[Transport]:
        transports: list[Transport] = []
        if options.grpc_port:
            from cortex.serve.engines.grpc.server import GrpcServer  # gRPC is slow to import

            address = options.host, options.grpc_port
            pem = read_pem(options.tls) if options.tls else None
            apis, dispatcher = self._group.served, self._dispatcher
            transports.append(
                GrpcServer(address, pem, apis, self._spec, dispatcher, self.why_not_ready)
            )
        if options.flatbuffers_port:
            from cortex.serve.engines.frames import FrameServer  # few servers need it

            address = options.host, options.flatbuffers_port
            transports.append(FrameServer(address, self._dispatcher))
        return transports

    def _on_instruction(self) -> None:
        """Act on the supervisor's latest instruction. The IPC thread calls this after each."""
        if self._ipc.drain_deadline is not None:
            for transport in self._transports:
                transport.drain()
        self._server.wake()

    def _tick(self, now: float) -> None:
        ipc = self._ipc
        running = {api: api.executor.activity.running() for api in self._group.apis.values()}
        for transport in self._transports:
            transport.tick(now)
        self._report_health(now, running)
        hung = {api: self._hung_requests(now, api, calls) for api, calls in running.items()}
        if ipc.connection_limit is not None:
            self._server.shed_connections(ipc.connection_limit)
            ipc.connection_limit = None
        if self._dispatcher.admitted() >= (self._limits.max_worker_requests or math.inf):
            self._recycle("requests")
        if self._max_memory and resident_bytes() > self._max_memory:
            self._recycle("memory")
        if ipc.drain_deadline is not None:
            ids = [id for each in hung.values() for id in each]
            is_only_hung = 0 < len(ids) == sum(map(len, running.values()))
            stuck = {api.spec.name for api in hung if len(hung[api]) >= api.executor.threads}
            in_flight = self._dispatcher.in_flight()
            none_can_end = all(x.api in stuck or (is_only_hung and x.id in ids) for x in in_flight)
            if ((stuck or is_only_hung) and none_can_end) or now >= ipc.drain_deadline:
                self._cancel_all(ids)

    def _report_health(self, now: float, running: Mapping[Api, _Running]) -> None:
        """Update the worker's row of the status table. It is ready while any API can answer."""
        before, hung_at = self._problem, math.inf
        problems: dict[str, str | None] = {}
        for api, calls in running.items():  # each comes after those that it calls
            limits, start_times = api.spec.limits, [began for began, _ in calls.values()]
            overdue = sum(now > began + (limits.timeout or math.inf) for began in start_times)
            stuck = THREADS_STUCK if overdue >= api.executor.threads else None
            inner = next(filter(None, map(problems.get, api.spec.calls)), None)
            problems[api.spec.name] = (stuck or inner) if api.ready else TF_SERVING_DOWN
            first = min(start_times, default=now)
            hung_at = min(hung_at, first + (limits.hang_timeout or math.inf))
        served = [problems[name] for name in self._group.server.names]
        self._problem = served[0] if all(served) else None
        self._status.heartbeat(self._problem, hung_at)
        if self._problem != before:
            if self._problem and self.why_not_ready() is None:  # so another worker is healthy
                self._server.shed_connections(0)
            logger.warning("%s", f"not ready: {self._problem}" if self._problem else "ready again")

    def _hung_requests(self, now: float, api: Api, running: _Running) -> list[str]:
        """Return the ids of the requests whose calls have hung, and log each one's stack once."""
        allowed = api.spec.limits.hang_timeout or math.inf
        hung = {thread: id for thread, (began, id) in running.items() if now > began + allowed}
        for thread in hung.keys() - self._hung_threads:
            self._hung_threads.add(thread)
            text = "still running after %g s (limits.hang_timeout)\n%s"
            log_request(logger, logging.ERROR, hung[thread], text, allowed, user_stack(thread))
        return list(hung.values())

    def _cancel_all(self, hung: list[str]) -> None:
        """Answer all waiting requests with errors, which say more than a closed connection."""
        self._has_cancelled_all = True
        for request in self._dispatcher.in_flight():
            if request.id in hung:
                request.cancel(TimedOut("the call hung (limits.hang_timeout)"))
            else:
                request.cancel(Unavailable("the worker had to stop before it could answer"))

    def _is_drained(self) -> bool:
        if (deadline := self._ipc.drain_deadline) is None:
            return False
        if self._has_cancelled_all and monotonic() >= deadline + _STREAM_ERROR_SECONDS:
            return True
        is_empty = self._server.is_empty() and all(each.is_empty() for each in self._transports)
        return is_empty and (self._has_cancelled_all or not self._group.background_count())

    def _close(self) -> None:
        for transport in self._transports:
            transport.close()
        if count := self._group.background_count():
            logger.warning("post_predict calls and background tasks left unfinished: %d", count)
        self._ipc.channel.send(Drained())
        self._group.close(_FLUSH_SECONDS)
        self._ipc.report_last_metrics()
        if self._tracing:
            self._tracing.flush(_FLUSH_SECONDS)

    def _recycle(self, reason: str) -> None:
        if not self._is_recycling:
            self._is_recycling = True
            self._ipc.channel.send(Recycle(reason))

    def _poll_tf_serving(self) -> None:
        while True:
            time.sleep(_TF_SERVING_POLL_SECONDS)
            for api in self._group.apis.values():
                if api.spec.predictor.tf_serving:
                    api.ready = api.models.any_available()

    def _collect_metrics(self, with_drift: bool) -> dict[str, Snapshot]:
        connections = gauge("Open connections.", len(self._server.connections))
        own = {"cortex_connections": connections}
        return process_metrics(self._group, self._dispatcher, own, with_drift=with_drift)
