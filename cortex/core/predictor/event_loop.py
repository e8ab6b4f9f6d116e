"""The process's one asyncio loop, so that whatever user code makes on it works in every call."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from cortex.core.predictor.tracebacks import user_traceback
from cortex.lib.log import logger
from cortex.lib.threads import fulfil

T = TypeVar("T")
_Step = tuple[Callable[[], Awaitable[Any]], Future[Any]]

_lock = threading.Lock()  # guards _loop
_loop: asyncio.AbstractEventLoop | None = None


def before_the_loop(work: Callable[[], T]) -> T:
    """Starts the loop, with `work` done first on its thread: so that may call `asyncio.run`.

    If the loop is serving already, `work` is done here, with that as this thread's loop.
    """
    with _lock:
        done = _start(work) if _loop is None else None
    if done is not None:
        return done.result()
    asyncio.set_event_loop(_loop)
    try:
        return work()
    finally:
        asyncio.set_event_loop(None)


def running_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if _loop is None:
            _start(lambda: None)
    assert _loop is not None
    return _loop


class Runner:
    """Awaits one thing after another for another thread, whose context variables they see.

    All in one task, as a timeout or a span may stay open across an async generator's `yield`.
    """

    def __init__(self) -> None:
        self._cancelled: BaseException | None = None  # between two steps
        self._loop = running_loop()
        self._steps: asyncio.Queue[_Step | None] = asyncio.Queue()
        self._task = asyncio.run_coroutine_threadsafe(self._serve(), self._loop)

    def wait_for(self, begin: Callable[[], Awaitable[T]]) -> T:
        done: Future[T] = Future()
        self._loop.call_soon_threadsafe(self._steps.put_nowait, (begin, done))
        return done.result()

    def advance(self, source: AsyncGenerator[Any], end: object) -> Any:
        async def step() -> Any:
            cancelled, self._cancelled = self._cancelled, None
            try:
                return await (source.athrow(cancelled) if cancelled else source.asend(None))
            except StopAsyncIteration:
                return end

        return self.wait_for(step)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._steps.put_nowait, None)

    async def _serve(self) -> None:
        while True:
            try:
                if (step := await self._steps.get()) is None:
                    return
            except asyncio.CancelledError as error:
                self._cancelled = error
                continue
            try:
                step[1].set_result(await step[0]())
            except BaseException as error:  # sys.exit() would end the loop
                step[1].set_exception(error)


def _start(first: Callable[[], T]) -> Future[T]:
    global _loop
    _loop = loop = asyncio.new_event_loop()
    done: Future[T] = Future()

    def run() -> None:
        asyncio.set_event_loop(loop)
        fulfil(done, first)
        asyncio.set_event_loop(loop)
        while True:
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:  # asyncio lets these two through
                logger.error("a task of the predictor's failed:\n%s", user_traceback(error))

    threading.Thread(target=run, name="cortex-event-loop", daemon=True).start()
    return done
