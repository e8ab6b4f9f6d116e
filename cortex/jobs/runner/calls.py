"""Calls the API from a runner, retries and splits what fails, and turns results into JSON."""

import copy
import errno
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import astuple, replace

from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import HttpBody
from cortex.core.context import (
    JOB_COMPLETE,
    PREDICT,
    Native,
    RawResponse,
    RequestContext,
    Result,
    Streamed,
    call,
)
from cortex.jobs.runner.process import RunCall
from cortex.jobs.state.records import CallResult, storable
from cortex.lib.errors import (
    HTTPError,
    InputError,
    NoRoom,
    PredictorError,
    StorageUnavailable,
    Unavailable,
    UnknownOperation,
    UnwritableResult,
    causes,
)
from cortex.lib.log import RateLimit, log_failure, user_traceback
from cortex.lib.mappings import MultiValues
from cortex.lib.metrics.prometheus import Outcome
from cortex.lib.tensor.json_codec import TensorReader, read_json, write_json
from cortex.lib.wording import one_line

T = TypeVar("T")

MAX_STREAM_BYTES = 64 * 1024**2
_LOGGED_FAILURES = RateLimit(10, 10.0)  # a million rows may fail in the same way


class LazyBody:
    """Implements a request's `Body` with a function that makes the payload anew at each call."""

    __slots__ = ("payload",)

    def __init__(self, make: Callable[[], Any]) -> None:
        self.payload = make

    def tensors(self, reader: TensorReader) -> Any:
        return self.payload()


def run_call(api: Api, message: RunCall, tries: int) -> CallResult:
    """Run an async request, a task or `on_job_complete`. Raises StorageError in an outage."""
    began = perf_counter()
    runs_once = message.is_job_complete or api.spec.kind == "task"

    def attempt() -> tuple[CallResult, Outcome]:
        result = call(api.submit, request := _request(message, api.spec))
        stored = CallResult(result=Raw(json_of(result)), version=result.version)
        return stored, Outcome(200, 0, result.tracked, astuple(request.timings))

    try:
        result, outcome = attempt() if runs_once else with_tries(attempt, tries)
    except HTTPError as error:
        if message.is_job_complete and isinstance(error, UnknownOperation):
            return CallResult()
        if runs_once and isinstance(error, PredictorError):
            cause = f"{error.place} failed:\n{user_traceback(error.cause)}"
        else:
            cause = report_failure(error, message.id)
        result = CallResult(error=storable(error.message), cause=storable(cause))
        outcome = Outcome(error.status, 0)
    if message.metadata:
        api.recorder.record(replace(outcome, seconds=perf_counter() - began))
    return result


def _request(message: RunCall, spec: ApiSpec) -> RequestContext:
    if message.metadata is None:
        payload = partial(read_json, message.body)
        if spec.kind == "task":
            payload = partial(copy.deepcopy, dict(spec.predictor.config))
        operation = JOB_COMPLETE if message.is_job_complete else PREDICT
        return RequestContext(
            body=LazyBody(payload), id=message.id, operation=operation, serialise=lambda _: b"null"
        )
    headers, query = message.metadata.headers, MultiValues(message.metadata.query)
    chosen: Mapping[str, str] = query if spec.http.query_chooses_model else {}
    return RequestContext(
        body=HttpBody(message.body, headers, spec),
        id=message.id,
        model=chosen.get("model"),
        version=chosen.get("version"),
        headers=headers,
        query=query,
        debug=spec.debug and query.get("debug", "").lower() == "true",
        serialise=serialise,
        serialise_chunk=write_json,
    )


def with_tries(attempt: Callable[[], T], tries: int) -> T:
    """Call `attempt` up to `tries` times, while it raises an HTTPError that is worth a retry."""
    while True:
        try:
            return attempt()
        except HTTPError as error:
            tries -= 1
            if not (is_retryable(error) and tries > 0):
                raise


def run_or_halve(
    attempt: Callable[[Sequence[int]], Sequence[T] | None], positions: Sequence[int]
) -> Sequence[T]:
    """Return a result for each row. Where `attempt` fails by returning None, try the halves."""
    if (results := attempt(positions)) is not None:
        return results
    half = len(positions) // 2
    return [*run_or_halve(attempt, positions[:half]), *run_or_halve(attempt, positions[half:])]


def is_retryable(error: HTTPError) -> bool:
    """Tell whether another try may succeed. Raises StorageError as `raise_if_outage` does."""
    raise_if_outage(error)
    return error.status >= 500 or error.status in (408, 429)


def raise_if_outage(error: HTTPError) -> None:
    """Raise StorageError for an outage or a full disk, so that the work pauses and uses no try."""
    cause = error.cause if isinstance(error, PredictorError) else error
    if isinstance(cause, Unavailable):
        raise StorageUnavailable(cause.message)
    for each in causes(cause):
        if isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoRoom(f"the predictor has found a disk full: {each}")


def report_failure(error: HTTPError, request_id: str) -> str:
    """Log a failure, unless many have just been logged, and return its cause for the owner."""
    if error.status >= 500 and _LOGGED_FAILURES.allows():
        log_failure(error, request_id)
    cause = error.cause if isinstance(error, PredictorError) else error
    try:
        text = str(cause)
    except Exception:  # the user's own exception class
        text = ""
    return text if isinstance(cause, HTTPError) else f"{type(cause).__name__}: {text}".rstrip(": ")


def serialise(value: object) -> object:
    """Write a result as JSON before the next call can change it. `json_of` does the rest."""
    if type(value) is RawResponse or type(value) is Streamed:
        return value
    return plain_json(value.value if type(value) is Native else value)


def plain_json(value: object) -> bytes:
    """Return a value's JSON in little memory, where orjson leaves it in a buffer of 4 KB."""
    return memoryview(write_json(value)).tobytes()


def json_of(result: Result) -> bytes:
    """Return a result as JSON. A stream becomes a list, and bytes base64. Raises HTTPError."""
    value = result.value
    if type(value) is bytes:
        return value
    if type(value) is Streamed:
        return b"[%b]" % b",".join(_read_stream(value.chunks))
    body = value.body if isinstance(value.body, bytes) else b"".join(_read_stream(value.body))
    if value.status >= 400:
        raise HTTPError(min(value.status, 599), one_line(body.decode(errors="replace")))
    kind = dict(value.headers).get("content-type", "").partition(";")[0].strip().lower()
    try:
        if kind.endswith(("/json", "+json")):
            return write_json(read_json(body))
        return write_json(body.decode() if kind.startswith("text/") else body)
    except (InputError, UnicodeError):
        return write_json(body)


def _read_stream(chunks: Any) -> list[bytes]:
    gathered, size = [], 0
    with closing(chunks):
        for chunk in chunks:
            gathered.append(chunk)
            if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                raise UnwritableResult("the stream is over the 64 MiB that a result may have")
    return gathered
