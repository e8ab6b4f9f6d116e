"""A few numbers for each worker, in memory that all of a server's processes share.

No lock guards them: each is written in one step, and a stale one costs only evenness.
"""

import mmap
import os
import tempfile
from time import monotonic

# The supervisor writes the first, and a row's worker the others. Any worker may set _STALLED.
_TAKING, _TROUBLE, _CONNECTIONS, _TOOK_AT, _STALLED, _HUNG_AT = range(6)
_WIDTH = 6
_CELL = 8

TF_SERVING_DOWN = "TF Serving is away"
THREADS_STUCK = "every thread is held by a call that has timed out"
_TROUBLES = (None, TF_SERVING_DOWN, THREADS_STUCK)

# How long a connection waits for the worker whose turn it is.
_PATIENCE_SECONDS = 0.02
_SLACK = 10  # a worker may be ahead by one connection in so many
_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS = 0.001, 0.0001


def memory_file() -> int:
    """A descriptor of a file that has no name."""
    if hasattr(os, "memfd_create"):  # it needs no writable folder
        return os.memfd_create("cortex")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class StatusTable:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        cells = memoryview(mmap.mmap(descriptor, 0)).cast("d")
        self._stopping = cells[:1]
        self.rows = [
            WorkerStatus(self, cells[at : at + _WIDTH]) for at in range(1, len(cells), _WIDTH)
        ]

    @classmethod
    def create(cls, rows: int) -> "StatusTable":
        descriptor = memory_file()
        os.ftruncate(descriptor, (1 + rows * _WIDTH) * _CELL)
        return cls(descriptor)

    def stop(self) -> None:
        self._stopping[0] = 1

    def is_stopping(self) -> bool:
        return bool(self._stopping[0])

    def taking(self) -> list["WorkerStatus"]:
        return [row for row in self.rows if row.cells[_TAKING]]

    def unready(self) -> str | None:
        if self.is_stopping():
            return "the server is stopping"
        if not (taking := self.taking()):
            return "the server is starting"
        return _TROUBLES[int(min(row.cells[_TROUBLE] for row in taking))]


class WorkerStatus:
    """It is also its worker's `Turns`: the one with the fewest connections takes the next."""

    def __init__(self, board: StatusTable, cells: "memoryview[float]") -> None:
        self.cells = cells
        self._board = board
        self._awaited: tuple[WorkerStatus, float] | None = None
        self._awaited_since = self._asked_at = 0.0

    def clear(self) -> None:
        for at in range(_WIDTH):
            self.cells[at] = 0

    def set_taking(self, taking: bool) -> None:
        self.cells[_TAKING] = taking

    def beat(self, trouble: str | None, hung_at: float) -> None:
        """A worker that freezes stops moving `hung_at` on, so that too is seen."""
        self.cells[_TROUBLE] = _TROUBLES.index(trouble)
        self.cells[_STALLED], self.cells[_HUNG_AT] = 0, hung_at

    def is_hung(self, now: float) -> bool:
        return 0 < self.cells[_HUNG_AT] < now

    def connections(self) -> int:
        return int(self.cells[_CONNECTIONS])

    def is_off(self) -> bool:
        return not self.cells[_TAKING]

    def wait(self) -> float:
        self.cells[_STALLED] = 0
        first = min(self._board.taking(), key=WorkerStatus._place, default=self)
        # Strict turns would hold a burst to the pace at which processes take over from each other.
        slack = first.cells[_CONNECTIONS] // _SLACK
        if first is self or (slack and self._place() <= first._place(slack)):
            return 0.0
        now, awaited = monotonic(), (first, first.cells[_TOOK_AT])
        if awaited != self._awaited or now - self._asked_at > 10 * _PATIENCE_SECONDS:
            self._awaited, self._awaited_since = awaited, now
        elif now - self._awaited_since > _PATIENCE_SECONDS:
            first.cells[_STALLED] = 1
        self._asked_at = now
        return _PAUSE_SECONDS if self.cells[_CONNECTIONS] else _IDLE_PAUSE_SECONDS

    def count(self, connections: int, took_one: bool) -> None:
        self.cells[_CONNECTIONS] = connections
        if took_one:
            self.cells[_TOOK_AT] = monotonic()

    def _place(self, slack: float = 0) -> tuple[float, ...]:
        cells = self.cells
        return cells[_STALLED], cells[_TROUBLE], cells[_CONNECTIONS] + slack, cells[_TOOK_AT]
