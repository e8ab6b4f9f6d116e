"""The threads on which user code runs."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from cortex.lib.errors import CallerGone

T = TypeVar("T")
W = TypeVar("W")


class Job(Future[T], Generic[W, T]):
    """A future that holds its work until that is taken."""

    def __init__(self, work: W) -> None:
        super().__init__()
        self._work: W | None = work

    def cancel(self) -> bool:
        """Frees the request at once: the slot that would take it from the queue may be stuck."""
        if cancelled := super().cancel():
            self._work = None
        return cancelled

    def take(self) -> W | None:
        """None if it was cancelled. Otherwise the taker is to settle it."""
        work, self._work = self._work, None
        return work if self.set_running_or_notify_cancel() else None


_Job = Job[Callable[[], Any], Any]


class _OutOfTurn(_Job):
    pass


class _Turn:
    """A lock that a busy thread cannot take again at once, as whoever waits holds the door."""

    def __init__(self) -> None:
        self._door, self._lock = threading.Lock(), threading.Lock()
        self.give_up = self._lock.release

    def take(self) -> None:
        with self._door:
            self._lock.acquire()


class Slots:
    """Unlike a ThreadPoolExecutor's, these threads cannot keep a stopping process alive."""

    def __init__(self, count: int, turn: "_Turn | None" = None) -> None:
        self.count = count
        self._turn = turn
        self._is_shared = False
        self._work: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.local()
        for index in range(count):
            threading.Thread(target=self._serve, name=f"cortex-slot-{index}", daemon=True).start()

    def for_another(self) -> "Slots":
        """For a further instance of the predictor. A lone slot promises each instance one thread,
        so it gets its own, and all take turns. It can be built there while the others serve.
        """
        if self.count > 1:
            self._is_shared = True
            return self
        self._turn = self._turn or _Turn()
        return Slots(1, self._turn)

    def close(self) -> None:
        """Ends a lone slot's thread, once its work is done. Shared slots stay."""
        if not self._is_shared:
            self._work.put(None)

    def end(self) -> None:
        """Ends every thread, once its work is done."""
        for _ in range(self.count):
            self._work.put(None)

    def out_of_turn(self, work: Callable[[], T]) -> Future[T]:
        """For a constructor."""
        job: _Job = _OutOfTurn(work)
        self._work.put(job)
        return job

    def submit(self, work: Callable[[], T]) -> Future[T]:
        job: _Job = Job(work)
        self._work.put(job)
        return job

    def follow_with(self, work: Callable[[], T]) -> Future[T]:
        """From work in a slot: more for the same slot, once that is settled and before any other.

        So it is never dropped and never piles up: it holds back the next call instead.
        """
        job: _Job = Job(work)
        self._thread.following.append(job)
        return job

    def _serve(self) -> None:
        following: list[_Job] = []
        self._thread.following = following
        while (job := self._work.get()) is not None:
            turn = None if type(job) is _OutOfTurn else self._turn
            if turn:
                turn.take()
            _run(job)
            del job  # it has the result, and with an error the call's leases
            while following:
                _run(following.pop(0))
            if turn:
                turn.give_up()


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Do the work here and now."""
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def collect(future: Future[T]) -> T:
    """Its result, once. Were it to keep an error, whose frames hold it, the body would stay too."""
    try:
        return future.result()
    except CancelledError:
        raise CallerGone from None
    finally:
        future._exception = None


def _run(job: _Job) -> None:
    if work := job.take():
        settle(job, work)
