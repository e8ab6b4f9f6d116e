"""Runs an API's requests on its threads, alone or in batches, and delivers their outcomes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from msgspec.structs import replace

from cortex.config.spec import ApiSpec
from cortex.core.batch_queue import Batch, BatchQueue
from cortex.core.context import UNFINISHED, Handler, PredictorTraits, RequestContext, Result, Waiter
from cortex.core.results import Activity, Afterwards, Background, Outcomes, ResultWriter
from cortex.lib.errors import InternalError, PredictorError, TimedOut, Unavailable, UnwritableResult
from cortex.lib.log import RateLimit, log_failure, logger, user_traceback
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.threads import fulfil
from cortex.models.context import CallTree, ModelContext, Timings
from cortex.models.inference import RunAlone, batch_key, run_rows
from cortex.models.version import ModelVersion

T = TypeVar("T")
_Run = Callable[..., Any]  # (context, function, *arguments): calls the function in that context

# A model with no code gets this many extra threads, so that a slow run does not hold up all others.
_SPARE_THREADS = 3
# Under `batching: auto`, user code's calls to a model that is quicker than this are not batched.
_QUICK_MODEL_SECONDS = 0.00005
# Marks the executor's own work, which is no request: `Activity` does not count or time it.
_INTERNAL = PredictorTraits(has_code=False)


class Executor:
    """Holds an API's queues and threads, and does all of its batching.

    Requests wait in one queue. The calls that user code makes to a model wait in a second one, so
    that those of several requests can run as a batch.
    """

    def __init__(self, spec: ApiSpec, recorder: Recorder, *, has_code: bool) -> None:
        self.threads = spec.predictor.threads + (0 if has_code else _SPARE_THREADS)
        self.activity = Activity()
        self.background = Background()
        self._capacity = self.threads if has_code else 1  # a model's run uses every core
        self._batching = batching = spec.batching
        self._record_batch = recorder.record_batch
        self._results = ResultWriter(spec, recorder.track, self.activity, self.background)
        self._warnings = RateLimit(1, 60.0)
        self._requests = BatchQueue(
            self._run, self.threads, batching, one_per_key=not has_code, min_to_linger=2
        )
        # A call joins this queue only while other requests are under way, so it is never alone.
        self._model_calls = BatchQueue(
            self._run, self.threads, batching, one_per_key=True, min_to_linger=1
        )
        self._batches_model_calls = bool(batching) and has_code and self.threads > 1

    def submit(self, context: RequestContext) -> None:
        """Queue a request that its handler has prepared."""
        handler, batching = context.handler, self._batching
        if batching is None or not context.is_live:
            self._requests.put(context)
        elif handler.batch_key is None:
            context.batcher = self if self._batches_model_calls else None
            self._requests.put(context)
        else:
            key, size = handler.batch_key(context, batching.max_batch_size)
            may_run_here = context.is_waited_for and not context.predictor.has_code
            if not (may_run_here and self._requests.run_here(context, key, size)):
                self._requests.put(context, key, size)

    def run_task(self, task: Callable[[], T]) -> T:
        """Run a task, such as the predictor's constructor, on one of the threads and wait."""
        future = Future[T]()
        handler = Handler(_nothing, lambda _: fulfil(future, task))
        self._requests.put(_internal_context(handler))
        return future.result()

    def run_in_batch(
        self, version: ModelVersion, inputs: Mapping[str, Any], caller: ModelContext
    ) -> list[Any] | None:
        """Run user code's call to a model together with those of other requests, and wait.

        Return None if the caller is to run it alone, so that an error is always raised in the
        caller's own context.
        """
        batching = self._batching
        assert batching is not None
        others_may_join = len(self.activity) > 1 or len(self._requests) or batching.max_wait
        if not others_may_join or (
            batching.is_auto and version.recent_latency <= _QUICK_MODEL_SECONDS
        ):
            return None
        key, size = batch_key(version, inputs, batching.max_batch_size)
        if key is None:
            return None
        call = _internal_context(_MODEL_CALL, (version, inputs))
        call.deadline, started, waiter = caller.deadline, call.since, Waiter(call)
        self._model_calls.put(call, key, size)
        outcome = waiter.wait(None)  # user code runs to its end, even past its deadline
        caller.timings.model += call.timings.model
        caller.waited += monotonic() - started - call.timings.model
        return outcome.value if isinstance(outcome, Result) else None

    def backlog(self) -> int:
        """Return how many batches wait for a thread. A request that runs alone counts as one."""
        return len(self._requests)

    def waiting_steps(self) -> int:
        """Return how many calls from other APIs wait for a thread."""
        return sum(each.is_step for each in self._requests.waiting())

    def is_spare(self) -> bool:
        """Tell whether work that nobody waits for would hold up no request."""
        return not len(self._requests) and 2 * len(self.activity) < self._capacity

    def close(self) -> None:
        """End each thread as soon as it has nothing to do."""
        self._requests.close()
        self._model_calls.close()

    def _run(self, batch: Batch) -> None:
        """Run a batch. If its predictor has a thread of its own, this one waits for that."""
        if (own_thread := batch.requests[0].predictor.thread) is None:
            self._run_and_deliver(batch)
        else:
            own_thread.submit(partial(self._run_and_deliver, batch)).result()

    def _run_and_deliver(self, batch: Batch) -> None:
        outcomes: Outcomes = []
        afterwards: Afterwards = []
        try:
            self._run_or_split(batch.requests, batch.key is not None, outcomes, afterwards)
            _deliver(outcomes)
        except BaseException as error:  # nobody may be left waiting
            for each in batch.requests:
                each.cancel(InternalError())
            logger.error("a batch could not be answered", exc_info=error)
        for task in afterwards:
            task()

    def _run_or_split(
        self,
        requests: Sequence[RequestContext],
        is_batched: bool,
        outcomes: Outcomes,
        afterwards: Afterwards,
    ) -> None:
        """Add each request's outcome to `outcomes`. A batch that fails is run again in parts."""
        if not (requests := _begin(requests, outcomes)):
            return
        first = requests[0]
        run: _Run = RequestContext.run if first.predictor is _INTERNAL else self.activity.run
        try:
            if len(requests) > 1:
                values = _run_together(run, requests)
            else:
                values = [run(first, first.handler.run, first.item)]
        except BaseException as error:
            if len(requests) == 1 or (first.predictor.has_code and _is_outage(error)):
                outcomes += [(each, self._results.fail(each, error)) for each in requests]
                return
            size = self._size_of_parts(requests, error)
        else:
            if values[0] is UNFINISHED:
                self._queue_again(first)
                return
            if is_batched and (len(requests) > 1 or first.predictor.has_code):
                self._record_batch(len(requests))
            self._results.write(requests, values, outcomes, afterwards)
            return
        if first.predictor.has_code:  # the attempt that failed may have changed the payloads
            requests = self._prepare_again(requests, outcomes)
        for at in range(0, len(requests), size):
            self._run_or_split(requests[at : at + size], True, outcomes, afterwards)
            _deliver(outcomes)  # so that they do not wait for the other parts

    def _queue_again(self, request: RequestContext) -> None:
        """Put a request that has more parts behind those that have come meanwhile."""
        now = monotonic()
        request.timings.predict += now - request.since
        request.since = now
        self._requests.put(request)

    def _prepare_again(
        self, requests: Sequence[RequestContext], outcomes: Outcomes
    ) -> list[RequestContext]:
        """Read the payloads afresh, and return the requests for which that worked."""
        prepared = []
        for each in requests:
            try:
                each.item = each.handler.prepare(each)
            except BaseException as error:
                outcomes.append((each, self._results.fail(each, error)))
            else:
                prepared.append(each)
        return prepared

    def _size_of_parts(self, requests: Sequence[RequestContext], error: BaseException) -> int:
        """Return how many requests of a batch that has failed are to run together next."""
        if requests[0].predictor.has_code and self._warnings.allows():
            cause = user_traceback(error.cause) if isinstance(error, PredictorError) else error
            text = "a batch of %d failed, and is run again in parts: %s"
            logger.warning(text, len(requests), cause)
        # After a wrong number of results, a half could return the right number by chance. So each
        # request then runs alone.
        if isinstance(error, UnwritableResult | RunAlone) or _is_outage(error):
            return 1
        return (len(requests) + 1) // 2


def _run_together(run: _Run, requests: Sequence[RequestContext]) -> Sequence[Any]:
    """Run a batch in a new context, so that no one request's deadline or debug flag applies."""
    first, deadlines = requests[0], [each.deadline for each in requests]
    deadline = None if None in deadlines else max(filter(None, deadlines))
    shared = replace(
        first, debug=False, timings=Timings(), deadline=deadline, used=set(), answered_by={}
    )
    trees = [each.tree for each in requests if each.tree and first.steps is not None]
    if trees:  # The batch's calls to other APIs serve all of its requests.
        shared.steps, shared.failure, shared.is_step = {}, None, False
        shared.tree = joined = CallTree(seconds=[])
        if not all(map(joined.share_versions, trees)):
            raise RunAlone("its requests have had different versions of a model")
    values: Sequence[Any] = run(shared, first.handler.run_batch, requests)
    for tree in trees:
        tree.share_versions(joined)
        if tree.seconds is not None:
            tree.seconds += joined.seconds or ()
    used, seconds = shared.used, shared.timings.model
    for each in requests:
        each.used |= used
        each.timings.model += seconds
    return values


def _begin(requests: Sequence[RequestContext], outcomes: Outcomes) -> list[RequestContext]:
    """Return the requests that someone still waits for, and add errors for the others."""
    now, begun = monotonic(), []
    for each in requests:
        each.timings.queue += now - each.since
        each.since, each.queue = now, None
        if each.is_gone:
            outcomes.append((each, each.why_gone()))
        elif each.deadline is not None and now > each.deadline:
            outcomes.append((each, TimedOut()))
        else:
            each.has_begun = True
            begun.append(each)
    return begun


def _deliver(outcomes: Outcomes) -> None:
    """Complete each request. Empty the list, as an error's traceback would keep it alive."""
    for context, outcome in outcomes:
        if not context.complete(outcome) and type(outcome) is PredictorError:
            log_failure(outcome, context.id)  # its caller has had a 504, or has left
    outcomes.clear()


def _is_outage(error: BaseException) -> bool:
    """Tell whether no request is to blame, so that the halves of its batch would fail too."""
    return isinstance(error, Unavailable | TimedOut)


def _internal_context(handler: Handler, item: object = None) -> RequestContext:
    """Return the context for a piece of the executor's own work."""
    return RequestContext(
        operation="", predictor=_INTERNAL, handler=handler, item=item, since=monotonic()
    )


def _nothing(_: object) -> None:
    return None


def _run_model_calls(calls: Sequence[RequestContext]) -> Sequence[Any]:
    """Run calls to a model as one batch. Each one's item is the version and its inputs."""
    return run_rows(calls[0].item[0], [each.item[1] for each in calls])


# A model call that ends up alone gets None, and its caller then runs it on its own thread.
_MODEL_CALL = Handler(_nothing, _nothing, run_batch=_run_model_calls)
