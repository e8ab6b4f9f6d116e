"""Runs one `MLModel` on the event loop, with the context, batching and metrics of MLServer."""

import asyncio
import inspect
import math
import threading
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any

import prometheus_client
from mlserver import MLModel, ModelSettings, Settings
from mlserver.batching import AdaptiveBatcher
from mlserver.cloudevents import CloudEventsMiddleware
from mlserver.context import model_context
from mlserver.errors import MLServerError
from mlserver.handlers import get_custom_handlers
from mlserver.metrics import REGISTRY
from mlserver.types import InferenceRequest, InferenceResponse
from msgspec import Struct

from cortex.compat.mlserver.messages import (
    arrays_of,
    from_inference_response,
    request_from,
    signature_of,
    to_inference_request,
)
from cortex.compat.mlserver.modules import ModelModules
from cortex.config.spec import ApiSpec, BatchingSpec
from cortex.core.context import PREDICT, PREDICT_STREAM, Handler, Native, RequestContext
from cortex.core.open_inference import InferBody, InferReply
from cortex.core.predictor.base import guarded
from cortex.lib.errors import HTTPError, UnwritableResult
from cortex.lib.log import logger
from cortex.lib.tensor.results import to_records
from cortex.lib.threads import fulfil
from cortex.lib.wording import listing, quote

_MIN_WAIT = 0.001  # seconds; to MLServer, no wait means no batching
_IGNORED_PARAMETERS = ("environment_path", "environment_tarball", "inference_pool_gid")

prometheus_client.REGISTRY.register(REGISTRY)  # the metrics that models add by mlserver.register
_LABELS = ("model", "version")
_SUCCESSES = prometheus_client.Counter(
    "model_infer_request_success", "Calls that a model answered.", _LABELS
)
_FAILURES = prometheus_client.Counter(
    "model_infer_request_failure", "Calls in which a model failed.", _LABELS
)
_SECONDS = prometheus_client.Summary(
    "model_infer_request_duration", "Seconds that a model's calls took.", _LABELS
)


class HostedModel:
    """Wraps one version of an `MLModel`. Its coroutines run on the event loop."""

    def __init__(self, settings: ModelSettings, modules: ModelModules, server_name: str) -> None:
        self.settings = settings
        self.version: str | None = settings.version or None
        self._modules = modules
        self._events = CloudEventsMiddleware(Settings.model_construct(server_name=server_name))
        self._metrics: list[Any] = [
            each.labels(settings.name, self.version or "")
            for each in (_SUCCESSES, _FAILURES, _SECONDS)
        ]
        self._model: Any = None
        self._batcher: _LayoutBatcher | None = None

    @property
    def is_ready(self) -> bool:
        """Tell whether the model says that it is ready, which may change at any time."""
        return bool(self._model.ready)

    def datatypes(self) -> dict[str, str | None]:
        """Return the datatype of each declared input, or else the names `decode_args` takes."""
        if declared := self.settings.inputs:
            return {x.name: getattr(x.datatype, "value", x.datatype) for x in declared}
        is_decorated = hasattr(predict := self._model.predict, "__wrapped__")
        return dict.fromkeys(inspect.signature(predict).parameters if is_decorated else ())

    async def load(self, cls: Any, batching: BatchingSpec | None) -> None:
        """Construct and load the model. Our `batching` key replaces the model's own settings."""
        settings = self.settings
        with model_context(settings), self._modules.running():
            self._model = model = cls(settings)
            model.ready = await model.load()
        size, seconds = settings.max_batch_size, settings.max_batch_time
        batches = ""  # for the log
        if batching and not batching.is_auto:
            size, seconds = batching.max_batch_size, max(batching.max_wait, _MIN_WAIT)
        if batching and size > 1 and seconds > 0:
            self._batcher = _LayoutBatcher(model, size, seconds)
            batches = f"; batches of up to {size} requests within {seconds:g}s"
        logger.info("loaded %s%s", model_label(settings), batches)
        self._log_warnings()

    async def unload(self) -> None:
        """Call the model's `unload`, if it has been constructed."""
        with model_context(self.settings), self._modules.running():
            if self._model is not None:
                await self._model.unload()

    async def metadata(self) -> dict[str, Any]:
        """Return the model's metadata, in JSON's types."""
        with self._in_context():
            return dict((await self._model.metadata()).model_dump(mode="json"))

    async def predict(self, request: InferenceRequest) -> InferReply:
        """Return the reply to one request."""
        id = request.id
        with self._counted(), self._in_context():
            request = self._events.request_middleware(request, self.settings)
            return self._reply(await (self._batcher or self._model).predict(request), id)

    async def predict_stream(
        self, first: InferenceRequest, others: AsyncIterator[InferenceRequest]
    ) -> AsyncGenerator[InferReply]:
        """Yield the replies to a stream of requests, which all take the first one's id."""
        id = first.id

        async def requests() -> AsyncIterator[InferenceRequest]:
            yield self._events.request_middleware(first, self.settings)
            async for each in others:
                each.id = id
                yield self._events.request_middleware(each, self.settings)

        with self._counted(), self._in_context():
            async with aclosing(self._model.predict_stream(requests())) as responses:
                async for response in responses:
                    yield self._reply(response, id)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        successes, failures, seconds = self._metrics
        with seconds.time(), failures.count_exceptions():
            yield
        successes.inc()

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        try:
            with model_context(self.settings), self._modules.running():
                yield
        except MLServerError as error:
            raise HTTPError(http_status(error), str(error)) from None

    def _reply(self, response: Any, id: str) -> InferReply:
        reply = from_inference_response(response)
        # The middleware adds its headers in place, and a batch's responses share their parameters.
        empty = InferenceResponse(model_name="", id=id, outputs=[])
        reply.headers |= self._events.response_middleware(empty, self.settings).parameters.headers
        return reply

    def _log_warnings(self) -> None:
        settings, label = self.settings, model_label(self.settings)
        if not self.is_ready:
            logger.warning("%s is not ready, as its load() did not return True", label)
        if paths := [each.rest_path for each, _ in get_custom_handlers(self._model)]:
            logger.warning(
                "%s has custom handlers, which are not served: %s", label, listing(paths)
            )
        ignored = [
            f"parameters.{x}" for x in _IGNORED_PARAMETERS if getattr(settings.parameters, x, None)
        ]
        if settings.cache_enabled:
            ignored.append("cache_enabled")
        if ignored:
            logger.warning("not acted on for %s: %s", label, ", ".join(ignored))


def model_label(settings: ModelSettings) -> str:
    """Return the words for a model and its version in a message."""
    version = f" version {quote(settings.version)}" if settings.version else ""
    return f"the model {quote(settings.name)}{version}"


def http_status(error: MLServerError) -> int:
    """Return the error's status code if it is from 400 to 599, and otherwise 500."""
    status = getattr(error, "status_code", None)
    return status if isinstance(status, int) and 400 <= status <= 599 else 500


class _Inference(Struct):
    """Holds a request that is ready for the model, and says what form its result takes."""

    request: InferenceRequest
    is_open_inference: bool
    records: int | None = None  # how many, if the body was a list of them
    others: Iterator[InferenceRequest] | None = None  # the rest of a gRPC stream


class ModelHandlers:
    """Answers the requests of any protocol with a hosted model.

    Every request under way refers to this object, so the model is idle once it is collected.
    """

    def __init__(self, model: HostedModel, spec: ApiSpec) -> None:
        self._model = model
        self._limit = spec.limits.max_tensor_elements
        self._is_tracked = spec.tracker is not None
        self._predict = guarded(model.predict, "predict")
        declared = model.settings.model_dump(mode="json", include={"inputs", "outputs"})
        self._signature = signature_of(declared)

    def by_operation(self) -> dict[str, Handler]:
        """Return the handlers for a `Predictor`."""
        stream = Handler(self._prepare, guarded(self._stream, "predict_stream"))
        return {PREDICT: Handler(self._prepare, self._run), PREDICT_STREAM: stream}

    def _prepare(self, context: RequestContext) -> _Inference:
        body = context.body
        convert = partial(to_inference_request, limit=self._limit, headers=context.headers)
        if isinstance(body, InferBody):
            others = body.more and map(convert, body.more)
            item = _Inference(convert(body.request), is_open_inference=True, others=others)
        else:
            request, records = request_from(body, self._model.datatypes())
            request.id = context.id
            item = _Inference(convert(request), is_open_inference=False, records=records)
        if context.debug:  # not the whole request, whose headers may hold a key
            context.show("payload", {each.name: each.data.root for each in item.request.inputs})
        return item

    def _run(self, item: _Inference) -> Any:
        reply = self._predict(item.request)
        if item.is_open_inference:
            with suppress(UnwritableResult):  # a reply that has no array form is not tracked
                return Native(reply, arrays_of(reply) if self._is_tracked else None)
            return Native(reply)
        if item.records is None:
            return arrays_of(reply)
        return to_records(arrays_of(reply), self._signature, item.records)

    async def _stream(self, item: _Inference) -> AsyncGenerator[Native]:
        others = _read_on_threads(item.others)
        async with aclosing(self._model.predict_stream(item.request, others)) as replies:
            async for reply in replies:
                yield Native(reply)


async def _read_on_threads(
    requests: Iterator[InferenceRequest] | None,
) -> AsyncIterator[InferenceRequest]:
    """Yield a stream's requests, waiting for each on a new thread.

    With the loop's own pool of threads, a few idle callers would use them all up.
    """
    while requests is not None:
        done = Future[InferenceRequest | None]()
        done.set_running_or_notify_cancel()
        read = partial(next, requests, None)
        threading.Thread(target=fulfil, args=(done, read), name="cortex-read", daemon=True).start()
        if (request := await asyncio.wrap_future(done)) is None:
            return
        yield request


class _LayoutBatcher:
    """Keeps one of MLServer's batchers for each layout of request, while it has requests.

    A layout is the names, datatypes and row shapes of the inputs. MLServer's batcher joins any
    requests, so one of another width would shift the others' rows. Only the event loop uses this.
    """

    def __init__(self, model: Any, size: int, seconds: float) -> None:
        self._model = model
        limits = ModelSettings.model_construct(max_batch_size=size, max_batch_time=seconds)
        self._target = MLModel(limits)
        self._target.predict = self._predict_batch
        self._batchers: dict[Hashable, AdaptiveBatcher] = {}
        self._waiting = Counter[Hashable]()

    async def predict(self, request: InferenceRequest) -> InferenceResponse:
        """Run a request with others of its layout, or alone if it has none."""
        if (layout := _layout(request)) is None:
            return await self._model.predict(request)
        if layout not in self._batchers:
            self._batchers[layout] = AdaptiveBatcher(self._target)
        self._waiting[layout] += 1
        try:
            return await self._batchers[layout].predict(request)
        finally:
            self._waiting[layout] -= 1
            if not self._waiting[layout]:
                del self._waiting[layout], self._batchers[layout]

    async def _predict_batch(self, request: InferenceRequest) -> InferenceResponse:
        """Call the model. MLServer's batcher would hang on a BaseException or on no outputs."""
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
    """Return what the requests of a batch must share, or None if the rows cannot be told apart."""
    inputs, layout = request.inputs, []
    row_counts, names = {tuple(x.shape[:1]) for x in inputs}, {x.name for x in inputs}
    if len(row_counts) != 1 or len(names) < len(inputs):
        return None
    for each in inputs:
        data, shape = each.data.root, each.shape
        if not (shape and min(shape) > 0 and isinstance(data, list) and data):
            return None
        if len(data) != (shape[0] if isinstance(data[0], list) else math.prod(shape)):
            return None
        form = type(data[0]) if isinstance(data[0], list | bytes) else None
        layout.append((each.name, each.datatype, *shape[1:], form, _content_type(each)))
    outputs = tuple((x.name, _content_type(x)) for x in request.outputs or ())
    return tuple(layout), outputs, _content_type(request)


def _content_type(part: Any) -> str | None:
    return getattr(part.parameters, "content_type", None)
