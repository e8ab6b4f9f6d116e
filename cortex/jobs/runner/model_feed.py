"""Makes a bare model's inputs out of rows. Its signature gives each CSV column a type."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from cortex.jobs.inputs.cells import BadCell, read_column
from cortex.jobs.inputs.csv_rows import unclear_header
from cortex.jobs.inputs.rows import Rows, TableRows
from cortex.jobs.state.records import CellType, JobOptions, TableSchema
from cortex.lib.errors import InputError, JobError
from cortex.lib.log import logger
from cortex.lib.tensor import signature as shapes
from cortex.lib.tensor.arrays import ConversionError, to_array
from cortex.lib.tensor.binding import match_keys
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.tensor.signature import Array, Field, Shape, Signature, TensorType
from cortex.lib.wording import listing, quote

_TYPES: dict[str, CellType] = {"f": "number", "i": "integer", "u": "integer", "b": "boolean"}

Sources = dict[Field, str | tuple[str, ...]]  # each input's column, or the columns of its matrix


class Feeder:
    """Each method raises InputError, or JobError if no row could fit."""

    def __init__(self, signature: Signature) -> None:
        self._inputs = {field.name: field for field in signature.inputs}
        self._required = [field for field in signature.inputs if field.required]
        self._sources: dict[tuple[tuple[str, ...], bool], Sources] = {}

    def alone(self, rows: Rows, at: int) -> Any:
        """A row of JSON is what the body of a request would be."""
        is_a_body = not (isinstance(rows, TableRows) or rows.order.columns)
        return rows.payload(at) if is_a_body else self.together(rows, [at])

    def together(self, rows: Rows, places: Sequence[int]) -> Any:
        if isinstance(rows, TableRows):
            if set(map(len, map(rows.cells.__getitem__, places))) != {len(rows.table.columns)}:
                for at in places:
                    rows.check(at)
            return self._given(rows, rows.names, lambda name: rows.column(name, places))
        values = list(map(rows.payload, places))
        if names := rows.order.columns:
            return self._given(rows, names, lambda name: [each[name] for each in values])
        return values if isinstance(values[0], dict) else RequestTensors({"": values}, _read_values)

    def _given(
        self, rows: Rows, names: tuple[str, ...], column: Callable[[str], list[Any]]
    ) -> RequestTensors:
        table = rows.table if isinstance(rows, TableRows) else None
        if (key := (names, bool(table and table.is_header_assumed))) not in self._sources:
            implied = rows.implied if isinstance(rows, TableRows) else set()
            self._sources[key] = self._match(*key, implied, rows.order)

        def read(source: str | tuple[str, ...], kind: TensorType | None, fill: object) -> Array:
            assert kind is not None
            chosen = [source] if isinstance(source, str) else source
            columns = [column(name) for name in chosen]
            if table and table.is_text:
                columns = [_typed(cells, kind, table.decimal) for cells in columns]
            elif table and kind.dtype.kind not in _TYPES:
                columns = [_as_text(*each, table) for each in zip(chosen, columns, strict=True)]
            try:
                array = to_array(columns, kind.dtype, fill)
            except ConversionError as misfit:
                for name, cells in zip(chosen, columns, strict=True):
                    for unfit in (each for each in cells if type(each) is BadCell):
                        raise InputError(f"column {quote(name)}: {unfit.problem}") from None
                name = chosen[cast(int, misfit.index[0]) if misfit.index else 0]
                raise InputError(f"column {quote(name)}: {misfit.problem}") from None
            array = array[0] if isinstance(source, str) else array.swapaxes(0, 1).copy()
            has_no_row_axis = kind.shape and array.ndim > len(kind.shape)
            return array[0] if has_no_row_axis and len(array) == 1 else array

        return RequestTensors({field.name: x for field, x in self._sources[key].items()}, read)

    def _match(
        self, names: tuple[str, ...], is_header_assumed: bool, implied: set[str], order: JobOptions
    ) -> Sources:
        try:
            keys = match_keys(names, self._inputs)
        except ConversionError as misfit:
            raise JobError(misfit.problem) from None
        if is_header_assumed and not keys and len(self._required) == 1:
            raise JobError(f"the input: {unclear_header(names)}")
        missing = [field.name for field in self._required if field.name not in keys]
        for field in (*self._required, *(self._inputs[name] for name in keys)):
            if not isinstance(field.type, TensorType):
                raise JobError(f"the input {quote(field.name)} is no tensor; give it JSON lines")
        sources: Sources = {self._inputs[name]: key for name, key in keys.items()}
        if len(self._required) != 1:
            if missing or not keys:  # or every row would be scored with the inputs' defaults
                needed = listing(missing or self._inputs)
                problem = f"the model needs the columns {needed}; got {listing(names)}"
                if order.reading.has_header is False:
                    problem += "; add a header row that names them"
                raise JobError(problem)
            return sources
        field = self._required[0]
        declared = cast(TensorType, field.type).shape
        taken = {*(() if order.columns else order.keep), *keys.values()} - {keys.get(field.name)}
        features = tuple(name for name in names if name not in taken and name not in implied)
        fits = bool(features) and _takes(len(features), declared)
        # Of the columns x, y and z, the first may have the input's name by chance.
        if missing or (fits and (order.columns or not _takes(1, declared))):
            if not fits and len(features) != 1:
                raise JobError(_mismatch(field.name, declared or (), features))
            sources[field] = features[0] if len(features) == 1 else features
        else:
            features = (keys[field.name],)
        logger.info("the input %s takes, in this order: %s", quote(field.name), listing(features))
        return sources


def _takes(width: int, declared: Shape | None) -> bool:
    return declared in (None, (width,)) or bool(shapes.fit_shape((1, width), declared, rows=True))


def _mismatch(name: str, declared: Shape, features: tuple[str, ...]) -> str:
    start = f"the input {quote(name)} has the shape {shapes.format_shape(declared)}"
    if _takes(len(features), (1, *declared[1:])):
        return f"{start}; export the model with a first dimension of 1, or of any size"
    start += f", and there are {len(features)} columns for it: {listing(features)}"
    if len(features) < math.prod(size for size in declared[1:] if isinstance(size, int)):
        return f"{start}; name all that it takes with --columns, which may include those of --keep"
    return f"{start}; leave some out with --keep, or name those that it takes with --columns"


def _typed(cells: list[str], kind: TensorType, decimal: str) -> list[Any]:
    cell_type = _TYPES.get(kind.dtype.kind, "text")
    values = read_column(cells, cell_type, decimal)
    if cell_type != "text" and type(values[0]) is BadCell and cells[0].lstrip().startswith("["):
        return list(map(_vector, cells))
    return values


def _as_text(name: str, cells: list[Any], table: TableSchema) -> list[Any]:
    """Return the whole numbers of a partition column as text, as its folders have them."""
    if name.casefold() not in map(str.casefold, table.implied):
        return cells
    return [str(cell) if type(cell) is int else cell for cell in cells]


def _vector(cell: str) -> object:
    try:
        return read_json(cell.encode())
    except InputError:
        return BadCell(cell, "list")


def _read_values(values: Any, kind: TensorType | None, fill: object) -> Array:
    assert kind is not None
    return to_array(values, kind.dtype, fill)
