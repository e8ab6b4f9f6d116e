"""A pool of daemon threads, which cannot keep a stopping process alive as the standard one can."""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from cortex.lib.log import logger

T = TypeVar("T")

_MOST_IDLE = 32


class ThreadPool:
    """Runs tasks in the order of their arrival. Threads start as needed, up to `most`."""

    def __init__(self, name: str, most: float = math.inf) -> None:
        self._name = name
        self._lock = threading.Lock()  # guards all below
        self._unstarted = most
        self._tasks: deque[Callable[[], object]] = deque()
        self._idle: list[threading.Lock] = []  # each idle thread waits for its lock's release
        self._most_idle = _MOST_IDLE

    def start(self, task: Callable[..., object], *arguments: object) -> None:
        """Run a task that nobody waits for. An exception from it is logged."""
        with self._lock:
            self._tasks.append(partial(task, *arguments))
            if self._idle:
                self._idle.pop().release()
            elif self._unstarted:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._unstarted -= 1

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Run a task, and return the future of its result."""
        future = Future[T]()
        self.start(fulfil, future, task)
        return future

    def close(self) -> None:
        """End each thread as soon as it has nothing to do."""
        with self._lock:
            self._most_idle = 0
            while self._idle:
                self._idle.pop().release()

    def _work(self) -> None:
        (wake := threading.Lock()).acquire()
        while True:
            with self._lock:
                if self._tasks:
                    task = self._tasks.popleft()
                elif len(self._idle) < self._most_idle:
                    self._idle.append(wake)
                    task = wake.acquire
                else:
                    self._unstarted += 1
                    return
            try:
                task()
            except BaseException as error:
                logger.error("a task of %s failed", self._name, exc_info=error)


def fulfil(future: Future[T], task: Callable[[], T]) -> None:
    """Run a task on this thread, and give the future its result or its exception."""
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
