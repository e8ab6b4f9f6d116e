"""The process's one asyncio loop, so that whatever user code makes on it works in every call."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from cortex.lib.slots import settle

T = TypeVar("T")

_lock = threading.Lock()  # guards _loop
_loop: asyncio.AbstractEventLoop | None = None


def before_the_loop(work: Callable[[], T]) -> T:
    """Starts the loop, with `work` done first on its thread: so that may call `asyncio.run`."""
    with _lock:
        done = _start(work)
    return done.result()


def running_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if _loop is None:
            _start(lambda: None)
    assert _loop is not None
    return _loop


def wait_for(begin: Callable[[], Awaitable[T]]) -> T:
    """From another thread, whose context variables the awaitable sees."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await begin(), None
        except BaseException as error:  # sys.exit() would end the loop
            return None, error

    value: T
    value, error = asyncio.run_coroutine_threadsafe(outcome(), running_loop()).result()
    if error is not None:
        raise error
    return value


def _start(first: Callable[[], T]) -> Future[T]:
    global _loop
    _loop = loop = asyncio.new_event_loop()
    done: Future[T] = Future()

    def run() -> None:
        asyncio.set_event_loop(loop)
        settle(done, first)
        asyncio.set_event_loop(loop)
        loop.run_forever()

    threading.Thread(target=run, name="cortex-event-loop", daemon=True).start()
    return done
