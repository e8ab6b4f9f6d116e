"""What the supervisor and a worker say to each other, and the socket that carries it."""

import itertools
import math
import os
import pickle
import socket
import threading
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict

from cortex.compat.tf_serving import with_model_list
from cortex.config.spec import ApiSpec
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
from cortex.lib.metrics.ledger import MetricsAggregator
from cortex.lib.metrics.prometheus import Snapshot, counter, gauge
from cortex.lib.wording import quote
from cortex.serve.workers.status import StatusTable, WorkerStatus


class Message(Struct, frozen=True):
    pass


# From a worker.


class Loaded(Message, frozen=True):
    example: str | None
    pins: dict[str, str]  # the downloads of its spec and project
    fixed_settings: dict[str, object]  # as its spec has them


class Failed(Message, frozen=True):
    problem: StartError


class Retire(Message, frozen=True):
    """It serves on until its successor has loaded."""

    reason: str


class Counts(Message, frozen=True):
    round: int
    snapshot: Snapshot


class Scrape(Message, frozen=True):
    number: int


class Drained(Message, frozen=True):
    """Only its exit is left."""


class Errand(Message, frozen=True):
    """A call of one of the `Steward`'s methods, or the `Switchboard`'s."""

    number: int
    method: str
    arguments: tuple[Any, ...]


# To a worker.


class Done(Message, frozen=True):
    number: int  # the errand's
    value: Any = None
    failure: StartError | None = None
    refusal: tuple[int, str] | None = None  # an HTTPError's status and message


class NewPlans(Message, frozen=True):
    plans: Any


class Switch(Message, frozen=True):
    """Load or unload a model, and say so with the errand `switched`."""

    number: int
    name: str
    is_on: bool
    anew: bool


class Begin(Message, frozen=True):
    refused: int  # predictions that no worker was there to take, for it to report


class Keep(Message, frozen=True):
    connections: int


class Drain(Message, frozen=True):
    deadline: float  # on the clock of time.monotonic, which processes share


class Report(Message, frozen=True):
    round: int


class Scraped(Message, frozen=True):
    number: int
    text: bytes


class Link:
    """`receive` is called on a thread of its own, and with None once the other end has closed."""

    def __init__(self, end: socket.socket, receive: Callable[[Message | None], None]) -> None:
        self._end = end
        self._receive = receive
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="cortex-link-in", daemon=True)
        self._writer = threading.Thread(target=self._write, name="cortex-link-out", daemon=True)

    def start(self) -> None:
        self._reader.start()
        self._writer.start()

    def send(self, message: Message) -> None:
        """Never waits, even for a frozen process, and is safe in a signal handler."""
        self._outbox.put(message)

    def flush(self) -> None:
        """Nothing can be sent after it."""
        self._outbox.put(None)
        self._writer.join(1.0)

    def close(self) -> None:
        """For when the other process has ended. All that it sent is received first."""
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)
        self.flush()
        self._reader.join(1.0)
        self._end.close()

    def _read(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._end.makefile("rb") as file:
            while True:
                self._receive(pickle.load(file))
        self._receive(None)

    def _write(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._end.sendall(pickle.dumps(message))


# The settings that the supervisor reads once, and that a reload therefore cannot change.


def fixed_settings(spec: ApiSpec) -> dict[str, object]:
    """Return their values, by the names that a user knows them by."""
    jobs, listeners = asdict(spec.jobs), spec.listeners
    settings = {
        "name": spec.name,
        "kind": spec.kind,
        "networking.local_port": spec.port,
        "the host": listeners.host,
        "the gRPC port": listeners.grpc,
        "the FlatBuffers port": listeners.flatbuffers,
        "the metrics port": (listeners.metrics, listeners.metrics_path),
        "predictor.protobuf_path": bool(spec.predictor.code and spec.predictor.code.protobuf_path),
        "predictor.processes_per_replica": spec.predictor.workers,
        "predictor.log_level, for the supervisor's own lines": spec.log_level,
        "limits.drain_delay": spec.limits.drain_delay,
        "limits.shutdown_grace": spec.limits.shutdown_grace,
        "tracker.max_classes": spec.tracker.max_classes if spec.tracker else 100,
        "async": jobs.pop("takes_requests"),
        "queue": jobs.pop("queue"),
    }
    return settings | ({f"jobs.{key}": x for key, x in jobs.items()} if spec.has_queue else {})


# What an administrator changes through one worker, carried to all: both ends of it.

if TYPE_CHECKING:
    from cortex.core.api import Api

Refusal = tuple[int, str] | None
ERRANDS = ("subscribe", "switch", "switched", "reconfigure")


class Switchboard:
    """In the supervisor. Its ERRANDS wait, each on a thread of its own, and raise HTTPError."""

    def __init__(self, reconfigure: Callable[[bytes], Future[None]]) -> None:
        self._reconfigure = reconfigure
        self._numbers = itertools.count()
        self._links: dict[int, Link] = {}  # by process. Each use of these two is one step
        self._waiting: dict[tuple[int, int], Future[Refusal]] = {}  # by process and number
        self._changing = threading.Lock()  # one change at a time; guards the one below
        self._standing: dict[str, bool] = {}

    def subscribe(self, pid: int, link: Link) -> None:
        """A new worker is brought to where the others are."""
        with self._changing:
            self._links[pid] = link
            for name, is_on in self._standing.items():
                self._tell([pid], name, is_on, anew=False)

    def switch(self, pid: int, link: Link, name: str, is_on: bool) -> None:
        with self._changing:
            refusal = self._tell(list(self._links), name, is_on, anew=True)
            if refusal is not None:
                raise HTTPError(*refusal)
            self._standing[name] = is_on
        logger.info("%s has been %s", quote(name), "loaded" if is_on else "unloaded")

    def switched(self, pid: int, link: Link, number: int, refusal: Refusal) -> None:
        if done := self._waiting.pop((pid, number), None):
            done.set_result(refusal)

    def reconfigure(self, pid: int, link: Link, model_list: bytes) -> None:
        self._reconfigure(model_list).result()

    def leave(self, pid: int) -> None:
        self._links.pop(pid, None)
        for key in [key for key in self._waiting.copy() if key[0] == pid]:
            if done := self._waiting.pop(key, None):
                done.set_result(None)

    def _tell(self, pids: list[int], name: str, is_on: bool, *, anew: bool) -> Refusal:
        number, answers = next(self._numbers), []
        for pid in pids:
            answers.append(self._waiting.setdefault((pid, number), Future()))
            if link := self._links.get(pid):
                link.send(Switch(number, name, is_on, anew))
            else:
                self.leave(pid)
        return next(filter(None, [each.result() for each in answers]), None)


class RemoteAdmin:
    """In a worker: its API's `Admin`. `supervisor` has the ERRANDS."""

    def __init__(self, api: "Api", supervisor: Any) -> None:
        self._api = api
        self._supervisor = supervisor

    def switch(self, name: str, is_on: bool) -> None:
        try:
            self._supervisor.switch(name, is_on)
        except HTTPError as error:
            raise UnknownModel(error.message) if error.status == 404 else error from None

    def reconfigure(self, model_list: bytes) -> None:
        try:
            with_model_list(self._api.spec, model_list)
        except SpecError as error:
            raise InputError(str(error)) from None
        self._supervisor.reconfigure(model_list)

    def obey(self, order: Switch) -> None:
        threading.Thread(
            target=self._obey, args=(order,), name="cortex-switch", daemon=True
        ).start()

    def _obey(self, order: Switch) -> None:
        directory, refusal = self._api.directory, None
        try:
            if order.is_on:
                directory.load(order.name, order.anew)
            else:
                directory.unload(order.name)
        except BaseException as error:
            if not isinstance(error, HTTPError) or error.status >= 500:
                logger.error("%s could not be changed: %s", quote(order.name), error)
            known = error if isinstance(error, HTTPError) else ServerFault("see the server's log")
            refusal = known.status, known.message
        self._supervisor.switched(order.number, refusal)


# A worker's calls on the keeper, which is in the supervisor: both ends of them.

if TYPE_CHECKING:
    from cortex.models.controller import ControllerPool, Member

# Those that a caller waits for. The others may wait for storage or TF Serving.
_HURRIED = {"status": 5.0, "decide": 120.0}


class RemoteSteward:
    """In a worker. It has each method of a `Steward`."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._follow: Callable[[Any], None] | None = None
        self._numbers = itertools.count()
        self._waiting: dict[int, futures.Future[Done]] = {}  # each use is one step

    def connect(self, follow: Callable[[Any], None]) -> Any:
        self._follow = follow
        return self

    def receive(self, message: NewPlans | Done) -> None:
        """In the order sent, so a call's plans have been followed by the time that it returns."""
        if isinstance(message, NewPlans):
            assert self._follow is not None
            self._follow(message.plans)
        elif waiting := self._waiting.pop(message.number, None):
            waiting.set_result(message)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        number, done = next(self._numbers), futures.Future[Done]()
        self._waiting[number] = done
        self._send(Errand(number, method, arguments))
        try:
            result = done.result(_HURRIED.get(method))
        except futures.TimeoutError:
            raise Unavailable("the supervisor did not answer") from None
        if result.refusal:
            raise HTTPError(*result.refusal)
        if result.failure:
            raise result.failure
        return result.value


class Errands:
    """In the supervisor. Nothing here waits, so its main thread may call any of it."""

    def __init__(self, switchboard: Switchboard) -> None:
        self._switchboard = switchboard
        self._lock = threading.Lock()  # guards the two below
        self._stewardship: ControllerPool | None = None  # an API with no model needs none
        self._members: dict[int, Member] = {}  # by process id

    def run(self, pid: int, generation: int, link: Link, errand: Errand) -> None:
        if errand.method in ERRANDS:
            change = partial(getattr(self._switchboard, errand.method), pid, link)
            _in_a_thread(lambda: link.send(_done(errand, change)))
            return
        with self._lock:
            if self._stewardship is None:
                from cortex.models import controller as stewardship

                self._stewardship = stewardship.ControllerPool()
            if pid not in self._members:
                self._members[pid] = self._stewardship.member(
                    lambda plans: link.send(NewPlans(plans)), generation
                )
            method = getattr(self._members[pid], errand.method)
        _in_a_thread(lambda: link.send(_done(errand, method)))

    def excuse(self, pid: int) -> None:
        if member := self._members.get(pid):
            member.excuse()

    def leave(self, pid: int, crash: str | None) -> None:
        self._switchboard.leave(pid)
        with self._lock:
            member = self._members.pop(pid, None)
        if member:
            member.leave(crash)

    def tidy(self, generations: set[Any]) -> None:
        if self._stewardship:
            _in_a_thread(partial(self._stewardship.tidy, generations))

    def metrics(self) -> Any:
        return self._stewardship.metrics() if self._stewardship else {}

    def close(self) -> None:
        if self._stewardship:
            self._stewardship.close()


def _done(errand: Errand, method: Callable[..., Any]) -> Done:
    try:
        return Done(errand.number, method(*errand.arguments))
    except HTTPError as error:
        return Done(errand.number, refusal=(error.status, error.message))
    except StartError as error:
        return Done(errand.number, failure=error)
    except Exception as error:
        logger.error("the keeper of the models failed", exc_info=error)
        return Done(errand.number, failure=StartError(f"the supervisor failed: {error!a}"))


def _in_a_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="cortex-errand", daemon=True).start()


# Gathers the workers' metrics, so that a scrape holds every request answered before it.

_PATIENCE_SECONDS = 0.5  # then a frozen worker's last counts will do
_REASONS = ("crash", "hang", "memory", "reload", "requests", "signal")


class Census:
    """For any thread."""

    def __init__(self, spec: ApiSpec, board: StatusTable, models: Callable[[], Snapshot]) -> None:
        self.replacements = Counter(dict.fromkeys(_REASONS, 0))
        self._board = board
        self._models = models
        self.ledger = MetricsAggregator(
            spec.name, spec.tracker.max_classes if spec.tracker else 100
        )
        self._changed = threading.Condition()  # guards the three below
        self._links: dict[int, Link] = {}
        self._answered: dict[int, int] = {}
        self._round = 0

    def join(self, pid: int, link: Link) -> None:
        with self._changed:
            self._links[pid], self._answered[pid] = link, self._round

    def leave(self, pid: int) -> None:
        with self._changed:
            self._links.pop(pid, None)
            self._answered.pop(pid, None)
            self.ledger.end(pid)
            self._changed.notify_all()

    def take(self, pid: int, seat: int, counts: Counts) -> None:
        with self._changed:
            if pid in self._links:
                self.ledger.update(pid, seat, counts.snapshot)
                self._answered[pid] = max(self._answered[pid], counts.round)
                self._changed.notify_all()

    def ask(self) -> int:
        with self._changed:
            self._round += 1
            for link in self._links.values():
                link.send(Report(self._round))
            return self._round

    def text(self) -> bytes:
        asked = self.ask()
        with self._changed:
            self._changed.wait_for(
                lambda: min(self._answered.values(), default=asked) >= asked, _PATIENCE_SECONDS
            )
        return self.ledger.text(
            self._models()
            | {
                "cortex_ready": gauge("1 while /readyz says so.", self._board.unready() is None),
                "cortex_workers": gauge("Workers that take requests.", len(self._board.taking())),
                "cortex_worker_replacements": counter(
                    "Workers that were replaced, by cause.", "reason", self.replacements
                ),
            }
        )

    def answer(self, link: Link, number: int) -> None:
        """Not on the link's own thread, which has to be free to take that worker's counts."""
        threading.Thread(
            target=lambda: link.send(Scraped(number, self.text())), daemon=True
        ).start()


# A worker's end of the link: its orders, as they stand.

_SCRAPE_SECONDS = 5.0
_LAST_REPORT_SECONDS = 0.5
_LAST_ROUND = 2**62


class Duty:
    """The link's thread writes the attributes, and then calls `changed`."""

    def __init__(self, end: socket.socket, board: StatusTable, row: WorkerStatus) -> None:
        self.board = board
        self.row = row
        self.has_orders = threading.Event()
        self.refused = 0
        self.keep: int | None = None
        self.deadline: float | None = None  # None: it is not draining
        self.changed: Callable[[], None] = lambda: None
        self.snapshot: Callable[[], Snapshot] = dict
        self.obey: Callable[[Switch], None] = lambda order: None
        self._scrapes = itertools.count()
        self._scraped: SimpleQueue[Scraped] = SimpleQueue()
        self._rounds: SimpleQueue[int] = SimpleQueue()
        self.link = Link(end, self._receive)
        self.steward = RemoteSteward(self.link.send)
        self.link.start()
        self._reporter = threading.Thread(target=self._report, name="cortex-counts", daemon=True)
        self._reporter.start()

    def scrape(self) -> bytes:
        """For one thread at a time."""
        self.link.send(Scrape(number := next(self._scrapes)))
        try:
            while (answer := self._scraped.get(timeout=_SCRAPE_SECONDS)).number != number:
                pass
        except Empty:
            raise Unavailable("the supervisor did not answer") from None
        return answer.text

    def report_last(self) -> None:
        self._rounds.put(_LAST_ROUND)
        self._reporter.join(_LAST_REPORT_SECONDS)

    def _report(self) -> None:
        """Apart from the link's thread, as a collector of the user's may be slow or stuck."""
        latest = 0
        while latest != _LAST_ROUND:
            latest = self._rounds.get()
            while not self._rounds.empty():
                latest = max(latest, self._rounds.get())
            self.link.send(Counts(latest, self.snapshot()))

    def _receive(self, message: Message | None) -> None:
        match message:
            case None:  # the supervisor was killed
                os._exit(1)
            case Report(round):
                self._rounds.put(round)
                return
            case Scraped():
                self._scraped.put(message)
                return
            case Done() | NewPlans():
                self.steward.receive(message)
                return
            case Switch():
                self.obey(message)
                return
            case Begin(refused):
                self.refused = refused
            case Keep(connections):
                self.keep = connections
            case Drain(deadline):
                self.deadline = min(deadline, self.deadline or math.inf)
        self.has_orders.set()
        self.changed()
