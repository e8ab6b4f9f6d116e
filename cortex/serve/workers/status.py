"""A table of the workers' health and connection counts, in memory that all processes share.

Workers read it to spread new connections evenly, and to answer the readiness probe. No lock guards
it: each cell is written in one step, and a stale value only makes the spread less even.
"""

import mmap
import os
import tempfile
from time import monotonic

# A row's cells. The supervisor writes _ACCEPTING. Any worker may set _STALLED, on a row whose
# worker was next to accept a connection and did not. The row's own worker writes the rest.
_ACCEPTING, _PROBLEM, _CONNECTIONS, _ACCEPTED_AT, _STALLED, _HUNG_AT = range(6)
_ROW_CELLS = 6
_CELL_BYTES = 8

TF_SERVING_DOWN = "TF Serving is away"
THREADS_STUCK = "every thread is held by a call that has timed out"
_PROBLEMS = (None, TF_SERVING_DOWN, THREADS_STUCK)

_STALL_SECONDS = 0.02  # how long a connection waits for the worker that should accept it
_SLACK = 10  # a worker may be ahead of the others by one connection in this many
_BUSY_DELAY_SECONDS, _IDLE_DELAY_SECONDS = 0.001, 0.0001


def memory_file() -> int:
    """Return the descriptor of a new file that has no name."""
    if hasattr(os, "memfd_create"):  # it needs no writable folder
        return os.memfd_create("cortex")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class StatusTable:
    """Holds a row for each worker process, and a flag that says the server is stopping."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        cells = memoryview(mmap.mmap(descriptor, 0)).cast("d")
        self._stopping = cells[:1]
        starts = range(1, len(cells), _ROW_CELLS)
        self.rows = [StatusRow(self, cells[at : at + _ROW_CELLS]) for at in starts]

    @classmethod
    def create(cls, rows: int) -> "StatusTable":
        """Return a new, empty table. Other processes open it by its `descriptor`."""
        descriptor = memory_file()
        os.ftruncate(descriptor, (1 + rows * _ROW_CELLS) * _CELL_BYTES)
        return cls(descriptor)

    def set_stopping(self) -> None:
        """Tell every process that the server is stopping."""
        self._stopping[0] = 1

    def is_stopping(self) -> bool:
        """Tell whether the server is stopping."""
        return bool(self._stopping[0])

    def accepting(self) -> list["StatusRow"]:
        """Return the rows of the workers that accept connections."""
        return [row for row in self.rows if row.cells[_ACCEPTING]]

    def why_not_ready(self) -> str | None:
        """Return why the server is not ready, or None if a healthy worker accepts connections."""
        if self.is_stopping():
            return "the server is stopping"
        if not (accepting := self.accepting()):
            return "the server is starting"
        return _PROBLEMS[int(min(row.cells[_PROBLEM] for row in accepting))]


class StatusRow:
    """Holds one worker's row. It implements `AcceptPolicy`: the least loaded worker goes first."""

    def __init__(self, table: StatusTable, cells: "memoryview[float]") -> None:
        self.table = table
        self.cells = cells
        # The worker that this one is giving way to, with the time of that worker's last accept.
        self._awaited: tuple[StatusRow, float] | None = None
        self._awaited_since = self._asked_at = 0.0

    def clear(self) -> None:
        """Reset the row of a worker that has ended."""
        for at in range(_ROW_CELLS):
            self.cells[at] = 0

    def set_accepting(self, is_accepting: bool) -> None:
        """Allow or forbid the worker to accept connections."""
        self.cells[_ACCEPTING] = is_accepting

    def heartbeat(self, problem: str | None, hung_at: float) -> None:
        """Record the worker's health, and the time from which it counts as hung (0 for never)."""
        self.cells[_PROBLEM] = _PROBLEMS.index(problem)
        self.cells[_STALLED], self.cells[_HUNG_AT] = 0, hung_at

    def is_hung(self, now: float) -> bool:
        """Tell whether the worker has frozen, or one of its calls has run for too long."""
        return 0 < self.cells[_HUNG_AT] < now

    def connections(self) -> int:
        """Return how many connections the worker has."""
        return int(self.cells[_CONNECTIONS])

    def is_accepting(self) -> bool:
        return bool(self.cells[_ACCEPTING])

    def accept_delay(self) -> float:
        """Give way to a less loaded worker, and mark it as stalled if it does not accept."""
        self.cells[_STALLED] = 0
        best = min(self.table.accepting(), key=StatusRow._rank, default=self)
        # With no slack, a burst would be accepted only as fast as processes can alternate.
        slack = best.cells[_CONNECTIONS] // _SLACK
        if best is self or (slack and self._rank() <= best._rank(slack)):
            return 0.0
        now, awaited = monotonic(), (best, best.cells[_ACCEPTED_AT])
        if awaited != self._awaited or now - self._asked_at > 10 * _STALL_SECONDS:
            self._awaited, self._awaited_since = awaited, now
        elif now - self._awaited_since > _STALL_SECONDS:
            best.cells[_STALLED] = 1
        self._asked_at = now
        return _BUSY_DELAY_SECONDS if self.cells[_CONNECTIONS] else _IDLE_DELAY_SECONDS

    def set_connections(self, count: int, has_accepted: bool) -> None:
        self.cells[_CONNECTIONS] = count
        if has_accepted:
            self.cells[_ACCEPTED_AT] = monotonic()

    def _rank(self, slack: float = 0) -> tuple[float, ...]:
        """Return a sort key. The worker with the lowest accepts the next connection."""
        cells = self.cells
        return cells[_STALLED], cells[_PROBLEM], cells[_CONNECTIONS] + slack, cells[_ACCEPTED_AT]
