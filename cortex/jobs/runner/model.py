"""Scores a job's rows with a model that has no code: many at once, where they are independent."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, cast

import numpy as np

from cortex.core.api import Api
from cortex.core.context import RequestContext, call
from cortex.jobs.inputs.rows import RowError, RowResult, Rows, TableRows
from cortex.jobs.runner.calls import (
    LazyBody,
    raise_if_outage,
    report_failure,
    run_or_halve,
    with_tries,
)
from cortex.jobs.state.records import JobOptions, TableSchema
from cortex.lib.client.model import NotByRow, require_rows, why_unbatched
from cortex.lib.errors import HTTPError, InputError, JobError
from cortex.lib.log import logger
from cortex.lib.table.cells import BadCell, CellType, read_column
from cortex.lib.table.csv_layout import unclear_header
from cortex.lib.tensor.arrays import BYTES, ConversionError, to_array
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import read_json, text_or_base64, write_each, write_json
from cortex.lib.tensor.names import match_keys
from cortex.lib.tensor.results import ModelOutputs
from cortex.lib.tensor.signature import Array, Shape, Signature, TensorType, fit_shape, format_shape
from cortex.lib.wording import listing, quote

_FIRST_SIZE, _GROWTH = 32, 4  # rows in the model's first run, and the factor for later runs
_QUICK_SECONDS = 0.025  # a run that is slower gains nothing from more rows, and needs more memory
_MAX_UNHALVED = 4  # up to so many rows that fail together are run singly, and not in halves
_CELL_TYPES: dict[str, CellType] = {"f": "number", "i": "integer", "u": "integer", "b": "boolean"}

Columns = str | tuple[str, ...]  # the column that is an input, or those that make up its matrix


class ModelScorer:
    """Runs a model on rows, with more in each run for as long as the runs stay quick."""

    def __init__(self, api: Api, model: str, version: str | None, tries: int) -> None:
        """Raises HTTPError if the model cannot be loaded."""
        self._api, self._model, self._version, self._tries = api, model, version, tries
        described, batching = api.repository.describe(model, version), api.spec.batching
        self._inputs = InputBuilder(described.signature)
        self._size, self._max_size = _FIRST_SIZE, 1
        if (
            batching
            and described.model
            and not why_unbatched(described.model, needs_proof=batching.is_auto)
        ):
            self._max_size = 2**30 if batching.is_auto else batching.max_batch_size

    def score(self, rows: Rows, positions: Sequence[int]) -> list[RowResult]:
        """Return the outputs of each row as JSON, or its error."""
        results: list[RowResult] = []
        while len(results) < len(positions):
            size, began = min(self._size, self._max_size), perf_counter()
            part = positions[len(results) : len(results) + size]
            results += run_or_halve(partial(self._try_together, rows), part)
            if perf_counter() < began + _QUICK_SECONDS:
                self._size = min(_GROWTH * size, max(len(positions), size))
        return results

    def _try_together(self, rows: Rows, positions: Sequence[int]) -> Sequence[RowResult] | None:
        if len(positions) > 1 and self._max_size > 1:
            try:
                outputs = self._run(rows, partial(self._inputs.for_rows, rows, positions))
                require_rows(list(outputs.values()), outputs.signature, len(positions))
                return _write_rows(outputs)
            except NotByRow as reason:
                logger.warning("the model gets one row at a time: %s", reason)
                self._max_size = 1
            except HTTPError as error:
                raise_if_outage(error)
                if len(positions) > _MAX_UNHALVED:
                    return None
        return [self._score_one(rows, at) for at in positions]

    def _score_one(self, rows: Rows, at: int) -> RowResult:
        def attempt() -> bytes:
            outputs = self._run(rows, partial(self._inputs.for_row, rows, at))
            return _write_rows({name: _with_row_axis(x) for name, x in outputs.items()})[0]

        try:
            return with_tries(attempt, self._tries)
        except HTTPError as error:
            return RowError(report_failure(error, rows.request_id(at)))

    def _run(self, rows: Rows, make_inputs: Callable[[], Any]) -> ModelOutputs:
        request = RequestContext(body=LazyBody(make_inputs), id=rows.header.job, wants_tensors=True)
        request.model, request.version = self._model, self._version
        outputs: ModelOutputs = call(self._api.submit, request).value
        for field in outputs.fields:
            if type(field.type) is TensorType and field.type.dtype is BYTES:
                outputs[field.name] = text_or_base64(field.name, outputs[field.name])
        return outputs


def _with_row_axis(value: Any) -> Any:
    """Return the output for a single row with a first axis of length 1, adding one if need be."""
    if (isinstance(value, list) or np.ndim(value)) and len(value) == 1:
        return value
    return np.expand_dims(value, 0) if isinstance(value, np.ndarray | np.generic) else [value]


def _write_rows(outputs: dict[str, Any]) -> list[bytes]:
    """Return a JSON object for each row, with its part of each output."""
    members = (write_json(name).replace(b"%", b"%%") + b":%b" for name in outputs)
    template = b"{%b}" % b",".join(members)
    return [template % row for row in zip(*map(_write_column, outputs.values()), strict=True)]


def _write_column(column: Any) -> list[bytes]:
    """Return the JSON of each row of an output. A row of one element becomes a scalar."""
    if isinstance(column, np.ndarray) and column.size == len(column):
        column = column.reshape(-1)
    if not (isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.size):
        return write_each(column)
    # It is quicker to write all numbers at once, and then cut the text between the rows.
    depth = column.ndim - 1
    between = b"]" * depth + b"%b" + b"[" * depth
    return write_json(column)[1:-1].replace(between % b",", between % b"\n").split(b"\n")


class InputBuilder:
    """Makes a model's inputs out of rows. Each cell takes the type of its input.

    Columns go to the inputs of their names, and others are ignored. If the model needs only one
    input and no column has its name, that input takes all columns but those of `--keep`, in order.
    Methods raise InputError for a bad row, or JobError if no row could fit.
    """

    def __init__(self, signature: Signature) -> None:
        self._inputs = {field.name: field for field in signature.inputs}
        self._required = [field for field in signature.inputs if field.required]
        self._matches: dict[tuple[tuple[str, ...], bool], dict[str, Columns]] = {}

    def for_row(self, rows: Rows, at: int) -> Any:
        """Return the payload for one row. A row of JSON is what a request's body would be."""
        is_a_body = not (isinstance(rows, TableRows) or rows.options.columns)
        return rows.payload(at) if is_a_body else self.for_rows(rows, [at])

    def for_rows(self, rows: Rows, positions: Sequence[int]) -> Any:
        """Return one payload with the rows along the first axis."""
        if isinstance(rows, TableRows):
            rows.check_widths(positions)
            return self._from_columns(rows, rows.names, lambda name: rows.column(name, positions))
        values = list(map(rows.payload, positions))
        if names := rows.options.columns:
            return self._from_columns(rows, names, lambda name: [each[name] for each in values])
        return values if isinstance(values[0], dict) else RequestTensors({"": values}, _from_values)

    def _from_columns(
        self, rows: Rows, names: tuple[str, ...], cells_of: Callable[[str], list[Any]]
    ) -> RequestTensors:
        table = rows.table if isinstance(rows, TableRows) else None
        if (key := (names, bool(table and table.is_header_assumed))) not in self._matches:
            implied = rows.implied if isinstance(rows, TableRows) else set()
            self._matches[key] = self._match(*key, implied, rows.options)
        return RequestTensors(dict(self._matches[key]), partial(_to_array, table, cells_of))

    def _match(
        self,
        names: tuple[str, ...],
        is_header_assumed: bool,
        implied: set[str],
        options: JobOptions,
    ) -> dict[str, Columns]:
        """Return the columns for each input, by its name."""
        try:
            keys = match_keys(names, self._inputs)
        except ConversionError as error:
            raise JobError(error.problem) from None
        if is_header_assumed and not keys and len(self._required) == 1:
            raise JobError(f"the input: {unclear_header(names)}")
        missing = [field.name for field in self._required if field.name not in keys]
        for field in (*self._required, *(self._inputs[name] for name in keys)):
            if not isinstance(field.type, TensorType):
                raise JobError(f"the input {quote(field.name)} is no tensor; give it JSON lines")
        matches: dict[str, Columns] = {**keys}
        if len(self._required) != 1:
            if missing or not keys:  # or every row would be scored with the inputs' defaults
                needed = listing(missing or self._inputs)
                problem = f"the model needs the columns {needed}; got {listing(names)}"
                if options.reading.has_header is False:
                    problem += "; add a header row that names them"
                raise JobError(problem)
            return matches
        name, shape = self._required[0].name, cast(TensorType, self._required[0].type).shape
        taken = {*(() if options.columns else options.keep), *keys.values()} - {keys.get(name)}
        features = tuple(x for x in names if x not in taken and x not in implied)
        fits = bool(features) and _takes_width(len(features), shape)
        # Of the columns x, y and z, the first may have the input's name by chance.
        if missing or (fits and (options.columns or not _takes_width(1, shape))):
            if not fits and len(features) != 1:
                raise JobError(_explain_mismatch(name, shape or (), features))
            matches[name] = features[0] if len(features) == 1 else features
        else:
            features = (keys[name],)
        logger.info("the input %s takes, in this order: %s", quote(name), listing(features))
        return matches


def _takes_width(width: int, shape: Shape | None) -> bool:
    """Tell whether an input of this shape takes a row of so many columns."""
    return shape in (None, (width,)) or bool(fit_shape((1, width), shape, rows=True))


def _explain_mismatch(name: str, shape: Shape, features: tuple[str, ...]) -> str:
    start = f"the input {quote(name)} has the shape {format_shape(shape)}"
    if _takes_width(len(features), (1, *shape[1:])):
        return f"{start}; export the model with a first dimension of 1, or of any size"
    start += f", and there are {len(features)} columns for it: {listing(features)}"
    if len(features) < math.prod(size for size in shape[1:] if isinstance(size, int)):
        return f"{start}; name all that it takes with --columns, which may include those of --keep"
    return f"{start}; leave some out with --keep, or name those that it takes with --columns"


def _from_values(values: Any, kind: TensorType | None, fill: object) -> Array:
    assert kind is not None
    return to_array(values, kind.dtype, fill)


def _to_array(
    table: TableSchema | None,
    cells_of: Callable[[str], list[Any]],
    source: Columns,
    kind: TensorType | None,
    fill: object,
) -> Array:
    """Return one input's array. An error names the column with the bad cell."""
    assert kind is not None
    names = [source] if isinstance(source, str) else source
    cell_type = _CELL_TYPES.get(kind.dtype.kind, "text")
    columns = [_convert(table, name, cells_of(name), cell_type) for name in names]
    try:
        array = to_array(columns, kind.dtype, fill)
    except ConversionError as error:
        for name, cells in zip(names, columns, strict=True):
            for bad in (each for each in cells if type(each) is BadCell):
                raise InputError(f"column {quote(name)}: {bad.problem}") from None
        name = names[cast(int, error.index[0]) if error.index else 0]
        raise InputError(f"column {quote(name)}: {error.problem}") from None
    array = array[0] if isinstance(source, str) else array.swapaxes(0, 1).copy()
    has_no_row_axis = kind.shape and array.ndim > len(kind.shape)
    return array[0] if has_no_row_axis and len(array) == 1 else array


def _convert(table: TableSchema | None, name: str, cells: list[Any], kind: CellType) -> list[Any]:
    """Return a column's cells as values for an input of this kind."""
    if table and table.is_text:
        values = read_column(cells, kind, table.decimal)
        has_lists = type(values[0]) is BadCell and cells[0].lstrip().startswith("[")
        return list(map(_read_list, cells)) if has_lists else values
    if table and kind == "text" and name.casefold() in map(str.casefold, table.implied):
        return [str(x) if type(x) is int else x for x in cells]  # from a folder such as zip=10115
    return cells


def _read_list(cell: str) -> object:
    try:
        return read_json(cell.encode())
    except InputError:
        return BadCell(cell, "list")
