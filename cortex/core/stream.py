"""Carries a generator's chunks from the thread that makes them to the thread that sends them."""

import math
from collections.abc import Generator
from contextlib import suppress
from queue import Empty, Full, Queue
from time import monotonic
from typing import Any

from cortex.core.activity import Activity
from cortex.core.context import GONE_SECONDS, RequestContext
from cortex.core.predictor.tracebacks import log_failure
from cortex.lib.errors import HTTPError, PredictorError, TimedOut, TooSlow

_END = object()


class Stream:
    """One generator's chunks. `begin` and `produce` are for the executor's thread."""

    def __init__(
        self,
        source: Generator[Any],
        context: RequestContext,
        activity: Activity,
        timeout: float | None,
    ) -> None:
        self._source = source
        self._context = context
        self._activity = activity
        self._timeout = timeout
        self._made: Queue[Any] = Queue(1)  # a slow caller slows the generator
        self._has_ended = False
        self._failure: HTTPError | None = None

    def begin(self) -> Generator[Any]:
        """Make the first chunk, so that an early failure gets its status, and return them all."""
        try:
            return self._chunks(self._next())
        except BaseException:
            self._close()
            raise

    def produce(self) -> HTTPError | None:
        """Make the other chunks as they are read. Return the error that broke it off, if any."""
        try:
            while not self._context.is_gone:
                self._context.deadline = self._timeout and monotonic() + self._timeout
                if (chunk := self._next()) is _END:
                    break
                self._hand_on(chunk)
            else:
                raise self._context.why_gone()
        except HTTPError as error:
            self._failure = error
        except BaseException as error:
            self._failure = PredictorError("the stream", error)
        self._has_ended = True
        with suppress(Full):
            self._made.put_nowait(_END)
        self._close()
        return self._failure

    def _next(self) -> Any:
        """Serialised before the generator goes on, as it may reuse what it has yielded."""
        chunk = self._activity.run(self._context, next, self._source, _END)
        serialise = self._context.serialise_chunk
        return chunk if chunk is _END or serialise is None else serialise(chunk)

    def _hand_on(self, chunk: object) -> None:
        deadline = monotonic() + (self._timeout or math.inf)
        while not self._context.is_gone:
            with suppress(Full):
                self._made.put(chunk, timeout=GONE_SECONDS)
                return
            if monotonic() > deadline:
                raise TooSlow("the stream was not read within the time limit (limits.timeout)")

    def _close(self) -> None:
        try:
            self._activity.run(self._context, self._source.close)
        except HTTPError as error:
            log_failure(error, self._context.id)

    def _chunks(self, chunk: Any) -> Generator[Any]:
        try:
            while chunk is not _END:
                yield chunk
                chunk = self._take()
            if self._failure:
                raise self._failure
        finally:
            self._context.is_gone = True
            with suppress(Empty):
                self._made.get_nowait()  # wakes the executor's thread

    def _take(self) -> Any:
        deadline = monotonic() + (self._timeout or math.inf)
        while (left := deadline - monotonic()) > 0:
            if self._has_ended and self._made.empty():
                return _END
            with suppress(Empty):
                return self._made.get(timeout=min(left, GONE_SECONDS))
            if self._context.is_gone:
                raise self._context.why_gone()
        raise TimedOut("no further chunk within the time limit (limits.timeout)")
