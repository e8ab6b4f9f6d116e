"""Gathers requests for a predictor's own batch method, before they take a slot."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from time import perf_counter

from cortex.lib.batching.gathering import Batch, Gatherer
from cortex.lib.call import Result
from cortex.lib.errors import HTTPError, PredictorError, TimedOut, Unavailable, UnwritableResult
from cortex.lib.log import logger
from cortex.lib.passage import Passage, run_together
from cortex.lib.predictor.tracebacks import user_traceback
from cortex.lib.rate_limit import RateLimit
from cortex.lib.slots import Job, Slots, settle
from cortex.lib.spec.api_spec import BatchingSpec

_MAX_GATHERERS = 256

_Job = Job[Passage, Result]
_Call = tuple[Passage, _Job]


class CallBatcher:
    def __init__(self, spec: BatchingSpec, record: Callable[[int], None]) -> None:
        self._spec = spec
        self._record = record
        self._gatherers: dict[Hashable, Gatherer[_Job]] = {}  # by the versions asked for or leased
        self._warnings = RateLimit(1, 60.0)

    def submit(self, passage: Passage, slots: Slots) -> Future[Result]:
        context = passage.context
        leased = [each.edition and each.edition.key for each in context.leases.values()]
        chosen = [each and each.key for each in (context.given_up or {}).values()]
        versions = (*context.pins.items(), *leased, *chosen)
        if (gatherer := self._gatherers.get(versions)) is None:
            gatherer = Gatherer(self._spec, self._spec.max_batch_size, in_turns=False)
            gatherer = self._gatherers.setdefault(versions, gatherer)
            for oldest in list(self._gatherers)[:-_MAX_GATHERERS]:
                self._gatherers.pop(oldest, None)
        job: _Job = Job(passage)
        if batch := gatherer.join(job, 1, passage.request.ticket.company):
            slots.submit(partial(self._run, gatherer, batch))
        return job

    def _run(self, gatherer: Gatherer[_Job], batch: Batch[_Job]) -> None:
        calls = [(passage, job) for job in gatherer.close(batch) if (passage := job.take())]
        try:
            self._run_or_split(gatherer.timed, calls, again=False)
        except BaseException as error:  # nobody may be left waiting
            for _, job in calls:
                if not job.done():
                    job.set_exception(error)
        finally:
            gatherer.ended(batch)

    def _run_or_split(
        self, timed: Callable[[int, float], None], calls: list[_Call], *, again: bool
    ) -> None:
        if not (calls := [call for call in calls if _begins(*call, again)]):
            return
        started = perf_counter()
        try:
            values = run_together([passage for passage, _ in calls])
        except HTTPError as error:
            if len(calls) == 1 or isinstance(error, Unavailable | TimedOut):
                for passage, future in calls:
                    passage.fail(error)
                    future.set_exception(error)
                return
            if self._warnings.allows():
                cause = user_traceback(error.cause) if isinstance(error, PredictorError) else error
                logger.warning(
                    "a batch of %d failed, and is run again in parts: %s", len(calls), cause
                )
            # After a wrong count, a half's could be right by chance, and its results still wrong.
            size = 1 if isinstance(error, UnwritableResult) else (len(calls) + 1) // 2
        else:
            timed(len(calls), perf_counter() - started)
            self._record(len(calls))
            for (passage, future), value in zip(calls, values, strict=True):
                settle(future, partial(passage.finish, value))
            return
        for at in range(0, len(calls), size):
            self._run_or_split(timed, calls[at : at + size], again=True)


def _begins(passage: Passage, future: Future[Result], again: bool) -> bool:
    try:
        if again:  # the attempt that failed may have changed the payload
            passage.read()
        passage.begin()
    except HTTPError as error:
        future.set_exception(error)
        return False
    return True
