"""Calls a predictor on one row after another, within a single request.

A request for each row would cost more than a small model does: a place in the queue, a lease on the
model's version and a hand-over between threads.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from cortex.core.api import Api
from cortex.core.context import UNSET, Handler, RequestContext, Result, call
from cortex.core.results import call_after, is_plain_value
from cortex.jobs.inputs.rows import RowResult, Rows
from cortex.jobs.runner.calls import LazyBody, plain_json
from cortex.lib.errors import HTTPError
from cortex.lib.log import REQUEST_ID


def runs_in_series(api: Api) -> bool:
    """Tell whether the API would run its requests one at a time, with every model loaded."""
    predictor, models = api.predictor(), api.spec.predictor.models
    shares_work = api.executor.threads > 1 or predictor.takes_batches
    return not (shares_work or predictor.repository or (models and models.caching))


class RowSeries:
    """Runs rows on the executor's thread, and puts the JSON of each one's result in `results`.

    A request goes on from row to row until one fails, gives a stream or a response, or has no
    good row after it. That row's outcome is then the request's own, and another request goes on.
    """

    def __init__(
        self, api: Api, rows: Rows, positions: Sequence[int], results: dict[int, RowResult]
    ) -> None:
        self._api, self._rows, self._results = api, rows, results
        # One thread at a time uses the rest: the executor's while a request is under way.
        self._left = deque(positions)
        self._at = 0  # the row that the request has come to
        self._items: dict[int, Any] = {}  # what the handler has prepared, by position

    def outcomes(
        self, request_for: Callable[[int], RequestContext]
    ) -> Iterator[tuple[int, Result | HTTPError]]:
        """Run all rows. Yield the position and the outcome of each that is not put in `results`."""
        while self._left:
            self._at = self._left.popleft()
            request = request_for(self._at)
            submit = partial(self._api.submit, adapt=partial(self._handler, request))
            outcome: Result | HTTPError
            try:
                outcome = call(submit, request)
            except HTTPError as error:
                outcome = error
            request.handler = UNSET  # break the cycle, which would keep the whole batch alive
            yield self._at, outcome

    def _handler(self, request: RequestContext, own: Handler) -> Handler:
        return replace(
            own, prepare=partial(self._prepare, own), run=partial(self._run, request, own)
        )

    def _prepare(self, own: Handler, request: RequestContext) -> Any:
        """Return the item of a request's first row. The first request also prepares the others.

        Doing that in one loop keeps its code in the processor's cache.
        """
        if self._at not in self._items:
            ahead, rows = replace(request), self._rows
            ahead.body = LazyBody(lambda: rows.payload(at))
            for at in (self._at, *self._left):
                ahead.id = rows.request_id(at)
                try:
                    self._items[at] = own.prepare(ahead)
                except HTTPError as error:
                    self._items[at] = error
        if isinstance(item := self._items.pop(self._at), HTTPError):
            raise item
        return item

    def _run(self, request: RequestContext, own: Handler, item: Any) -> Any:
        """Answer a prepared row and those after it. Return the value of the last."""
        restart_clock, id_of = self._api.executor.activity.restart, self._rows.request_id
        left, items, results = self._left, self._items, self._results
        while is_plain_value(value := own.run(item)) and left:
            if isinstance(items[left[0]], HTTPError):
                break
            results[self._at] = plain_json(value)
            if own.after:
                restart_clock(request)
                call_after(request, value)
            self._at = at = left.popleft()
            request.item = item = items.pop(at)
            request.id = id_of(at)
            REQUEST_ID.set(request.id)
            restart_clock(request)  # `jobs.call_timeout` is for each row
        return value
