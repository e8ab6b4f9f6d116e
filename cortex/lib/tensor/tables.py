"""Recognises a table in the forms that callers send, and finds each input's cells in it.

Columns go to the inputs of their names. Columns with no names go by position, and so do all
columns for a model that takes one matrix. The order of a JSON object's keys never counts as a
position, because clients and proxies change it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.errors import InputError
from cortex.lib.table.csv_body import CsvBody, CsvTable
from cortex.lib.table.orients import named_orient, read_orient
from cortex.lib.tensor.arrays import ANY, BYTES, KEEP_MISSING
from cortex.lib.tensor.converters import cell_type
from cortex.lib.tensor.csv_cells import typed_rows
from cortex.lib.tensor.inputs import RequestTensors, as_lists, require_distinct
from cortex.lib.tensor.names import match_request_keys
from cortex.lib.tensor.signature import Field, TensorType, ValueType
from cortex.lib.tensor.untyped import MAY_HOLD_LISTS, TAKES_RECORDS, Untyped
from cortex.lib.wording import listing, quote

SPLIT, RECORDS = "dataframe_split", "dataframe_records"  # as MLflow wraps a frame
SEND_IN_ORDER = "the model's columns have no names, so send each row as a list, in its order"

AS_SENT = TensorType(Untyped.ANY, ANY, None)  # the type of cells that are not converted


class Table(Struct):
    """Holds the rows of a request, each with a cell for every column."""

    names: Sequence[str] | None  # None: the columns go by position
    rows: Any  # a list of lists, or an array
    is_records: bool = False  # they came as a list of records, and so the reply is one too

    def check_names(self) -> None:
        """Raise InputError unless each cell of each row has a name of its own."""
        names = self.names or ()
        require_distinct(list(filter(None, names)), "column")
        _require_width(self.rows, len(names), names)


class WithParams(dict[str, Any]):
    """Holds any payload as `value`, and the "params" for an MLflow model as its only key."""

    def __init__(self, value: Any, params: Any) -> None:
        super().__init__(params=params)
        self.value = value


class TableForms:
    """Reads tables for one model's inputs. Its methods raise InputError.

    `columns` is as in `Binder`.
    """

    def __init__(self, inputs: tuple[Field, ...], columns: Sequence[str] | None) -> None:
        self.columns = columns
        self._types = {field.name: field.type for field in inputs}
        self._main = main = [field for field in inputs if field.required] or list(inputs)
        self.takes_objects = takes_objects(inputs) and len(columns or ()) < 2
        # The only input, if it takes all the columns of a table: as a matrix, or as records.
        is_sole = len(main) == 1 and isinstance(main[0].type, TensorType)
        self._sole = main[0] if is_sole and (self.takes_objects or not columns) else None
        rank = len(getattr(main[0].type, "shape", None) or ()) if self._sole else 0
        self.takes_matrix = bool(self._sole and rank <= 2 and not is_column(self._sole.type))
        self._has_named_columns = len(columns or ()) > 1
        # How many columns a table with no names must have, if that is known.
        self._width = len(columns or ()) or (_row_width(main[0].type) if is_sole else None)

    def find_table(self, payload: Any) -> Table | list[Any] | None:
        """Return the table in a payload, or the records that it wraps, or None for other forms."""
        kind = type(payload)
        if kind is list:
            if payload and type(payload[0]) is dict:
                return self._from_records(payload)
            return self._from_matrix(payload) if self._has_named_columns else None
        if kind is dict:
            return self._from_object(payload)
        if kind is CsvBody:
            return self._from_csv(payload)
        if kind is RequestTensors:
            return self._from_tensors(payload)
        is_matrix = kind is np.ndarray and self._has_named_columns
        return self._from_matrix(payload) if is_matrix else None

    def cells_by_input(
        self, table: Table, find_keys: Callable[[Mapping[str, Any], str], Mapping[str, str]]
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """Return each input's cells, and the names of the columns that they are from.

        `find_keys` matches names to the inputs, and refuses those that leave one out.
        """
        names, rows, sole = table.names, table.rows, self._sole
        if names is not None:
            table.check_names()
            is_numbered = _by_number(names) == list(names) and not self._matches(names)
            if is_numbered and not self.takes_objects:
                names = None  # pandas numbers the columns of a frame that is made from an array
        if sole and not (names and self._has_column_for(sole, names, rows)):
            cells, source = self._all_columns_for(sole, names, rows)
            return {sole.name: cells}, {sole.name: source}
        if names is None:
            if not (names := self.columns):
                raise InputError(f"the columns have no names; name them {listing(self._types)}")
            _require_width(rows, len(names), names)
        cells = rows.T if isinstance(rows, np.ndarray) else map(list, zip(*rows, strict=True))
        columns = dict(zip(names, cells, strict=True))
        keys = find_keys(columns, "")
        return {name: columns[key] for name, key in keys.items()}, keys

    def _all_columns_for(
        self, sole: Field, names: Sequence[str] | None, rows: Any
    ) -> tuple[Any, str | Sequence[object]]:
        """Return a whole table as the cells of the only input, and what errors call its columns."""
        if self.takes_objects and names:
            return [dict(zip(names, row, strict=True)) for row in rows], sole.name
        if self._width and names and len(names) != self._width:
            raise InputError(
                f"the model takes {self._width} columns by position, and there are "
                f"{len(names)}: {listing(names)}; send only those that it was fitted on"
            )
        width = self._width or len(rows[0])
        _require_width(rows, width, None)
        if is_column(sole.type):
            return [cell for (cell,) in rows], names[0] if names else sole.name
        return rows, names or range(width)

    def _matches(self, names: Iterable[object]) -> dict[str, str]:
        """Return the name that matches each input, for those that have one."""
        return match_request_keys(names, self._types)

    def _has_column_for(self, sole: Field, names: Sequence[str], rows: Any) -> bool:
        """Tell whether one column is the whole input. Of x, y and z, x may match by chance."""
        if (key := self._matches(names).get(sole.name)) is None:
            return False
        cell = rows[0][names.index(key)]
        if self.takes_objects:
            return isinstance(cell, dict) or str(cell).startswith("{")  # in CSV, it is JSON text
        return self._width == 1 or isinstance(cell, list) or str(cell).startswith("[")

    def _from_matrix(self, matrix: Any) -> Table | None:
        """Return the table for rows with no names, or for one flat row."""
        if type(matrix) is np.ndarray and matrix.ndim == 2 and len(matrix):
            return Table(None, matrix)
        rows = as_lists(matrix) if type(matrix) is np.ndarray else matrix
        if type(rows) is not list or not rows or isinstance(rows[0], Mapping):
            return None
        first = self._types.get((self.columns or [""])[0])
        starts_with_list_cell = first is not None and first.name in MAY_HOLD_LISTS
        if all(isinstance(x, list) for x in (rows if starts_with_list_cell else rows[:1])):
            return Table(None, rows)
        if len(self._types) > 1:
            return Table(None, [rows])
        if len(rows) == self._width:
            raise InputError(
                f"the list may be one row, or {len(rows)} values of {listing(self._types)}; "
                "send a list of rows, or the column by its name"
            )
        return None

    def _from_records(self, records: list[Any]) -> Table | None:
        """Return the table for records that go whole to one input, or have numbers as keys."""
        first, name = records[0], self._main[0].name if self._main else ""
        if self.takes_objects and not holds_objects(first, name):
            return Table([name], [[each] for each in records], is_records=True)
        if not self._width or not (keys := _by_number(first)) or self._matches(keys):
            return None
        for at, each in enumerate(records):
            if type(each) is not dict or each.keys() != first.keys():
                raise InputError(f"row {at}: expected a record like row 0, got {quote(each)}")
        return Table(None, [[each[key] for key in keys] for each in records], is_records=True)

    def _from_object(self, given: dict[str, Any]) -> Table | list[Any] | None:
        """Return the table or the records in an object of MLflow's or pandas', or else None."""
        if wrappers := [x for x in (SPLIT, RECORDS) if x in given and x not in self._types]:
            if len(wrappers) > 1:
                raise InputError(f"send {quote(SPLIT)} or {quote(RECORDS)}, not both")
            return read_split(given[SPLIT]) if SPLIT in wrappers else self._unwrap(given[RECORDS])
        if "params" in given and "params" not in self._types:
            given = {key: value for key, value in given.items() if key != "params"}
        if "data" in given and not given.keys() <= self._types.keys():
            if (orient := named_orient(given)) == "table":
                return _read_with_schema(given)
            if orient and "columns" in given:
                return read_split(given)
        if not given or self.takes_objects or not all(type(x) is dict for x in given.values()):
            return None
        return self._from_nested(given)

    def _unwrap(self, records: Any) -> Table | list[Any]:
        """Return the table or the records under MLflow's key "dataframe_records"."""
        if type(records) is not list or not records:
            raise InputError(f"{RECORDS}: expected a list of rows, got {quote(records)}")
        if type(records[0]) is list:
            return Table(None, records)
        table = self._from_records(records) if type(records[0]) is dict else None
        return table or records

    def _from_nested(self, given: dict[str, dict[str, Any]]) -> Table | None:
        """Return the table for an object of objects, in pandas' orient "columns" or "index".

        The orient is "columns" if the outer keys are the model's columns, and "index" if the inner
        keys are. A side has the columns if it has their names, or else their numbers.
        """
        first = next(iter(given.values()))
        outer, inner = self._matches(given), self._matches(first)
        if outer and all(_may_be_object(self._types[x], given[key]) for x, key in outer.items()):
            return None  # it is one record
        if orients := self._orients_by_name(outer, inner, first):
            return _read_nested(given, orients)
        if orients := self._orients_by_number(given, first):
            return _in_order_of_numbers(_read_nested(given, orients))
        if self.takes_matrix and not outer:
            raise InputError(f'{SEND_IN_ORDER}, or a table with orient="split"')
        if len(inner) > len(outer):
            return Table([*first], [[*first.values()]])  # the error will name what this row lacks
        return None

    def _orients_by_name(
        self, outer: Mapping[str, str], inner: Mapping[str, str], first: Mapping[str, Any]
    ) -> list[str]:
        """Return the orients in which each required input has a column of its name."""
        if self._sole and self._width != 1 and list not in map(type, first.values()):
            return []  # a column of single values has the name of the matrix by chance
        required = {field.name for field in self._main if field.required}
        sides = {"columns": outer, "index": inner}
        return [orient for orient, keys in sides.items() if keys and keys.keys() >= required]

    def _orients_by_number(self, outer: Collection[str], inner: Collection[str]) -> list[str]:
        """Return the orients in which the columns are "0", "1" and so on, as many as are taken."""
        if not _are_numbers((*outer, *inner)):
            return []
        sides = {"columns": outer, "index": inner}
        return [x for x, keys in sides.items() if keys and len(_by_number(keys)) == self._width]

    def _from_csv(self, body: CsvBody) -> Table:
        """Return the table in CSV, with each cell read as the type of its input."""
        table = body.split(self._width, self._is_header)
        return Table(table.names, typed_rows(table, self._column_types(table)))

    def _is_header(self, names: Sequence[str]) -> bool:
        """Tell whether a row of CSV is sure to be the header. Records need one for their keys."""
        return self.takes_objects or bool(self._matches(names))

    def _column_types(self, table: CsvTable) -> Sequence[TensorType | None]:
        """Return the type of the input that each column goes to, or None if it goes to none."""
        names, sole, width = table.names, self._sole, len(table.rows[0])
        if sole and not (names and self._has_column_for(sole, names, table.rows)):
            return [AS_SENT if self.takes_objects else cell_type(sole.type)] * width
        if not (names and self._matches(names)):
            goes_by_position = names is None or _by_number(names) == names
            if not goes_by_position or len(self.columns or ()) != width:
                return [None] * width  # binding will refuse the table
            names = self.columns or ()
        types = {key: cell_type(self._types[x]) for x, key in self._matches(names).items()}
        return list(map(types.get, names))

    def _from_tensors(self, given: RequestTensors) -> Table | None:
        """Return the table for one matrix of all the columns, or for the columns of one input."""
        keys = list(given.values)
        if self._has_named_columns and len(keys) == 1 and not given.is_frame:
            if keys[0] in (self.columns or ()):
                return None
            matrix = given.array(keys[0], AS_SENT, KEEP_MISSING)
            is_one_column = given.is_named and matrix.ndim < 2  # and so it is not one flat row
            return None if is_one_column else self._from_matrix(matrix)
        if not self._sole or not (given.is_frame or len(keys) > 1):
            return None
        if self.takes_objects:
            are_columns = bool(keys) and self._sole.name not in keys
        else:  # only a frame's tensors have an order
            are_columns = given.is_frame and self._width not in (None, 1) and len(keys) > 1
        if not are_columns:
            return None
        columns = [np.atleast_1d(given.array(x, AS_SENT, KEEP_MISSING)) for x in keys]
        if any(x.shape not in ((len(columns[0]),), (len(columns[0]), 1)) for x in columns):
            shapes = quote({key: list(x.shape) for key, x in zip(keys, columns, strict=True)})
            raise InputError(f"expected columns of one length, got the shapes {shapes}")
        return _table(keys, as_lists(np.column_stack([x.astype(object) for x in columns])))


def takes_objects(inputs: Sequence[Field]) -> bool:
    """Tell whether a model's only input has a record for each row, as a DictVectorizer's has."""
    return len(inputs) == 1 and inputs[0].type.name in TAKES_RECORDS


def holds_objects(given: Mapping[Any, Any], name: str) -> bool:
    """Tell whether a mapping has an object, or a list of objects, under an input's name."""
    value = given.get(name)
    cells = value if isinstance(value, list | np.ndarray) else [value]
    return any(isinstance(cell, Mapping) for cell in cells)


def is_column(kind: ValueType) -> bool:
    """Tell whether an input has one value for each of any number of rows."""
    shape = kind.shape if isinstance(kind, TensorType) else None
    return bool(shape and shape[1:] in ((), (1,)) and not isinstance(shape[0], int))


def is_table(fields: Sequence[Field]) -> bool:
    """Tell whether the inputs are columns of one table. A model might broadcast a short one."""
    shapes = {field.type.shape if isinstance(field.type, TensorType) else None for field in fields}
    are_alike = len(fields) > 1 and len(shapes) == 1
    return are_alike and is_column(fields[0].type) and shapes != {(None,)}


def _row_width(kind: ValueType) -> int | None:
    """Return how many columns an input takes, if it is one column or a matrix of a fixed width."""
    shape = kind.shape if isinstance(kind, TensorType) else None
    if is_column(kind):
        return 1
    return shape[-1] if shape and len(shape) <= 2 and isinstance(shape[-1], int) else None


def _may_be_object(kind: ValueType, value: Mapping[str, Any]) -> bool:
    """Tell whether an object may be one value of an input, and not its cells by row label."""
    if not isinstance(kind, TensorType) or (kind.dtype is BYTES and value.keys() == {"b64"}):
        return True
    if kind.name == Untyped.OBJECT and not all(
        x is None or type(x) is dict for x in value.values()
    ):
        return True
    return kind.name in (Untyped.OBJECT, Untyped.ANY) and not _are_numbers(value)


def _are_numbers(labels: Collection[object]) -> bool:
    return bool(labels) and all(str(label).isdecimal() for label in labels)


def _by_number(keys: Collection[str]) -> list[str]:
    """Return "0", "1" and so on if those are all the keys, and otherwise an empty list."""
    numbers = list(map(str, range(len(keys)))) if "0" in keys else []
    return numbers if set(numbers) == set(keys) else []


def _require_width(rows: Any, width: int, names: Sequence[str] | None) -> None:
    for at, row in enumerate(rows[:1] if isinstance(rows, np.ndarray) else rows):
        if not isinstance(row, list | np.ndarray) or len(row) != width:
            columns = f", for {listing(names)}" if names else ""
            got = len(row) if isinstance(row, list | np.ndarray) else quote(row)
            raise InputError(f"row {at}: expected {width} values{columns}; got {got}")


def _table(names: Sequence[str] | None, rows: list[Any]) -> Table:
    if not rows:
        raise InputError("the table has no rows")
    return Table(names, rows)


def read_split(given: Any) -> Table:
    """Read pandas' orient "split". As in MLflow, the names may be left out."""
    if type(given) is not dict or given.get("columns") is not None:
        return _read_table(given, "split")
    if type(rows := given.get("data")) is not list:
        raise InputError(f'expected "data", a list of rows, got {quote(given)}')
    return _table(None, [row if type(row) is list else [row] for row in rows])


def _read_nested(given: dict[str, dict[str, Any]], orients: list[str]) -> Table:
    """Read an object of objects, if it fits only one orient and leaves out no cell."""
    if len(orients) > 1:
        raise InputError(
            'the table fits both orient="columns" and orient="index"; write it with orient="split"'
        )
    first, *others = given.values()
    if any(each.keys() != first.keys() for each in others):
        if orients == ["columns"]:
            raise InputError("the columns do not all have the same row labels")
        raise InputError('the rows do not all have the same keys; use orient="records"')
    return _read_table(given, orients[0])


def _in_order_of_numbers(table: Table) -> Table:
    """Return a table whose columns are named "0", "1" and so on as one that goes by position."""
    place_of = {name: at for at, name in enumerate(table.names or ())}
    places = [place_of[number] for number in _by_number(place_of)]
    return Table(None, [[row[at] for at in places] for row in table.rows])


def _read_with_schema(given: dict[str, Any]) -> Table:
    """Read pandas' orient "table". No cell may be left out, or a small body could fill memory."""
    fields = given["schema"].get("fields")
    for at, row in enumerate(given["data"]):
        if type(row) is dict and type(fields) is list and len(row) < len(fields):
            raise InputError(f"row {at}: expected a value for each field of the schema")
    return _read_table(given, "table")


def _read_table(given: Any, orient: str) -> Table:
    try:
        names, _, rows = read_orient(given, orient)
    except ValueError as error:
        raise InputError(f"{error}, got {quote(given)}") from None
    return _table(names, rows)
