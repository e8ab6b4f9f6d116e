"""Scores a batch's rows in the way that suits the API.

A model with no code gets many rows at once, a BatchAPI's predictor gets a list of them, and any
other predictor gets one at a time.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from cortex.config import plugins
from cortex.core.api import Api
from cortex.core.context import RawResponse, RequestContext, Streamed, call, call_each
from cortex.jobs.inputs.cells import cell_type_of
from cortex.jobs.inputs.csv_rows import unclear_header
from cortex.jobs.inputs.rows import RowError, RowResult, Rows, TableRows, read_exact, rows_of
from cortex.jobs.runner.batch_results import row_results
from cortex.jobs.runner.calls import (
    LazyBody,
    is_retryable,
    json_of,
    raise_if_outage,
    report_failure,
    run_or_halve,
    serialise,
    with_tries,
)
from cortex.jobs.runner.model import ModelScorer
from cortex.jobs.runner.process import ResultLines, RunnerSetup, RunRows
from cortex.jobs.state.records import CellType, PinnedModels
from cortex.lib.errors import HTTPError, InputError, JobError
from cortex.lib.log import logger
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.wording import listing, quote, suggest


class BatchScorer:
    """Answers a worker's requests to score rows."""

    def __init__(self, api: Api, setup: RunnerSetup, pins: PinnedModels) -> None:
        self._api, self._options, self._tries = api, setup.job_options, setup.max_tries
        self._rows: Rows | None = None
        self._model = self._options.model
        self._version: str | None = None
        self._pins = pins
        predictor = api.spec.predictor
        self._declared = [x.name for x in predictor.signature.inputs] if predictor.signature else []
        adapter = predictor.convention and plugins.JOB_ROW_ADAPTERS.get(predictor.convention.name)
        self._adapt_row = plugins.load(adapter) if adapter else None

    def run(self, message: RunRows) -> ResultLines:
        """Score the rows. Raises JobError if no row could succeed, or StorageError in an outage."""
        if message.batch:
            self._rows = rows_of(message.batch, self._options, self._annotated_types)
        rows, score = self._rows, self._score
        assert rows is not None
        if message.batch and isinstance(rows, TableRows) and self._api.predictor().has_code:
            self._refuse_doubts(rows)
        results = score(rows, message.positions)
        failed = list(map(type, results)).count(RowError)
        return ResultLines(rows.lines(message.positions, results), failed)

    @cached_property
    def _score(self) -> Callable[[Rows, Sequence[int]], Sequence[RowResult]]:
        """Choose the model and its version, and return the function that scores rows."""
        api, predictor = self._api, self._api.predictor()
        names = sorted({each.name for each in api.repository.entries()})
        if (model := self._model) is not None and model not in names:
            raise JobError(f"--model: no model named {quote(model)}; {suggest(model, names)}")
        if model is None and not predictor.has_code:
            if len(names) > 1:
                raise JobError(f"the API has the models {listing(names)}; choose one with --model")
            model = names[0]
        if pinned := self._pins.models.get(predictor.model or model or ""):
            self._version = pinned[0].version
        if predictor.has_code:
            return self._score_as_list if api.spec.kind == "batch" else self._score_singly
        try:
            return ModelScorer(api, str(model), self._version, self._tries).score
        except HTTPError as error:
            raise_if_outage(error)
            raise JobError(error.message) from None

    @cached_property
    def _annotated_types(self) -> dict[str, CellType]:
        """Return the types in a typed payload, where `--type` and the signature give none."""
        given = {name.casefold() for name in (*self._options.reading.types, *self._declared)}
        types = {
            name: kind
            for name, column in self._api.predictor().columns.items()
            if len(column.types) == 1 and name.casefold() not in given
            if (kind := cell_type_of(*column.types))
        }
        if types:
            names = listing(types)
            logger.info("in a table, the annotation of predict gives the type of %s", names)
        return types

    def _refuse_doubts(self, rows: TableRows) -> None:
        """Stop the job if a header or type is unclear, and the predictor does not declare it."""
        table, own = rows.table, [name for name in rows.names if name not in rows.implied]
        is_named = not {*self._declared, *self._api.predictor().columns}.isdisjoint(own)
        # Code that reads several columns by name fails by itself if the names are data.
        convention = self._api.spec.predictor.convention
        is_positional = len(own) == 1 or (convention and convention.reads_columns_by_position)
        if table.is_header_assumed and is_positional and not is_named:
            raise JobError(f"the input: {unclear_header(own)}")
        undeclared = set(rows.names) - {*self._declared, *self._annotated_types}
        for name in table.doubts.keys() & undeclared:
            kind = table.types[rows.column_index[name]]
            raise JobError(
                f"column {quote(name)}: {table.doubts[name]}; "
                f"say --type {quote(f'{name}=text')} or --type {quote(f'{name}={kind}')}"
            )

    def _score_singly(self, rows: Rows, positions: Sequence[int]) -> list[RowResult]:
        """Submit each row as a request. They are queued together, so that they can be batched."""
        results: dict[int, RowResult] = {}
        pending = positions
        for tries_left in reversed(range(self._tries)):
            requests = [self._row_request(rows, at) for at in pending]
            errors: dict[int, HTTPError] = {}
            for index, result in call_each(self._api.submit, requests):
                try:
                    if isinstance(result, HTTPError):
                        raise result
                    results[pending[index]] = json_of(result)
                except HTTPError as error:
                    errors[pending[index]] = error
            pending = [at for at in sorted(errors) if is_retryable(errors[at]) and tries_left]
            for at in sorted(errors.keys() - pending):
                results[at] = RowError(report_failure(errors[at], rows.request_id(at)))
        return [results[at] for at in positions]

    def _row_request(self, rows: Rows, at: int) -> RequestContext:
        request = RequestContext(
            body=LazyBody(partial(rows.payload, at)),
            id=rows.request_id(at),
            model=self._model,
            version=self._version,
            serialise=serialise,
            serialise_chunk=write_json,
        )
        if self._adapt_row:
            request = self._adapt_row(request, isinstance(rows, TableRows), self._api.spec)
        return request

    def _score_as_list(self, rows: Rows, positions: Sequence[int]) -> list[RowResult]:
        """Give the readable rows to a BatchAPI, and halve a list that fails to find its bad rows."""
        results: dict[int, RowResult] = {}
        for at in positions:
            try:
                rows.payload(at)
            except InputError as error:
                results[at] = RowError(error.message)
        if readable := [at for at in positions if at not in results]:
            scored = run_or_halve(partial(self._try_list, rows), readable)
            results.update(zip(readable, scored, strict=True))
        return [results[at] for at in positions]

    def _try_list(self, rows: Rows, positions: Sequence[int]) -> list[RowResult] | None:
        batch_id = f"{rows.header.job}-{rows.header.index}"
        if len(positions) < rows.header.count:  # predictors name their files after it
            batch_id += f"-{positions[0]}-{positions[-1]}"
        attempt = partial(self._call_with_list, rows, positions, batch_id)
        try:
            return with_tries(attempt, self._tries if len(positions) == 1 else 1)
        except HTTPError as error:
            return [RowError(report_failure(error, batch_id))] if len(positions) == 1 else None

    def _call_with_list(self, rows: Rows, positions: Sequence[int], id: str) -> list[RowResult]:
        def divide(value: Any) -> Any:
            if type(value) is RawResponse or type(value) is Streamed:  # it has to be read first
                return value
            is_model_outputs = isinstance(value, list) and value is request.outputs
            return row_results(value, len(positions), is_model_outputs=is_model_outputs)

        body = LazyBody(lambda: list(map(rows.payload, positions)))
        request = RequestContext(
            body=body, id=id, version=self._version, serialise=divide, serialise_chunk=write_json
        )
        try:
            result = call(self._api.submit, request)
            if type(result.value) is list:
                return result.value
            return row_results(read_exact(json_of(result)), len(positions))
        finally:
            request.serialise = None  # break the cycle, which would keep the whole batch alive
