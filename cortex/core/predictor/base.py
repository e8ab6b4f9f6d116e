"""Defines the one form that every kind of predictor is adapted to, and how user code is called."""

import inspect
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import copy_context
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Protocol, TypeVar, cast

from msgspec import Struct

from cortex.core.context import Handler, PredictorTraits, RequestContext
from cortex.core.payloads.annotations import Annotations, Column, PayloadType
from cortex.lib.client.clients import Client
from cortex.lib.errors import (
    HTTPError,
    InputError,
    ModelFailure,
    PredictorError,
    UnknownModel,
    UserCodeError,
)
from cortex.lib.log import user_traceback
from cortex.lib.tensor.binding import UNDECLARED, DeclaredSignature
from cortex.models.registry import ModelRepository
from cortex.models.version import ModelVersion

T = TypeVar("T")
# Runs a function on the one thread that a predictor is called on. None if it has several.
OnThread = Callable[[Callable[[], Any]], Any] | None

# What a function returns if calling it has not yet run its body.
_UNFINISHED = frozenset({CoroutineType, AsyncGeneratorType, GeneratorType})
_END = object()
_CLASS_MISSING_FROM_MAIN = re.compile(
    r"attribute '([\w.]+)' on <module '__main__'|'__main__' has no \w+ '(\w+)'"
)


class Predictor(PredictorTraits, frozen=True, kw_only=True):
    """Answers an API's requests, with a user's code or with a model that has no code."""

    handlers: Mapping[str, Handler] = {}  # by operation
    client: Client | None = None
    example: Callable[[], object | None] = lambda: None  # returns a request that works
    has_validators: bool = False  # preparing a request may run user code
    takes_batches: bool = False  # the user's own method takes a list of requests
    is_per_version: bool = False  # each model version has its own instance, which has the handlers
    description: str | None = None  # the docstring of the user's method or class
    declared: DeclaredSignature = UNDECLARED  # its own signature, for protocols that carry tensors
    annotations: Annotations = Annotations()
    columns: Mapping[str, Column] = {}  # the fields of a payload that is annotated as a record
    repository: "PredictorRepository | None" = None  # if each model has its own predictor
    proto_module: Any = None  # what was compiled from `protobuf_path`


class PredictorRepository(ModelRepository, Protocol):
    """A repository that loads its models itself, and has a predictor for each."""

    def predictor(self, name: str | None, version: str | None) -> Predictor:
        """Return a model's predictor. No name means the only model. Raises HTTPError."""


class PredictorFactory(Struct, frozen=True):
    """Builds one kind of predictor. Its functions raise StartError."""

    build: Callable[[], Predictor]
    on_load: Callable[[ModelVersion], None] | None = None  # called as each model version loads
    loads_models: bool = False  # the predictor loads the models, so it must be built first


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turn what a user's start-up code raises into a UserCodeError, with only its own frames."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserCodeError(
            f"{doing} failed:\n{user_traceback(error)}{_pickle_advice(error)}"
        ) from None


def _pickle_advice(error: BaseException) -> str:
    if isinstance(error, AttributeError) and (match := _CLASS_MISSING_FROM_MAIN.search(str(error))):
        return (
            f"\nA pickle refers to {match[1] or match[2]} from the script that wrote it. "
            "Define or import that name in the predictor's file, before the pickle is loaded."
        )
    return ""


def run_constructor(
    work: Callable[[], T], doing: str, on_thread: OnThread, *, loop: str | None = None
) -> T:
    """Run a user's start-up code on the thread that will run its calls, as some frameworks need.

    `doing` names the code in an error. For an async predictor, that thread is its event `loop`'s.
    """

    def attempt() -> T:
        with user_code(doing):
            return work()

    in_context = partial(copy_context().run, attempt)
    if loop is not None:
        from cortex.core.predictor.async_code import before_the_loop  # asyncio is heavy

        return before_the_loop(in_context, loop)
    return cast(T, on_thread(in_context)) if on_thread else attempt()


def read_payload(label: str, kind: PayloadType | None, context: RequestContext) -> object:
    """Return a request's payload, checked against the type that it is annotated with, if any."""
    payload = kind.read(context.body) if kind else context.body.payload()
    if context.debug:
        context.show(label, payload)
    return payload


def is_async(function: Any) -> bool:
    """Tell whether a function is `async def`, even under a decorator."""
    forms = (function, inspect.unwrap(function))
    return any(inspect.iscoroutinefunction(x) or inspect.isasyncgenfunction(x) for x in forms)


def guarded(function: Callable[..., Any], place: str, loop: str = "") -> Callable[..., Any]:
    """Wrap a user's function, so that it raises only HTTPError.

    The wrapper awaits a coroutine on the event loop of that name, and turns an async generator into
    a plain one. `place` names the function in the log.
    """

    def call(*arguments: Any, **named: Any) -> Any:
        try:
            result = function(*arguments, **named)
            return _await_or_guard(result, place, loop) if type(result) in _UNFINISHED else result
        except (InputError, UnknownModel, ModelFailure) as error:  # raised by a model's client
            raise PredictorError(place, error) from None
        except HTTPError:
            raise
        except BaseException as error:  # sys.exit() too: it ends one request, not a thread
            raise PredictorError(place, error) from None

    return call


def _await_or_guard(result: Any, place: str, loop: str) -> Any:
    """Return the value of a coroutine, or a guarded plain generator for any kind of generator."""
    if type(result) is GeneratorType:
        return _guarded_chunks(lambda: next(result, _END), result.close, place)
    if type(result) is AsyncGeneratorType:
        return _async_chunks(result, place, loop)
    from cortex.core.predictor.async_code import TaskRunner  # asyncio is heavy

    with closing(TaskRunner(loop)) as runner:
        value = runner.wait_for(lambda: result)
    return _await_or_guard(value, place, loop) if type(value) in _UNFINISHED else value


def _async_chunks(source: Any, place: str, loop: str) -> Generator[Any]:
    """Yield an async generator's chunks, each made on the event loop."""
    from cortex.core.predictor.async_code import TaskRunner  # asyncio is heavy

    with closing(TaskRunner(loop)) as runner:
        step, close = partial(runner.advance, source, _END), partial(runner.wait_for, source.aclose)
        yield from _guarded_chunks(step, close, place)


def _guarded_chunks(
    step: Callable[[], Any], close: Callable[[], Any], place: str
) -> Generator[Any]:
    """Yield what `step` returns until `_END`, raising only HTTPError. Always call `close`."""
    step, close = guarded(step, place), guarded(close, place)
    try:
        while (chunk := step()) is not _END:
            yield chunk
    finally:
        close()
