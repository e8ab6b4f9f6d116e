"""Carries messages and calls between the supervisor and its workers.

Each worker has one socket pair to the supervisor, with a `Channel` at either end. `IpcServer` is
the supervisor's side of them all, and `IpcClient` is a worker's side of its own.
"""

import itertools
import math
import os
import pickle
import socket
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from cortex.compat.tf_serving import with_model_list
from cortex.config.spec import ApiSpec
from cortex.lib.drift.report import DriftReport
from cortex.lib.errors import (
    HTTPError,
    InputError,
    ServerFault,
    SpecError,
    StartError,
    Unavailable,
    UnknownModel,
)
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import ServerMetrics, Snapshot
from cortex.lib.wording import quote
from cortex.models.controller_pool import ControllerClient, ControllerPool

if TYPE_CHECKING:  # the supervisor must not import NumPy
    from cortex.core.api import Api

# Only calls that an HTTP client waits for have a timeout. Others may wait long for storage.
_TIMEOUT_SECONDS = {"scrape": 5.0, "drift": 5.0, "status": 5.0, "decide": 120.0}
_METRICS_SECONDS = 0.5  # how long a scrape waits for a worker before using its previous metrics
_CLOSE_SECONDS = 1.0
_LAST_ROUND = 2**62  # the round of the metrics that a worker sends as it exits


class IpcMessage(Struct, frozen=True):
    """Is the base of everything that is sent on a channel."""


class Loaded(IpcMessage, frozen=True):
    """Tells the supervisor that a worker is ready to serve."""

    examples: dict[str, str]  # by API, a request to print in the start-up log
    pins: dict[str, str]  # the downloads of its spec and project
    fixed_settings: dict[str, object]  # as the worker has read them from the spec
    with_queue: list[str]  # the APIs that take jobs or async requests


class LoadFailed(IpcMessage, frozen=True):
    """Tells the supervisor why a worker could not start."""

    error: StartError


class Recycle(IpcMessage, frozen=True):
    """Asks the supervisor to replace a worker, which serves until its successor has loaded."""

    reason: str


class Drained(IpcMessage, frozen=True):
    """Tells the supervisor that a worker has answered its last request."""


class MetricsReport(IpcMessage, frozen=True):
    """Gives the supervisor a worker's metrics, in answer to `MetricsRequest`."""

    round: int
    snapshots: dict[str, Snapshot]  # by API


class StartServing(IpcMessage, frozen=True):
    """Tells a worker to start accepting connections."""

    refused: dict[str, int]  # by API, the predictions that got 503 while no worker served


class LimitConnections(IpcMessage, frozen=True):
    """Tells a worker to pass its connections beyond `count` to the other workers."""

    count: int


class StartDraining(IpcMessage, frozen=True):
    """Tells a worker to finish its requests and exit."""

    deadline: float  # on the clock of time.monotonic, which processes share


class MetricsRequest(IpcMessage, frozen=True):
    """Asks a worker for its metrics. Each round has a higher number."""

    round: int
    with_drift: bool = False


class NewPlans(IpcMessage, frozen=True):
    """Tells a worker which model versions to serve."""

    api: str
    plans: Any


class Call(IpcMessage, frozen=True):
    """Asks the other process to run a method, and to send a `Return` with the same number."""

    number: int
    method: str  # a controller's is written API/METHOD
    arguments: tuple[Any, ...]


class Return(IpcMessage, frozen=True):
    """Holds the result of a `Call`, or the error that it raised."""

    number: int
    value: Any = None
    start_error: StartError | None = None
    http_error: tuple[int, str] | None = None  # its status and message


class Channel:
    """Sends and receives pickled messages, in order, on one end of a socket pair."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._outbox: SimpleQueue[IpcMessage | None] = SimpleQueue()
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}  # each use is atomic under the GIL
        self._is_closed = False

    def start(self, receive: Callable[[IpcMessage | None], None]) -> None:
        """Pass each message to `receive` on a new thread, and None once the other end closes."""
        self._reader = _start_thread("cortex-ipc-read", self._read, receive)
        self._writer = _start_thread("cortex-ipc-write", self._write)

    def send(self, message: IpcMessage) -> None:
        """Queue a message. This never blocks, and is safe in a signal handler."""
        self._outbox.put(message)

    def call(self, method: str, *arguments: object) -> Future[Any]:
        """Start a call in the other process. Its result is None if that process ends first."""
        number, future = next(self._numbers), Future[Any]()
        self._pending[number] = future
        self.send(Call(number, method, arguments))
        if self._is_closed:
            self._resolve(Return(number))
        return future

    def answer(self, call: Call, method: Callable[..., Any]) -> None:
        """Run a call's method on a new thread, as it may wait, and send back its outcome."""
        _start_thread("cortex-ipc-call", lambda: self.send(_run(call, method)))

    def flush(self) -> None:
        """Write out the queued messages. Nothing can be sent afterwards."""
        self._outbox.put(None)
        self._writer.join(_CLOSE_SECONDS)

    def close(self) -> None:
        """Close the channel to a process that has ended, after receiving all that it sent."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        self.flush()
        self._reader.join(_CLOSE_SECONDS)
        self.socket.close()
        self._is_closed = True
        for number in self._pending.copy():
            self._resolve(Return(number))

    def _read(self, receive: Callable[[IpcMessage | None], None]) -> None:
        with (
            suppress(EOFError, OSError, pickle.UnpicklingError),
            self.socket.makefile("rb") as file,
        ):
            while True:
                if isinstance(message := pickle.load(file), Return):
                    self._resolve(message)
                else:
                    receive(message)
        receive(None)

    def _write(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self.socket.sendall(pickle.dumps(message))

    def _resolve(self, outcome: Return) -> None:
        if (future := self._pending.pop(outcome.number, None)) is None:
            return
        if outcome.http_error:
            future.set_exception(HTTPError(*outcome.http_error))
        elif outcome.start_error:
            future.set_exception(outcome.start_error)
        else:
            future.set_result(outcome.value)


class _Peer(Struct, eq=False):
    """Holds what the supervisor needs to talk to one worker."""

    pid: int
    worker_id: int
    channel: Channel
    generation: int
    metrics_round: int  # the latest round that the worker has answered
    controllers: dict[str, ControllerClient] = {}  # by API, made as the worker first calls each
    is_draining: bool = False
    follows_switches: bool = False


class IpcServer:
    """Answers the workers' calls in the supervisor, and gathers their metrics.

    `own_metrics` gives the supervisor's part of an API's metrics. `reconfigure` replaces the
    workers with ones that serve another list of models, and returns when that is done.
    """

    def __init__(
        self,
        aggregator: ServerMetrics,
        own_metrics: Callable[[str], Snapshot],
        reconfigure: Callable[[bytes], None],
    ) -> None:
        self._aggregator = aggregator
        self._own_metrics = own_metrics
        self._reconfigure = reconfigure
        self._changed = threading.Condition()  # guards changes to the three below
        self._pools: dict[str, ControllerPool] = {}  # by API
        self._peers: dict[int, _Peer] = {}  # by process id
        self._round = 0
        # A "switch" is an administrator's load or unload of a model.
        self._switching = threading.Lock()  # allows one at a time, and guards `_switches`
        self._switches: dict[tuple[str, str], bool] = {}  # by API and model: is it loaded?

    def connect(
        self,
        pid: int,
        worker_id: int,
        generation: int,
        channel: Channel,
        on_event: Callable[[IpcMessage], None],
    ) -> None:
        """Start serving a new worker. `on_event` gets the messages about its life cycle."""
        with self._changed:
            self._peers[pid] = peer = _Peer(pid, worker_id, channel, generation, self._round)
        channel.start(partial(self._receive, peer, on_event))

    def drain(self, pid: int, deadline: float) -> None:
        """Tell a worker to drain. New model versions no longer wait for it to validate them."""
        with self._changed:
            (peer := self._peers[pid]).is_draining = True
        for controller in peer.controllers.copy().values():
            controller.drain()
        peer.channel.send(StartDraining(deadline))

    def disconnect(self, pid: int, crash: str | None) -> None:
        """Forget a worker that has ended. `crash` says how, unless it exited as it was told to."""
        self._peers[pid].channel.close()
        with self._changed:
            peer = self._peers.pop(pid)
            self._aggregator.end(pid)
            self._changed.notify_all()
        for controller in peer.controllers.values():
            controller.leave(crash)

    def release_unused(self, generations: set[Hashable]) -> None:
        """Release the models that only ended workers were using. `generations` are still in use."""
        for pool in self._pools.copy().values():
            pool.release_unused(generations)

    def close(self) -> None:
        """Close every version controller."""
        for pool in self._pools.copy().values():
            pool.close()

    def request_metrics(self, *, with_drift: bool = False) -> int:
        """Ask each worker for its metrics without waiting, and return the round's number."""
        with self._changed:
            self._round += 1
            for peer in self._peers.values():
                peer.channel.send(MetricsRequest(self._round, with_drift))
            return self._round

    def scrape(self) -> bytes:
        """Return the Prometheus text of the whole server, with every request answered so far."""
        self._gather_metrics()
        return self._aggregator.text(self._local_metrics)

    def _drift(self, api: str) -> list[DriftReport]:
        self._gather_metrics()
        return self._aggregator.of(api).drift.reports()

    def _gather_metrics(self) -> None:
        asked, peers = self.request_metrics(with_drift=True), self._peers.values()
        with self._changed:
            self._changed.wait_for(
                lambda: all(peer.metrics_round >= asked for peer in peers), _METRICS_SECONDS
            )

    def _local_metrics(self, api: str) -> Snapshot:
        pool = self._pools.get(api)
        return (pool.metrics() if pool else {}) | self._own_metrics(api)

    def _controller_method(self, peer: _Peer, api: str, method: str) -> Callable[..., Any]:
        """Return a method of a worker's client of one API's version controller."""
        with self._changed:
            if api not in peer.controllers:
                pool = self._pools.setdefault(api, ControllerPool())
                peer.controllers[api] = ControllerClient(
                    pool, lambda plans: peer.channel.send(NewPlans(api, plans)), peer.generation
                )
                if peer.is_draining:
                    peer.controllers[api].drain()
        found: Callable[..., Any] = getattr(peer.controllers[api], method)
        return found

    def _receive(
        self, peer: _Peer, on_event: Callable[[IpcMessage], None], message: IpcMessage | None
    ) -> None:
        if isinstance(message, MetricsReport):
            with self._changed:
                if peer.pid in self._peers:
                    self._aggregator.update(peer.pid, peer.worker_id, message.snapshots)
                    peer.metrics_round = max(peer.metrics_round, message.round)
                    self._changed.notify_all()
        elif isinstance(message, Call):
            methods: dict[str, Callable[..., Any]] = {
                "scrape": self.scrape,
                "drift": self._drift,
                "follow_switches": partial(self._follow_switches, peer),
                "switch": self._switch,
                "reconfigure": self._reconfigure,
            }
            api, _, name = message.method.rpartition("/")
            method = self._controller_method(peer, api, name) if api else methods[name]
            peer.channel.answer(message, method)
        elif message is not None:
            on_event(message)

    def _follow_switches(self, peer: _Peer) -> None:
        """Repeat the earlier switches in a new worker, and include it in the later ones."""
        with self._switching:
            peer.follows_switches = True
            for (api, name), is_on in self._switches.items():
                futures.wait([peer.channel.call("switch", api, name, is_on, False)])

    def _switch(self, api: str, name: str, is_on: bool) -> None:
        """Load or unload a model in every worker, and raise the first one's error."""
        with self._switching:
            peers = [peer for peer in self._peers.copy().values() if peer.follows_switches]
            calls = [peer.channel.call("switch", api, name, is_on, True) for peer in peers]
            futures.wait(calls)
            for call in calls:
                call.result()
            self._switches[api, name] = is_on
        logger.info("%s has been %s", quote(name), "loaded" if is_on else "unloaded")


class IpcClient:
    """Talks to the supervisor from a worker.

    The channel's thread stores each instruction in a public attribute and calls `on_instruction`.
    """

    def __init__(self, end: socket.socket) -> None:
        self.has_instruction = threading.Event()
        self.refused: dict[str, int] = {}  # from StartServing
        self.connection_limit: int | None = None  # from LimitConnections
        self.drain_deadline: float | None = None  # from StartDraining
        self.on_instruction: Callable[[], None] = lambda: None
        self.collect_metrics: Callable[[bool], dict[str, Snapshot]] = lambda with_drift: {}
        self._apply_plans: dict[str, Callable[[Any], None]] = {}  # by API
        self._rounds: SimpleQueue[MetricsRequest] = SimpleQueue()
        self.channel = Channel(end)
        self.channel.start(self._receive)
        self._reporter = _start_thread("cortex-metrics-report", self._report_metrics)

    def connect_controller(self, api: str, apply_plans: Callable[[Any], None]) -> Any:
        """Return a proxy for this worker's client of an API's version controller.

        Plans and results arrive in order, so a call's plans are applied by the time it returns.
        """
        self._apply_plans[api] = apply_plans
        methods = (name for name in dir(ControllerClient) if not name.startswith("_"))
        return SimpleNamespace(**{name: partial(self._call, f"{api}/{name}") for name in methods})

    def administer(self, apis: Sequence["Api"]) -> None:
        """Have an administrator's changes to the models reach all workers, this one included."""
        self._apis = {api.spec.name: api for api in apis}
        for api in apis:
            api.admin = RemoteAdmin(api.spec, self._call)
        self._call("follow_switches")

    def scrape(self) -> bytes:
        """Return the Prometheus text of the whole server. Raises Unavailable."""
        text: bytes = self._call("scrape")
        return text

    def drift(self, api: str) -> list[DriftReport]:
        """Return the drift of an API's models, in all workers. Raises Unavailable."""
        reports: list[DriftReport] = self._call("drift", api)
        return reports

    def report_last_metrics(self) -> None:
        """Send the worker's final metrics, before it exits."""
        self._rounds.put(MetricsRequest(_LAST_ROUND))
        self._reporter.join(_METRICS_SECONDS)

    def _call(self, method: str, *arguments: object) -> Any:
        timeout = _TIMEOUT_SECONDS.get(method.rpartition("/")[2])
        try:
            return self.channel.call(method, *arguments).result(timeout)
        except futures.TimeoutError:
            raise Unavailable("the supervisor did not answer") from None

    def _receive(self, message: IpcMessage | None) -> None:
        match message:
            case None:  # the supervisor was killed
                os._exit(1)
            case MetricsRequest():
                self._rounds.put(message)
            case NewPlans(api, plans):
                self._apply_plans[api](plans)
            case Call(method="switch"):
                self.channel.answer(message, self._switch_here)
            case StartServing(refused):
                self.refused = refused
            case LimitConnections(count):
                self.connection_limit = count
            case StartDraining(deadline):
                self.drain_deadline = min(deadline, self.drain_deadline or math.inf)
        if isinstance(message, StartServing | LimitConnections | StartDraining):
            self.has_instruction.set()
            self.on_instruction()

    def _report_metrics(self) -> None:
        """Answer requests for metrics, off the channel's thread: a user's collector may hang."""
        latest = 0
        while latest != _LAST_ROUND:
            asked = [self._rounds.get()]
            while not self._rounds.empty():
                asked.append(self._rounds.get())
            latest, with_drift = max(x.round for x in asked), any(x.with_drift for x in asked)
            self.channel.send(MetricsReport(latest, self.collect_metrics(with_drift)))

    def _switch_here(self, api: str, name: str, is_on: bool, reloads: bool) -> None:
        """Load or unload a model in this worker. Raises only HTTPError."""
        try:
            if is_on:
                self._apis[api].repository.load(name, reloads)
            else:
                self._apis[api].repository.unload(name)
        except BaseException as error:  # user code may raise anything
            if not isinstance(error, HTTPError) or error.status >= 500:
                logger.error("%s could not be changed: %s", quote(name), error)
            if isinstance(error, HTTPError):
                raise
            raise ServerFault("see the server's log") from None


class RemoteAdmin:
    """Implements an API's `Admin` through the supervisor, which `call` reaches."""

    def __init__(self, spec: ApiSpec, call: Callable[..., Any]) -> None:
        self._spec, self._call = spec, call

    def switch(self, name: str, is_on: bool) -> None:
        try:
            self._call("switch", self._spec.name, name, is_on)
        except HTTPError as error:
            raise UnknownModel(error.message) if error.status == 404 else error from None

    def reconfigure(self, model_list: bytes) -> None:
        try:
            with_model_list(self._spec, model_list)
        except SpecError as error:
            raise InputError(str(error)) from None
        self._call("reconfigure", model_list)


def _run(call: Call, method: Callable[..., Any]) -> Return:
    """Run a call, and return its result or its error in a form that can be pickled."""
    try:
        return Return(call.number, method(*call.arguments))
    except HTTPError as error:
        return Return(call.number, http_error=(error.status, error.message))
    except StartError as error:
        return Return(call.number, start_error=error)
    except Exception as error:
        logger.error("the supervisor failed to run %s", call.method, exc_info=error)
        return Return(call.number, start_error=StartError(f"the supervisor failed: {error!a}"))


def _start_thread(name: str, run: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=run, args=arguments, name=name, daemon=True)
    thread.start()
    return thread
