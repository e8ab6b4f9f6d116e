"""Binds a payload to a model's inputs: matches its keys, casts its values and fits their shapes.

A payload may be one value, an object of columns, one record, a list of records, tensors, or a
table in one of the forms of `tables`. `Binder` does the work. `DeclaredSignature` applies it to
the inputs that a predictor declares.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.client.settings import MissingValues
from cortex.lib.errors import InputError
from cortex.lib.mappings import MultiValues
from cortex.lib.tensor.arrays import (
    BYTES,
    TEXT,
    ConversionError,
    as_text,
    at_index,
)
from cortex.lib.tensor.converters import cell_type, converters, fills_of
from cortex.lib.tensor.inputs import RequestTensors, require_default_signature, writable
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.names import match_keys
from cortex.lib.tensor.signature import (
    Array,
    Field,
    MapType,
    Shape,
    Signature,
    TensorType,
)
from cortex.lib.tensor.tables import (
    SEND_IN_ORDER,
    Table,
    TableForms,
    WithParams,
    holds_objects,
    is_column,
    is_table,
)
from cortex.lib.tensor.untyped import MAY_HOLD_LISTS
from cortex.lib.wording import listing, quote, suggest

# The key of a request's parameters in a feed. No input has this name.
PARAMS = "\0params"
_DECLARED_DTYPES = {"string": TEXT, "bytes": BYTES, "bfloat16": np.dtype(np.float32)}


class Feed(Struct):
    """Holds the checked inputs for one run of a model, by name."""

    values: dict[str, Any]
    records: int | None = None  # how many, if the payload was a list of records
    reply: Callable[[list[Any]], Any] | None = None  # writes outputs, if its form has its own way


class Binder:
    """Turns payloads into feeds for one signature. Any number of threads may use it at once."""

    parameters: type[Struct] | None = None  # what a payload may hold under "parameters"

    def __init__(
        self,
        inputs: tuple[Field, ...],
        missing: MissingValues = "refuse",
        *,
        folds_flat_lists: bool = False,
        null_is_absent: bool = False,
        plain: bool = False,
        checks_shapes: bool = False,
        columns: Sequence[str] | None = None,
    ) -> None:
        """Prepare a converter for each input. Raises SpecError if `missing` does not fit them.

        `plain` keeps each value in its own shape, and refuses a key that is no input.
        `checks_shapes` says that the model checks shapes itself, so a request may skip our check.
        `columns` says that the inputs are the columns of a table, and so may also come as a matrix
        in that order. It may name columns that the model does not use. It is empty for a model
        that was fitted on a table with no names, whose one input then takes a tensor of any name.
        """
        unshaped = tuple(
            replace(f, type=replace(f.type, shape=None)) for f in inputs if checks_shapes
        )
        if plain:
            inputs = tuple(replace(f, type=replace(f.type, shape=None)) for f in inputs)
        self.reader = TensorReader(inputs)
        self._refuses_extra_keys = plain
        self.columns = tuple(columns or ())
        self._forms = TableForms(inputs, columns)
        self.fills = fills = fills_of(inputs, missing)
        self._cell_types = {f.name: cell_type(f.type) for f in inputs}

        # Each input has a converter for a value, for a value whose first axis is known to count
        # rows, and, if the model checks shapes itself, for a value whose shape is left alone.
        self._convert = converters(inputs, fills, fold=folds_flat_lists)
        self._convert_rows = converters(inputs, fills, rows=True)
        self._convert_unshaped = converters(unshaped, fills)

        required = [field for field in inputs if field.required]
        self._names = self._convert.keys()
        self._exact_keys = {name: name for name in self._names}  # for a payload with those names
        self._required = tuple(field.name for field in required)
        # In an optional column that takes a gap, null is that gap.
        self._dropped_if_null = {
            f.name for f in inputs if not (f.required or (f.nullable and fills[f.name] is not None))
        }
        self._null_is_absent = self._names if null_is_absent else self._dropped_if_null
        self._takes_records = all(isinstance(field.type, TensorType) for field in required)
        self._is_table = bool(columns) or is_table(required)
        self._table_columns = [x.name for x in inputs if self._is_table and is_column(x.type)]
        self._may_hold_lists = {x.name for x in inputs if x.type.name in MAY_HOLD_LISTS}

        # A model with one input also takes that input's value alone, which may itself be a
        # mapping: a map, a record for a DictVectorizer, or {"b64": ...} for bytes.
        main_inputs = required or inputs
        self._sole_input = sole = main_inputs[0] if len(main_inputs) == 1 else None
        cell = cell_type(sole.type) if sole else None
        self._takes_bytes = cell is not None and cell.dtype is BYTES and "b64" not in self._names
        self._takes_map = sole is not None and isinstance(sole.type, MapType)
        self._takes_map |= self._forms.takes_objects
        # A flat list of numbers is the value of this input, and cannot be a table's row or a cell.
        self._numbers_input = sole.name if sole and not (columns or self._may_hold_lists) else None

    def bind(self, payload: Any) -> Feed:
        """Return the feed for a payload. Raises InputError."""
        kind = type(payload)
        if kind is WithParams:
            return self.bind(payload.value)
        if kind is list and self._numbers_input and payload and type(payload[0]) is float:
            try:  # one row of numbers, which needs none of the checks for other forms
                return Feed({self._numbers_input: self._convert[self._numbers_input](payload)})
            except ConversionError as error:
                raise error.in_input(self._numbers_input) from None
        has_exact_keys = kind is dict and payload.keys() == self._names
        if has_exact_keys and not self._takes_map and dict not in map(type, payload.values()):
            return self._bind_columns(payload, self._exact_keys)
        if (table := self._forms.find_table(payload)) is not None:
            return self._bind_records(table) if isinstance(table, list) else self._bind_table(table)
        if kind is RequestTensors:
            return self._bind_tensors(payload)
        if kind is list:
            if self._takes_records and (self._is_record(payload[0]) if payload else self._is_table):
                return self._bind_records(payload)
        elif kind is dict or isinstance(payload, Mapping):
            if kind is MultiValues and (key := payload.repeated_key()):
                # HTTP clients send a list in a form as a repeated key, which loses its shape.
                raise InputError(f"the form repeats {quote(key)}; send arrays as JSON")
            if not self._is_sole_value(payload):
                return self._bind_columns(payload)
        elif self._sole_input is None and hasattr(payload, "keys"):  # a pandas frame or row
            return self._bind_columns(dict(payload.items()))
        if self._sole_input is None:
            raise InputError(
                f"expected an object with the inputs {listing(self._names)}, got {quote(payload)}"
            )
        return self._bind_columns({self._sole_input.name: payload})

    def _is_record(self, item: object) -> bool:
        return isinstance(item, Mapping) and not self._is_sole_value(item)

    def _is_sole_value(self, payload: Mapping[Any, Any]) -> bool:
        """Return whether a mapping is the value of the only input, and not inputs by name."""
        sole = self._sole_input
        if self._takes_bytes and "b64" in payload:
            return len(payload) == 1
        return sole is not None and self._takes_map and not holds_objects(payload, sole.name)

    def _bind_columns(
        self, given: Mapping[Any, Any], keys: Mapping[str, str] | None = None
    ) -> Feed:
        values, keys = {}, keys or self._keys(given, "")
        has_list_cells = self._may_hold_lists and self._is_one_row(given, keys)
        for name, key in keys.items():
            value = given[key]
            if value is None and name in self._null_is_absent:
                if name in self._required:
                    raise InputError(f"input {quote(key)} is null; send a value")
                continue
            try:
                if has_list_cells and type(value) is list and name in self._may_hold_lists:
                    values[name] = self._convert_rows[name]([value])
                else:
                    values[name] = self._convert[name](value)
            except ConversionError as error:
                raise error.in_input(key) from None
        return self._checked_feed(values)

    def _is_one_row(self, given: Mapping[Any, Any], keys: Mapping[str, str]) -> bool:
        """Tell whether an object is one record, which it is if some column has a single value."""
        return any(
            isinstance(given[key], str | int | float | dict)
            or (given[key] is None and name in self._required)
            for name, key in keys.items()
        )

    def _bind_tensors(self, given: RequestTensors) -> Feed:
        keys = self._exact_keys if given.values.keys() == self._names else self._tensor_keys(given)
        values = {}
        unshaped = self._convert_unshaped if given.keeps_shapes else None
        for name, key in keys.items():
            array = given.array(key, self._cell_types[name], self.fills[name])
            convert = unshaped or (self._convert_rows if array.ndim else self._convert)
            try:
                values[name] = convert[name](array)
            except ConversionError as error:
                raise error.in_input(name) from None
        return Feed(values) if unshaped else self._checked_feed(values)

    def _tensor_keys(self, given: RequestTensors) -> dict[str, str]:
        """Return the name of the tensor for each input, if the names are not just the inputs'."""
        columns, sole = self._forms.columns, self._sole_input
        takes_any_name = columns is not None and not columns and len(self._names) == 1
        if not given.is_named or (takes_any_name and len(given.values) == 1):
            if sole is None:
                raise InputError(f"there are the inputs {listing(self._names)}; send each by name")
            return {sole.name: next(iter(given.values))}
        if given.is_frame:
            return self._keys(given.values, "")
        keys = {name: name for name in self._names if name in given.values}
        if columns and len(keys) < len(self._names):  # The model's library may have renamed them.
            with suppress(ConversionError):
                keys = match_keys(given.values, self._names)
        if missing := [name for name in self._required if name not in keys]:
            raise InputError(f"missing input {listing(missing)}; got {listing(given.values)}")
        extras = given.values.keys() - {*keys.values(), *(columns or ())}
        if extras and not given.ignores_extras:
            extra = extras.pop()
            raise InputError(f"no input {quote(extra)}; {suggest(extra, self._names)}")
        return keys

    def _checked_feed(self, values: dict[str, Any]) -> Feed:
        """Return the feed, unless its inputs are the columns of a table and differ in length."""
        if len({len(values[name]) for name in self._table_columns if name in values}) > 1:
            first, *others = (name for name in self._table_columns if name in values)
            other = next(name for name in others if len(values[name]) != len(values[first]))
            raise InputError(
                f"column {quote(other)} has {len(values[other])} rows and column {quote(first)} "
                f"has {len(values[first])}; all must have the same number"
            )
        return Feed(values)

    def _bind_records(self, records: list[Any]) -> Feed:
        columns: dict[str, list[object]] = {name: [] for name in self._required}
        layout, keys = None, {}
        for row, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise InputError(f"row {row}: expected a record like row 0, got {quote(record)}")
            if record.keys() != layout:
                layout, keys = record.keys(), self._keys(record, f"row {row}: ")
                for name in keys:
                    _pad(columns.setdefault(name, []), row)
            for name, key in keys.items():
                columns[name].append(record[key])
        for column in columns.values():
            _pad(column, len(records))
        return Feed(self._convert_cells(columns, keys), len(records))

    def _bind_table(self, table: Table) -> Feed:
        columns, keys = self._forms.cells_by_input(table, self._keys)
        records = len(table.rows) if table.is_records else None
        return Feed(self._convert_cells(columns, keys), records)

    def _convert_cells(
        self, columns: Mapping[str, Any], keys: Mapping[str, str | Sequence[object]]
    ) -> dict[str, Any]:
        """Convert each input's cells, one for each row. An error names the row and the column.

        `keys` has the caller's name for each input, or for each column of a matrix.
        """
        values = {}
        for name, cells in columns.items():
            if name in self._dropped_if_null and all(cell is None for cell in cells):
                continue
            try:
                values[name] = self._convert_rows[name](cells)
            except ConversionError as error:
                place = _place_in_table(name, keys.get(name, name), error.index)
                raise InputError(f"{place}: {error.problem}") from None
        return values

    def _keys(self, given: Mapping[Any, Any], place: str) -> dict[str, str]:
        """Return the key that holds each input, by the input's name. `place` starts any error."""
        if given.keys() == self._names:
            return self._exact_keys
        try:
            keys = match_keys(given, self._names)
        except ConversionError as error:
            raise InputError(place + error.problem) from None
        # Where all inputs have defaults, a misspelt key must not pass for a wish to use them.
        needed = self._required or (self._names if given and not keys else ())
        if missing := [name for name in needed if name not in keys]:
            noun = ("column" if place else "input") + "s" * (len(missing) > 1)
            problem = f"{place}missing {noun} {listing(missing)}; got {listing(given)}"
            raise InputError(problem + self._advice(given))
        if self._refuses_extra_keys and len(given) > len(keys):
            extra = next(key for key in given if key not in keys.values())
            raise InputError(f"{place}no input {quote(extra)}; {suggest(extra, self._names)}")
        return keys

    def _advice(self, given: Mapping[Any, Any]) -> str:
        is_for_matrix = self._forms.takes_matrix and len(given) > 1
        return f"; {SEND_IN_ORDER} (in a job: --columns)" if is_for_matrix else ""


def _place_in_table(name: str, key: str | Sequence[object], index: tuple[Any, ...]) -> str:
    """Return the words for an index into an input. `key` names its column, or each of a matrix."""
    if not index:
        return f"column {quote(key)}" if isinstance(key, str) else f"input {quote(name)}"
    row, *inner = index
    column: object = key
    if not isinstance(key, str):
        column = key[inner.pop(0)] if inner else name
    return f"row {row}, column {quote(column)}{at_index(tuple(inner))}"


def _pad(column: list[object], rows: int) -> None:
    """Add None to an optional column for the latest records, which have left it out."""
    column += [None] * (rows - len(column))


def declared_field(name: str, type_name: str, shape: Shape | None) -> Field:
    """Return the field for an input or output that a configuration declares."""
    dtype = _DECLARED_DTYPES[type_name] if type_name in _DECLARED_DTYPES else np.dtype(type_name)
    return Field(name, TensorType("string" if dtype is BYTES else type_name, dtype, shape))


class DeclaredSignature:
    """The signature of a predictor. If it has no inputs, types come from each request.

    `form` turns arrays into the type with which the predictor has annotated its payload.
    """

    def __init__(
        self,
        signature: Signature,
        missing: MissingValues = "refuse",
        form: Callable[[Mapping[str, Array]], Any] | None = None,
    ) -> None:
        self.signature = signature
        self.outputs = signature.outputs
        self._form = form
        self._binder = Binder(signature.inputs, missing) if signature.inputs else None
        self.reader = TensorReader(signature.inputs)

    def arrays(self, given: RequestTensors) -> dict[str, Array]:
        """Return a request's tensors by name, checked, cast and writable."""
        require_default_signature(given.signature)
        if self._binder:
            arrays = self._binder.bind(given).values
        else:
            arrays = {key: given.array(key) for key in given.values}
            if not given.keeps_bytes:
                for key, array in arrays.items():
                    arrays[key] = as_text(array) if array.dtype == object else array
        return {name: writable(array) for name, array in arrays.items()}

    def payload(self, given: RequestTensors) -> Any:
        """Return a request's tensors in the form that `predict` takes."""
        arrays = self.arrays(given)
        if self._form:
            return self._form(arrays)
        return arrays if given.is_named else next(iter(arrays.values()))


UNDECLARED = DeclaredSignature(Signature((), ()))


class TensorBody(ABC):
    """The base of the request bodies of protocols that carry tensors."""

    __slots__ = ()
    declared: DeclaredSignature

    @abstractmethod
    def tensors(self, reader: TensorReader) -> RequestTensors:
        """Return the request's tensors. `reader` knows the inputs that they are for."""

    def payload(self) -> Any:
        """Return the tensors in the form that `predict` takes."""
        return self.declared.payload(self.tensors(self.declared.reader))

    def arrays(self) -> dict[str, Array]:
        """Return the tensors by name. An input with no name has the key ""."""
        return self.declared.arrays(self.tensors(self.declared.reader))
