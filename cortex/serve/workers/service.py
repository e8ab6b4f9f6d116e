"""A worker from its first request to its last: admission, vital signs and the drain."""

import logging
import math
import signal
import sys
import threading
import time
from operator import itemgetter
from time import monotonic
from typing import Protocol

from cortex.compat.cortex.probes import InFlight
from cortex.core.api import Api
from cortex.core.http import ENVIRON_KEY
from cortex.lib.cpu import use_batch_scheduling
from cortex.lib.errors import TimedOut, Unavailable
from cortex.lib.log import log_request, logger, user_stack
from cortex.lib.metrics.prometheus import Outcome, Snapshot, gauge
from cortex.lib.metrics.recorder import MAX_BACKLOG, Recorder
from cortex.lib.processes import keep_freed_blocks, resident_bytes
from cortex.lib.tensor.json_codec import write_json
from cortex.serve.about import About
from cortex.serve.access import Access
from cortex.serve.assembly import process_metrics
from cortex.serve.dispatch import Dispatcher
from cortex.serve.engines.connection import Engine
from cortex.serve.engines.server import HttpServer
from cortex.serve.engines.waitress import WaitressEngine
from cortex.serve.options import ServeOptions
from cortex.serve.ports import SharedPort
from cortex.serve.tracing import Tracing
from cortex.serve.workers.ipc import Drained, Duty, Loaded, Retire, fixed_settings
from cortex.serve.workers.status import TF_SERVING_DOWN, THREADS_STUCK

_AVAILABILITY_SECONDS = 1.0
# Each system call gives the GIL to user code that computes, which Python lets keep it for so long.
_SWITCH_SECONDS = 0.00005
_FLUSH_SECONDS = 3.0
_LAST_WORDS_SECONDS = 0.2  # for streams to send their error


class Transport(Protocol):
    """A server beside HTTP's, such as gRPC's. It listens from when it is made."""

    def start(self) -> None:
        """Begin to serve, on threads of its own."""

    def tick(self, now: float) -> None:
        """Act on its time limits."""

    def drain(self) -> None:
        """Take no more connections, and send the callers away. It may be called again."""

    def is_empty(self) -> bool:
        """Tell whether the process could end, and no caller would lose by it."""

    def close(self) -> None:
        """End whatever is left."""


class Service:
    """Runs a worker's servers, watches its calls, and is its dispatcher's `Host`."""

    def __init__(
        self,
        api: Api,
        options: ServeOptions,
        tracing: Tracing | None,
        access: Access,
        port: SharedPort,
        duty: Duty,
        recorder: Recorder,
        files: InFlight | None,
    ) -> None:
        spec, board = api.spec, duty.board
        self.unready, self.record, self.metrics = board.unready, api.record, duty.scrape
        self._api = api
        self._executor = api.executor
        self._duty = duty
        self._recorder = recorder
        self._limits = limits = spec.limits
        about = About(api, access.keys is not None, options.state_dir)
        self._dispatcher = dispatcher = Dispatcher(spec, access, self, api, about, tracing, files)
        self._transports = self._open_transports(options)
        engine = _engine(options.engine, api, dispatcher, port)
        self._server = HttpServer(engine, dispatcher, port, duty.row, board.is_stopping)
        self._tracing = tracing
        self._max_memory = limits.max_worker_memory
        self._trouble: str | None = None
        self._hung_threads: set[int] = set()
        self._is_retiring = False
        self._gave_up = False

    def run(self, pins: dict[str, str]) -> None:
        api, duty = self._api, self._duty
        if api.predictor().has_code:
            sys.setswitchinterval(min(_SWITCH_SECONDS, sys.getswitchinterval()))
        if self._max_memory and resident_bytes() > self._max_memory:
            logger.warning("limits.max_worker_memory is less than a new worker needs; it is off")
            self._max_memory = None
        if api.spec.predictor.tf_serving:
            threading.Thread(target=self._watch_models, name="cortex-models", daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: self._retire("signal"))
        duty.changed, duty.snapshot = self._changed, self._snapshot
        example = api.predictor().example()
        duty.row.beat(None, 0)
        text = None if example is None else write_json(example).decode()
        duty.link.send(Loaded(text, pins, fixed_settings(api.spec)))

        duty.has_orders.wait()
        self._changed()
        for _ in range(min(duty.refused, MAX_BACKLOG // 2)):
            self.record(Outcome(503, 0.0, was_admitted=False))
        if api.supply and duty.deadline is None:
            api.supply.follow()
        use_batch_scheduling()
        self._executor.run_task(use_batch_scheduling)  # its first thread has built the predictor
        keep_freed_blocks()
        for transport in self._transports:
            transport.start()
        self._server.run(self._tick, self._is_drained)
        duty.row.beat(self._trouble, 0)
        self._finish()

    def _open_transports(self, options: ServeOptions) -> list[Transport]:
        transports: list[Transport] = []
        if options.grpc_port:
            from cortex.serve.engines.grpc.server import GrpcServer

            address = options.host, options.grpc_port
            transports.append(GrpcServer(address, self._api, self._dispatcher, self.unready))
        if options.flatbuffers_port:
            from cortex.serve.engines.flatbuffers import FlatBuffersServer

            transports.append(
                FlatBuffersServer((options.host, options.flatbuffers_port), self._dispatcher)
            )
        return transports

    def _changed(self) -> None:
        """On the link's thread, so that callers are sent away before a later order is heard."""
        for each in self._transports if self._duty.deadline is not None else ():
            each.drain()
        self._server.wake()

    def _tick(self, now: float) -> None:
        duty, running = self._duty, self._executor.activity.running()
        for transport in self._transports:
            transport.tick(now)
        self._report_health(now, [began for began, _ in running.values()])
        hung = self._hung_requests(now, running)
        if duty.keep is not None:
            self._server.keep(duty.keep)
            duty.keep = None
        if self._dispatcher.admission.admitted >= (self._limits.max_worker_requests or math.inf):
            self._retire("requests")
        if self._max_memory and resident_bytes() > self._max_memory:
            self._retire("memory")
        if duty.deadline is not None:
            ids = (each.id for each in self._dispatcher.in_flight())
            only_hung = 0 < len(hung) == len(running) and all(id in hung for id in ids)
            if only_hung or len(hung) >= self._executor.threads or now >= duty.deadline:
                self._give_up(hung)

    def _report_health(self, now: float, beginnings: list[float]) -> None:
        limits, before = self._limits, self._trouble
        overdue = sum(now > began + (limits.timeout or math.inf) for began in beginnings)
        self._trouble = THREADS_STUCK if overdue >= self._executor.threads else None
        if not self._api.ready:
            self._trouble = TF_SERVING_DOWN
        hung_at = min(beginnings, default=now) + (limits.hang_timeout or math.inf)
        self._duty.row.beat(self._trouble, hung_at)
        if self._trouble != before:
            if self._trouble and self.unready() is None:  # so another worker can do better
                self._server.keep(0)
            logger.warning("%s", f"not ready: {self._trouble}" if self._trouble else "ready again")

    def _hung_requests(self, now: float, running: dict[int, tuple[float, str]]) -> list[str]:
        allowed = self._limits.hang_timeout or math.inf
        hung = {thread: name for thread, (began, name) in running.items() if now > began + allowed}
        for thread in hung.keys() - self._hung_threads:
            self._hung_threads.add(thread)
            text = "still running after %g s (limits.hang_timeout)\n%s"
            log_request(logger, logging.ERROR, hung[thread], text, allowed, user_stack(thread))
        return list(hung.values())

    def _give_up(self, hung: list[str]) -> None:
        """Whoever still waits gets an error, which is more than the process's exit would say."""
        self._gave_up = True
        for request in self._dispatcher.in_flight():
            if request.id in hung:
                request.cancel(TimedOut("the call hung (limits.hang_timeout)"))
            else:
                request.cancel(Unavailable("the worker had to stop before it could answer"))

    def _is_drained(self) -> bool:
        deadline = self._duty.deadline
        if deadline is None:
            return False
        if self._gave_up and monotonic() >= deadline + _LAST_WORDS_SECONDS:
            return True
        is_empty = self._server.is_empty() and all(each.is_empty() for each in self._transports)
        return is_empty and (self._gave_up or not self._executor.background)

    def _finish(self) -> None:
        for transport in self._transports:
            transport.close()
        if unfinished := len(self._executor.background):
            logger.warning(
                "post_predict calls and background tasks left unfinished: %d", unfinished
            )
        self._duty.link.send(Drained())
        self._api.close(_FLUSH_SECONDS)
        self._recorder.close(_FLUSH_SECONDS)
        self._duty.report_last()
        if self._tracing:
            self._tracing.flush(_FLUSH_SECONDS)

    def _retire(self, reason: str) -> None:
        if not self._is_retiring:
            self._is_retiring = True
            self._duty.link.send(Retire(reason))

    def _watch_models(self) -> None:
        while True:
            time.sleep(_AVAILABILITY_SECONDS)
            self._api.ready = self._api.catalogue.any_available()

    def _snapshot(self) -> Snapshot:
        connections = gauge("Open connections.", len(self._server.connections))
        figures = process_metrics(self._api, self._recorder, self._dispatcher.admission)
        return figures | {"cortex_connections": connections}


def _engine(name: str, api: Api, dispatcher: Dispatcher, port: SharedPort) -> Engine:
    """Return the HTTP engine of that name. Only its own libraries are imported."""
    if name == "fast":
        from cortex.serve.engines.fast import FastEngine

        return FastEngine(dispatcher)
    from cortex.serve.app import create_app

    app = create_app(dispatcher, itemgetter(ENVIRON_KEY))
    return WaitressEngine(api.spec, dispatcher, app, port.number())
