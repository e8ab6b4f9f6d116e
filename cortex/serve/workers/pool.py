"""Starts, drains and reaps the worker processes, and decides which to start next."""

import enum
import gc
import math
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from cortex.config.options import ServeOptions
from cortex.config.server import ServerSpec
from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.processes import describe_exit, python_command, reap_all
from cortex.serve.ports import SharedPort
from cortex.serve.workers.ipc import Channel, IpcMessage, IpcServer, LimitConnections, StartServing
from cortex.serve.workers.status import StatusRow, StatusTable, memory_file
from cortex.serve.workers.worker import SIGNALS, WorkerArguments, run_worker

# The end of a grace period is kept for sending errors to waiting clients, and the last metrics.
_RESERVE_SECONDS = 1.0
_INTERRUPT_SECONDS = 3.0  # how long a worker that is stopped while it loads may take to exit
_MAX_BACKOFF_SECONDS = 60.0


class WorkerState(enum.Enum):
    """The stages of a worker's life, in order."""

    LOADING = enum.auto()
    LOADED = enum.auto()  # the first workers wait here for one another
    SERVING = enum.auto()
    DRAINING = enum.auto()


LOADING, LOADED, SERVING, DRAINING = WorkerState


class WorkerProcess(Struct, eq=False):
    """Holds what the supervisor knows of one worker."""

    pid: int
    worker_id: int  # counted from 0; a replacement keeps its predecessor's id
    generation: int  # each reload begins a new one
    status: StatusRow
    channel: Channel
    state: WorkerState = LOADING
    since: float = field(default_factory=monotonic)  # when it entered that state
    recycle_reason: str | None = None  # set once it has asked to be replaced
    load_error: StartError | None = None
    has_hung: bool = False
    kill_at: float = math.inf

    def send_signal(self, number: int) -> None:
        """Signal the process, unless it has ended."""
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)


class Launcher:
    """Creates worker processes. None inherits a loaded model, or an open gRPC channel."""

    def __init__(self, options: ServeOptions, port: SharedPort, worker_count: int) -> None:
        self.table = StatusTable.create(_max_processes(worker_count))
        self._arguments = WorkerArguments(options, os.getpid(), worker_count)
        self._port = port
        # A copy, as the version controller adds the project's variables to this process's.
        self._environment = dict(os.environ)

    def start_first(self, server: ServerSpec, pins: Mapping[str, str]) -> list[WorkerProcess]:
        """Start all the workers, and leave `SIGNALS` blocked in this process.

        Forking saves their imports, but is safe only on Linux and before any thread has started.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        ids = range(self._arguments.worker_count)
        if sys.platform != "linux" or threading.active_count() > 1:
            return [self.spawn(worker_id, worker_id, 0, pins, None) for worker_id in ids]
        gc.freeze()  # or a collection would copy every page that the processes share
        workers: list[WorkerProcess] = []
        for worker_id in ids:
            status = self.table.rows[worker_id]
            supervisor_end, worker_end = socket.socketpair()
            if (pid := os.fork()) == 0:
                for end in (supervisor_end, *(worker.channel.socket for worker in workers)):
                    end.close()
                arguments = replace(self._arguments, worker_id=worker_id, pins=dict(pins))
                run_worker(arguments, worker_end, self._port, status, server)
            worker_end.close()
            workers.append(WorkerProcess(pid, worker_id, 0, status, Channel(supervisor_end)))
        return workers

    def spawn(
        self,
        worker_id: int,
        row: int,
        generation: int,
        pins: Mapping[str, str],
        model_list: bytes | None,
    ) -> WorkerProcess:
        """Start a worker in a new interpreter, with that row of the status table.

        Call it on the main thread: Linux kills the worker when the thread that started it ends.
        """
        arguments = replace(
            self._arguments, worker_id=worker_id, pins=dict(pins), model_list=model_list
        )
        supervisor_end, worker_end = socket.socketpair()
        with worker_end, open(memory_file(), "w+b") as file:  # API keys must not show in `ps`
            pickle.dump((arguments, row), file)
            file.seek(0)
            inherited = [each.fileno() for each in (worker_end, *astuple(self._port), file)]
            inherited.append(self.table.descriptor)
            for descriptor in inherited:
                os.set_inheritable(descriptor, True)
            command = python_command(__name__, "run_spawned", ",".join(map(str, inherited)))
            pid = os.posix_spawn(sys.executable, command, self._environment, setsigmask=SIGNALS)
        return WorkerProcess(
            pid, worker_id, generation, self.table.rows[row], Channel(supervisor_end)
        )


def run_spawned() -> None:
    """Run a worker in the interpreter that `Launcher.spawn` has started."""
    *sockets, arguments_file, table = map(int, sys.argv[1].split(","))
    del sys.argv[1:]
    for descriptor in (*sockets, table):
        os.set_inheritable(descriptor, False)
    ipc_socket, *port = (socket.socket(fileno=descriptor) for descriptor in sockets)
    for each in port:
        each.setblocking(False)
    with open(arguments_file, "rb") as file:
        arguments, row = pickle.load(file)
    run_worker(arguments, ipc_socket, SharedPort(*port), StatusTable(table).rows[row], None)


class WorkerPool:
    """Moves the worker processes from state to state. Only the main thread may use it.

    `on_message` gets the workers' messages, on other threads. `on_accepting_change` is called as
    soon as a worker starts or stops accepting connections.
    """

    def __init__(
        self,
        launcher: Launcher,
        ipc: IpcServer,
        on_message: Callable[[WorkerProcess, IpcMessage], None],
        on_accepting_change: Callable[[], None],
    ) -> None:
        self.workers: list[WorkerProcess] = []
        self._launcher = launcher
        self._ipc = ipc
        self._on_message = on_message
        self._on_accepting_change = on_accepting_change

    def in_state(self, *states: WorkerState) -> list[WorkerProcess]:
        """Return the workers that are in any of these states."""
        return [worker for worker in self.workers if worker.state in states]

    def spawn(
        self, worker_id: int, generation: int, pins: Mapping[str, str], model_list: bytes | None
    ) -> None:
        """Start a new worker. Raises OSError."""
        used = [worker.status for worker in self.workers]
        row = next(at for at, each in enumerate(self._launcher.table.rows) if each not in used)
        self.add(self._launcher.spawn(worker_id, row, generation, pins, model_list))

    def add(self, worker: WorkerProcess) -> None:
        """Take charge of a worker that has just been started."""
        self.workers.append(worker)
        on_event = partial(self._on_message, worker)
        self._ipc.connect(worker.pid, worker.worker_id, worker.generation, worker.channel, on_event)

    def serve(self, worker: WorkerProcess, refused: dict[str, int]) -> None:
        """Have a loaded worker accept connections, and count each API's `refused` requests."""
        worker.state, worker.since = SERVING, monotonic()
        worker.status.set_accepting(True)
        # This must come before the message. Otherwise a client could see that the server is ready,
        # and then get 503 on a connection that the supervisor still holds.
        self._on_accepting_change()
        worker.channel.send(StartServing(refused))

    def rebalance(self) -> None:
        """Even out the open connections, or keep-alive clients would never reach a new worker."""
        serving = self.in_state(SERVING)
        share = math.ceil(sum(worker.status.connections() for worker in serving) / len(serving))
        for worker in serving:
            if worker.status.connections() > share:
                worker.channel.send(LimitConnections(share))

    def drain(self, worker: WorkerProcess, deadline: float) -> None:
        """Have a worker finish and exit. It is killed at the earliest deadline that it is given."""
        now = monotonic()
        if worker.state is LOADING:
            worker.send_signal(signal.SIGTERM)
            deadline = min(deadline, now + _INTERRUPT_SECONDS)
        if worker.state is not DRAINING:
            worker.state, worker.since = DRAINING, now
        worker.status.set_accepting(False)
        self._on_accepting_change()
        worker.kill_at = min(worker.kill_at, deadline)
        self._ipc.drain(worker.pid, deadline - min(_RESERVE_SECONDS, (deadline - now) / 2))

    def drain_starting(self, deadline: float = math.inf) -> None:
        """Stop the workers that have not begun to serve."""
        for worker in self.in_state(LOADING, LOADED):
            self.drain(worker, deadline)

    def kill_overdue(self, now: float) -> None:
        """Kill the workers that have passed their deadlines."""
        for worker in self.workers:
            if now >= worker.kill_at:
                logger.warning("worker %d did not end in time; killing it", worker.worker_id)
                worker.send_signal(signal.SIGKILL)
                worker.kill_at = math.inf

    def reap(self) -> list[tuple[WorkerProcess, str]]:
        """Remove the workers that have ended, and return each with words that say how.

        Other children are reaped too, as a container's first process inherits every orphan.
        """
        codes = dict(reap_all())
        ended = [(x, describe_exit(codes[x.pid])) for x in self.workers if x.pid in codes]
        for worker, how in ended:
            worker.status.clear()
            self._on_accepting_change()
            self.workers.remove(worker)
            crash = None if worker.state is DRAINING else how
            self._ipc.disconnect(worker.pid, "hung" if worker.has_hung else crash)
        return ended


class Backoff(Struct):
    """Counts the failures in a row of one worker id, and says when it may start again."""

    failures: int = 0
    not_before: float = 0.0

    def delay(self) -> float:
        """Return how many seconds to wait after the latest failure."""
        doubling = 2.0 ** min(self.failures - 3, 10)
        return 0.0 if self.failures <= 1 else min(doubling, _MAX_BACKOFF_SECONDS)


def next_to_start(
    backoffs: Sequence[Backoff],
    workers: Sequence[WorkerProcess],
    generation: int,
    now: float,
    drain_wait: float,
) -> int | None:
    """Return the id of the worker to start now, if there is one.

    A missing worker comes first. Workers that ask to be recycled, or are not of this `generation`,
    are replaced one at a time to bound the memory. So a replacement waits while any worker loads,
    and for up to `drain_wait` seconds while one drains.
    """
    room = _max_processes(len(backoffs)) - len(workers)
    due = [worker_id for worker_id, each in enumerate(backoffs) if now >= each.not_before]
    present = {worker.worker_id for worker in workers if worker.state is not DRAINING}
    if room > 0 and (missing := [worker_id for worker_id in due if worker_id not in present]):
        return missing[0]
    changing = [worker for worker in workers if worker.state is not SERVING]
    if room <= 1 or any(x.state is not DRAINING or now < x.since + drain_wait for x in changing):
        return None
    serving = sorted((x for x in workers if x.state is SERVING), key=lambda x: x.since)
    stale = (x.worker_id for x in serving if x.recycle_reason or x.generation != generation)
    return next((worker_id for worker_id in stale if worker_id in due), None)


def _max_processes(worker_count: int) -> int:
    """Return how many workers may exist at once, counting those that load or drain."""
    return 2 * worker_count + 4
