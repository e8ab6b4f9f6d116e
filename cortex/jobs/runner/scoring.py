"""Scores a batch's rows in the way that suits the API.

A model with no code gets many rows at once, a BatchAPI's predictor gets a list of them, and any
other predictor gets one at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from cortex.config import plugins
from cortex.core.api import Api
from cortex.core.context import RawResponse, RequestContext, Result, Streamed, call, call_each
from cortex.core.payloads.records import fields_by_key
from cortex.jobs.inputs.rows import RowError, RowResult, Rows, TableRows, read_exact, rows_of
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
from cortex.jobs.runner.drift import batch_drift
from cortex.jobs.runner.model import ModelScorer
from cortex.jobs.runner.process import InputTypes, ResultLines, RunnerSetup, RunRows
from cortex.jobs.runner.series import RowSeries, runs_in_series
from cortex.jobs.state.records import JobBatch, PinnedModels
from cortex.lib.errors import HTTPError, InputError, JobError, StartError, UnwritableResult
from cortex.lib.log import logger
from cortex.lib.table.cells import CellType, cell_type_of
from cortex.lib.table.csv_layout import unclear_header
from cortex.lib.tensor.json_codec import MAX_WRITE_DEPTH, write_each, write_json
from cortex.lib.tensor.results import as_mapping
from cortex.lib.wording import listing, quote, suggest

MAX_SHARED_BYTES = 4096  # for a single value, which is copied into every row's result
_ADVICE = "return a list with one item for each row, a dict of such lists, or None"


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
            self._rows = self._decode(message.batch)
        rows, score = self._rows, self._score
        assert rows is not None
        if isinstance(score, ModelScorer):
            scored, builder = score.score(rows, message.positions), score.inputs
        else:
            results = score(rows, message.positions)
            failed = list(map(type, results)).count(RowError)
            scored, builder = ResultLines(rows.lines(message.positions, results), failed), None
        buffer = self._api.drift.buffer_of(self._model)
        if buffer and len(message.positions) == rows.header.count:
            scored = scored._replace(
                drift=batch_drift(buffer.reference, rows, scored.lines, builder)
            )
        return scored

    def input_types(self) -> InputTypes:
        """Say which types the model's signature gives, if there is a model with no code."""
        with suppress(StartError):  # the first batch reports it
            if not self._api.predictor().has_code and isinstance(self._score, ModelScorer):
                return self._score.inputs.types
        return InputTypes()

    @cached_property
    def _score(self) -> ModelScorer | Callable[[Rows, Sequence[int]], Sequence[RowResult]]:
        """Choose the model and its version, and return what scores rows."""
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
            return ModelScorer(api, str(model), self._version, self._tries)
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

    def _decode(self, batch: JobBatch) -> Rows:
        """Return a batch's rows. A column such as `Petal Width` has the type of `petal_width`."""
        predictor, table = self._api.predictor(), batch.header.table
        try:
            fields = (
                fields_by_key(self._options.columns or table.columns, predictor.columns)
                if table
                else {}
            )
        except InputError as error:
            raise JobError(f"the input: {error.message}") from None
        annotated, given = self._annotated_types, self._options.reading.types
        types = {
            x: annotated[name] for x, name in fields.items() if name in annotated and x not in given
        }
        rows = rows_of(batch, self._options, types)
        if isinstance(rows, TableRows) and predictor.has_code:
            self._refuse_unclear_table(rows, fields, types)
        return rows

    def _refuse_unclear_table(
        self, rows: TableRows, fields: Iterable[str], typed: Iterable[str]
    ) -> None:
        """Stop the job if a header or type is unclear, and the predictor does not declare it.

        `fields` are the columns that a typed payload has, and `typed` those whose type it gives.
        """
        table, own = rows.table, [name for name in rows.names if name not in rows.implied]
        is_named = not {*self._declared, *fields}.isdisjoint(own)
        # Code that reads several columns by name fails by itself if the names are data.
        convention = self._api.spec.predictor.convention
        is_positional = len(own) == 1 or (convention and convention.reads_columns_by_position)
        if table.is_header_assumed and is_positional and not is_named:
            raise JobError(f"the input: {unclear_header(own)}")
        undeclared = set(rows.names) - {*self._declared, *typed}
        for name in table.doubts.keys() & undeclared:
            rows.inferred_type(name)  # raises the error

    def _score_singly(self, rows: Rows, positions: Sequence[int]) -> list[RowResult]:
        """Give the predictor one row at a time, and try those that fail again."""
        results: dict[int, RowResult] = {}
        pending = positions
        for tries_left in reversed(range(self._tries)):
            errors: dict[int, HTTPError] = {}
            for at, result in self._outcomes(rows, pending, results):
                try:
                    if isinstance(result, HTTPError):
                        raise result
                    results[at] = json_of(result)
                except HTTPError as error:
                    errors[at] = error
            pending = [at for at in sorted(errors) if is_retryable(errors[at]) and tries_left]
            for at in sorted(errors.keys() - pending):
                results[at] = RowError(report_failure(errors[at], rows.request_id(at)))
        return [results[at] for at in positions]

    def _outcomes(
        self, rows: Rows, positions: Sequence[int], results: dict[int, RowResult]
    ) -> Iterator[tuple[int, Result | HTTPError]]:
        """Run the rows. Yield the position and the outcome of each that is not put in `results`."""
        request_for = partial(self._row_request, rows)
        if runs_in_series(self._api) and not self._adapt_row:
            return RowSeries(self._api, rows, positions, results).outcomes(request_for)
        # They are queued together, so that threads can share them and batch them.
        outcomes = call_each(self._api.submit, list(map(request_for, positions)))
        return ((positions[index], outcome) for index, outcome in outcomes)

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
        """Give the readable rows to a BatchAPI. A list that fails is halved to find bad rows."""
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
            return split_result(value, len(positions), is_model_outputs=is_model_outputs)

        body = LazyBody(lambda: list(map(rows.payload, positions)))
        request = RequestContext(
            body=body, id=id, version=self._version, serialise=divide, serialise_chunk=write_json
        )
        try:
            result = call(self._api.submit, request)
            if type(result.value) is list:
                return result.value
            return split_result(read_exact(json_of(result)), len(positions))
        finally:
            request.serialise = None  # break the cycle, which would keep the whole batch alive


def split_result(value: Any, count: int, *, is_model_outputs: bool = False) -> list[RowResult]:
    """Divide what a BatchAPI's `predict` has returned among `count` rows.

    A list, array or table gives each row its item, and so does each list in a dict or tuple. A
    single value goes to every row. A value that does not fit fails all of them. Raises
    UnwritableResult if rows cannot be told from columns, so that the batch is halved.
    """
    try:
        if is_model_outputs or _is_tuple_of_columns(value, count):
            columns = [_split_by_row(x, count, f"result[{at}]", 1) for at, x in enumerate(value)]
            rows: Sequence[Any] = list(zip(*columns, strict=True))
        else:
            rows = _split_by_row(value, count, "result", 0)
    except _CannotSplit as error:
        return [RowError(f"{error}; {_ADVICE}")] * count
    with suppress(UnwritableResult):
        return [*write_each(rows)]
    return list(map(_write_row, rows))


class _CannotSplit(Exception):
    """The value cannot be divided among the rows."""


def _is_tuple_of_columns(value: Any, count: int) -> bool:
    """Tell `return labels, scores` from a tuple that has an item for each row."""
    if not (isinstance(value, tuple) and value and all(_length(x) == count for x in value)):
        return False
    if len(value) == count > 1:
        raise UnwritableResult("the tuple may hold rows or columns")
    return len(value) != count


def _length(value: Any) -> int | None:
    """Return the number of items in a list, array or table, and None for any other value."""
    if isinstance(shape := getattr(value, "shape", None), Sequence):
        return int(shape[0]) if shape else None
    if isinstance(value, str | bytes | bytearray):
        return None
    return len(value) if isinstance(value, Sequence | ValuesView) else None


def _split_by_row(value: Any, count: int, place: str, depth: int) -> Sequence[Any]:
    """Return each row's part of the value. A single value is shared by all rows."""
    length, fields = _length(value), as_mapping(value)
    if length == count:
        return _items(value, place)
    if length or (length == 0 and not depth):
        raise _CannotSplit(f"{place} has {length} items, and the batch has {count} rows")
    if isinstance(fields, Mapping) and depth < MAX_WRITE_DEPTH and _has_list(fields, depth):
        columns = (
            _split_by_row(x, count, f"{place}[{quote(k)}]", depth + 1) for k, x in fields.items()
        )
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(text := _write_row(value), RowError):
        raise _CannotSplit(text.error.replace("result", place, 1))
    if len(text) > MAX_SHARED_BYTES and count > 1:
        raise _CannotSplit(f"{place} is one value of over 4 KiB for a batch of {count} rows")
    return [value] * count


def _has_list(fields: Mapping[Any, Any], depth: int) -> bool:
    inner = (x for x in map(as_mapping, fields.values()) if isinstance(x, Mapping))
    is_here = any(map(_length, fields.values()))
    return is_here or (depth < MAX_WRITE_DEPTH and any(_has_list(x, depth + 1) for x in inner))


def _items(value: Any, place: str) -> list[Any]:
    """Return the items of a list or array, or the records of a pandas, Arrow or Polars table."""
    if hasattr(value, "iterrows"):
        if not value.columns.is_unique:
            raise _CannotSplit(f"{place} has two columns of one name")
        index = [x for x in value.index.names if x is not None and x not in value.columns]
        return list((value.reset_index(index) if index else value).to_dict("records"))
    for method in ("to_pylist", "to_dicts"):
        if hasattr(value, method):
            return list(getattr(value, method)())
    return list(value)


def _write_row(row: Any) -> RowResult:
    try:
        return write_json(row)
    except UnwritableResult as error:
        return RowError(error.message)
