"""Turns what a predictor has returned into a request's result, before its next call begins."""

import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from time import monotonic
from types import GeneratorType
from typing import Any

from msgspec.structs import replace

from cortex.config.spec import ApiSpec
from cortex.core.activity import Activity
from cortex.core.background import Background
from cortex.core.context import RequestContext
from cortex.core.predictor.tracebacks import log_failure
from cortex.core.stream import Stream
from cortex.lib.call import PREDICT, PREDICT_STREAM, Native, Result, Streamed
from cortex.lib.errors import CallerGone, HTTPError, TooSlow, UnknownOperation
from cortex.lib.threads import fulfil

Outcomes = list[tuple[RequestContext, Result | BaseException]]
# What the same thread does once the outcomes are delivered, and before it takes other requests.
Afterwards = list[Callable[[], object]]

_TRACKED = (PREDICT, PREDICT_STREAM)


class ResultWriter:
    """Tracks and serialises returned values, starts streams, and ends each request's leases."""

    def __init__(
        self,
        spec: ApiSpec,
        track: Callable[[object], Sequence[str] | Sequence[float]],
        activity: Activity,
        background: Background,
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
        seconds, version = monotonic() - first.since, _version(first)
        for context, value in zip(requests, values, strict=True):
            context.timings.predict = seconds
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
        returned, timings = value, context.timings
        if context.served is not None:
            context.served.version = version
        if type(value) is GeneratorType:
            value = self._stream(context, value, afterwards)
            timings.predict, version = monotonic() - context.since, _version(context)
        started = monotonic()
        if context.watches and context.deadline and started > context.deadline:
            context.count(None)  # its caller has had a 504
        if context.waited:  # the waits of a call's several threads may overlap
            waited = min(context.waited, max(timings.predict - timings.model, 0))
            timings.queue, timings.predict = timings.queue + waited, timings.predict - waited
        if context.debug:
            context.show("prediction", value)
        goes_on, ends_itself = type(value) is Streamed, False
        tracked: Sequence[str] | Sequence[float] = ()
        if self._track and not goes_on and context.operation in _TRACKED:
            tracked = self._track(value.value if type(value) is Native else value)
        if type(value) is not dict and _is_starlette_response(value):
            from cortex.core.predictor.starlette_responses import take_apart

            value = take_apart(value, context, self._background)
            if ends_itself := not isinstance(value.body, bytes):
                value = replace(value, body=_in_context(value.body, context))
        if context.serialise is not None:
            value = context.serialise(value)
        timings.encode = monotonic() - started
        if context.handler.after and context.is_live:
            self._background.add(done := Future[None]())
            after = partial(self._activity.run, context, _call_after, context, returned)
            afterwards.append(partial(fulfil, done, after))
            goes_on = True
        if goes_on and not ends_itself:
            afterwards.append(partial(context.end, timings.predict))
        elif not ends_itself:
            context.end(timings.predict)
        return Result(value, version, tracked)

    def _stream(
        self, context: RequestContext, source: Generator[Any], afterwards: Afterwards
    ) -> Streamed:
        """Start a stream. It keeps this thread, as the predictor's state may be in use in it."""
        if context.serialise and not context.serialise_chunk:
            source.close()
            raise UnknownOperation("the predictor streams its result, and this route cannot")
        stream = Stream(source, context, self._activity, self._timeout)
        chunks = stream.begin()
        afterwards.append(partial(self._produce, context, stream))
        if context.served is not None:
            context.served.version = _version(context)
        return Streamed(chunks)

    def _produce(self, context: RequestContext, stream: Stream) -> None:
        if failure := stream.produce():
            self.fail(context, failure)


def _version(context: RequestContext) -> str | None:
    predictor = context.predictor
    return predictor.version or context.version_used(predictor.model, predictor.kept)


def _call_after(context: RequestContext, returned: Any) -> None:
    assert context.handler.after is not None
    try:
        context.handler.after(context.item, returned)
    except HTTPError as error:
        log_failure(error, context.id)


def _in_context(body: Generator[bytes], context: RequestContext) -> Generator[bytes]:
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
