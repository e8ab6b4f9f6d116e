"""The waist: every way in ends at `Api.call`, or at `Api.begin` if it cannot wait."""

from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from time import monotonic

from cortex.lib.activity import Activity
from cortex.lib.background import Background
from cortex.lib.batching.calls import CallBatcher
from cortex.lib.batching.models import ModelBatchers
from cortex.lib.call import PREDICT, Request, Result
from cortex.lib.context import CallContext
from cortex.lib.crew import QUICK_SECONDS, ROUND, Crew, waiting
from cortex.lib.errors import TimedOut, UnknownModel, UnknownOperation
from cortex.lib.log import logger
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.model.catalogue import LATEST, Catalogue
from cortex.lib.passage import Passage, Surroundings
from cortex.lib.predictor.base import Predictor
from cortex.lib.rate_limit import RateLimit
from cortex.lib.slots import collect, settle
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.wording import quote, suggest

# `?debug=true` is logged for so many requests at once, and then for one in so many seconds.
DEBUG_BURST, DEBUG_SECONDS = 20, 0.5
# Threads beyond the predictor's slots, which decode the next requests while the slots are busy.
SPARE_THREADS = 3
_SMALL_BYTES = 16 * 1024  # a round of larger bodies would leave the caches anyway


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
        self._predictors = predictors
        self._around = Surroundings(
            self.activity, self.background, recorder.track, spec.limits.timeout
        )
        self._model_batchers: ModelBatchers | None = None
        self._call_batchers: dict[int, CallBatcher] = {}  # by the id of the predictor's hook
        lanes = room = spec.predictor.threads + SPARE_THREADS
        batching, record = spec.batching, recorder.record_batch
        for predictor in predictors.values():
            slots, hook = predictor.slots, predictor.hooks[PREDICT]
            if hook.run_batch and slots and batching:
                self._call_batchers[id(hook)] = CallBatcher(batching, slots, record)
                room += (slots.count + 1) * batching.max_batch_size  # one fills as others run
            elif batching and (slots is None or slots.count > 1):
                self._model_batchers = ModelBatchers(batching, record)
                room += 0 if slots else 2 * batching.max_batch_size
            room += 0 if slots else ROUND
        self.crew = Crew(lanes, room)

    def predictor(self, model: str | None = None) -> Predictor:
        name = self.spec.name if model is None else model
        if name not in self._predictors:
            raise UnknownModel(f"no model named {quote(name)}; {suggest(name, self._predictors)}")
        return self._predictors[name]

    def call(self, request: Request) -> Result:
        """Raises HTTPError. Work that has begun runs to its end, even past the deadline."""
        passage = self._prepare(request)
        if (future := self._to_slot(passage)) is None:
            return passage.run()
        try:
            with waiting():
                future.exception(request.deadline and request.deadline - monotonic())
        except futures.TimeoutError:
            future.cancel()
            request.ticket.gone = True
            raise TimedOut from None
        return collect(future)

    def begin(
        self, request: Request, then: Callable[[Callable[[], Result]], bool]
    ) -> Result | None:
        """`call`, for a thread of the crew, which must not wait. Raises HTTPError.

        With None, a later step of the crew's is `then`. It gets what gives the result, or raises.
        """
        passage, resume = self._prepare(request), self.crew.resume
        if passage.predictor.slots is not None and (job := self._to_slot(passage)) is not None:
            request.ticket.job = job
            job.add_done_callback(lambda done: resume(partial(then, partial(collect, done))))
            return None
        if passage.hook.inputs is None or not request.ticket.company():
            return passage.run()
        version, inputs = passage.hook.inputs(passage.arguments)
        if (batchers := self._model_batchers) and batchers.open:
            passage.begin()
            wake = partial(resume, partial(then, passage.proceed))
            has_joined = batchers.follow(version, inputs, passage.context, wake)
            return None if has_joined else passage.proceed()
        if version.pace > QUICK_SECONDS or request.ticket.size > _SMALL_BYTES:
            return passage.run()
        resume(partial(then, passage.run))
        return None

    def submit(self, request: Request) -> futures.Future[Result]:
        """Reads the body here, so that a slot is held only for user code and its result."""
        passage = self._prepare(request)
        if (future := self._to_slot(passage)) is None:
            settle(future := futures.Future[Result](), passage.run)
        return future

    def _prepare(self, request: Request) -> Passage:
        predictor = self.predictor(request.model)
        hook = predictor.hooks.get(request.operation)
        if hook is None:
            raise UnknownOperation(f"the predictor has no {quote(request.operation)} operation")
        context = CallContext(
            request.id,
            request.debug and self._may_debug(),
            request.timings,
            request.deadline,
            request.ticket,
            self._model_batchers,
            predictor.slots.count if predictor.slots else None,
        )
        version = request.version or LATEST
        if predictor.model is not None:
            context.pins[predictor.model] = version
            context.lease(self.catalogue, predictor.model)
        elif version != LATEST:
            raise UnknownModel(f"no version {quote(version)}: the predictor chooses its models")
        passage = Passage(request, context, predictor, hook, self._around)
        passage.read()
        return passage

    def _to_slot(self, passage: Passage) -> futures.Future[Result] | None:
        """None if it needs none."""
        if (slots := passage.predictor.slots) is None:
            return None
        batcher = self._call_batchers.get(id(passage.hook))
        return batcher.submit(passage) if batcher else slots.submit(passage.run)

    def _may_debug(self) -> bool:
        if not (allowed := self._debug_requests.allows()) and self._debug_warnings.allows():
            logger.warning(
                "too many requests ask for debug; %g a second are logged", 1 / DEBUG_SECONDS
            )
        return allowed
