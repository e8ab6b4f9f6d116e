"""Runs a predictor's async code and Starlette responses on an event loop.

A predictor keeps to one loop, so that whatever it makes there, such as a client, works in every
call. Each API's class has its own, so that one which blocks holds up neither the other APIs nor
those that it calls. Loops go by name, and the one with no name is for all other code.
"""

import asyncio
import math
import re
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from cortex.core.context import GONE_SECONDS, RawResponse, RequestContext
from cortex.lib.errors import PredictorError, UnwritableResult
from cortex.lib.log import log_failure, logger, user_traceback
from cortex.lib.threads import fulfil
from cortex.lib.wording import quote

T = TypeVar("T")
_Step = tuple[Callable[[], Awaitable[Any]], Future[Any]]
_Track = Callable[[Future[Any]], None]  # gets work that may outlast its request

# A file up to this size is read before the next call, which may write to the same path.
MAX_FILE_READ_AT_ONCE = 16 * 1024**2

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")
_PLACE = "the response"

_lock = threading.Lock()  # guards _loops
_loops: dict[str, asyncio.AbstractEventLoop] = {}


def before_the_loop(work: Callable[[], T], name: str = "") -> T:
    """Run `work` on the loop's thread before the loop starts, so that it may use `asyncio.run`.

    If the loop is running already, `work` runs on this thread, with that as its current loop.
    """
    with _lock:
        done = None if name in _loops else _start_loop(name, work)
    if done is not None:
        return done.result()
    asyncio.set_event_loop(_loops[name])
    try:
        return work()
    finally:
        asyncio.set_event_loop(None)


def running_loop(name: str = "") -> asyncio.AbstractEventLoop:
    """Return the loop of that name, and start it if need be."""
    with _lock:
        if name not in _loops:
            _start_loop(name, lambda: None)
    return _loops[name]


class TaskRunner:
    """Awaits one thing after another on behalf of another thread, with its context variables.

    All run in one task, as a timeout or a span may stay open across an async generator's `yield`.
    """

    def __init__(self, loop: str = "") -> None:
        self._cancelled: BaseException | None = None  # a cancellation that came between two steps
        self._loop = running_loop(loop)
        self._steps: asyncio.Queue[_Step | None] = asyncio.Queue()
        # The loop holds only a weak reference to a task.
        self._task = asyncio.run_coroutine_threadsafe(self._serve(), self._loop)

    def wait_for(self, begin: Callable[[], Awaitable[T]]) -> T:
        """Call `begin` on the loop, await what it returns, and return the result."""
        done: Future[T] = Future()
        self._loop.call_soon_threadsafe(self._steps.put_nowait, (begin, done))
        return done.result()

    def advance(self, source: AsyncGenerator[Any], end: object) -> Any:
        """Return an async generator's next chunk, or `end` if it has no more."""

        async def step() -> Any:
            cancelled, self._cancelled = self._cancelled, None
            try:
                return await (source.athrow(cancelled) if cancelled else source.asend(None))
            except StopAsyncIteration:
                return end

        return self.wait_for(step)

    def close(self) -> None:
        """End the task once its steps are done."""
        self._loop.call_soon_threadsafe(self._steps.put_nowait, None)

    async def _serve(self) -> None:
        while True:
            try:
                if (step := await self._steps.get()) is None:
                    return
            except asyncio.CancelledError as error:
                self._cancelled = error
                continue
            begin, done = step
            try:
                done.set_result(await begin())
            except BaseException as error:  # sys.exit() would end the loop
                done.set_exception(error)


def _start_loop(name: str, first: Callable[[], T]) -> Future[T]:
    """Start the loop's thread, which calls `first` before the loop runs. The lock must be held."""
    _loops[name] = loop = asyncio.new_event_loop()
    done: Future[T] = Future()

    def run() -> None:
        asyncio.set_event_loop(loop)
        fulfil(done, first)
        asyncio.set_event_loop(loop)  # again, as `asyncio.run` unsets it
        while True:
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:  # asyncio lets these two through
                logger.error("a task of the predictor's failed:\n%s", user_traceback(error))

    threading.Thread(target=run, name="cortex-event-loop", daemon=True).start()
    return done


def read_response(response: Any, request: RequestContext, track: _Track) -> RawResponse:
    """Return the status, headers and body of a Starlette response.

    A stream starts only when its first chunk is asked for.
    """
    if hasattr(response, "body") and response.background is None:
        return _checked_response(response.status_code, response.raw_headers, bytes(response.body))
    messages = _asgi_messages(response, request, track)
    if hasattr(response, "body_iterator"):
        return _checked_response(response.status_code, response.raw_headers, _body_chunks(messages))
    start = next(messages)
    chunks = _body_chunks(messages)
    raw = _checked_response(start["status"], start.get("headers", ()), chunks)
    length = dict(raw.headers).get("content-length", "")
    if not length.isdecimal() or int(length) > MAX_FILE_READ_AT_ONCE:
        return raw
    return RawResponse(raw.status, raw.headers, b"".join(chunks))


def _checked_response(status: object, headers: Any, body: bytes | Generator[bytes]) -> RawResponse:
    if not isinstance(status, int) or not 200 <= status <= 599:
        raise UnwritableResult(f"the response's status is {quote(status)}; use 200 to 599")
    texts = [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in headers]
    for name, value in texts:
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
            raise UnwritableResult(f"the response's header {quote(name)} has a forbidden character")
    return RawResponse(int(status), texts, body)


def _body_chunks(messages: Generator[Mapping[str, Any]]) -> Generator[bytes]:
    try:
        for each in messages:
            if each.get("body"):
                yield bytes(each["body"])
    finally:
        messages.close()


def _asgi_messages(
    response: Any, request: RequestContext, track: _Track
) -> Generator[Mapping[str, Any]]:
    """Run a response as an ASGI app, and yield its messages up to the end of the body.

    Its background task goes on afterwards. Closing the generator early cancels both.
    """
    queue: asyncio.Queue[Any] = asyncio.Queue(1)  # a slow caller slows the stream
    ranges = [(name, request.headers.get(name)) for name in ("range", "if-range")]
    scope = {
        "type": "http",
        "method": "POST",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "headers": [(name.encode(), value.encode("latin-1")) for name, value in ranges if value],
    }

    async def run_response() -> None:
        answered = False

        async def send(message: Mapping[str, Any]) -> None:
            nonlocal answered
            answered = _is_last(message)
            await queue.put(message)

        try:
            await response(scope, asyncio.Event().wait, send)
            failure = PredictorError(_PLACE, RuntimeError("it ended before its body did"))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            failure = PredictorError("the background task" if answered else _PLACE, error)
            if answered:
                log_failure(failure, request.id)
        if not answered:
            await queue.put(failure)

    loop = running_loop(request.predictor.loop)
    task = asyncio.run_coroutine_threadsafe(run_response(), loop)
    track(task)
    finished, unsent = False, math.inf  # the bytes left of its Content-Length, if it has one
    try:
        while not finished:
            next_message = asyncio.run_coroutine_threadsafe(queue.get(), loop)
            while not futures.wait([next_message], GONE_SECONDS).done:
                if request.is_gone and unsent > 0:  # leaving with the whole body is no error
                    next_message.cancel()
                    raise request.why_gone()
            message = next_message.result()
            if isinstance(message, PredictorError):
                raise message
            if (length := dict(message.get("headers", ())).get(b"content-length", b"")).isdigit():
                unsent = int(length)
            finished, unsent = _is_last(message), unsent - len(message.get("body", b""))
            yield message
    finally:
        if not finished:
            task.cancel()


def _is_last(message: Mapping[str, Any]) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")
