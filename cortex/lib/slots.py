"""The threads on which user code runs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Slots:
    """Unlike a ThreadPoolExecutor's, these threads cannot keep a stopping process alive."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._work: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._thread = threading.local()
        for index in range(count):
            threading.Thread(target=self._serve, name=f"cortex-slot-{index}", daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work.put((future, work))
        return future

    def follow_with(self, work: Callable[[], T]) -> Future[T]:
        """From work in a slot: more for the same slot, once that is settled and before any other.

        So it is never dropped and never piles up: it holds back the next call instead.
        """
        future: Future[T] = Future()
        self._thread.following.append((future, work))
        return future

    def _serve(self) -> None:
        following: list[tuple[Future[Any], Callable[[], Any]]] = []
        self._thread.following = following
        while True:
            settle(*(following.pop(0) if following else self._work.get()))


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Do the work here and now, unless the future was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
