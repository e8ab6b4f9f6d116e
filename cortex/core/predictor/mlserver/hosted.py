"""One `MLModel`, whose methods run on the event loop and in its context, as in MLServer."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from types import SimpleNamespace
from typing import Any

from mlserver.cloudevents import CloudEventsMiddleware
from mlserver.context import model_context
from mlserver.errors import MLServerError
from mlserver.handlers.custom import get_custom_handlers
from mlserver.settings import ModelSettings
from mlserver.types import InferenceRequest

from cortex.config.spec import BatchingSpec, FieldSpec
from cortex.core.predictor.mlserver.batching import Batchers
from cortex.core.predictor.mlserver.messages import our_reply
from cortex.core.predictor.mlserver.metrics import Meter
from cortex.core.predictor.mlserver.modules import Modules
from cortex.core.predictor.mlserver.repository import label
from cortex.lib.errors import HTTPError
from cortex.lib.log import logger
from cortex.lib.tensor.declared import declared_field
from cortex.lib.tensor.signature import Field, Signature
from cortex.lib.wire.open_inference import DATATYPES, InferReply
from cortex.lib.wording import listing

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
            FieldSpec(
                x["name"],
                DATATYPES[x["datatype"]].type,
                tuple(None if n < 0 else n for n in x["shape"]),
            )
        )
        for x in tensors
    )


def status_of(error: BaseException) -> int:
    status = getattr(error, "status_code", None) if isinstance(error, MLServerError) else None
    return status if isinstance(status, int) and 400 <= status <= 599 else 500
