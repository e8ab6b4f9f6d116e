"""A hosted model's handlers: from a request of any protocol to its result."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from mlserver.types import InferenceRequest
from msgspec import Struct

from cortex.config.spec import ApiSpec
from cortex.core.context import RequestContext
from cortex.core.predictor.base import Handler
from cortex.core.predictor.calling import guarded
from cortex.core.predictor.mlserver.arrays import arrays_of, request_from
from cortex.core.predictor.mlserver.hosted import Hosted
from cortex.core.predictor.mlserver.messages import their_request
from cortex.lib.call import PREDICT, PREDICT_STREAM, Native
from cortex.lib.errors import UnwritableResult
from cortex.lib.tensor.results import to_records
from cortex.lib.threads import fulfil
from cortex.lib.wire.open_inference import InferBody


class _Call(Struct):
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

    def _prepare(self, context: RequestContext) -> _Call:
        body = context.body
        convert = partial(their_request, limit=self._limit, headers=dict(context.headers))
        if isinstance(body, InferBody):
            call = _Call(convert(body.request), True, more=body.more and map(convert, body.more))
        else:
            given, records = request_from(body, self._hosted.inputs())
            given.id = context.id
            call = _Call(convert(given), False, records)
        if context.debug:  # not the whole request, whose headers may hold a key
            context.show("payload", {each.name: each.data.root for each in call.request.inputs})
        return call

    def _run(self, call: _Call) -> Any:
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

    async def _stream(self, call: _Call) -> AsyncGenerator[Native]:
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
