"""Runs work on daemon threads, which cannot keep a stopping process alive.

The standard `ThreadPoolExecutor` joins its threads at exit, so one stuck call would block a stop.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from cortex.lib.log import logger

T = TypeVar("T")

_MAX_IDLE = 32  # further threads of a pool end when they have nothing to do


class WorkQueue(ABC):
    """Starts threads as work arrives, up to `max_threads`, and wakes idle ones first."""

    def __init__(self, name: str, max_threads: float = math.inf) -> None:
        self._name = name
        self._lock = threading.Lock()  # guards all below, and a subclass's queue
        self._unstarted = max_threads
        self._idle: list[threading.Lock] = []  # each idle thread waits for its lock's release
        self._is_closed = False

    def close(self) -> None:
        """End each thread as soon as it has nothing to do."""
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().release()

    def _wake(self) -> bool:
        """Wake or start one thread, with the lock held. Return False if all are busy."""
        if self._idle:
            self._idle.pop().release()  # the one that ran last, whose memory is still in cache
        elif self._unstarted:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._unstarted -= 1
        else:
            return False
        return True

    @abstractmethod
    def _work(self) -> None:
        """Take work and run it, until this thread is no longer needed."""


class ThreadPool(WorkQueue):
    """Runs tasks in the order of their arrival."""

    def __init__(self, name: str, max_threads: float = math.inf) -> None:
        super().__init__(name, max_threads)
        self._tasks: deque[Callable[[], object]] = deque()

    def start(self, task: Callable[..., object], *arguments: object) -> None:
        """Run a task that nobody waits for. An exception from it is logged."""
        with self._lock:
            self._tasks.append(partial(task, *arguments))
            self._wake()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Run a task, and return the future of its result."""
        future = Future[T]()
        self.start(fulfil, future, task)
        return future

    def _work(self) -> None:
        (wake := threading.Lock()).acquire()
        while True:
            with self._lock:
                if self._tasks:
                    task = self._tasks.popleft()
                elif len(self._idle) < _MAX_IDLE and not self._is_closed:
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
