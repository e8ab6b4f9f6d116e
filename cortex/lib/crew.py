"""The threads that take requests from their queue to the predictor.

Python runs one thread at a time, so a second that is awake only adds switches. One thread holds
the baton and takes task after task. It passes the baton on before it waits, or runs something
long that frees the GIL, and loses it if it is slow unannounced.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from cortex.lib.log import logger

# It returns true if its request goes on elsewhere, and then `leave` is called when that ends.
Task = Callable[[], bool | None]

_STALL_SECONDS = 0.01


class _Member(threading.local):
    crew: "Crew | None" = None
    bell: threading.Lock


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
        self._resumed: deque[Callable[[], None]] = deque()
        self._idle: list[threading.Lock] = []  # a thread is known by the bell that wakes it
        self._baton: threading.Lock | None = None
        self._since = 0.0  # when the baton's holder last took a task
        self._working = 0

    def __len__(self) -> int:
        return len(self._queue)

    def run(self, task: Task) -> None:
        with self._lock:
            self._queue.append(task)
            if self._baton is None or monotonic() > self._since + _STALL_SECONDS:
                self._pass_baton()

    def resume(self, work: Callable[[], None]) -> None:
        """More for a request that has its room. It goes before any task."""
        with self._lock:
            self._resumed.append(work)
            if self._baton is None:
                self._pass_baton()

    def leave(self) -> None:
        with self._lock:
            self._room += 1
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
        freed = False
        while True:
            with self._lock:
                self._room += freed
                task, freed = self._take(bell)
                if task is None:
                    if len(self._idle) >= self._most_idle:
                        return
                    self._idle.append(bell)
            if task is None:
                bell.acquire()
                continue
            try:
                freed = not task() and freed
            except Exception as error:
                logger.error("a request could not be answered", exc_info=error)

    def _take(self, bell: threading.Lock) -> tuple[Task | None, bool]:
        """The next, and whether it has taken room."""
        if self._baton is bell or self._baton is None:
            self._baton, self._since = bell, monotonic()
            if self._resumed:
                return self._resumed.popleft(), False
            if self._queue and self._room > 0:
                self._room -= 1
                return self._queue.popleft(), True
            self._baton = None
        self._working -= 1
        return None, False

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
    if (crew := _own.crew) is not None:
        crew._step_aside(0, 0)


@contextmanager
def waiting(*, indefinitely: bool = False) -> Iterator[None]:
    """The same, around a wait. A stream lasts as long as it likes, so it gives up its room too."""
    if (crew := _own.crew) is None:
        yield
        return
    crew._step_aside(1, indefinitely)
    try:
        yield
    finally:
        crew._step_back(indefinitely)
