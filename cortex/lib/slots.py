"""The threads on which user code runs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class _Job(Future[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self.work: Callable[[], T] | None = work

    def cancel(self) -> bool:
        """Frees the request at once: the slot that would take it from the queue may be stuck."""
        if cancelled := super().cancel():
            self.work = None
        return cancelled

    def run(self) -> None:
        work, self.work = self.work, None
        if work is not None:
            settle(self, work)


class Slots:
    """Unlike a ThreadPoolExecutor's, these threads cannot keep a stopping process alive."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._work: SimpleQueue[_Job[Any]] = SimpleQueue()
        self._thread = threading.local()
        for index in range(count):
            threading.Thread(target=self._serve, name=f"cortex-slot-{index}", daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._work.put(job := _Job(work))
        return job

    def follow_with(self, work: Callable[[], T]) -> Future[T]:
        """From work in a slot: more for the same slot, once that is settled and before any other.

        So it is never dropped and never piles up: it holds back the next call instead.
        """
        self._thread.following.append(job := _Job(work))
        return job

    def _serve(self) -> None:
        following: list[_Job[Any]] = []
        self._thread.following = following
        while True:
            (following.pop(0) if following else self._work.get()).run()


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Do the work here and now, unless the future was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
