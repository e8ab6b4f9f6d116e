"""Makes every signal to stop unwind like Ctrl-C, so that a server that was started is stopped."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interruptible() -> AbstractContextManager[None]:
    return _handled_by(signal.default_int_handler)


@contextmanager
def postponed_interruption() -> Iterator[Callable[[], bool]]:
    """For code that an exception must not cut in two. It can ask whether one is waiting."""
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number)):
        yield lambda: bool(received)
    if received:
        raise KeyboardInterrupt


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    heeded = (each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN)  # nohup
    before = {each: signal.signal(each, handler) for each in heeded}
    try:
        yield
    finally:
        for each, previous in before.items():
            signal.signal(each, previous)
