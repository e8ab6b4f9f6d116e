"""Which worker to start next, and when. Pure, so that a table of cases can test it."""

import enum
import gc
import math
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec import Struct
from msgspec.structs import astuple, replace

from cortex.config.spec import ApiSpec
from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.processes import describe_exit, python_command, reap_all
from cortex.serve.options import ServeOptions
from cortex.serve.ports import SharedPort
from cortex.serve.workers.ipc import (
    Begin,
    Census,
    Counts,
    Drain,
    Errand,
    Errands,
    Keep,
    Link,
    Message,
    Scrape,
)
from cortex.serve.workers.status import StatusTable, WorkerStatus, memory_file
from cortex.serve.workers.worker import SIGNALS, Assignment, work

# A worker that has served for this long did not end because of the fault that ended the last.
STABLE_SECONDS = 10.0
MAX_RESTARTS = 5
_LONGEST_PAUSE = 60.0


class State(enum.Enum):
    LOADING = enum.auto()
    LOADED = enum.auto()  # the first workers wait for one another
    SERVING = enum.auto()
    LEAVING = enum.auto()


class Standing(Struct):
    """One worker's. Its seat is its number, and passes to the worker that replaces it."""

    seat: int
    generation: int
    since: float  # in this state
    state: State = State.LOADING
    retiring: str | None = None  # why


class Seat(Struct):
    failures: int = 0
    not_before: float = 0.0


def most_processes(seats: int) -> int:
    return 2 * seats + 4


def pause_after(failures: int) -> float:
    return 0.0 if failures <= 1 else min(2.0 ** min(failures - 3, 10), _LONGEST_PAUSE)


def next_seat(
    seats: Sequence[Seat], workers: Sequence[Standing], generation: int, now: float, patience: float
) -> int | None:
    """Empty seats come first. Working ones change hands one at a time, which bounds the memory.

    A worker that is still finishing its requests after `patience` no longer holds that up.
    """
    room = most_processes(len(seats)) - len(workers)
    due = [index for index, seat in enumerate(seats) if now >= seat.not_before]
    taken = {each.seat for each in workers if each.state is not State.LEAVING}
    if room > 0 and (empty := [index for index in due if index not in taken]):
        return empty[0]
    others = [each for each in workers if each.state is not State.SERVING]
    if room <= 1 or any(x.state is not State.LEAVING or now < x.since + patience for x in others):
        return None
    serving = sorted((x for x in workers if x.state is State.SERVING), key=lambda x: x.since)
    stale = (x.seat for x in serving if x.retiring or x.generation != generation)
    return next((index for index in stale if index in due), None)


# Starts worker processes. None has loaded a model, or opened a channel, before it starts.


class Launched(Struct, frozen=True):
    pid: int
    end: socket.socket
    seat: int
    row: int


class Launcher:
    def __init__(
        self, options: ServeOptions, port: SharedPort, board: StatusTable, seats: int
    ) -> None:
        self._options = options
        self._port = port
        self._board = board
        self._seats = seats
        self._variables = dict(os.environ)  # the keeper adds the project's to this process

    def first(self, spec: ApiSpec, pins: Mapping[str, str]) -> list[Launched]:
        """Leaves signals blocked. A fork saves the imports, but is safe only so early, and here."""
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        if sys.platform != "linux" or threading.active_count() > 1:
            return [self.spawn(seat, seat, pins) for seat in range(self._seats)]
        gc.freeze()  # or a collection would copy every page that the two share
        launched: list[Launched] = []
        for seat in range(self._seats):
            assignment = self._assignment(seat, seat, pins)
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                for end in (ours, *(each.end for each in launched)):
                    end.close()
                work(assignment, theirs, self._port, self._board, spec)
            theirs.close()
            launched.append(Launched(pid, ours, seat, seat))
        return launched

    def spawn(
        self, seat: int, row: int, pins: Mapping[str, str], models: bytes | None = None
    ) -> Launched:
        """In a new interpreter. Only from the main thread, with whose end Linux ends the worker."""
        assignment = replace(self._assignment(seat, row, pins), model_list=models)
        ours, theirs = socket.socketpair()
        with theirs, open(memory_file(), "w+b") as note:  # its keys must not show in `ps`
            pickle.dump(assignment, note)
            note.seek(0)
            files = (theirs, *astuple(self._port), note)
            shared = [*(each.fileno() for each in files), self._board.descriptor]
            for descriptor in shared:
                os.set_inheritable(descriptor, True)
            command = python_command(__name__, "spawned", ",".join(map(str, shared)))
            pid = os.posix_spawn(sys.executable, command, self._variables, setsigmask=SIGNALS)
        return Launched(pid, ours, seat, row)

    def _assignment(self, seat: int, row: int, pins: Mapping[str, str]) -> Assignment:
        return Assignment(self._options, seat, self._seats, row, dict(pins), os.getpid())


def spawned() -> None:
    """A new interpreter's way in."""
    *sockets, note, board = map(int, sys.argv[1].split(","))
    del sys.argv[1:]
    for descriptor in (*sockets, board):
        os.set_inheritable(descriptor, False)
    end, *shared = (socket.socket(fileno=descriptor) for descriptor in sockets)
    for each in shared:
        each.setblocking(False)
    with open(note, "rb") as file:
        assignment = pickle.load(file)
    work(assignment, end, SharedPort(*shared), StatusTable(board), None)


# The worker processes: starting them, moving them from state to state, and seeing them end.

# The end of a grace period is kept for answering those who still wait, and for the last metrics.
_RESERVE_SECONDS = 1.0
_UNWINDING_SECONDS = 3.0  # for a worker that is stopped as it loads


class WorkerProcess(Standing, kw_only=True, eq=False):
    pid: int
    row: WorkerStatus
    link: Link | None = None
    kill_at: float = math.inf
    problem: StartError | None = None  # why it did not load
    has_hung: bool = False

    def send(self, message: Message) -> None:
        assert self.link is not None
        self.link.send(message)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)


class WorkerPool:
    """Starts, dismisses and reaps the worker processes. Only the main thread may use it.

    `hear` gets their messages, on other threads. `on_taking_change` is called as soon as a worker
    starts or stops taking connections.
    """

    def __init__(
        self,
        launcher: Launcher,
        board: StatusTable,
        census: Census,
        errands: Errands,
        hear: Callable[[WorkerProcess, Message], None],
        on_taking_change: Callable[[], None],
    ) -> None:
        self.workers: list[WorkerProcess] = []
        self._launcher = launcher
        self._board = board
        self._census = census
        self._errands = errands
        self._hear = hear
        self._on_taking_change = on_taking_change

    def having(self, *states: State) -> list[WorkerProcess]:
        return [worker for worker in self.workers if worker.state in states]

    def start(
        self, seat: int, generation: int, pins: Mapping[str, str], models: bytes | None
    ) -> None:
        used = [worker.row for worker in self.workers]
        row = next(at for at, each in enumerate(self._board.rows) if each not in used)
        self.add(self._launcher.spawn(seat, row, pins, models), generation)

    def add(self, launched: Launched, generation: int) -> None:
        row = self._board.rows[launched.row]
        worker = WorkerProcess(launched.seat, generation, monotonic(), pid=launched.pid, row=row)
        worker.link = link = Link(launched.end, partial(self._receive, worker))
        self._census.join(worker.pid, link)
        self.workers.append(worker)
        link.start()

    def begin(self, worker: WorkerProcess, refused: int) -> None:
        worker.state, worker.since = State.SERVING, monotonic()
        worker.row.set_taking(True)
        # This must come before Begin. Otherwise a caller could hear that the server is ready, and
        # then get 503 on a connection that the supervisor still holds.
        self._on_taking_change()
        worker.send(Begin(refused))

    def even_out(self) -> None:
        """Callers that keep their connections would never reach the worker of a refilled seat."""
        serving = self.having(State.SERVING)
        share = math.ceil(sum(worker.row.connections() for worker in serving) / len(serving))
        for worker in serving:
            if worker.row.connections() > share:
                worker.send(Keep(share))

    def dismiss(self, worker: WorkerProcess, deadline: float) -> None:
        """It is killed at the deadline. A second call can only bring that forward."""
        now = monotonic()
        if worker.state is State.LOADING:
            worker.signal(signal.SIGTERM)
            deadline = min(deadline, now + _UNWINDING_SECONDS)
        if worker.state is not State.LEAVING:
            worker.state, worker.since = State.LEAVING, now
        worker.row.set_taking(False)
        self._on_taking_change()
        self._errands.excuse(worker.pid)
        worker.kill_at = min(worker.kill_at, deadline)
        worker.send(Drain(deadline - min(_RESERVE_SECONDS, (deadline - now) / 2)))

    def kill_overdue(self, now: float) -> None:
        for worker in self.workers:
            if now >= worker.kill_at:
                logger.warning("worker %d did not end in time; killing it", worker.seat)
                worker.signal(signal.SIGKILL)
                worker.kill_at = math.inf

    def ended(self) -> Iterator[tuple[WorkerProcess, str]]:
        """With how each did. As a container's first process, it also reaps any orphan."""
        for pid, code in reap_all():
            for worker in [each for each in self.workers if each.pid == pid]:
                worker.row.clear()
                self._on_taking_change()
                assert worker.link is not None
                worker.link.close()
                worker.link = None
                self._census.leave(worker.pid)
                self.workers.remove(worker)
                how = describe_exit(code)
                has_crashed = worker.state is not State.LEAVING or worker.has_hung
                crash = "hung" if worker.has_hung else how
                self._errands.leave(worker.pid, crash if has_crashed else None)
                yield worker, how

    def _receive(self, worker: WorkerProcess, message: Message | None) -> None:
        if isinstance(message, Counts):
            self._census.take(worker.pid, worker.seat, message)
        elif isinstance(message, Scrape) and worker.link:
            self._census.answer(worker.link, message.number)
        elif isinstance(message, Errand) and worker.link:
            self._errands.run(worker.pid, worker.generation, worker.link, message)
        elif message is not None:
            self._hear(worker, message)
