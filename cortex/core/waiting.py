"""Lets a thread wait for the outcomes of requests that it submits."""

from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from time import monotonic

from cortex.core.context import RequestContext
from cortex.lib.call import Result, Streamed
from cortex.lib.errors import HTTPError, TimedOut

Submit = Callable[[RequestContext], None]


class Waiter:
    """Receives the outcome of one request. It must be made before the request is submitted."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._outcome = outcome = SimpleQueue[Result | BaseException]()
        context.on_done.append(lambda _, given: outcome.put(given))

    def wait(self, deadline: float | None) -> Result | BaseException:
        """Return the outcome. At the deadline the request is cancelled."""
        try:
            return self._outcome.get(timeout=deadline and max(deadline - monotonic(), 0))
        except Empty:
            self._context.cancel(TimedOut())
            return self._outcome.get()


def call(submit: Submit, context: RequestContext) -> Result:
    """Submit a request and return its result, or raise its error."""
    waiter = Waiter(context)
    submit(context)
    outcome = waiter.wait(context.deadline)
    if isinstance(outcome, Result):
        return outcome
    try:
        raise outcome
    finally:
        del outcome  # or the traceback and this frame would keep each other, and the body


def call_each(
    submit: Submit, contexts: Sequence[RequestContext]
) -> Iterator[tuple[int, Result | HTTPError]]:
    """Submit requests that have no deadline, and yield each one's index and outcome.

    A stream must be read before the next outcome is asked for. This thread is woken only for a
    stream and at the end, as a wake-up for each request would take longer than a small model.
    """
    places = {context: at for at, context in enumerate(contexts)}
    finished: list[tuple[int, Result | BaseException]] = []
    wake, taken = SimpleQueue[None](), 0

    def on_done(context: RequestContext, outcome: Result | BaseException) -> None:
        finished.append((places[context], outcome))
        is_stream = type(outcome) is Result and type(outcome.value) is Streamed
        if is_stream or len(finished) == len(contexts):
            wake.put(None)

    for context in contexts:
        context.on_done.append(on_done)
        try:
            submit(context)
        except HTTPError as error:
            context.settle(error)
    while taken < len(contexts):
        wake.get()
        for at, outcome in finished[taken:]:
            if not isinstance(outcome, Result | HTTPError):
                raise outcome
            taken += 1
            yield at, outcome
