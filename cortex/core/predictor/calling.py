"""What every convention needs in order to call user code."""

import inspect
from collections.abc import Callable, Generator
from contextlib import closing
from contextvars import copy_context
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from cortex.core.context import RequestContext
from cortex.core.payloads.annotations import PayloadType
from cortex.core.predictor.importing import user_code
from cortex.lib.errors import HTTPError, InputError, ModelFailure, PredictorError, UnknownModel

T = TypeVar("T")
# Runs a function on the one thread that a predictor is called on. None if it has several.
OnThread = Callable[[Callable[[], Any]], Any] | None

_UNFINISHED = frozenset({CoroutineType, AsyncGeneratorType, GeneratorType})
_END = object()


def read_payload(label: str, kind: PayloadType | None, context: RequestContext) -> object:
    """Return a request's payload, checked against the type that it is annotated with, if any."""
    payload = kind.read(context.body) if kind else context.body.payload()
    if context.debug:
        context.show(label, payload)
    return payload


def is_async(function: Any) -> bool:
    forms = (function, inspect.unwrap(function))
    return any(inspect.iscoroutinefunction(x) or inspect.isasyncgenfunction(x) for x in forms)


def run_constructor(
    work: Callable[[], T], doing: str, on_thread: OnThread, *, for_async: bool = False
) -> T:
    """Run a constructor on the thread of its later calls, as some frameworks need that."""

    def attempt() -> T:
        with user_code(doing):
            return work()

    in_context = partial(copy_context().run, attempt)
    if for_async:
        from cortex.core.predictor.async_code import before_the_loop

        return before_the_loop(in_context)
    return cast(T, on_thread(in_context)) if on_thread else attempt()


def on_the_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the plain methods of an async predictor, which share its thread."""

    async def call(**named: Any) -> Any:
        return function(**named)

    return call


def guarded(function: Callable[..., Any], place: str) -> Callable[..., Any]:
    """The function, raising only HTTPError. It is awaited if async, and any generator is plain."""

    def call(*arguments: Any, **named: Any) -> Any:
        try:
            result = function(*arguments, **named)
            return _finished(result, place) if type(result) in _UNFINISHED else result
        except (InputError, UnknownModel, ModelFailure) as error:  # a client's
            raise PredictorError(place, error) from None
        except HTTPError:
            raise
        except BaseException as error:  # sys.exit() too: it ends one request, not a thread
            raise PredictorError(place, error) from None

    return call


def _finished(result: Any, place: str) -> Any:
    if type(result) is GeneratorType:
        return _guarded_chunks(lambda: next(result, _END), result.close, place)
    if type(result) is AsyncGeneratorType:
        return _async_chunks(result, place)
    from cortex.core.predictor.async_code import TaskRunner  # asyncio is slow to import

    with closing(TaskRunner()) as runner:
        value = runner.wait_for(lambda: result)
    return _finished(value, place) if type(value) in _UNFINISHED else value


def _async_chunks(source: Any, place: str) -> Generator[Any]:
    from cortex.core.predictor.async_code import TaskRunner

    with closing(TaskRunner()) as runner:
        step, close = partial(runner.advance, source, _END), partial(runner.wait_for, source.aclose)
        yield from _guarded_chunks(step, close, place)


def _guarded_chunks(
    step: Callable[[], Any], close: Callable[[], Any], place: str
) -> Generator[Any]:
    step, close = guarded(step, place), guarded(close, place)
    try:
        while (chunk := step()) is not _END:
            yield chunk
    finally:
        close()
