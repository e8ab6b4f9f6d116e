"""The waist: every way in ends at `Api.call`."""

from collections.abc import Callable, Mapping
from concurrent import futures
from time import monotonic, perf_counter

from cortex.lib.call import Request, Result
from cortex.lib.context import CURRENT, CallContext
from cortex.lib.errors import TimedOut, UnknownModel, UnknownOperation
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.model.catalogue import LATEST, Catalogue
from cortex.lib.predictor.base import Predictor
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
        self.record = recorder.record
        self.ready = True
        self._track = recorder.track
        self._predictors = predictors
        self._catalogue = catalogue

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
        context = CallContext(request.id, request.debug, timings)
        version = self._lease(predictor, request.version or LATEST, context)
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
                value = hook.run(arguments)
            finally:
                CURRENT.reset(token)
                timings.predict = perf_counter() - begun
            context.show("prediction", value)
            tracked = self._track(value)
            if request.serialise is not None:
                begun = perf_counter()
                value = request.serialise(value)
                timings.encode = perf_counter() - begun
            return Result(value, version, tracked)

        return work

    def _lease(self, predictor: Predictor, version: str, context: CallContext) -> str | None:
        if predictor.model is None:
            if version != LATEST:
                raise UnknownModel(f"no version {quote(version)}: this API has no model versions")
            return None
        context.pins[predictor.model] = version
        return context.lease(self._catalogue, predictor.model).version
