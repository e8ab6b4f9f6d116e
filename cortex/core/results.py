"""Turns what a predictor has returned into a request's result, before its next call begins."""

import math
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from queue import Empty, Full, Queue
from threading import get_ident
from time import monotonic
from types import GeneratorType
from typing import Any

from msgspec.structs import replace

from cortex.config.spec import ApiSpec
from cortex.core.context import (
    GONE_SECONDS,
    PREDICT,
    PREDICT_STREAM,
    Native,
    RawResponse,
    RequestContext,
    Result,
    Streamed,
)
from cortex.lib.errors import (
    CallerGone,
    HTTPError,
    PredictorError,
    TimedOut,
    TooSlow,
    UnknownOperation,
)
from cortex.lib.log import log_failure
from cortex.lib.threads import fulfil

Outcomes = list[tuple[RequestContext, Result | BaseException]]
# What the same thread does once the outcomes are delivered, and before it takes other requests.
Afterwards = list[Callable[[], object]]

_TRACKED = (PREDICT, PREDICT_STREAM)
_NOT_PLAIN = frozenset({GeneratorType, Streamed, RawResponse, Native})
_END_OF_STREAM = object()


class ResultWriter:
    """Tracks and serialises returned values, starts streams, and ends each request's leases."""

    def __init__(
        self,
        spec: ApiSpec,
        track: Callable[[object], Sequence[str] | Sequence[float]],
        activity: "Activity",
        background: "Background",
    ) -> None:
        self._timeout = spec.limits.timeout
        self._track = track if spec.tracker else None
        self._activity = activity
        self._background = background

    def write(
        self,
        requests: Sequence[RequestContext],
        values: Sequence[Any],
        outcomes: Outcomes,
        afterwards: Afterwards,
    ) -> None:
        """Add the outcome of each request of one call, given the values that it returned."""
        first = requests[0]
        seconds, version = monotonic() - first.since, _version_used(first)
        for context, value in zip(requests, values, strict=True):
            context.timings.predict += seconds
            try:
                outcomes.append((context, self._result(context, value, version, afterwards)))
            except BaseException as error:  # a result's own code may call sys.exit
                outcomes.append((context, self.fail(context, error)))

    def fail(self, context: RequestContext, error: BaseException) -> BaseException:
        """End a request's leases, which the error's traceback would keep, and return the error."""
        context.timings.predict = context.timings.predict or monotonic() - context.since
        context.end(has_failed=not isinstance(error, CallerGone | TooSlow))
        return error

    def _result(
        self, context: RequestContext, value: Any, version: str | None, afterwards: Afterwards
    ) -> Result:
        """Track and serialise one returned value, and schedule what has to follow its delivery."""
        returned, timings = value, context.timings
        if context.served is not None:
            context.served.version = version
        if type(value) is GeneratorType:
            value = self._start_stream(context, value, afterwards)
            timings.predict, version = monotonic() - context.since, _version_used(context)
        started = monotonic()
        if context.rollout_samples and context.deadline and started > context.deadline:
            context.count(None)  # a failure for the rollout, as the caller has had a 504
        if context.waited:
            # Waiting for a model's batch counts as queueing. It is capped, as the waits of a call's
            # several threads may overlap.
            waited = min(context.waited, max(timings.predict - timings.model, 0))
            timings.queue, timings.predict = timings.queue + waited, timings.predict - waited
        if context.debug:
            context.show("prediction", value)
        is_stream = type(value) is Streamed
        tracked: Sequence[str] | Sequence[float] = ()
        if (self._track or context.observation) and not is_stream and context.operation in _TRACKED:
            plain = context.to_track or (value.value if type(value) is Native else value)
            if self._track:
                tracked = self._track(plain)
            if context.observation:
                context.observation.add_result(plain)
        body_ends_leases = False
        if type(value) is not dict and _is_starlette_response(value):
            from cortex.core.predictor.async_code import read_response  # asyncio is heavy

            value = read_response(value, context, self._background.add)
            if body_ends_leases := not isinstance(value.body, bytes):
                value = replace(value, body=_with_leases(value.body, context))
        if context.serialise is not None:
            value = context.serialise(value)
        timings.encode = monotonic() - started
        if has_post_predict := context.handler.after and context.is_live:
            self._background.add(done := Future[None]())
            after = partial(self._activity.run, context, call_after, context, returned)
            afterwards.append(partial(fulfil, done, after))
        if not body_ends_leases:
            if is_stream or has_post_predict:  # either may still use the models
                afterwards.append(partial(context.end, timings.predict))
            else:
                context.end(timings.predict)
        return Result(value, version, tracked)

    def _start_stream(
        self, context: RequestContext, source: Generator[Any], afterwards: Afterwards
    ) -> Streamed:
        """Start a stream. It keeps this thread, as the predictor's state may be in use in it."""
        if context.serialise and not context.serialise_chunk:
            source.close()
            raise UnknownOperation("the predictor streams its result, and this route cannot")
        stream = ResultStream(source, context, self._activity, self._timeout)
        chunks = stream.begin()
        afterwards.append(partial(self._produce, context, stream))
        if context.served is not None:
            context.served.version = _version_used(context)
        return Streamed(chunks)

    def _produce(self, context: RequestContext, stream: "ResultStream") -> None:
        if failure := stream.produce():
            self.fail(context, failure)


class ResultStream:
    """Carries a generator's chunks from the executor's thread to the thread that sends them."""

    def __init__(
        self,
        source: Generator[Any],
        context: RequestContext,
        activity: "Activity",
        timeout: float | None,
    ) -> None:
        self._source = source
        self._context = context
        self._activity = activity
        self._timeout = timeout
        self._handoff: Queue[Any] = Queue(1)  # a slow caller slows the generator
        self._has_ended = False
        self._failure: HTTPError | None = None

    def begin(self) -> Generator[Any]:
        """Make the first chunk, so that an early failure gets its status. Return all chunks."""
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
                if (chunk := self._next()) is _END_OF_STREAM:
                    break
                self._put(chunk)
            else:
                raise self._context.why_gone()
        except HTTPError as error:
            self._failure = error
        except BaseException as error:
            self._failure = PredictorError("the stream", error)
        self._has_ended = True
        with suppress(Full):
            self._handoff.put_nowait(_END_OF_STREAM)
        self._close()
        return self._failure

    def _next(self) -> Any:
        """Make and serialise one chunk, before the generator can reuse what it has yielded."""
        chunk = self._activity.run(self._context, next, self._source, _END_OF_STREAM)
        serialise = self._context.serialise_chunk
        return chunk if chunk is _END_OF_STREAM or serialise is None else serialise(chunk)

    def _put(self, chunk: object) -> None:
        deadline = monotonic() + (self._timeout or math.inf)
        while not self._context.is_gone:
            with suppress(Full):
                self._handoff.put(chunk, timeout=GONE_SECONDS)
                return
            if monotonic() > deadline:
                raise TooSlow("the stream was not read within the time limit (limits.timeout)")

    def _close(self) -> None:
        try:
            self._activity.run(self._context, self._source.close)
        except HTTPError as error:
            log_failure(error, self._context.id)

    def _chunks(self, chunk: Any) -> Generator[Any]:
        """Yield the first chunk and then the others. This and `_take` run on the sending thread."""
        try:
            while chunk is not _END_OF_STREAM:
                yield chunk
                chunk = self._take()
            if self._failure:
                raise self._failure
        finally:
            self._context.is_gone = True
            with suppress(Empty):
                self._handoff.get_nowait()  # wakes the executor's thread

    def _take(self) -> Any:
        deadline = monotonic() + (self._timeout or math.inf)
        while (left := deadline - monotonic()) > 0:
            if self._has_ended and self._handoff.empty():
                return _END_OF_STREAM
            with suppress(Empty):
                return self._handoff.get(timeout=min(left, GONE_SECONDS))
            if self._context.is_gone:
                raise self._context.why_gone()
        raise TimedOut("no further chunk within the time limit (limits.timeout)")


class Activity:
    """Records which request each thread is running, and since when, to detect stuck calls."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[float, str]] = {}  # each thread changes only its own entry

    def run(self, context: RequestContext, work: Callable[..., Any], *arguments: Any) -> Any:
        """Call `work` in the request's context, and record it as running meanwhile."""
        thread = get_ident()
        self._running[thread] = monotonic(), context.id
        try:
            if context.scope is None:
                return context.run(work, *arguments)
            with context.scope():
                return context.run(work, *arguments)
        finally:
            del self._running[thread]

    def restart(self, context: RequestContext) -> None:
        """Count this thread's running call from now, as it has gone on to another piece of work."""
        self._running[get_ident()] = monotonic(), context.id

    def __len__(self) -> int:
        return len(self._running)

    def running(self) -> dict[int, tuple[float, str]]:
        """Return each running call's start and request id, by its thread."""
        return self._running.copy()


class Background:
    """Counts work that goes on after its request is answered, so that a stop can wait for it."""

    def __init__(self) -> None:
        self._pending: set[Future[Any]] = set()  # each use is one step under the GIL

    def add(self, future: Future[Any]) -> None:
        """Count the work until its future is done."""
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)

    def wait(self) -> None:
        """Wait for the work that has been added so far."""
        futures.wait(self._pending.copy())

    def __len__(self) -> int:
        return len(self._pending)


def _version_used(context: RequestContext) -> str | None:
    predictor = context.predictor
    return predictor.version or context.version_used(predictor.model, predictor.kept)


def is_plain_value(value: object) -> bool:
    """Tell whether a returned value is complete as it is, unlike a stream or a response."""
    kind = type(value)
    return kind is dict or not (kind in _NOT_PLAIN or _is_starlette_response(value))


def call_after(context: RequestContext, returned: Any) -> None:
    """Call `post_predict` for a request, and log any error."""
    assert context.handler.after is not None
    try:
        context.handler.after(context.item, returned)
    except HTTPError as error:
        log_failure(error, context.id)


def _with_leases(body: Generator[bytes], context: RequestContext) -> Generator[bytes]:
    """Keep a request's models for a response that is streamed after its call has returned.

    The response's task starts with the first chunk, and takes the context from there.
    """
    with closing(body):
        context.deadline = None
        first = context.run(next, body, b"")
        try:
            yield first
            yield from body
        except HTTPError:
            context.end(has_failed=True)
            raise
        finally:
            context.end(context.timings.predict)


def _is_starlette_response(value: object) -> bool:
    responses = sys.modules.get("starlette.responses")  # only user code imports it
    return responses is not None and isinstance(value, getattr(responses, "Response", ()))
