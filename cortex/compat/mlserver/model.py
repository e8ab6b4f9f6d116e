"""MLServer's adaptive batching, among the requests that can be joined.

Its batcher joins whatever comes, so one request of another width would shift its neighbours' rows.
"""

import asyncio
import inspect
import math
import threading
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from mlserver.batching.adaptive import AdaptiveBatcher
from mlserver.cloudevents import CloudEventsMiddleware
from mlserver.context import model_context
from mlserver.errors import MLServerError
from mlserver.handlers.custom import get_custom_handlers
from mlserver.settings import ModelSettings
from mlserver.types import InferenceRequest, InferenceResponse
from msgspec import Struct

from cortex.compat.mlserver.messages import arrays_of, our_reply, request_from, their_request
from cortex.compat.mlserver.metrics import Meter
from cortex.compat.mlserver.modules import Modules
from cortex.compat.mlserver.repository import label
from cortex.config.spec import ApiSpec, BatchingSpec
from cortex.core.context import PREDICT, PREDICT_STREAM, Handler, Native, RequestContext
from cortex.core.open_inference import DATATYPES, InferBody, InferReply
from cortex.core.predictor.base import guarded
from cortex.lib.errors import HTTPError, UnwritableResult
from cortex.lib.log import logger
from cortex.lib.tensor.declared import declared_field
from cortex.lib.tensor.results import to_records
from cortex.lib.tensor.signature import Field, Signature
from cortex.lib.threads import fulfil
from cortex.lib.wording import listing


class Batchers:
    """Only for the event loop's thread. A batcher lasts while it has requests."""

    def __init__(self, model: Any, size: int, seconds: float) -> None:
        self._model = model
        limits = SimpleNamespace(max_batch_size=size, max_batch_time=seconds)
        self._stand_in = SimpleNamespace(settings=limits, predict=self._predict_batch)
        self._batchers: dict[Hashable, AdaptiveBatcher] = {}
        self._requests = Counter[Hashable]()

    async def predict(self, request: InferenceRequest) -> InferenceResponse:
        if (layout := _layout(request)) is None:
            return await self._model.predict(request)
        if layout not in self._batchers:
            self._batchers[layout] = AdaptiveBatcher(self._stand_in)
        self._requests[layout] += 1
        try:
            return await self._batchers[layout].predict(request)
        finally:
            self._requests[layout] -= 1
            if not self._requests[layout]:
                del self._requests[layout], self._batchers[layout]

    async def _predict_batch(self, request: InferenceRequest) -> InferenceResponse:
        """The batcher would never answer after either of these failures."""
        try:
            response = await self._model.predict(request)
        except Exception:
            raise
        except BaseException as error:
            raise RuntimeError("the batch was broken off") from error
        if not getattr(response, "outputs", None):
            raise UnwritableResult("the model gave no outputs to split among a batch")
        return response


def _layout(request: InferenceRequest) -> Hashable | None:
    """What the requests of one batch share. None if its rows cannot be told apart."""
    inputs, layout = request.inputs, []
    if len({tuple(x.shape[:1]) for x in inputs}) != 1 or len({x.name for x in inputs}) < len(
        inputs
    ):
        return None
    for each in inputs:
        data, shape = each.data.root, each.shape
        if not (shape and min(shape) > 0 and isinstance(data, list) and data):
            return None
        first = data[0]
        if len(data) != (shape[0] if isinstance(first, list) else math.prod(shape)):
            return None
        form = type(first) if isinstance(first, list | bytes) else None
        layout.append((each.name, each.datatype, *shape[1:], form, _content_type(each)))
    outputs = tuple((x.name, _content_type(x)) for x in request.outputs or ())
    return tuple(layout), outputs, _content_type(request)


def _content_type(part: Any) -> str | None:
    return getattr(part.parameters, "content_type", None)


# One `MLModel`, whose methods run on the event loop and in its context, as in MLServer.

_LEAST_WAIT = 0.001  # to MLServer, no wait means no batching
_IGNORED_PARAMETERS = ("environment_path", "environment_tarball", "inference_pool_gid")


class Hosted:
    def __init__(self, settings: ModelSettings, modules: Modules, server_name: str) -> None:
        self.settings = settings
        self._modules = modules
        self.name: str = settings.name
        self.version: str | None = settings.version or None
        self._events = CloudEventsMiddleware(SimpleNamespace(server_name=server_name))
        self._meter = Meter(self.name, self.version)
        self._model: Any = None
        self._batchers: Batchers | None = None

    @property
    def is_ready(self) -> bool:
        """A model may change its mind at any time."""
        return bool(self._model.ready)

    def inputs(self) -> dict[str, str | None]:
        """The datatypes that it declares; failing those, the names that `decode_args` takes."""
        if declared := self.settings.inputs:
            return {x.name: getattr(x.datatype, "value", x.datatype) for x in declared}
        is_decorated = hasattr(predict := self._model.predict, "__wrapped__")
        return dict.fromkeys(inspect.signature(predict).parameters if is_decorated else ())

    def signature(self) -> Signature:
        """Return the tensors that its settings declare."""
        return signature_of(self.settings.model_dump(mode="json", include={"inputs", "outputs"}))

    async def load(self, implementation: Any, batching: BatchingSpec | None) -> None:
        settings = self.settings
        with model_context(settings), self._modules.running():
            self._model = model = implementation(settings)
            model.ready = await model.load()
        size, seconds = settings.max_batch_size, settings.max_batch_time
        if batching and not batching.is_auto:
            size, seconds = batching.max_batch_size, max(batching.max_wait, _LEAST_WAIT)
        batches = ""
        if batching and size > 1 and seconds > 0:
            self._batchers = Batchers(model, size, seconds)
            batches = f"; batches of up to {size} requests within {seconds:g}s"
        logger.info("loaded %s%s", label(settings), batches)
        self._warn()

    async def unload(self) -> None:
        with model_context(self.settings), self._modules.running():
            if self._model is not None:
                await self._model.unload()

    async def metadata(self) -> dict[str, Any]:
        with self._context():
            return dict((await self._model.metadata()).model_dump(mode="json"))

    async def predict(self, request: InferenceRequest) -> InferReply:
        name = request.id
        with self._meter.call(), self._context():
            response = await (self._batchers or self._model).predict(self._stamped(request))
            return self._reply(response, name)

    async def predict_stream(
        self, first: InferenceRequest, later: AsyncIterator[InferenceRequest]
    ) -> AsyncGenerator[InferReply]:
        name = first.id

        async def requests() -> AsyncIterator[InferenceRequest]:
            yield self._stamped(first)
            async for each in later:
                each.id = name
                yield self._stamped(each)

        with self._meter.call(), self._context():
            async with aclosing(self._model.predict_stream(requests())) as responses:
                async for response in responses:
                    yield self._reply(response, name)

    @contextmanager
    def _context(self) -> Iterator[None]:
        try:
            with model_context(self.settings), self._modules.running():
                yield
        except MLServerError as error:
            raise HTTPError(status_of(error), str(error)) from None

    def _stamped(self, request: InferenceRequest) -> InferenceRequest:
        return self._events.request_middleware(request, self.settings)

    def _reply(self, response: Any, name: str) -> InferReply:
        reply, blank = our_reply(response), SimpleNamespace(id=name, parameters=None)
        reply.headers |= self._events.response_middleware(blank, self.settings).parameters.headers
        return reply

    def _warn(self) -> None:
        settings, model = self.settings, label(self.settings)
        if not self.is_ready:
            logger.warning("%s is not ready, as its load() did not return True", model)
        if paths := [each.rest_path for each, _ in get_custom_handlers(self._model)]:
            logger.warning(
                "%s has custom handlers, which are not served: %s", model, listing(paths)
            )
        ignored = [
            f"parameters.{x}" for x in _IGNORED_PARAMETERS if getattr(settings.parameters, x, None)
        ]
        if ignored := ignored + ["cache_enabled"] * settings.cache_enabled:
            logger.warning("not acted on for %s: %s", model, ", ".join(ignored))


def signature_of(metadata: Mapping[str, Any]) -> Signature:
    """Return the signature that a model's V2 metadata declares."""
    return Signature(_fields(metadata.get("inputs") or ()), _fields(metadata.get("outputs") or ()))


def _fields(tensors: Iterable[dict[str, Any]]) -> tuple[Field, ...]:
    return tuple(
        declared_field(
            x["name"],
            DATATYPES[x["datatype"]].type,
            tuple(None if n < 0 else n for n in x["shape"]),
        )
        for x in tensors
    )


def status_of(error: BaseException) -> int:
    status = getattr(error, "status_code", None) if isinstance(error, MLServerError) else None
    return status if isinstance(status, int) and 400 <= status <= 599 else 500


# A hosted model's handlers: from a request of any protocol to its result.


class _Item(Struct):
    request: InferenceRequest
    is_native: bool
    records: int | None = None
    more: Iterator[InferenceRequest] | None = None


class Calls:
    """Whatever request may still reach the model refers to this, so it serves as its lease."""

    def __init__(self, hosted: Hosted, spec: ApiSpec) -> None:
        self._hosted = hosted
        self._limit = spec.limits.max_tensor_elements
        self._is_tracked = spec.tracker is not None
        self._signature = hosted.signature()
        self._predict = guarded(hosted.predict, "predict")

    def handlers(self) -> dict[str, Handler]:
        stream = Handler(self._prepare, guarded(self._stream, "predict_stream"))
        return {PREDICT: Handler(self._prepare, self._run), PREDICT_STREAM: stream}

    def _prepare(self, context: RequestContext) -> _Item:
        body = context.body
        convert = partial(their_request, limit=self._limit, headers=dict(context.headers))
        if isinstance(body, InferBody):
            call = _Item(convert(body.request), True, more=body.more and map(convert, body.more))
        else:
            given, records = request_from(body, self._hosted.inputs())
            given.id = context.id
            call = _Item(convert(given), False, records)
        if context.debug:  # not the whole request, whose headers may hold a key
            context.show("payload", {each.name: each.data.root for each in call.request.inputs})
        return call

    def _run(self, call: _Item) -> Any:
        reply = self._predict(call.request)
        if not call.is_native:
            arrays = arrays_of(reply)
            return (
                arrays
                if call.records is None
                else to_records(arrays, self._signature, call.records)
            )
        with suppress(UnwritableResult):  # JSON may carry what no array can
            return Native(reply, arrays_of(reply) if self._is_tracked else None)
        return Native(reply)

    async def _stream(self, call: _Item) -> AsyncGenerator[Native]:
        later = _awaited(call.more)
        async with aclosing(self._hosted.predict_stream(call.request, later)) as replies:
            async for reply in replies:
                yield Native(reply)


async def _awaited(requests: Iterator[InferenceRequest] | None) -> AsyncIterator[InferenceRequest]:
    """Each on a thread of its own: a few quiet callers would use up the loop's pool."""
    while requests is not None:
        done = Future[InferenceRequest | None]()
        done.set_running_or_notify_cancel()
        read = partial(next, requests, None)
        threading.Thread(target=fulfil, args=(done, read), name="cortex-read", daemon=True).start()
        if (request := await asyncio.wrap_future(done)) is None:
            return
        yield request
