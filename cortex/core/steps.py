"""Lets a predictor call the other APIs in its process. Each such call is a step of its request.

A step goes through `Api.submit` like any request, and needs none of its caller's threads. Calls
form no cycle, so a thread that waits for a step never waits for itself.
"""

import logging
from collections.abc import Callable, Generator, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import astuple

from cortex.core.api import Api
from cortex.core.bodies import HttpBody
from cortex.core.context import Body, RawResponse, RequestContext, Result, Streamed
from cortex.core.dry_run import cause_of, content_of
from cortex.core.http import HttpRequest, Reply, predict_route, raw_reply
from cortex.core.values import body_of, copy_payload, copy_result, is_file
from cortex.lib.errors import (
    CallerGone,
    HTTPError,
    InternalError,
    PredictorError,
    ServerFault,
    TimedOut,
    TooLarge,
    Unavailable,
)
from cortex.lib.log import log_failure, log_request, logger
from cortex.lib.mappings import MultiValues
from cortex.lib.metrics.prometheus import Outcome
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.threads import ThreadPool
from cortex.lib.wording import listing, quote
from cortex.models.context import CURRENT, CallTree, ModelContext

MAX_OPEN_STEPS = 10_000  # of one request
MAX_CHUNKS = 1_000_000  # in the stream of one step

_stream_readers = ThreadPool("cortex-step")


class CalledApis(dict[str, "CalledApi"]):
    """Holds what a constructor gets as `apis`: the APIs that its spec lists under `calls`."""

    def __missing__(self, name: str) -> "CalledApi":
        raise KeyError(f"{quote(name)} is not in this API's calls, which are {listing(self)}")


class CalledApi:
    """Calls another API for a predictor.

    `find` looks the API up for each call, as a start builds it anew when a version fails.
    """

    def __init__(self, find: Callable[[], Api]) -> None:
        self._find = find

    def predict(self, payload: Any, **options: Any) -> Any:
        """Return what a caller of the API would get. It takes the arguments of `submit`."""
        return self._start(payload, True, **options).result()

    def submit(self, payload: Any, **options: Any) -> "StepFuture":
        """Start a call, and return the future of its result, which can also be awaited.

        The options are `model`, `version`, `query_params` and `headers`, as in a request, and
        `arrays=True`, which leaves NumPy's arrays in the result. A failure is an HTTPError.
        """
        future = self._start(payload, False, **options)
        self._find().executor.background.add(future)  # it may outlast its request
        return future

    def _start(
        self,
        payload: Any,
        is_waited_for: bool,
        /,
        *,
        model: str | None = None,
        version: str | int | None = None,
        query_params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        arrays: bool = False,
    ) -> "StepFuture":
        api, parent = self._find(), CURRENT.get(None)
        step = _step_of(parent, api)
        step.model, step.version = model, None if version is None else str(version)
        step.is_waited_for = is_waited_for
        step.serialise = partial(_finished_result, arrays)
        step.serialise_chunk = partial(copy_result, arrays)
        if headers:
            step.headers = {name.lower(): value for name, value in headers.items()}
        if query_params:
            step.query = MultiValues((key, str(value)) for key, value in query_params.items())
            if api.spec.http.query_chooses_model:
                step.model = step.model or step.query.get("model")
                step.version = step.version or step.query.get("version")
        caller = parent if isinstance(parent, RequestContext) else None
        future = StepFuture(api, step, caller.steps if caller else None)
        try:
            if caller and caller.failure:  # after the step was listed, so no cancellation misses it
                raise caller.failure
            if caller and len(caller.steps or ()) > MAX_OPEN_STEPS:
                raise TooLarge(f"a request may wait for at most {MAX_OPEN_STEPS:,} calls at once")
            if isinstance(step, HttpRequest):
                _decode_message(payload, step, api)
            else:
                step.body = _body(payload, step, api)
            api.submit(step)
        except HTTPError as error:
            step.complete(error)
        return future


class StepFuture(Future[Any]):
    """Holds the outcome of a step, and reports it to the called API's metrics and to the trace."""

    def __init__(
        self, api: Api, step: RequestContext, open_steps: dict[RequestContext, None] | None
    ) -> None:
        super().__init__()
        self._api, self._step, self._open_steps = api, step, open_steps
        self._began = monotonic()
        self._span = None
        if api.tracer:
            self._span = api.tracer.begin_step(api.spec.name)
            step.scope = partial(api.tracer.scope, self._span)
        step.on_done.append(self._on_outcome)
        if open_steps is not None:
            open_steps[step] = None

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result, but never past the request's deadline."""
        if deadline := self._step.deadline:
            left = deadline - monotonic()
            if timeout is None or left < timeout:
                with suppress(futures.TimeoutError):
                    return super().result(left)
                self._expire()
        return super().result(timeout)

    def cancel(self) -> bool:
        """Drop the call. One that has begun runs to its end, and its result is not kept."""
        if is_cancelled := super().cancel():
            self._step.cancel(CallerGone())
        return is_cancelled

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # heavy, and loaded already if this is awaited

        deadline, loop = self._step.deadline, asyncio.get_running_loop()
        timer = deadline and loop.call_later(deadline - monotonic(), self._expire)
        try:
            return (yield from asyncio.wrap_future(self).__await__())
        finally:
            if timer:
                timer.cancel()

    def _expire(self) -> None:
        if self._step.on_done:  # A stream that has begun has none, and times its own chunks.
            self._step.cancel(TimedOut())

    def _on_outcome(self, step: RequestContext, outcome: Result | BaseException) -> None:
        if type(outcome) is Result and type(outcome.value) in (Streamed, RawResponse, Reply):
            _stream_readers.start(self._gather, outcome)  # this thread is needed to make the chunks
        else:
            self._finish(outcome)

    def _gather(self, result: Result) -> None:
        outcome: Result | BaseException
        try:
            outcome = Result(_whole_content(result.value), result.version, result.tracked)
        except BaseException as error:
            outcome = error
        self._finish(outcome)

    def _finish(self, outcome: Result | BaseException) -> None:
        api, step, seconds = self._api, self._step, monotonic() - self._began
        if self._open_steps is not None:
            self._open_steps.pop(step, None)
        if step.tree and step.tree.seconds is not None:
            step.tree.seconds.append((step.api, seconds))
        failure = None
        if isinstance(outcome, Result):
            report = Outcome(200, seconds, outcome.tracked, astuple(step.timings))
        else:
            failure = _step_error(step, outcome)
            report = Outcome(failure.status, seconds)
        if step.is_live:
            api.recorder.record(report)
        if api.tracer:
            api.tracer.end(self._span, report)
        if self.set_running_or_notify_cancel():
            if isinstance(outcome, Result):
                self.set_result(outcome.value)
            else:
                self.set_exception(failure)


class _CopiedBody(Struct):
    """Gives an API a copy of a payload, so that neither side sees what the other changes."""

    value: Any

    def payload(self) -> Any:
        return copy_payload(self.value)  # a batch that fails reads it again

    def tensors(self, reader: TensorReader) -> Any:
        return self.value


def _step_of(parent: ModelContext | None, api: Api) -> RequestContext:
    """Return the context of a call to an API. A thread that user code started has no `parent`."""
    spec = api.spec
    own_deadline = spec.limits.timeout and monotonic() + spec.limits.timeout
    new: Callable[..., RequestContext] = RequestContext
    if spec.protocols.predict != "cortex":  # Only its protocol can read another server's messages.
        new = partial(HttpRequest, "POST", "/predict", "", "", 0, monotonic())
    if parent is None:
        api.calls_without_request += 1
        return new(is_step=True, tree=CallTree(), deadline=own_deadline)
    tree = parent.tree or CallTree()
    return new(
        id=parent.id,
        is_step=True,
        tree=tree,
        debug=parent.debug and spec.debug,
        deadline=min(filter(None, (parent.deadline, own_deadline)), default=None),
        is_live=parent.is_live,
        candidate=tree.candidates.get(spec.name),
    )


def _body(payload: Any, step: RequestContext, api: Api) -> Body:
    if type(payload) is dict or not is_file(payload):
        return _CopiedBody(copy_payload(payload))
    data = _encode(payload, step)
    return HttpBody(data, step.headers, api.spec)


def _decode_message(payload: Any, step: HttpRequest, api: Api) -> None:
    """Prepare a step for an API whose `/predict` takes another server's messages."""
    step.data, step.route = _encode(payload, step), predict_route(api.spec)
    step.query_string = urlencode(list(step.query.items()))
    api.translators[step.route.protocol].decode(step, api)


def _encode(payload: Any, step: RequestContext) -> bytes:
    """Return a payload as a request's body, and give the step a default content type."""
    data, content_type = body_of(payload)
    step.headers = {"content-type": content_type, **step.headers}
    return data


def _finished_result(keeps_arrays: bool, value: Any) -> Any:
    """Copy a result before the predictor's next call can reuse it. Streams are read later."""
    return value if type(value) in (Streamed, RawResponse) else copy_result(keeps_arrays, value)


def _whole_content(value: Streamed | RawResponse | Reply) -> Any:
    """Return a stream's chunks as a list, or the content of a predictor's own response."""
    if not isinstance(value, Streamed):
        content = content_of(value if isinstance(value, Reply) else raw_reply(value))
        if value.status >= 400:
            raise HTTPError(value.status, str(content))
        return content
    with closing(value.chunks):
        chunks = list(islice(value.chunks, MAX_CHUNKS + 1))
    if len(chunks) > MAX_CHUNKS:
        raise ServerFault(f"its stream has over {MAX_CHUNKS:,} chunks")
    return chunks


def _step_error(step: RequestContext, error: BaseException) -> HTTPError:
    """Return an error of the same status that names the step, and log one that is a fault."""
    if not isinstance(error, HTTPError):
        log_request(logger, logging.ERROR, step.id, "%s failed", step.api, exc_info=error)
        error = InternalError()
    elif isinstance(error, PredictorError | ServerFault) and error.status >= 500 and step.is_live:
        log_failure(error, step.id)
    if isinstance(error, TimedOut) and not step.has_begun and step.tree:
        step.tree.timed_out_in_queue = True
    message = f"{step.api}: {error.message if step.is_live else cause_of(error)}"
    kind = next((x for x in (Unavailable, TimedOut) if isinstance(error, x)), None)
    named = kind(message) if kind else HTTPError(error.status, message)
    named.__cause__ = error.cause if isinstance(error, PredictorError) else None
    return named
