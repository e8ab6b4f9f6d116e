"""Scores a job's rows with a model that has no code: many at once, where they are independent."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from cortex.core.api import Api
from cortex.core.context import RequestContext, call
from cortex.jobs.inputs.columns import Columns
from cortex.jobs.inputs.rows import RowError, Rows
from cortex.jobs.runner.calls import LazyBody, raise_if_outage, report_failure, with_tries
from cortex.jobs.runner.model_inputs import InputBuilder, RowInputs, are_bodies
from cortex.jobs.runner.model_results import ResultColumns
from cortex.jobs.runner.process import ResultLines
from cortex.lib.client.model import NotByRow, require_rows, why_unbatched
from cortex.lib.errors import BadRows, HTTPError
from cortex.lib.log import logger
from cortex.lib.tensor.arrays import BYTES
from cortex.lib.tensor.json_codec import text_or_base64
from cortex.lib.tensor.results import MapRows, ModelOutputs
from cortex.lib.tensor.signature import Array, TensorType

_FIRST_SIZE, _GROWTH = 32, 4  # rows in the model's first run, and the factor for later runs
# More rows need more memory. So a run that is not quick gets more only while each row gains by it,
# as when most of a run is overhead, and a slow run never does.
_QUICK_SECONDS, _SLOW_SECONDS, _GAIN = 0.025, 0.25, 0.9
_MAX_UNHALVED = 4  # up to so many rows that fail together are run singly, and not in halves


class ModelScorer:
    """Runs a model on rows, with more in each run for as long as that pays.

    Rows that the inputs' types or the model's own check refuse are left out, and fail alone. Only a
    run that fails without naming its bad rows is halved.
    """

    def __init__(self, api: Api, model: str, version: str | None, tries: int) -> None:
        """Raises HTTPError if the model cannot be loaded."""
        self._api, self._model, self._version, self._tries = api, model, version, tries
        loaded, batching = api.repository.describe(model, version).model, api.spec.batching
        assert loaded is not None
        self.inputs = InputBuilder(loaded)
        self._size, self._max_size = _FIRST_SIZE, 1
        self._seconds_per_row = math.inf  # at the size before this one
        if batching and not why_unbatched(loaded, needs_proof=batching.is_auto):
            self._max_size = 2**30 if batching.is_auto else batching.max_batch_size

    def score(self, rows: Rows, positions: Sequence[int]) -> ResultLines:
        """Return each row's line. Raises JobError if no row could succeed."""
        if are_bodies(rows) and self._max_size == 1:
            results = ResultColumns(Columns(rows, positions))
            for index in range(len(positions)):
                self._score_one(None, index, results)
            return results.lines()
        inputs = self.inputs.build(rows, positions)
        results = ResultColumns(inputs.columns)
        for index, problem in inputs.problems.items():
            if are_bodies(rows):  # it may be a request of another form
                self._score_one(inputs, index, results)
            else:
                results.errors[index] = RowError(problem)
        waiting = np.delete(np.arange(len(positions)), list(inputs.problems))
        while len(waiting):
            size, began = min(self._size, self._max_size), perf_counter()
            part, waiting = waiting[:size], waiting[size:]
            self._score_together(inputs, part, results)
            if len(part) == size:
                self._adapt_size(size, perf_counter() - began)
        return results.lines()

    def _adapt_size(self, size: int, seconds: float) -> None:
        has_gained = seconds < _SLOW_SECONDS and seconds / size < _GAIN * self._seconds_per_row
        if has_gained or seconds < _QUICK_SECONDS:
            self._size, self._seconds_per_row = _GROWTH * size, seconds / size

    def _score_together(self, inputs: RowInputs, indexes: Array, results: ResultColumns) -> None:
        while len(indexes) > 1 and self._max_size > 1:
            try:
                outputs = self._run(results.rows, partial(inputs.payload, indexes))
                arrays = [x.values if type(x) is MapRows else x for x in outputs.values()]
                require_rows(arrays, outputs.signature, len(indexes))
                return results.add(indexes, outputs)
            except NotByRow as reason:
                logger.warning("the model gets one row at a time: %s", reason)
                self._max_size = 1
            except BadRows as bad:
                results.errors |= {int(indexes[at]): RowError(x) for at, x in bad.problems.items()}
                indexes = np.delete(indexes, list(bad.problems))
            except HTTPError as error:
                raise_if_outage(error)
                if len(indexes) <= _MAX_UNHALVED:
                    break
                for half in np.array_split(indexes, 2):
                    self._score_together(inputs, half, results)
                return None
        for index in indexes.tolist():
            self._score_one(inputs, index, results)
        return None

    def _score_one(self, inputs: RowInputs | None, index: int, results: ResultColumns) -> None:
        rows, at, indexes = results.rows, results.positions[index], np.array([index])

        def payload() -> Any:
            return inputs.payload(indexes) if inputs and not are_bodies(rows) else rows.payload(at)

        def attempt() -> None:
            outputs = self._run(rows, payload)
            results.add(indexes, {name: _with_row_axis(x) for name, x in outputs.items()})

        try:
            with_tries(attempt, self._tries)
        except HTTPError as error:
            problem = report_failure(error, rows.request_id(at))
            if isinstance(error, BadRows) and list(error.problems) == [0]:
                problem = error.problems[0]  # without "row 0"
            results.errors[index] = RowError(problem)

    def _run(self, rows: Rows, make_inputs: Callable[[], Any]) -> ModelOutputs:
        request = RequestContext(body=LazyBody(make_inputs), id=rows.header.job, wants_tensors=True)
        request.model, request.version, request.by_column = self._model, self._version, True
        outputs: ModelOutputs = call(self._api.submit, request).value
        for field in outputs.fields:
            if type(field.type) is TensorType and field.type.dtype is BYTES:
                outputs[field.name] = text_or_base64(field.name, outputs[field.name])
        return outputs


def _with_row_axis(value: Any) -> Any:
    """Return the output for a single row with a first axis of length 1, adding one if need be."""
    value = value.to_list() if type(value) is MapRows else value
    if (isinstance(value, list) or np.ndim(value)) and len(value) == 1:
        return value
    return np.expand_dims(value, 0) if isinstance(value, np.ndarray | np.generic) else [value]
