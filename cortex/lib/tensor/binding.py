"""Binds a payload to a model's inputs: matches its keys, casts its values and fits their shapes.

A payload may be one value, an object of columns, one record, a list of records, or tensors.
`Binder` does the work. `DeclaredSignature` applies it to the inputs that a predictor declares.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.client.settings import MissingValues
from cortex.lib.errors import InputError, SpecError
from cortex.lib.mappings import MultiValues
from cortex.lib.tensor.arrays import (
    BYTES,
    KEEP_MISSING,
    TEXT,
    ConversionError,
    as_text,
    at_index,
    to_array,
)
from cortex.lib.tensor.inputs import RequestTensors, require_default_signature, writable
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.signature import (
    Array,
    Field,
    MapType,
    SequenceType,
    Shape,
    Signature,
    Sizes,
    TensorType,
    ValueType,
    fit_shape,
    shape_mismatch,
)
from cortex.lib.wording import listing, quote, suggest

# skl2onnx and onnxmltools replace these characters with "_", and put "_" before a first digit.
_REPLACED_CHARACTERS = (re.compile(r"[^\w+]"), re.compile(r"[^0-9a-zA-Z]"))

_MAX_COLUMN_ORDERS = 1024  # sets of column names that are remembered for one input

_DECLARED_DTYPES = {"string": TEXT, "bytes": BYTES, "bfloat16": np.dtype(np.float32)}

Converter = Callable[[Any], Any]


class Feed(Struct):
    """Holds the checked inputs for one run of a model, by name."""

    values: dict[str, Any]
    records: int | None = None  # how many, if the payload was a list of records


class Binder:
    """Turns payloads into feeds for one signature. Any number of threads may use it at once."""

    def __init__(
        self,
        inputs: tuple[Field, ...],
        missing: MissingValues = "refuse",
        *,
        folds_flat_lists: bool = False,
        null_is_absent: bool = False,
        plain: bool = False,
        checks_shapes: bool = False,
        columns: Sequence[str] = (),
    ) -> None:
        """Prepare a converter for each input. Raises SpecError if `missing` does not fit them.

        `plain` keeps each value in its own shape, and refuses a key that is no input.
        `checks_shapes` says that the model checks shapes itself, so a request may skip our check.
        `columns` says that the inputs are the columns of a table, and so may also come as a matrix
        in that order. It may name columns that the model does not use.
        """
        unshaped = tuple(
            replace(f, type=replace(f.type, shape=None)) for f in inputs if checks_shapes
        )
        if plain:
            inputs = tuple(replace(f, type=replace(f.type, shape=None)) for f in inputs)
        self.reader = TensorReader(inputs)
        self._refuses_extra_keys = plain
        self._columns = columns if len(inputs) > 1 else ()
        self._fills = fills = _fills(inputs, missing)
        self._cell_types = {f.name: _cell_type(f.type) for f in inputs}

        # Each input has a converter for a value, for a value whose first axis is known to count
        # rows, and, if the model checks shapes itself, for a value whose shape is left alone.
        self._convert = _converters(inputs, fills, fold=folds_flat_lists)
        self._convert_rows = _converters(inputs, fills, rows=True)
        self._convert_unshaped = _converters(unshaped, fills)

        required = [field for field in inputs if field.required]
        self._names = self._convert.keys()
        self._exact_keys = {name: name for name in self._names}  # for a payload with those names
        self._required = tuple(field.name for field in required)
        self._null_is_absent = {f.name for f in inputs if null_is_absent or not f.required}
        self._takes_records = all(isinstance(field.type, TensorType) for field in required)
        self._is_table = _is_table(required)

        # A model with one input also takes that input's value alone, which may itself be a
        # mapping: a map, or {"b64": ...} for bytes.
        main_inputs = required or inputs
        self._sole_input = sole = main_inputs[0] if len(main_inputs) == 1 else None
        cell = _cell_type(sole.type) if sole else None
        self._takes_bytes = cell is not None and cell.dtype is BYTES and "b64" not in self._names
        self._takes_map = sole is not None and isinstance(sole.type, MapType)

    def bind(self, payload: Any) -> Feed:
        """Return the feed for a payload. Raises InputError."""
        if self._columns and (rows := self._matrix(payload)) is not None:
            payload = self._split_matrix(rows)
        kind = type(payload)
        if kind is dict and not self._takes_map and payload.keys() == self._names:
            return self._bind_columns(payload, self._exact_keys)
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

    def _matrix(self, payload: Any) -> list[Any] | None:
        """Return the payload as a list if it is a matrix or one row, or None if it has names."""
        if type(payload) is RequestTensors and len(payload.values) == 1:
            (key,) = payload.values
            payload = payload if key in self._columns else payload.array(key)
        rows = payload.tolist() if isinstance(payload, np.ndarray) else payload
        return rows if type(rows) is list and rows and not isinstance(rows[0], Mapping) else None

    def _split_matrix(self, rows: list[Any]) -> dict[str, list[Any]]:
        names = self._columns
        rows = rows if isinstance(rows[0], list) else [rows]
        for at, row in enumerate(rows):
            if not isinstance(row, list) or len(row) != len(names):
                raise InputError(f"row {at}: expected {len(names)} values, for {listing(names)}")
        return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))

    def _is_record(self, item: object) -> bool:
        return isinstance(item, Mapping) and not self._is_sole_value(item)

    def _is_sole_value(self, payload: Mapping[Any, Any]) -> bool:
        """Return whether a mapping is the value of the only input, and not inputs by name."""
        sole = self._sole_input
        if self._takes_bytes and "b64" in payload:
            return len(payload) == 1
        if sole is None or not isinstance(sole.type, MapType):
            return False
        return not isinstance(payload.get(sole.name), Mapping)

    def _bind_columns(
        self, given: Mapping[Any, Any], keys: Mapping[str, str] | None = None
    ) -> Feed:
        values = {}
        for name, key in (keys or self._keys(given, "")).items():
            value = given[key]
            if value is None and name in self._null_is_absent:
                if name in self._required:
                    raise InputError(f"input {quote(key)} is null; send a value")
                continue
            try:
                values[name] = self._convert[name](value)
            except ConversionError as error:
                raise error.in_input(key) from None
        return self._checked_feed(values)

    def _bind_tensors(self, given: RequestTensors) -> Feed:
        keys: Mapping[str, str] = self._exact_keys
        if not given.is_named:
            if self._sole_input is None:
                raise InputError(f"there are the inputs {listing(self._names)}; send each by name")
            keys = {self._sole_input.name: ""}
        elif given.values.keys() != self._names:
            keys = {name: name for name in self._names if name in given.values}
            if missing := [name for name in self._required if name not in keys]:
                raise InputError(f"missing input {listing(missing)}; got {listing(given.values)}")
            if not given.ignores_extras and (extras := given.values.keys() - keys.keys()):
                extra = extras.pop()
                raise InputError(f"no input {quote(extra)}; {suggest(extra, self._names)}")
        values = {}
        unshaped = self._convert_unshaped if given.keeps_shapes else None
        for name, key in keys.items():
            array = given.array(key, self._cell_types[name], self._fills[name])
            convert = unshaped or (self._convert_rows if array.ndim else self._convert)
            try:
                values[name] = convert[name](array)
            except ConversionError as error:
                raise error.in_input(name) from None
        return Feed(values) if unshaped else self._checked_feed(values)

    def _checked_feed(self, values: dict[str, Any]) -> Feed:
        """Return the feed, unless its inputs are the columns of a table and differ in length."""
        if self._is_table and len({len(values[name]) for name in self._required}) > 1:
            first = self._required[0]
            other = next(name for name in self._required if len(values[name]) != len(values[first]))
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
            for name, key in keys.items():
                columns.setdefault(name, []).append(record[key])
        values = {}
        for name, column in columns.items():
            label = f"column {quote(keys.get(name, name))}"
            if len(column) != len(records):
                raise InputError(f"{label} is in some records only; send it in all or in none")
            try:
                values[name] = self._convert_rows[name](column)
            except ConversionError as error:
                if error.index:
                    label = f"row {error.index[0]}, {label}{at_index(error.index[1:])}"
                raise InputError(f"{label}: {error.problem}") from None
        return Feed(values, len(records))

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
        if given.keys() >= {"columns", "data"}:
            return '; write a data frame with orient="records"'
        if self._sole_input and len(given) > 1 and {*map(type, given.values())} <= {int, float}:
            return "; send the values as a list, in the model's order (in a job: --columns)"
        return ""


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


def match_keys(keys: Iterable[object], names: Collection[str]) -> dict[str, str]:
    """Return the caller's key for each input name that has one. Raises ConversionError.

    A key matches its own name, or else the name into which an exporter would turn it.
    """
    given = [key for key in keys if isinstance(key, str)]
    matches = {key: key for key in given if key in names}
    wanted: dict[str, list[str]] = {}
    for name in names:
        if name not in matches:
            wanted.setdefault(name.casefold(), []).append(name)
    if not wanted:
        return matches
    for key in given:
        if key in names:
            continue
        found = [name for form in _spellings(key) for name in wanted.get(form, ())]
        if len(found) > 1:
            raise ConversionError(
                f"the key {quote(key)} could be several inputs; use their exact names"
            )
        for name in found:
            if matches.setdefault(name, key) != key:
                both = f"{quote(matches[name])} and {quote(key)}"
                raise ConversionError(f"both {both} could be the input {quote(name)}; send one")
    return matches


def _spellings(key: str) -> set[str]:
    forms = {
        pattern.sub("_", each) for each in (key, key.strip()) for pattern in _REPLACED_CHARACTERS
    }
    forms |= {"_" + form for form in forms if form[:1].isdigit()}
    return {form.casefold() for form in (key, *forms)}


def _is_table(fields: list[Field]) -> bool:
    """Return whether the inputs are columns of one table. A model might broadcast a short one."""
    shapes = {field.type.shape if isinstance(field.type, TensorType) else None for field in fields}
    if len(fields) < 2 or len(shapes) != 1 or not (shape := shapes.pop()):
        return False
    if len(shape) == 1:
        return isinstance(shape[0], str)
    return shape[1:] == (1,) and not isinstance(shape[0], int)


def _cell_type(kind: ValueType) -> TensorType | None:
    """Return the type of the innermost values of a tensor, a sequence or a map."""
    if isinstance(kind, SequenceType):
        return _cell_type(kind.item)
    if isinstance(kind, MapType):
        return kind.value
    return kind if isinstance(kind, TensorType) else None


def _fills(inputs: tuple[Field, ...], missing: MissingValues) -> dict[str, object]:
    """Return what null means in each input, with None where it is refused."""
    cells = {field.name: _cell_type(field.type) for field in inputs}
    fills: dict[str, object] = dict.fromkeys(cells)
    if missing == "nan":
        fills |= {name: math.nan for name, cell in cells.items() if cell and cell.dtype.kind == "f"}
    if missing != "refuse":
        fills |= {field.name: KEEP_MISSING for field in inputs if field.nullable}
    if not isinstance(missing, Mapping):
        return fills
    try:
        names = {key: name for name, key in match_keys(missing, cells).items()}
        for key, fill in missing.items():
            if key not in names:
                raise ConversionError(f"the model has no input {quote(key)}; {suggest(key, cells)}")
            fills[names[key]] = _checked_fill(key, fill, cells[names[key]])
    except ConversionError as error:
        raise SpecError(f"predictor.missing_values: {error.problem}") from None
    return fills


def _checked_fill(key: str, fill: object, cell: TensorType | None) -> object:
    try:
        if cell is None or fill is None or to_array(fill, cell.dtype).ndim:
            raise ConversionError(f"expected a single value of the input's type, got {quote(fill)}")
    except ConversionError as error:
        raise ConversionError(f"the fill for {quote(key)}: {error.problem}") from None
    return fill


def _converters(
    inputs: tuple[Field, ...], fills: Mapping[str, object], **options: bool
) -> dict[str, Converter]:
    return {field.name: _converter(field.type, fills[field.name], **options) for field in inputs}


def _converter(
    kind: ValueType, fill: object, *, rows: bool = False, fold: bool = False
) -> Converter:
    """Return the function that turns a caller's value into one of that type.

    The function raises ConversionError. `rows` and `fold` are as in `fit_shape`.
    """
    if isinstance(kind, TensorType):
        return _tensor_converter(kind, fill, rows, fold)
    if isinstance(kind, SequenceType):
        return _sequence_converter(_converter(kind.item, fill))
    if isinstance(kind, MapType):
        return _map_converter(kind, fill)
    return lambda value: value


def _tensor_converter(kind: TensorType, fill: object, rows: bool, fold: bool) -> Converter:
    dtype, declared, order = kind.dtype, kind.shape, _ColumnOrder(kind.shape)
    last_fitting: Sizes | None = None  # the last shape that needed no change

    def convert(value: object) -> object:
        nonlocal last_fitting
        array = to_array(value, dtype, fill)
        if hasattr(value[0] if type(value) is list and value else value, "iloc"):  # pandas
            order.check(value)
        if declared is None or (given := array.shape) == last_fitting:
            return array
        shape = fit_shape(given, declared, rows=rows, fold=fold)
        if shape is None:
            raise ConversionError(shape_mismatch(array.shape, declared))
        if shape == given:
            last_fitting = given
        return array.reshape(shape)

    return convert


def _sequence_converter(item: Converter) -> Converter:
    def convert(value: Any) -> object:
        if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
            raise ConversionError(f"expected a list, got {quote(value)}")
        return [_convert_at(index, item, each) for index, each in enumerate(value)]

    return convert


def _map_converter(kind: MapType, fill: object) -> Converter:
    def scalar(of: TensorType, fill: object) -> Converter:
        def convert(value: object) -> object:
            array = to_array(value, of.dtype, fill)
            if array.ndim:
                raise ConversionError(f"expected a single value, got {quote(value)}")
            return array.item()

        return convert

    read_key, read_value = scalar(kind.key, None), scalar(kind.value, fill)

    def convert(value: object) -> object:
        if not isinstance(value, Mapping) or not value:  # ONNX Runtime takes no empty map
            raise ConversionError(
                f"expected one object with at least one entry, got {quote(value)}"
            )
        read = {
            _convert_at(key, read_key, key): _convert_at(key, read_value, item)
            for key, item in value.items()
        }
        if len(read) < len(value):
            raise ConversionError("has two keys that are the same number")
        return read

    return convert


def _convert_at(place: object, convert: Converter, value: object) -> Any:
    try:
        return convert(value)
    except ConversionError as error:
        raise ConversionError(error.problem, (place, *error.index)) from None


class _ColumnOrder:
    """Remembers the order in which named columns first came, and refuses any other.

    A tensor has no names, so a frame feeds it by position. A frame made from a request has its
    columns in the order of the caller's keys, which must not change the answer.
    """

    def __init__(self, shape: Shape | None) -> None:
        self._width = shape[-1] if shape else None
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}  # setdefault needs no lock

    def check(self, value: Any) -> None:
        """Raise ConversionError if a pandas value, or one in a list, has a new column order."""
        for each in value if type(value) is list else (value,):
            if len(names := self._names(each)) > 1:
                has_room = len(self._orders) < _MAX_COLUMN_ORDERS
                look_up = self._orders.setdefault if has_room else self._orders.get
                if (first := look_up(frozenset(names), names)) != names:
                    raise ConversionError(
                        f"its columns are {listing(names)}, and earlier were {listing(first)}; "
                        "the model takes them by position, so the predictor must put them in the "
                        "model's order, as frame[COLUMNS] does"
                    )

    def _names(self, value: Any) -> tuple[str, ...]:
        """Return the names of a frame's columns, or those of a series that is one row."""
        if not hasattr(value, "iloc") or (value.ndim == 1 and len(value) != self._width):
            return ()
        names = tuple(value.keys())
        return names if all(isinstance(name, str) for name in names) else ()
