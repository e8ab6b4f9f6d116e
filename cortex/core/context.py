"""Defines a request to an API and its result, whichever protocol it arrived by.

The supervisor imports this module, so it must not import NumPy.
"""

from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from cortex.lib.client.settings import Task
from cortex.lib.errors import CallerGone, HTTPError, TimedOut
from cortex.lib.mappings import NO_VALUES, MultiValues
from cortex.lib.threads import ThreadPool
from cortex.models.context import ModelContext
from cortex.models.version import Revision

if TYPE_CHECKING:
    from cortex.lib.tensor.json_codec import TensorReader

# The operations that a predictor may have a handler for.
PREDICT = "predict"
PREDICT_STREAM = "predict_stream"
PREDICT_MESSAGE = "predict_message"  # the operation of a predictor with `protobuf_path`
JOB_COMPLETE = "job_complete"

# How often a thread that waits on a caller's behalf checks that the caller is still there.
GONE_SECONDS = 0.05

UNSET: Any = None  # the default of a field that is filled in before anything reads it
# A handler's `run` returns this after a part of a long request, which then waits for another turn.
UNFINISHED = object()


class Body(Protocol):
    """Holds a request's content, and parses it only when the predictor asks for it.

    A body that is just the caller's bytes also has them, as `raw`.
    """

    def payload(self) -> Any:
        """Return the content as user code sees it: parsed JSON, text, a form, an array or bytes."""

    def tensors(self, reader: "TensorReader") -> Any:
        """Return the content for a model, with arrays wherever that saves building lists."""


class Result(Struct, frozen=True):
    """The outcome of a request that has succeeded."""

    value: Any  # serialised, if the request said how
    version: str | None  # the model's version, if a model was used
    tracked: Sequence[str] | Sequence[float] = ()  # what the tracker read from the value


class RawResponse(Struct, frozen=True):
    """A predictor's value that is already an HTTP response. Header names are in lower case."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes | Generator[bytes]  # a generator may raise HTTPError, and must be closed


class Native(Struct, frozen=True):
    """A predictor's value that is already a message of the protocol that asked for it."""

    message: Any
    value: Any = None  # for the tracker


class Streamed(Struct, frozen=True):
    """A predictor's value that is made chunk by chunk, by a generator."""

    chunks: Generator[Any]  # it may raise HTTPError, and must be closed


class Served(Struct):
    """Tells a serialiser which model version has answered, for a reply that names it.

    The serialiser is made before the call, so the executor fills this in afterwards.
    """

    version: str | None = None


class Handler(Struct, frozen=True):
    """The functions that answer one operation of a predictor. Each raises only HTTPError."""

    # Reads the request's body into an item, before it is queued. A 400 comes from here.
    prepare: Callable[["RequestContext"], Any]
    # Answers one item, on the executor's thread.
    run: Callable[[Any], Any]
    # Gets the item and what was returned for it, once the caller has its answer.
    after: Callable[[Any, Any], None] | None = None
    # Answers several prepared requests at once, with one value for each.
    run_batch: Callable[[Sequence["RequestContext"]], Sequence[Any]] | None = None
    # Gets a request and the size of a full batch. Returns the key that the requests of a batch
    # share, or None to run alone, and how much of a batch this request takes up.
    batch_key: Callable[["RequestContext", int], tuple[Hashable | None, int]] | None = None


class PredictorTraits(Struct, frozen=True, kw_only=True):
    """The part of a `Predictor` that says where its calls run, and which version they use."""

    has_code: bool = True  # false for a model with no code
    model: str | None = None  # its model's name in the registry, if there is just the one
    version: str | None = None  # if it is one version of a model that it has loaded itself
    kept: Revision | None = None  # the revision whose model its constructor took from the client
    thread: ThreadPool | None = None  # the thread that it was built on, if not the executor's
    loop: str = ""  # the name of the event loop for its async code


class RequestQueue(Protocol):
    """A queue in which a request waits to be run."""

    def withdraw(self, context: "RequestContext") -> None:
        """Take the request out, if no thread has taken it yet."""


class RequestContext(ModelContext, kw_only=True):
    """Holds the state of one request, from its arrival to its outcome. `Api.submit` takes one."""

    # What is asked.
    body: Body = UNSET
    operation: str = PREDICT
    model: str | None = None  # None: the API's only one
    version: str | None = None  # None: the latest
    task: Task | None = None  # what a model with no code must do, if the route is for one task
    headers: Mapping[str, str] = {}  # by names in lower case
    query: MultiValues[str] = NO_VALUES
    size: int = 0  # its bytes, if it has come by a socket. They count against max_queued_bytes

    # How to answer. A result is serialised before the next call begins, as that may reuse it.
    serialise: Callable[[Any], Any] | None = None
    serialise_chunk: Callable[[Any], Any] | None = None  # for each chunk of a stream
    wants_tensors: bool = False  # a model with no code returns arrays, and not JSON's values
    is_waited_for: bool = False  # the thread that submits it has nothing else to do meanwhile
    served: Served | None = None
    scope: Callable[[], AbstractContextManager[object]] | None = None  # entered around user code
    # The callback that gets the request and its outcome. It is in a list because `pop` is atomic:
    # if a result, a timeout and a disconnect race, only the first is delivered.
    on_done: list[Callable[[Any, Result | BaseException], None]] = []

    # `Api.submit` sets these.
    predictor: PredictorTraits = UNSET
    handler: Handler = UNSET
    item: Any = None  # what the handler has prepared
    queue: RequestQueue | None = None
    since: float = 0.0  # when its last stage ended, on the clock of time.monotonic

    # How far it has come.
    has_begun: bool = False  # an executor's thread has taken it
    is_gone: bool = False  # nobody waits for the answer: do not start, and stop a stream
    to_track: object = None  # what the tracker reads, if that is not the result
    observation: Any = None  # what is kept of it to measure drift, which takes the result
    failure: HTTPError | None = None  # why it was cancelled
    steps: dict["RequestContext", None] | None = None  # its open calls to other APIs, oldest first

    def complete(self, outcome: Result | BaseException) -> bool:
        """Deliver the request's outcome. Return False if it already has one."""
        try:
            deliver = self.on_done.pop()
        except IndexError:
            return False
        deliver(self, outcome)
        return True

    def cancel(self, error: HTTPError) -> bool:
        """End the request and its steps with an error. Return False if it already has an outcome.

        A call that has begun runs to its end. A stream stops, and sends the error itself.
        """
        self.failure = self.failure or error
        self.is_gone = True
        if queue := self.queue:
            queue.withdraw(self)
        is_first = self.complete(self.failure)
        for step in self.steps.copy() if self.steps else ():
            step.cancel(self.failure)
        return is_first

    def has_step_queued_since(self, time: float) -> bool:
        """Tell whether one of its calls to other APIs, at any depth, has not begun since then."""
        return any(
            step.has_step_queued_since(time) if step.has_begun else 0 < step.since < time
            for step in (self.steps or {}).copy()
        )

    def why_gone(self) -> HTTPError:
        """Return the error for work that stops because `is_gone` is set."""
        return self.failure or CallerGone()


Submit = Callable[[RequestContext], None]


class Waiter:
    """Lets a thread wait for one request's outcome. Make it before the request is submitted."""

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
    indexes = {context: at for at, context in enumerate(contexts)}
    finished: list[tuple[int, Result | BaseException]] = []
    wake, taken = SimpleQueue[None](), 0

    def on_done(context: RequestContext, outcome: Result | BaseException) -> None:
        finished.append((indexes[context], outcome))
        is_stream = type(outcome) is Result and type(outcome.value) is Streamed
        if is_stream or len(finished) == len(contexts):
            wake.put(None)

    for context in contexts:
        context.on_done.append(on_done)
        try:
            submit(context)
        except HTTPError as error:
            context.complete(error)
    while taken < len(contexts):
        wake.get()
        for at, outcome in finished[taken:]:
            if not isinstance(outcome, Result | HTTPError):
                raise outcome
            taken += 1
            yield at, outcome
