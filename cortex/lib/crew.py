"""The threads that take requests from their queue to the predictor.

Python runs one thread at a time, so a second that is awake only adds switches. One thread holds
the baton and takes task after task. It passes the baton on before it waits, or runs something
long that frees the GIL, and loses it if it is slow unannounced.

A request goes through in steps, and each step is taken for a round of requests before the next.
The code of one step fits the processor's caches, where that of a whole request does not.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from cortex.lib.log import logger

# A step. It returns true if its request goes on, with one that is given to `resume`.
Task = Callable[[], bool | None]

_STALL_SECONDS = 0.01
ROUND = 32
QUICK_SECONDS = 0.0002  # work this short is over before another thread could be woken


class _Member(threading.local):
    crew: "Crew | None" = None
    bell: Any = False
    is_waiting = False


_own = _Member()


class Crew:
    """At most `lanes` threads work at once, and at most `room` requests are under way.

    The room bounds memory: a request that has been decoded is larger than one that waits here.
    """

    def __init__(self, lanes: int, room: int) -> None:
        self.lanes = lanes
        self._lock = threading.Lock()  # guards all below
        self._room = room  # what is left of it
        self._most_idle = room
        self._queue: deque[Task] = deque()
        self._resumed: deque[Task] = deque()
        self._idle: list[threading.Lock] = []  # a thread is known by the bell that wakes it
        self._baton: threading.Lock | None = None
        self._since = 0.0  # when the baton's holder last took a task
        self._working = 0
        self._is_filling = False

    def __len__(self) -> int:
        return len(self._queue)

    def run(self, task: Task) -> None:
        with self._lock:
            self._queue.append(task)
            if self._baton is None or monotonic() > self._since + _STALL_SECONDS:
                self._pass_baton()

    def resume(self, task: Task) -> None:
        """A further step of a request that has its room."""
        self._resumed.append(task)
        if self._baton is not _own.bell:  # or this thread will come to it
            with self._lock:
                if self._baton is None:
                    self._pass_baton()

    def withdraw(self, task: Task) -> bool:
        """False if a thread has taken it."""
        with self._lock, suppress(ValueError):
            self._queue.remove(task)
            return True
        return False

    def check(self, now: float) -> None:
        """To be called now and then, for when no new task comes to notice a slow one."""
        with self._lock:
            if self._baton is None or now > self._since + _STALL_SECONDS:
                self._pass_baton()

    def _pass_baton(self) -> None:
        self._baton = None
        if self._working < self.lanes and (self._resumed or (self._queue and self._room > 0)):
            if self._idle:
                (bell := self._idle.pop()).release()
            else:
                (bell := threading.Lock()).acquire()
                threading.Thread(None, self._serve, "cortex-crew", (bell,), daemon=True).start()
            self._baton, self._since = bell, monotonic()
            self._working += 1

    def _serve(self, bell: threading.Lock) -> None:
        _own.crew, _own.bell = self, bell
        goes_on: bool | None = True
        while True:
            with self._lock:
                if not goes_on:
                    self._room += 1
                    self._is_filling = False  # or those that end in one step could starve the round
                if (task := self._take(bell)) is None:
                    if len(self._idle) >= self._most_idle:
                        return
                    self._idle.append(bell)
            try:
                goes_on = bell.acquire() if task is None else task()
            except BaseException as error:
                goes_on = False
                logger.error("a request could not be answered", exc_info=error)

    def _take(self, bell: threading.Lock) -> Task | None:
        if self._baton is bell or self._baton is None:
            self._baton, self._since = bell, monotonic()
            resumed = self._resumed
            may_begin = not resumed or (self._is_filling and len(resumed) < ROUND)
            if may_begin and self._queue and self._room > 0:
                self._is_filling = True
                self._room -= 1
                return self._queue.popleft()
            self._is_filling = False
            if resumed:
                return resumed.popleft()
            self._baton = None
        self._working -= 1
        return None

    def _step_aside(self, lanes: int, room: int) -> None:
        with self._lock:
            self._working -= lanes
            self._room += room
            if self._baton is _own.bell or self._baton is None:
                self._pass_baton()

    def _step_back(self, room: int) -> None:
        with self._lock:
            self._working += 1
            self._room -= room


def let_another_work() -> None:
    """Before something long that frees the GIL. On a thread of no crew it does nothing."""
    if (crew := _own.crew) is not None and not _own.is_waiting:
        crew._step_aside(0, 0)


@contextmanager
def waiting(*, indefinitely: bool = False) -> Iterator[None]:
    """The same, around a wait. A stream lasts as long as it likes, so it gives up its room too."""
    if (crew := _own.crew) is None or _own.is_waiting:
        yield
        return
    crew._step_aside(1, indefinitely)
    _own.is_waiting = True
    try:
        yield
    finally:
        _own.is_waiting = False
        crew._step_back(indefinitely)
