"""The worker processes: starting them, moving them from state to state, and seeing them end."""

import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic

from cortex.lib.children import ending, reap_all
from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.serve.workers.board import Board, Row
from cortex.serve.workers.census import Census
from cortex.serve.workers.errands import Errands
from cortex.serve.workers.launcher import Launched, Launcher
from cortex.serve.workers.link import Begin, Counts, Drain, Errand, Keep, Link, Message, Scrape
from cortex.serve.workers.policy import Standing, State

# The end of a grace period is kept for answering those who still wait, and for the last metrics.
_RESERVE_SECONDS = 1.0
_UNWINDING_SECONDS = 3.0  # for a worker that is stopped as it loads


class Worker(Standing, kw_only=True, eq=False):
    pid: int
    row: Row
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


class Roster:
    """Starts, dismisses and reaps the worker processes. Only the main thread may use it.

    `hear` gets their messages, on other threads. `on_taking_change` is called as soon as a worker
    starts or stops taking connections.
    """

    def __init__(
        self,
        launcher: Launcher,
        board: Board,
        census: Census,
        errands: Errands,
        hear: Callable[[Worker, Message], None],
        on_taking_change: Callable[[], None],
    ) -> None:
        self.workers: list[Worker] = []
        self._launcher = launcher
        self._board = board
        self._census = census
        self._errands = errands
        self._hear = hear
        self._on_taking_change = on_taking_change

    def having(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers if worker.state in states]

    def start(
        self, seat: int, generation: int, pins: Mapping[str, str], models: bytes | None
    ) -> None:
        used = [worker.row for worker in self.workers]
        row = next(at for at, each in enumerate(self._board.rows) if each not in used)
        self.add(self._launcher.spawn(seat, row, pins, models), generation)

    def add(self, launched: Launched, generation: int) -> None:
        row = self._board.rows[launched.row]
        worker = Worker(launched.seat, generation, monotonic(), pid=launched.pid, row=row)
        worker.link = link = Link(launched.end, partial(self._receive, worker))
        self._census.join(worker.pid, link)
        self.workers.append(worker)
        link.start()

    def begin(self, worker: Worker, refused: int) -> None:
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

    def dismiss(self, worker: Worker, deadline: float) -> None:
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

    def ended(self) -> Iterator[tuple[Worker, str]]:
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
                how = ending(code)
                has_crashed = worker.state is not State.LEAVING or worker.has_hung
                crash = "hung" if worker.has_hung else how
                self._errands.leave(worker.pid, crash if has_crashed else None)
                yield worker, how

    def _receive(self, worker: Worker, message: Message | None) -> None:
        if isinstance(message, Counts):
            self._census.take(worker.pid, worker.seat, message)
        elif isinstance(message, Scrape) and worker.link:
            self._census.answer(worker.link, message.number)
        elif isinstance(message, Errand) and worker.link:
            self._errands.run(worker.pid, worker.generation, worker.link, message)
        elif message is not None:
            self._hear(worker, message)
