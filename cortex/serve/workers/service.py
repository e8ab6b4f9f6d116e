"""A worker from its first request to its last: admission, vital signs and the drain."""

import logging
import math
import signal
import threading
import time
from time import monotonic

from cortex.lib.admission import Admission
from cortex.lib.api import Api
from cortex.lib.cpu import wait_for_turns
from cortex.lib.errors import TimedOut, Unavailable
from cortex.lib.log import log_request, logger
from cortex.lib.memory import keep_freed_blocks, resident_bytes
from cortex.lib.metrics.outcome import Outcome
from cortex.lib.metrics.recorder import MAX_BACKLOG, Recorder
from cortex.lib.metrics.samples import Snapshot, gauge
from cortex.lib.predictor.tracebacks import user_stack
from cortex.lib.tensor.json_writer import write_json
from cortex.serve.access import Access
from cortex.serve.answering import Answering
from cortex.serve.app import Site, create_app
from cortex.serve.door import Door
from cortex.serve.engine.contract import Caller, Engine, Parts, Sideline
from cortex.serve.engine.relay import Relay
from cortex.serve.engine.waitress.engine import waitress_engine
from cortex.serve.head import Head
from cortex.serve.options import ServeOptions
from cortex.serve.port import Port
from cortex.serve.probes import InFlight
from cortex.serve.tracing import Tracing
from cortex.serve.vitals import vitals
from cortex.serve.workers.board import MODELS_AWAY, SLOTS_STUCK
from cortex.serve.workers.duty import Duty
from cortex.serve.workers.fixed_settings import fixed_settings
from cortex.serve.workers.link import Drained, Loaded, Retire

_AVAILABILITY_SECONDS = 1.0
_FLUSH_SECONDS = 3.0
_LAST_WORDS_SECONDS = 0.2  # for streams to send their error


class Service:
    """It is the door's `Host`."""

    def __init__(
        self,
        api: Api,
        options: ServeOptions,
        tracing: Tracing | None,
        access: Access,
        port: Port,
        duty: Duty,
        recorder: Recorder,
        files: InFlight | None,
    ) -> None:
        spec, board = api.spec, duty.board
        self.unready, self.record, self.metrics = board.unready, api.record, duty.scrape
        self._api = api
        self._duty = duty
        self._recorder = recorder
        self._files = files
        self._limits = limits = spec.limits
        slots = api.predictor().slots
        self._lanes = slots.count if slots else api.crew.lanes
        self._admission = Admission(spec.predictor.threads, limits)
        door = Door(spec, access, self)
        parts = Parts(
            create_app(api, tracing, Site(access.keys is not None, options.state_dir)),
            spec,
            door,
            self._admission,
            api.crew,
            port,
            duty.row,
            board.is_stopping,
        )
        answering = Answering(api, tracing)
        self._relay = Relay(parts, answering)
        self._sidelines = self._open_sidelines(options)
        self._engine: Engine
        if options.engine == "granian":
            from cortex.serve.engine.granian.engine import GranianEngine

            self._engine = GranianEngine(parts, answering, duty.row, options.backlog)
        else:
            self._engine = waitress_engine(parts)
        self._tracing = tracing
        self._max_memory = limits.max_worker_memory
        self._trouble: str | None = None
        self._hung_threads: set[int] = set()
        self._is_retiring = False
        self._gave_up = False

    def run(self, pins: dict[str, str]) -> None:
        api, duty = self._api, self._duty
        if api.predictor().slots:
            self._engine.share_gil_with(self._lanes, api.activity.is_busy)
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
        wait_for_turns()
        keep_freed_blocks()
        for sideline in self._sidelines:
            sideline.start()
        self._engine.run(self._tick, self._is_drained)
        duty.row.beat(self._trouble, 0)
        self._finish()

    def admit(self, head: Head) -> None:
        head.ticket = self._admission.admit(head.length)
        if self._files and head.is_counted():
            head.ticket.on_release = self._files.begin(head.id)

    def models_unready(self) -> str | None:
        return None if self._api.directory.is_ready() else "a model is not ready"

    def _open_sidelines(self, options: ServeOptions) -> list[Sideline]:
        sidelines: list[Sideline] = []
        if options.grpc_port:
            from cortex.serve.engine.grpc.server import GrpcServer

            address = options.host, options.grpc_port
            sidelines.append(GrpcServer(address, self._api, self._relay, self.unready))
        if options.flatbuffers_port:
            from cortex.serve.engine.flatbuffers import FlatBuffersServer

            sidelines.append(
                FlatBuffersServer((options.host, options.flatbuffers_port), self._relay)
            )
        return sidelines

    def _changed(self) -> None:
        """On the link's thread, so that callers are sent away before a later order is heard."""
        for each in self._sidelines if self._duty.deadline is not None else ():
            each.drain()
        self._engine.wake()

    def _callers(self) -> list[Caller]:
        return [*self._engine.callers(), *self._relay.callers()]

    def _tick(self, now: float) -> None:
        duty, running = self._duty, self._api.activity.running()
        self._api.crew.check(now)
        self._relay.check(now)
        for sideline in self._sidelines:
            sideline.tick(now)
        self._report_health(now, [began for began, _ in running.values()])
        hung = self._hung_requests(now, running)
        if duty.keep is not None:
            self._engine.keep(duty.keep)
            duty.keep = None
        if self._admission.admitted >= (self._limits.max_worker_requests or math.inf):
            self._retire("requests")
        if self._max_memory and resident_bytes() > self._max_memory:
            self._retire("memory")
        if duty.deadline is not None:
            heads = (each.head for each in self._callers() if each.head)
            only_hung = 0 < len(hung) == len(running) and all(head.id in hung for head in heads)
            if only_hung or len(hung) >= self._lanes or now >= duty.deadline:
                self._give_up(hung)

    def _report_health(self, now: float, beginnings: list[float]) -> None:
        limits, before = self._limits, self._trouble
        overdue = sum(now > began + (limits.timeout or math.inf) for began in beginnings)
        self._trouble = SLOTS_STUCK if overdue >= self._lanes else None
        if not self._api.ready:
            self._trouble = MODELS_AWAY
        hung_at = min(beginnings, default=now) + (limits.hang_timeout or math.inf)
        self._duty.row.beat(self._trouble, hung_at)
        if self._trouble != before:
            if self._trouble and self.unready() is None:  # so another worker can do better
                self._engine.keep(0)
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
        for connection in self._callers():
            if connection.head and connection.head.id in hung:
                connection.abandon(TimedOut("the call hung (limits.hang_timeout)"))
            else:
                connection.abandon(Unavailable("the worker had to stop before it could answer"))

    def _is_drained(self) -> bool:
        deadline = self._duty.deadline
        if deadline is None:
            return False
        if self._gave_up and monotonic() >= deadline + _LAST_WORDS_SECONDS:
            return True
        is_empty = self._engine.is_empty() and all(each.is_empty() for each in self._sidelines)
        return is_empty and (self._gave_up or not self._api.background)

    def _finish(self) -> None:
        for sideline in self._sidelines:
            sideline.close()
        if unfinished := len(self._api.background):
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
        connections = gauge("Open connections.", self._engine.count_connections())
        figures = vitals(self._api, self._recorder, self._admission)
        return figures | {"cortex_connections": connections}
