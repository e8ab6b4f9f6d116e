"""One request's way through its predictor, in steps that different threads may take."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from time import monotonic, perf_counter
from types import GeneratorType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.activity import Activity
from cortex.lib.background import Background
from cortex.lib.call import PREDICT, PREDICT_STREAM, Native, Request, Result, Streamed, Timings
from cortex.lib.context import CURRENT, CallContext, latest_of
from cortex.lib.errors import CallerGone, HTTPError, TimedOut, TooSlow, UnknownOperation
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.predictor.tracebacks import log_failure
from cortex.lib.slots import Slots
from cortex.lib.stream import Stream

_TRACKED = (PREDICT, PREDICT_STREAM)


class Surroundings(Struct, frozen=True):
    """What all of an API's requests share."""

    activity: Activity
    background: Background
    track: Callable[[object], Sequence[str] | Sequence[float]]
    timeout: float | None


class Passage(Struct):
    """Each step raises HTTPError."""

    request: Request
    context: CallContext
    predictor: Predictor
    hook: Hook
    around: Surroundings
    arguments: Any = None
    since: float = 0.0  # the end of the last step

    def read(self) -> None:
        started = perf_counter()
        try:
            self.arguments = self.hook.read(self.request, self.context)
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self.since = perf_counter()
            self.request.timings.decode += self.since - started

    def begin(self) -> None:
        request, now = self.request, perf_counter()
        request.timings.queue += now - self.since
        self.since = now
        if request.deadline is not None and monotonic() > request.deadline:
            raise TimedOut
        if request.ticket.gone:
            raise CallerGone
        request.ticket.has_begun = True

    def run(self) -> Result:
        self.begin()
        return self.proceed()

    def proceed(self) -> Result:
        request = self.request
        try:
            value = self.around.activity.run(request, self.context, self.hook.run, self.arguments)
        except BaseException as error:
            request.timings.predict = perf_counter() - self.since
            self.fail(error)
            raise
        return self.finish(value)

    def fail(self, error: BaseException) -> None:
        """The error's traceback would keep the leases."""
        self.context.end(has_failed=not isinstance(error, CallerGone | TooSlow))

    def finish(self, returned: Any) -> Result:
        """While the slot is still held, as the next call may reuse what this one returned."""
        try:
            return self._finish(returned)
        except BaseException as error:
            self.fail(error)
            raise

    def _finish(self, returned: Any) -> Result:
        request, context, around = self.request, self.context, self.around
        value, slots = returned, self.predictor.slots
        try:
            if type(value) is GeneratorType and slots:
                value = self._stream(value, slots)
        finally:
            request.timings.predict = (begun := perf_counter()) - self.since
        if context.watches and request.deadline and monotonic() > request.deadline:
            context.count(None)  # its caller has had a 504
        if context.waited:
            _count_as_queue(context.waited, request.timings)
        if context.debug:
            context.show("prediction", value)
        goes_on, is_lent = type(value) is Streamed, False
        tracked: Sequence[str] | Sequence[float] = ()
        if not goes_on and request.operation in _TRACKED:
            tracked = around.track(value.value if type(value) is Native else value)
        if slots and _is_starlette_response(value):
            from cortex.lib.predictor.starlette_responses import take_apart  # needs asyncio

            value = take_apart(value, request, around.background)
            if is_lent := not isinstance(value.body, bytes):
                value = replace(value, body=_in_context(value.body, context, request.timings))
        version = self._version()
        if request.serialise is not None:
            value = request.serialise(value)
        request.timings.encode = perf_counter() - begun
        if self.hook.after and slots and context.is_live:
            after = partial(around.activity.run, request, context, self._after, returned)
            around.background.add(slots.follow_with(after))
            goes_on = True
        if goes_on and slots and not is_lent:
            slots.follow_with(partial(context.end, request.timings.predict))
        elif not is_lent:
            context.end(request.timings.predict)
        return Result(value, version, tracked)

    def _version(self) -> str | None:
        predictor = self.predictor
        version = predictor.version or self.context.version_used(predictor.model, predictor.kept)
        if (served := self.request.served) is not None:
            served.version = version
        return version

    def _stream(self, source: Generator[Any], slots: Slots) -> Streamed:
        """It keeps the slot to its end, as the predictor's state may be in use between chunks."""
        around = self.around
        if self.request.serialise and not self.request.serialise_chunk:
            source.close()
            raise UnknownOperation("the predictor streams its result, and this route cannot")
        self._version()
        stream = Stream(source, self.request, self.context, around.activity, around.timeout)
        chunks = stream.begin()
        slots.follow_with(partial(self._produce, stream))
        return Streamed(chunks)

    def _produce(self, stream: Stream) -> None:
        if failure := stream.produce():
            self.fail(failure)

    def _after(self, returned: Any) -> None:
        assert self.hook.after is not None
        try:
            self.hook.after(self.arguments, returned)
        except HTTPError as error:
            log_failure(error, self.request.id)


def run_together(passages: Sequence[Passage]) -> Sequence[Any]:
    """What the predictor returns for each. They are of one hook and one version, and have begun."""
    first = passages[0]
    run, context = first.hook.run_batch, first.context
    assert run is not None
    if len(passages) == 1:
        return list(first.around.activity.run(first.request, context, run, [first.arguments]))
    latest = latest_of([each.context.deadline for each in passages])
    # One caller's ?debug=true must not put the others' inputs in the log.
    context = replace(context, debug=False, timings=Timings(), deadline=latest, used=set())
    arguments = [each.arguments for each in passages]
    values = list(first.around.activity.run(first.request, context, run, arguments))
    for each in passages:
        each.context.used |= context.used
        each.request.timings.model += context.timings.model
    return values


def _in_context(body: Generator[bytes], context: CallContext, timings: Timings) -> Generator[bytes]:
    """A response's stream is made after the slot is given up, and may still use the call's models.

    Its task starts with the first chunk, and takes the context from there.
    """
    with closing(body):
        context.deadline, token = None, CURRENT.set(context)
        try:
            first = next(body, b"")
        finally:
            CURRENT.reset(token)
        try:
            yield first
            yield from body
        except HTTPError:
            context.end(has_failed=True)
            raise
        finally:
            context.end(timings.predict)


def _count_as_queue(seconds: float, timings: Timings) -> None:
    seconds = min(seconds, max(timings.predict - timings.model, 0))  # its threads' waits overlap
    timings.queue += seconds
    timings.predict -= seconds


def _is_starlette_response(value: object) -> bool:
    responses = sys.modules.get("starlette.responses")  # only user code imports it
    return responses is not None and isinstance(value, getattr(responses, "Response", ()))
