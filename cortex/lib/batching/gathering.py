"""Who goes into a batch, and how long it waits for more."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from cortex.lib.crew import waiting
from cortex.lib.spec.api_spec import BatchingSpec

T = TypeVar("T")

# For one more arrival. A shorter wait than the first costs more than it could save.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.00002, 0.005
_HANDOVER = 0.0001  # for another thread to bring in a request that has arrived
_MOST_MISSES = 7
_FORGETTING = 1.1  # a least time may rise by so much with each run


class RunTimes:
    """The least that batches of each size have lately taken."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}

    def add(self, count: int, seconds: float) -> None:
        self._seconds[count] = min(seconds, self._seconds.get(count, seconds) * _FORGETTING)

    def longest(self) -> float:
        return max(self._seconds.values(), default=0.0)

    def fixed(self) -> float:
        """What a run costs however small it is, and so what one fewer run saves."""
        if not self._seconds:
            return 0.0
        few, short = min(self._seconds.items())
        # The least, as a run that was slowed may be the only one of its size there will ever be.
        each = [(long - short) / (n - few) for n, long in self._seconds.items() if n > few]
        if not each:
            return short / 2  # a guess, until a second size tells
        return min(short, short - few * min(each))


class Batch(Generic[T]):
    def __init__(self, company: Callable[[], int]) -> None:
        self.members: list[T] = []
        self.size = 0
        self.opened = monotonic()
        self.company = company


class Gatherer(Generic[T]):
    """Of requests that can run together. Whoever opens a batch closes it, runs it and says so.

    With `in_turns`, a batch goes on filling while the one before it runs.
    """

    def __init__(self, spec: BatchingSpec, most: int, *, in_turns: bool) -> None:
        self._max_wait = spec.max_wait
        self.most = most
        self._in_turns = in_turns
        self._changed = threading.Condition(threading.Lock())  # guards all below
        self._open: Batch[T] | None = None
        self._times = RunTimes()
        self._running = 0  # members of closed batches
        self._crowd = 0  # how many requests there were when the last batch ended
        self._misses = 0  # batches in a row that waited and stayed alone
        self._rest = 0  # batches that are not to wait, because of those

    def follow(self, member: T, size: int) -> bool:
        """Joins the open batch, if there is one with room."""
        with self._changed:
            return self._add(member, size)

    def join(self, member: T, size: int, company: Callable[[], int]) -> Batch[T] | None:
        """The same, or else opens a batch. `company` counts the other requests that could come."""
        with self._changed:
            if self._add(member, size):
                return None
            self._open = batch = Batch[T](company)
            self._changed.notify_all()
            self._add(member, size)
            return batch

    def close(self, batch: Batch[T]) -> list[T]:
        with waiting(), self._changed:
            if self._in_turns and self._running:
                self._changed.wait_for(
                    lambda: self._open is not batch or not self._running, 2 * self._times.longest()
                )
            if (left := batch.opened + self._max_wait - monotonic()) > 0:
                self._changed.wait_for(lambda: self._open is not batch, left)
            if self._rest:
                self._rest -= 1
            else:
                self._linger(batch)
            if self._open is batch:
                self._open = None
            self._running += len(batch.members)
        return batch.members

    def timed(self, count: int, seconds: float) -> None:
        with self._changed:
            self._times.add(count, seconds)

    def ended(self, batch: Batch[T]) -> None:
        with self._changed:
            self._running -= len(batch.members)
            self._crowd = batch.company() + 1
            self._changed.notify_all()

    def _add(self, member: T, size: int) -> bool:
        if (batch := self._open) is None or batch.size + size > self.most:
            return False
        batch.members.append(member)
        batch.size += size
        if batch.size >= self.most:
            self._open = None
        if self._open is None or not self._are_coming(batch):
            self._changed.notify_all()
        return True

    def _are_coming(self, batch: Batch[T]) -> bool:
        return batch.company() + 1 - self._running > len(batch.members)

    def _linger(self, batch: Batch[T]) -> None:
        """While requests keep coming, and each within the time that it saves."""
        saving, count = min(self._times.fixed(), _LONGEST_WAIT), 0
        while self._open is batch and len(batch.members) > count:
            count = len(batch.members)
            if self._are_coming(batch):  # they are in this process, so it is not idle meanwhile
                seconds = max(saving, _HANDOVER)
            elif 1 < count < self._crowd:  # callers may be on their way back; all here wait
                seconds = saving / count
            else:
                break
            if seconds < _SHORTEST_WAIT:
                break
            self._changed.wait(seconds)
            self._misses = min(self._misses + 1, _MOST_MISSES) if len(batch.members) == 1 else 0
            self._rest = 2**self._misses // 2 - bool(self._misses)
