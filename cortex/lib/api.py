"""The waist: every way in ends at `Api.call`."""

import sys
from collections.abc import Callable, Generator, Mapping
from concurrent import futures
from functools import partial
from time import monotonic, perf_counter
from types import GeneratorType
from typing import Any

from cortex.lib.activity import Activity
from cortex.lib.background import Background
from cortex.lib.call import Request, Result, Streamed
from cortex.lib.context import CallContext
from cortex.lib.errors import CallerGone, HTTPError, TimedOut, UnknownModel, UnknownOperation
from cortex.lib.log import logger
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.model.catalogue import LATEST, Catalogue
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.predictor.tracebacks import log_failure
from cortex.lib.rate_limit import RateLimit
from cortex.lib.slots import Slots, settle
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.stream import Stream
from cortex.lib.wording import quote, suggest

# `?debug=true` is logged for so many requests at once, and then for one in so many seconds.
DEBUG_BURST, DEBUG_SECONDS = 20, 0.5


class Api:
    def __init__(
        self,
        spec: ApiSpec,
        predictors: Mapping[str, Predictor],
        catalogue: Catalogue,
        recorder: Recorder,
    ) -> None:
        self.spec = spec
        self.catalogue = catalogue
        self.activity = Activity()
        self.background = Background()
        self.record = recorder.record
        self.ready = True
        self._debug_requests = RateLimit(DEBUG_BURST, DEBUG_SECONDS)
        self._debug_warnings = RateLimit(1, 60.0)
        self._track = recorder.track
        self._predictors = predictors

    def predictor(self, model: str | None = None) -> Predictor:
        name = self.spec.name if model is None else model
        if name not in self._predictors:
            raise UnknownModel(f"no model named {quote(name)}; {suggest(name, self._predictors)}")
        return self._predictors[name]

    def call(self, request: Request) -> Result:
        """Raises HTTPError. Work that has begun runs to its end, even past the deadline."""
        predictor = self.predictor(request.model)
        if predictor.slots is None:  # nothing to wait for, so no future
            return self._prepare(predictor, request)()
        future = self.submit(request)
        try:
            future.exception(None if request.deadline is None else request.deadline - monotonic())
        except futures.TimeoutError:
            future.cancel()
            request.ticket.gone = True
            raise TimedOut from None
        return future.result()

    def submit(self, request: Request) -> futures.Future[Result]:
        """Reads the body here, so that a slot is held only for user code and its result."""
        predictor = self.predictor(request.model)
        work = self._prepare(predictor, request)
        if predictor.slots is not None:
            return predictor.slots.submit(work)
        future: futures.Future[Result] = futures.Future()
        settle(future, work)
        return future

    def _prepare(self, predictor: Predictor, request: Request) -> Callable[[], Result]:
        hook = predictor.hooks.get(request.operation)
        if hook is None:
            raise UnknownOperation(f"the predictor has no {quote(request.operation)} operation")
        timings = request.timings
        context = CallContext(
            request.id, request.debug and self._may_debug(), timings, request.deadline
        )
        self._lease(predictor, request.version or LATEST, context)
        started = perf_counter()
        try:
            arguments = hook.read(request, context)
        finally:
            queued = perf_counter()
            timings.decode += queued - started

        run = partial(self.activity.run, request, context)

        def work() -> Result:
            begun = perf_counter()
            timings.queue += begun - queued
            if request.deadline is not None and monotonic() > request.deadline:
                raise TimedOut
            if request.ticket.gone:
                raise CallerGone
            request.ticket.has_begun = True
            try:
                value = returned = run(hook.run, arguments)
                if type(value) is GeneratorType and predictor.slots:
                    value = self._stream(value, request, context, predictor.slots)
            finally:
                timings.predict = perf_counter() - begun
            context.show("prediction", value)
            tracked = () if type(value) is Streamed else self._track(value)
            begun = perf_counter()
            if _is_starlette_response(value):
                from cortex.lib.predictor.starlette_responses import take_apart  # needs asyncio

                value = take_apart(value, request, self.background)
            if request.serialise is not None:
                value = request.serialise(value)
            timings.encode = perf_counter() - begun
            if hook.after and predictor.slots:
                after = partial(run, _after, hook, arguments, returned, request)
                self.background.add(predictor.slots.follow_with(after))
            return Result(value, context.version_used(predictor.model), tracked)

        return work

    def _stream(
        self, source: Generator[Any], request: Request, context: CallContext, slots: Slots
    ) -> Streamed:
        """It keeps the slot to its end, as the predictor's state may be in use between chunks."""
        stream = Stream(source, request, context, self.activity, self.spec.limits.timeout)
        chunks = stream.begin()
        slots.follow_with(stream.produce)
        return Streamed(chunks)

    def _may_debug(self) -> bool:
        if not (allowed := self._debug_requests.allows()) and self._debug_warnings.allows():
            logger.warning(
                "too many requests ask for debug; %g a second are logged", 1 / DEBUG_SECONDS
            )
        return allowed

    def _lease(self, predictor: Predictor, version: str, context: CallContext) -> None:
        if predictor.model is not None:
            context.pins[predictor.model] = version
            context.lease(self.catalogue, predictor.model)
        elif version != LATEST:
            raise UnknownModel(f"no version {quote(version)}: the predictor chooses its models")


def _is_starlette_response(value: object) -> bool:
    responses = sys.modules.get("starlette.responses")  # only user code imports it
    return responses is not None and isinstance(value, getattr(responses, "Response", ()))


def _after(hook: Hook, arguments: Any, value: Any, request: Request) -> None:
    assert hook.after is not None
    try:
        hook.after(arguments, value)
    except HTTPError as error:
        log_failure(error, request.id)
