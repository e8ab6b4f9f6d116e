"""The state of one request, from its arrival to its outcome."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from cortex.lib.call import PREDICT, Body, Result, Served
from cortex.lib.errors import CallerGone, HTTPError
from cortex.lib.multi_values import NO_VALUES, MultiValues
from cortex.models.context import ModelContext

if TYPE_CHECKING:
    from cortex.core.predictor.base import Handler, Predictor

# How often a thread that waits on a caller's behalf looks whether the caller is still there.
GONE_SECONDS = 0.05

UNSET: Any = None  # for a field that is filled in before anything reads it


class Queue(Protocol):
    """Where a request waits to be run."""

    def withdraw(self, context: "RequestContext") -> None:
        """Take the request out, if no thread has taken it yet."""


class RequestContext(ModelContext, kw_only=True):
    """One request to an API, however it has arrived. It is what `Api.submit` takes."""

    # What is asked.
    body: Body = UNSET
    operation: str = PREDICT
    model: str | None = None  # None: the API's only one
    version: str | None = None  # None: the latest
    headers: Mapping[str, str] = {}  # by names in lower case
    query: MultiValues[str] = NO_VALUES

    # How to answer. A result is serialised before the next call begins, as that may reuse it.
    serialise: Callable[[Any], Any] | None = None
    serialise_chunk: Callable[[Any], Any] | None = None  # for each chunk of a stream
    wants_tensors: bool = False  # so the outputs of a model with no code stay as they are
    served: Served | None = None
    scope: Callable[[], AbstractContextManager[object]] | None = None  # entered around user code
    # One function, which gets the request and its outcome. Popping it is one step under the GIL,
    # so of the result, a timeout and a disconnect only the first is delivered.
    on_done: list[Callable[[Any, Result | BaseException], None]] = []

    # `Api.submit` sets these.
    predictor: "Predictor" = UNSET
    handler: "Handler" = UNSET
    item: Any = None  # what the handler has prepared
    queue: Queue | None = None
    since: float = 0.0  # when its last stage ended, on the clock of time.monotonic

    has_begun: bool = False
    is_gone: bool = False  # nobody waits for the answer: do not start, and stop a stream
    failure: HTTPError | None = None  # why it was cancelled

    def settle(self, outcome: Result | BaseException) -> bool:
        """Deliver the request's outcome. Return False if it already has one."""
        try:
            deliver = self.on_done.pop()
        except IndexError:
            return False
        deliver(self, outcome)
        return True

    def cancel(self, error: HTTPError) -> bool:
        """End the request with an error. Return False if it already has an outcome.

        A call that has begun runs to its end. A stream stops, and sends the error itself.
        """
        self.failure = self.failure or error
        self.is_gone = True
        if queue := self.queue:
            queue.withdraw(self)
        return self.settle(self.failure)

    def why_gone(self) -> HTTPError:
        """Return the error for work that stops because `is_gone` is set."""
        return self.failure or CallerGone()
