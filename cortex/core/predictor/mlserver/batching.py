"""MLServer's adaptive batching, among the requests that can be joined.

Its batcher joins whatever comes, so one request of another width would shift its neighbours' rows.
"""

import math
from collections import Counter
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

from mlserver.batching.adaptive import AdaptiveBatcher
from mlserver.types import InferenceRequest, InferenceResponse

from cortex.lib.errors import UnwritableResult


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
