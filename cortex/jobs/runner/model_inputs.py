"""Makes the inputs of a model with no code out of a batch's columns, and finds the bad rows."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, cast

import numpy as np
from msgspec import Struct

from cortex.jobs.inputs.columns import (
    Columns,
    CsvColumns,
    TableColumns,
    TypedColumn,
    cells_to_array,
)
from cortex.jobs.inputs.rows import Rows, TableRows
from cortex.jobs.runner.process import InputTypes
from cortex.jobs.state.records import JobOptions
from cortex.lib.client.model import Model
from cortex.lib.errors import InputError, JobError
from cortex.lib.log import logger
from cortex.lib.table.cells import BadCell
from cortex.lib.table.csv_layout import unclear_header
from cortex.lib.tensor.arrays import BYTES, ConversionError
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.names import match_keys
from cortex.lib.tensor.signature import Array, Field, Shape, TensorType, fit_shape, format_shape
from cortex.lib.tensor.tables import AS_SENT, takes_objects
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import listing, quote

_MAX_LAYOUTS = 4096  # how many sets of keys of JSON rows are remembered

Source = str | tuple[str, ...]  # the column that is an input, or those that make up its matrix


class RowInputs(Struct):
    """Holds a model's inputs for some rows. A row is known by its index in `columns`."""

    columns: Columns
    sources: Mapping[str, Source]  # by the input's name
    typed: dict[tuple[str, str], TypedColumn]  # by the input's name and the column's
    problems: dict[int, str]  # of the rows that the model cannot take

    def payload(self, indexes: Array) -> RequestTensors:
        """Return one payload with these rows along the first axis."""
        return RequestTensors({name: name for name in self.sources}, partial(self._read, indexes))

    def _read(self, indexes: Array, input: str, kind: TensorType | None, fill: object) -> Array:
        """Return one input's array. Raises InputError if its cells differ in shape."""
        source, arrays = self.sources[input], list[Array]()
        for name in _names(source):
            try:
                if isinstance(values := self.typed[input, name].values, list):
                    assert kind is not None
                    arrays.append(cells_to_array([values[at] for at in indexes], kind, fill))
                else:
                    arrays.append(values[indexes])
                if arrays[-1].shape != arrays[0].shape:
                    raise ConversionError(f"its shape differs from that of {quote(source[0])}")
            except ConversionError as error:
                raise InputError(f"column {quote(name)}: {error.problem}") from None
        array = arrays[0] if isinstance(source, str) else np.stack(arrays, axis=1)
        has_no_row_axis = kind and kind.shape and array.ndim > len(kind.shape)
        return array[0] if has_no_row_axis and len(array) == 1 else array


def are_bodies(rows: Rows) -> bool:
    """Tell whether each row is what a request's body would be, as a row of JSON is."""
    return not (isinstance(rows, TableRows) or rows.options.columns)


class InputBuilder:
    """Makes a model's inputs out of rows. Each cell takes the type of its input.

    Columns go to the inputs of their names, and others are ignored. If the model needs only one
    input and no column has its name, that input takes all columns but those of `--keep`, in order.
    If that input is an object, it takes the whole row. Columns with no names go by position to a
    model whose inputs are the columns of a table.
    """

    def __init__(self, model: Model) -> None:
        self._inputs = {field.name: field for field in model.signature.inputs}
        self._required = [field for field in model.signature.inputs if field.required]
        self._fills, self._columns = model.binder.fills, model.binder.columns
        self._takes_parameters = model.binder.parameters is not None
        self._takes_records = takes_objects(model.signature.inputs) and not self._columns
        untyped = {x.name for x in self._inputs.values() if x.type.name == Untyped.ANY}
        known = frozenset(() if self._takes_records else self._inputs.keys() - untyped)
        self.types = InputTypes(known, len(known) == len(self._inputs))
        self._matches: dict[tuple[tuple[str, ...], bool], dict[str, Source]] = {}
        self._keys_of = lru_cache(_MAX_LAYOUTS)(self._match_keys)

    def build(self, rows: Rows, positions: Sequence[int]) -> RowInputs:
        """Convert rows, column by column. Raises JobError if no row could fit."""
        if are_bodies(rows):
            columns, sources = self._split_bodies(rows, positions)
        else:
            columns, sources = self._split_table(rows, positions)
        inputs = RowInputs(columns, sources, {}, dict(columns.problems))
        for input, source in sources.items():
            kind = cast(TensorType, self._inputs[input].type)
            for name in _names(source):
                inputs.typed[input, name] = column = columns.typed(name, kind, self._fills[input])
                label = f"column {quote(name)}: " if column.problems else ""
                for index, problem in column.problems.items():
                    inputs.problems.setdefault(index, label + problem)
        return inputs

    def arrays(self, inputs: RowInputs, indexes: Array) -> dict[str, Array]:
        """Return each input's array for these rows. Raises InputError."""
        tensors = inputs.payload(indexes)
        return {
            name: tensors.array(name, cast(TensorType, self._inputs[name].type), self._fills[name])
            for name in tensors.values
        }

    def _split_table(
        self, rows: Rows, positions: Sequence[int]
    ) -> tuple[Columns, Mapping[str, Source]]:
        """Take apart a table, or the rows of JSON whose keys `--columns` names."""
        columns: Columns
        if isinstance(rows, TableRows):
            columns = (CsvColumns if rows.table.is_text else TableColumns)(rows, positions)
            names, is_assumed, implied = rows.names, rows.table.is_header_assumed, rows.implied
        else:
            names, is_assumed, implied = rows.options.columns, False, set()
            records, problems = _read_rows(rows, positions, dict.fromkeys(names))
            cells = {name: [each[name] for each in records] for name in names}
            columns = Columns(rows, positions, cells, problems)
        if self._takes_records:
            (sole,) = self._inputs.values()
            if not (sole.name in names and _holds_objects(columns, sole.name)):
                columns = _as_records(columns, names, sole)
            return columns, {sole.name: sole.name}
        if (key := (names, is_assumed)) not in self._matches:
            self._matches[key] = self._match(*key, implied, rows.options)
            self._refuse_idle_types(rows, self._matches[key])
        return columns, self._matches[key]

    def _refuse_idle_types(self, rows: Rows, sources: Mapping[str, Source]) -> None:
        """Refuse a `--type` that would do nothing, as the column's type is known."""
        if not isinstance(rows, TableRows):
            return
        implied = set(map(str.casefold, rows.table.implied))
        given = {x for x in rows.options.reading.types if x.casefold() not in implied}
        for input, source in sources.items():
            if not (rows.table.is_text and self._inputs[input].type.name == Untyped.ANY):
                for name in given.intersection(_names(source)):
                    raise JobError(
                        f"--type: the model's signature gives the type of the column {quote(name)}"
                    )

    def _split_bodies(
        self, rows: Rows, positions: Sequence[int]
    ) -> tuple[Columns, Mapping[str, Source]]:
        """Take apart rows of JSON. One that is no record of the inputs gets a blank problem."""
        bodies, problems = _read_rows(rows, positions, None)
        records = list(map(self._as_record, bodies))
        present = set[str]().union(*records)
        cells = {x: list(map(dict.get, records, repeat(x))) for x in self._inputs if x in present}
        for field in (self._inputs[x] for x in cells if not self._inputs[x].required):
            if not field.nullable:  # null asks for its default
                problems |= {at: "" for at, x in enumerate(cells[field.name]) if x is None}
        problems |= {at: "" for at, each in enumerate(records) if not each}
        return Columns(rows, positions, cells, problems), {name: name for name in cells}

    def _as_record(self, body: Any) -> dict[str, Any]:
        """Return a row's cell for each input, or nothing if it lacks one that is required."""
        sole = self._required[0] if len(self._required) == 1 else None
        if type(body) is list and len(body) == len(self._columns) > 1:
            body = dict(zip(self._columns, body, strict=True))
        if type(body) is not dict:
            return {sole.name: body} if sole and body is not None else {}
        if self._takes_parameters and "parameters" in body:
            return {}
        if self._takes_records:
            (name,) = self._inputs
            return {name: body[name] if type(body.get(name)) is dict else body}
        if body.keys() >= self._inputs.keys():
            return body
        if keys := self._keys_of(tuple(body)):
            return {name: body[key] for name, key in keys.items()}
        return {sole.name: body} if sole and _dtype(sole) is BYTES else {}  # as {"b64": ...}

    def _match_keys(self, given: tuple[str, ...]) -> Mapping[str, str]:
        with suppress(ConversionError):
            keys = match_keys(given, self._inputs)
            if all(field.name in keys for field in self._required):
                return keys
        return {}

    def _match(
        self,
        names: tuple[str, ...],
        is_header_assumed: bool,
        implied: set[str],
        options: JobOptions,
    ) -> dict[str, Source]:
        """Return the columns for each input, by its name."""
        unkept = [x for x in names if options.columns or x not in options.keep]
        if options.reading.has_header is False and len(unkept) == len(self._columns) > 1:
            by_place = zip(self._columns, unkept, strict=True)
            return {input: name for input, name in by_place if input in self._inputs}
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
        matches: dict[str, Source] = {**keys}
        is_by_name = (
            self._columns and not options.columns and options.reading.has_header is not False
        )
        if len(self._required) != 1 or is_by_name:
            if missing or not keys:  # or every row would be scored with the inputs' defaults
                needed = listing(missing or self._inputs)
                problem = f"the model needs the columns {needed}; got {listing(names)}"
                if options.reading.has_header is False:
                    problem += "; add a header row that names them"
                raise JobError(problem)
            return matches
        name, shape = self._required[0].name, cast(TensorType, self._required[0].type).shape
        # Any column could pass for text, and the one that is not kept may well be the ids.
        if missing and self._takes_parameters and len(names) > 1 and not options.columns:
            raise JobError(f"no column is named {quote(name)}; choose one with --columns")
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


def _names(source: Source) -> tuple[str, ...]:
    return (source,) if isinstance(source, str) else source


def _dtype(field: Field) -> object:
    return field.type.dtype if isinstance(field.type, TensorType) else None


def _read_rows(
    rows: Rows, positions: Sequence[int], stand_in: object
) -> tuple[list[Any], dict[int, str]]:
    """Return each row of JSON, or `stand_in` for one that cannot be read, and why it cannot."""
    values, problems = [], {}
    for index, at in enumerate(positions):
        try:
            values.append(rows.payload(at))
        except InputError as error:
            values.append(stand_in)
            problems[index] = error.message
    return values, problems


def _holds_objects(columns: Columns, name: str) -> bool:
    return any(type(x) is dict or str(x).startswith("{") for x in columns.cells(name))


def _as_records(columns: Columns, names: Sequence[str], input: Field) -> Columns:
    """Return one column with each row as an object.

    An input that takes a row in any form gets no kept columns, and a list if there is no header.
    """
    options, is_any_form = columns.rows.options, input.type.name == Untyped.ROW
    names = [x for x in names if not is_any_form or options.columns or x not in options.keep]
    values, problems = [columns.values(name, AS_SENT) for name in names], columns.problems
    for name, cells in zip(names, values, strict=True):
        for index in (index for index, x in enumerate(cells) if type(x) is BadCell):
            problems.setdefault(index, f"column {quote(name)}: {cells[index].problem}")
    rows: list[Any] = [[each[at] for each in values] for at in range(len(columns.positions))]
    if not is_any_form or options.reading.has_header is not False:
        rows = [dict(zip(names, row, strict=True)) for row in rows]
    return Columns(columns.rows, columns.positions, {input.name: rows}, problems)
