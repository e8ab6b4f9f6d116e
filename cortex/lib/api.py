"""The waist: every way in ends at `Api.call`."""

import sys
from collections.abc import Callable, Mapping
from concurrent import futures
from time import monotonic, perf_counter
from typing import Any

from cortex.lib.background import Background
from cortex.lib.call import Request, Result
from cortex.lib.context import CURRENT, CallContext
from cortex.lib.errors import HTTPError, TimedOut, UnknownModel, UnknownOperation
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.model.catalogue import LATEST, Catalogue
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.predictor.tracebacks import log_failure
from cortex.lib.slots import settle
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.wording import quote, suggest

_TIMED_OUT = "no answer within the time limit (limits.timeout)"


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
        self.background = Background()
        self.record = recorder.record
        self.ready = True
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
            raise TimedOut(_TIMED_OUT) from None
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
        context = CallContext(request.id, request.debug, timings, request.deadline)
        self._lease(predictor, request.version or LATEST, context)
        started = perf_counter()
        try:
            arguments = hook.read(request, context)
        finally:
            queued = perf_counter()
            timings.decode += queued - started

        def work() -> Result:
            begun = perf_counter()
            timings.queue = begun - queued
            if request.deadline is not None and monotonic() > request.deadline:
                raise TimedOut(_TIMED_OUT)
            token = CURRENT.set(context)
            try:
                value = returned = hook.run(arguments)
            finally:
                CURRENT.reset(token)
                timings.predict = perf_counter() - begun
            context.show("prediction", value)
            tracked = self._track(value)
            begun = perf_counter()
            if _is_starlette_response(value):
                from cortex.lib.predictor.starlette_responses import take_apart  # needs asyncio

                value = take_apart(value, request, self.background)
            if request.serialise is not None:
                value = request.serialise(value)
            timings.encode = perf_counter() - begun
            if hook.after and predictor.slots:
                self.background.add(
                    predictor.slots.follow_with(lambda: _after(hook, arguments, returned, request))
                )
            return Result(value, context.version_used(predictor.model), tracked)

        return work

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
