"""The waist: every way in ends at `Api.call`, or at `Api.begin` if it cannot wait."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from functools import partial
from time import monotonic
from typing import TypeVar

from cortex.lib.activity import Activity
from cortex.lib.background import Background
from cortex.lib.batching.calls import CallBatcher
from cortex.lib.batching.models import ModelBatchers
from cortex.lib.call import Request, Result, Streamed
from cortex.lib.context import CallContext
from cortex.lib.crew import QUICK_SECONDS, ROUND, Crew, waiting
from cortex.lib.directory import Admin, Alone, Directory, OwnDirectory
from cortex.lib.errors import HTTPError, TimedOut, UnknownModel, UnknownOperation
from cortex.lib.examples.capture import Capture
from cortex.lib.log import logger
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.model.catalogue import LATEST, Catalogue
from cortex.lib.passage import Passage, Surroundings
from cortex.lib.predictor.base import Predictor
from cortex.lib.rate_limit import RateLimit
from cortex.lib.slots import collect, settle
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.supply import Supply
from cortex.lib.wording import quote

T = TypeVar("T")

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
        supply: Supply | None = None,
    ) -> None:
        self.spec = spec
        self.supply = supply  # None: it has no models
        self.capture: Capture | None = None
        self.desk: object | None = None  # takes work for later, in a server that offers that
        self.catalogue = catalogue
        self.activity = Activity()
        self.background = Background()
        self.record = recorder.record
        self.ready = True
        self._debug_requests = RateLimit(DEBUG_BURST, DEBUG_SECONDS)
        self._debug_warnings = RateLimit(1, 60.0)
        self._own = own = predictors[spec.name]
        self.directory: Directory = own.directory or OwnDirectory(spec, own, catalogue, supply)
        self.admin: Admin = Alone(self.directory)
        self._around = Surroundings(
            self.activity, self.background, recorder.track, spec.limits.timeout
        )
        self._model_batchers: ModelBatchers | None = None
        self._call_batcher: CallBatcher | None = None
        models = spec.predictor.models
        self._is_caching = bool(models and models.caching)
        is_single = models and len(models.named) == 1 and not (models.folder or spec.predictor.code)
        self._only = models.named[0].name if models and is_single else None  # so none need be named
        lanes = room = spec.predictor.threads + SPARE_THREADS
        batching, record, slots = spec.batching, recorder.record_batch, own.slots
        if own.takes_batches and slots and batching:
            self._call_batcher = CallBatcher(batching, record)
            room += (slots.count + 1) * batching.max_batch_size  # one fills as others run
        elif batching and (slots is None or slots.count > 1):
            self._model_batchers = ModelBatchers(batching, record)
            room += 0 if slots else 2 * batching.max_batch_size
        room += 0 if slots else ROUND
        self.crew = Crew(lanes, room)

    def predictor(self, model: str | None = None, version: str | None = None) -> Predictor:
        """With no `model`, the API's own, which may only stand for others. Raises HTTPError."""
        return self._own if model is None else self.directory.predictor(model, version)

    def is_spare(self) -> bool:
        """Whether work that nobody waits for would hold up no request."""
        slots = self.predictor().slots
        return not len(self.crew) and 2 * len(self.activity) < (slots.count if slots else 1)

    def call(self, request: Request) -> Result:
        """Raises HTTPError. Work that has begun runs to its end, even past the deadline."""
        return self._wait_for(self._prepare(request))

    def rehearse(self, request: Request, context: CallContext) -> Result:
        """`call`, for an example or a replay: alone, and in a context that the caller can read."""
        return self._wait_for(self._prepare(request, context))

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
        find = passage.hook.inputs
        if find is None or not request.ticket.company() or not (found := find(passage.arguments)):
            return passage.run()
        version, inputs = found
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

    def call_each(self, requests: Iterable[Request]) -> Iterator[Result | HTTPError]:
        """`call`, for many that have no deadline. A stream must be read before the next result."""
        pending = deque(_attempt(partial(self._prepare, each)) for each in requests)
        slots = {each.predictor.slots for each in pending if type(each) is Passage}
        slot = slots.pop() if len(slots) == 1 else None
        if slot and slot.count == 1 and not self._call_batcher:
            while pending:  # to hand over each by itself would take longer than a small model
                yield from collect(slot.submit(partial(_run_in_turn, pending)))
            return
        jobs = [self._to_slot(each) if type(each) is Passage else None for each in pending]
        for each, job in zip(pending, jobs, strict=True):
            if isinstance(each, HTTPError):
                yield each
            else:
                yield _attempt(partial(collect, job) if job else each.run)

    def close(self, flush_seconds: float = 0.0) -> None:
        if self.supply:
            self.supply.close()
        if self.capture:
            self.capture.close(flush_seconds)

    def _wait_for(self, passage: Passage) -> Result:
        if (future := self._to_slot(passage)) is None:
            return passage.run()
        request = passage.request
        try:
            with waiting():
                future.exception(request.deadline and request.deadline - monotonic())
        except futures.TimeoutError:
            future.cancel()
            request.ticket.gone = True
            raise TimedOut from None
        return collect(future)

    def _prepare(self, request: Request, context: CallContext | None = None) -> Passage:
        predictor = self.directory.predictor(request.model, request.version)
        context = context or CallContext(
            request.id,
            request.debug and self._may_debug(),
            request.timings,
            request.deadline,
            request.ticket,
            self._model_batchers,
            predictor.slots.count if predictor.slots else None,
        )
        name, version = predictor.model, request.version or LATEST
        if name is None and (asked := request.model or self._only) in self.catalogue.models:
            name = context.model = asked
        if name is not None:
            context.pins[name] = version
            if predictor.slots is None or predictor.is_per_version:
                predictor = context.lease(self.catalogue, name).predictor or predictor
            else:
                self._lease_ahead(context, name)
        elif version != LATEST and self._own.directory is None:
            advice = "choose a model with ?model=" if self.catalogue.models else "there is no model"
            raise UnknownModel(f"no version {quote(version)}: {advice}")
        if (hook := predictor.hooks.get(request.operation)) is None:
            raise UnknownOperation(f"the predictor has no {quote(request.operation)} operation")
        passage = Passage(request, context, predictor, hook, self._around)
        passage.read()
        return passage

    def _lease_ahead(self, context: CallContext, name: str) -> None:
        """Before the slot, so that no other call waits while the model loads."""
        is_loaded = self.catalogue.of(name).is_loaded(context.pins[name])
        # A lone model's first `load_model` is left to the slot, whose thread it may need.
        if is_loaded or self._is_caching or context.model:
            context.lease(self.catalogue, name)
        if self._is_caching:  # the call that has the slot may need the room
            context.let_go()

    def _to_slot(self, passage: Passage) -> futures.Future[Result] | None:
        """None if it needs none."""
        if (slots := passage.predictor.slots) is None:
            return None
        if self._call_batcher and passage.hook.run_batch and passage.context.is_live:
            return self._call_batcher.submit(passage, slots)
        return slots.submit(passage.run)

    def _may_debug(self) -> bool:
        if not (allowed := self._debug_requests.allows()) and self._debug_warnings.allows():
            logger.warning(
                "too many requests ask for debug; %g a second are logged", 1 / DEBUG_SECONDS
            )
        return allowed


def _attempt(step: Callable[[], T]) -> T | HTTPError:
    try:
        return step()
    except HTTPError as error:
        return error


def _run_in_turn(pending: deque[Passage | HTTPError]) -> list[Result | HTTPError]:
    """In a slot, and until a call leaves it more to do: a stream, or `post_predict`."""
    results: list[Result | HTTPError] = []
    while pending:
        if isinstance(passage := pending.popleft(), HTTPError):
            results.append(passage)
            continue
        results.append(result := _attempt(passage.run))
        if passage.hook.after or (type(result) is Result and type(result.value) is Streamed):
            break
    return results
