"""Puts a batch's rows to a bare model: many at once, where they are independent."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from cortex.core.api import Api
from cortex.core.context import RequestContext, call
from cortex.jobs.inputs.rows import RowError, RowResult, Rows
from cortex.jobs.runner.calls import LazyBody, explained, is_worth_repeating
from cortex.jobs.runner.model_feed import Feeder
from cortex.lib.errors import HTTPError
from cortex.lib.log import logger
from cortex.lib.tensor.arrays import BYTES
from cortex.lib.tensor.json_codec import text_or_base64, write_each, write_json
from cortex.lib.tensor.results import ModelOutputs
from cortex.lib.tensor.signature import TensorType
from cortex.models.inference import NotByRow, require_rows, why_unbatched

_FIRST_SIZE, _GROWTH = 32, 4
_QUICK_SECONDS = 0.025  # a run that is slower gains nothing from more rows, and needs more memory
_FEW = 4  # so many rows that fail together go one by one


class ModelScorer:
    def __init__(self, api: Api, model: str, version: str | None, tries: int) -> None:
        """Raises HTTPError."""
        self._api, self._model, self._version, self._tries = api, model, version, tries
        described, batching = api.directory.describe(model, version), api.spec.batching
        self._feeder = Feeder(described.signature)
        self._most = 1
        if batching and described.model and not why_unbatched(described.model, batching):
            self._most = 2**30 if batching.is_auto else batching.max_batch_size
        self._size = _FIRST_SIZE

    def run(self, rows: Rows, places: Sequence[int]) -> list[RowResult]:
        outcomes: list[RowResult] = []
        while len(outcomes) < len(places):
            size, began = min(self._size, self._most), perf_counter()
            outcomes += self._halved(rows, places[len(outcomes) : len(outcomes) + size])
            if perf_counter() < began + _QUICK_SECONDS:
                self._size = min(_GROWTH * size, max(len(places), size))
        return outcomes

    def _halved(self, rows: Rows, places: Sequence[int]) -> Sequence[RowResult]:
        if len(places) > 1 and self._most > 1:
            try:
                outputs = self._call(rows, partial(self._feeder.together, rows, places))
                require_rows(list(outputs.values()), outputs.signature, len(places))
                return _written(outputs)
            except NotByRow as reason:
                logger.warning("the model gets one row at a time: %s", reason)
                self._most = 1
            except HTTPError as error:
                is_worth_repeating(error)
                if len(places) > _FEW:
                    half = len(places) // 2
                    return [*self._halved(rows, places[:half]), *self._halved(rows, places[half:])]
        return [self._alone(rows, at) for at in places]

    def _alone(self, rows: Rows, at: int, tries: int = 1) -> RowResult:
        try:
            outputs = self._call(rows, partial(self._feeder.alone, rows, at))
            return _written(_as_one_row(outputs))[0]
        except HTTPError as error:
            if is_worth_repeating(error) and tries < self._tries:
                return self._alone(rows, at, tries + 1)
            return RowError(explained(error, f"{rows.note.job}-row-{rows.note.first + at}"))

    def _call(self, rows: Rows, make: Callable[[], Any]) -> ModelOutputs:
        request = RequestContext(body=LazyBody(make), id=rows.note.job, wants_tensors=True)
        request.model, request.version = self._model, self._version
        outputs: ModelOutputs = call(self._api.submit, request).value
        for field in outputs.fields:
            if type(field.type) is TensorType and field.type.dtype is BYTES:
                outputs[field.name] = text_or_base64(field.name, outputs[field.name])
        return outputs


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or np.ndim(value) else None


def _as_one_row(outputs: dict[str, Any]) -> dict[str, Any]:
    """An output that has no batch dimension is given one."""

    def row(value: Any) -> Any:
        if _length(value) == 1:
            return value
        return np.expand_dims(value, 0) if isinstance(value, np.ndarray | np.generic) else [value]

    return {name: row(value) for name, value in outputs.items()}


def _flat(column: Any) -> Any:
    """A row of one element is a scalar."""
    is_thin = isinstance(column, np.ndarray) and column.size == len(column)
    return column.reshape(-1) if is_thin else column


def _written(outputs: dict[str, Any]) -> list[bytes]:
    members = (write_json(name).replace(b"%", b"%%") + b":%b" for name in outputs)
    layout = b"{%b}" % b",".join(members)
    return [layout % row for row in zip(*(_cells(_flat(x)) for x in outputs.values()), strict=True)]


def _cells(column: Any) -> list[bytes]:
    """Numbers are written all at once, and the text is then cut between the rows."""
    if not (isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.size):
        return write_each(column)
    depth = column.ndim - 1
    between = b"]" * depth + b"%b" + b"[" * depth
    return write_json(column)[1:-1].replace(between % b",", between % b"\n").split(b"\n")
