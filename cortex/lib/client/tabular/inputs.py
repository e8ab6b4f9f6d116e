"""Turns a feed into the data frame, matrix or list that a model was fitted on."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from cortex.lib.client.tabular.columns import (
    NUMBER,
    UNKNOWN,
    Columns,
    FittedColumn,
    by_plain_name,
    is_missing,
    plain_name,
    to_float32,
)
from cortex.lib.client.tabular.model import DATA_ERRORS, INPUT, ROWS, tensor_type, untyped
from cortex.lib.tensor.arrays import KEEP_MISSING, TEXT, ConversionError, object_column, to_array
from cortex.lib.tensor.signature import Array, Field, Shape, TensorType
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import quote

Cells = dict[int, list[Any]]  # a table's cells, by the position of their column
Predict = Callable[[Any], Any]

_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:.*)?")


class TableInputs(ABC):
    """Knows the inputs of one model, and how to pass them to it.

    A column of None is one that the model does not use, so that callers need not send it.
    """

    names: Sequence[str] = ()  # of all the columns, if they have names

    def __init__(self, columns: Sequence[FittedColumn | None]) -> None:
        self.columns = {at: each for at, each in enumerate(columns) if each}
        self.is_typed = all(each.is_typed for each in self.columns.values())
        self._width = len(columns)
        self._to_prepare = {
            at: x for at, x in self.columns.items() if x.type != "float64" or x.is_float32
        }

    @abstractmethod
    def fields(self, nullable: Collection[int]) -> tuple[Field, ...]:
        """Return the signature's inputs, given the positions of the columns that take a gap."""

    @abstractmethod
    def split(self, feed: Mapping[str, Any]) -> list[Array]:
        """Return every column of a feed, with any value in those that the model does not use."""

    @abstractmethod
    def call(self, predict: Predict, columns: Columns) -> Any:
        """Call a model with a copy of the columns, in the form that it was fitted on."""

    def feed(self, cells: Cells) -> dict[str, Array]:
        """Return the feed that has these cells."""
        pairs = zip(self.fields(()), cells.values(), strict=True)
        return {x.name: to_array(each, _dtype_of(x), KEEP_MISSING) for x, each in pairs}

    def examples(self) -> Iterator[Cells]:
        """Yield rows that the model may take, the likeliest first."""
        yield (first := {at: [each.example] for at, each in self.columns.items()})
        numbers = [at for at, x in self.columns.items() if x.is_number]
        for number in (0.0, 0.5):
            yield first | {at: [number] for at in numbers}
        unknown = [at for at, x in self.columns.items() if not x.is_typed and x.example == 1]
        for cell in ("text", "2024-01-01") if unknown else ():
            yield first | {at: [cell] for at in unknown}

    def read(self, feed: Mapping[str, Any]) -> Columns:
        """Return a feed's columns, with the types and missing values that the model knows."""
        columns = self.split(feed)
        for at, column in self._to_prepare.items():
            columns[at] = column.prepare(columns[at])
        return columns

    def label(self, at: int) -> str:
        """Return how a message names a column."""
        return f"column {quote(self.names[at]) if self.names else at}"


class NamedInputs(TableInputs):
    """Feeds a model that was fitted on a data frame. Each column is an input."""

    def __init__(self, names: Sequence[str], columns: Sequence[FittedColumn | None]) -> None:
        super().__init__(columns)
        self.names = names

    def fields(self, nullable: Collection[int]) -> tuple[Field, ...]:
        return tuple(
            Field(self.names[at], _type_of(each), nullable=at in nullable)
            for at, each in self.columns.items()
        )

    def split(self, feed: Mapping[str, Any]) -> list[Array]:
        if len(self.columns) == self._width:
            return [feed[name] for name in self.names]
        unused = np.ones(len(next(iter(feed.values()))))
        return [feed.get(name, unused) for name in self.names]

    def call(self, predict: Predict, columns: Columns) -> Any:
        return _call_with_frame(predict, self.names, columns, self.columns)


class MatrixInputs(TableInputs):
    """Feeds a model whose columns have no names. Its one input is a matrix, of mixed cells too."""

    def __init__(self, columns: Sequence[FittedColumn | None]) -> None:
        super().__init__(columns)
        used = self.columns.values()
        uses_all = len(used) == self._width  # A column that it does not use may hold anything.
        self._is_numbers = uses_all and all(each.fits_float64 for each in used)
        self._is_float32 = self._is_numbers and all(each.is_float32 for each in used)
        self._is_float64 = self._is_numbers and not any(each.is_float32 for each in used)
        self._is_frame = any(each.is_categorical for each in used)
        self._is_objects = any(each.is_object for each in used)
        is_text = uses_all and all(each.type == "string" for each in used)
        self._cell = NUMBER if self._is_numbers else FittedColumn("string") if is_text else UNKNOWN

    def fields(self, nullable: Collection[int]) -> tuple[Field, ...]:
        return (Field(INPUT, _type_of(self._cell, (ROWS, self._width)), nullable=bool(nullable)),)

    def feed(self, cells: Cells) -> dict[str, Array]:
        ones = [1.0] * len(next(iter(cells.values())))
        matrix = np.array([object_column(cells.get(at, ones)) for at in range(self._width)]).T
        return {INPUT: matrix.astype(np.float64) if self._is_numbers else matrix}

    def read(self, feed: Mapping[str, Any]) -> Columns:
        if self._is_float32:
            return to_float32(feed[INPUT].T)
        return feed[INPUT].T if self._is_float64 else super().read(feed)

    def split(self, feed: Mapping[str, Any]) -> list[Array]:
        return [self._typed(at, cells) for at, cells in enumerate(feed[INPUT].T)]

    def _typed(self, at: int, cells: Array) -> Array:
        """Give a column of a mixed matrix its type. A code that CSV has made a number is text."""
        if (column := self.columns.get(at)) is None:
            return np.ones(len(cells))
        if cells.dtype != object or not column.is_typed:
            return cells
        if column.type == "string":
            cells = object_column([str(x) if type(x) is int else x for x in cells])
        try:
            return to_array(cells, _type_of(column).dtype, KEEP_MISSING)
        except ConversionError as error:
            raise ValueError(f"row {error.index[0]}, column {at}: {error.problem}") from None

    def call(self, predict: Predict, columns: Columns) -> Any:
        if self._is_frame:
            return _call_with_frame(predict, range(self._width), columns, self.columns)
        if self._is_numbers:
            return predict(np.array(columns).T)
        cells = [each.tolist() for each in columns]
        if self._is_objects:
            return predict(np.array(list(map(object_column, cells))).T)
        return predict(_matrix_of(list(zip(*cells, strict=True))))


class CellInputs(TableInputs):
    """Feeds a model that does not say what columns it has: a row is a text, a record or a list.

    `hints` has what later steps show of a record's keys. If `takes_dicts`, records stay dicts, and
    otherwise they become a data frame.
    """

    def __init__(
        self, cell: FittedColumn, hints: Mapping[str, FittedColumn], *, takes_dicts: bool
    ) -> None:
        super().__init__([cell])
        self._example = {name: each.example for name, each in hints.items()}
        self._hints, self._takes_dicts = by_plain_name(hints), takes_dicts

    def fields(self, nullable: Collection[int]) -> tuple[Field, ...]:
        return (Field(INPUT, _type_of(self.columns[0]), nullable=bool(nullable)),)

    def examples(self) -> Iterator[Cells]:
        if self._example:
            yield {0: [self._example]}
        yield from super().examples()

    def label(self, at: int) -> str:
        return f"input {quote(INPUT)}"

    def split(self, feed: Mapping[str, Any]) -> list[Array]:
        return [feed[INPUT]]

    def call(self, predict: Predict, columns: Columns) -> Any:
        rows = columns[0].tolist()
        kinds = set(map(type, rows))
        if kinds == {dict}:
            rows = [{key: self._value(key, x) for key, x in row.items()} for row in rows]
        if self._takes_dicts or kinds not in ({dict}, {list}):
            return predict(rows)
        if kinds == {list}:
            return predict(_matrix_of(rows) if len(set(map(len, rows))) == 1 else rows)
        if len(rows) == 1 and set(map(type, rows[0].values())) == {list}:  # an object of columns
            table = {key: [self._value(key, x) for x in cells] for key, cells in rows[0].items()}
        else:
            keys = dict.fromkeys(key for row in rows for key in row)
            table = {key: [row.get(key) for row in rows] for key in keys}
        # A later step may check its columns' order. The others stay where the caller has them.
        order = {name: at for at, name in enumerate(self._hints)}
        hinted = [name for name in table if plain_name(name) in order]
        in_order = iter(sorted(hinted, key=lambda name: order[plain_name(name)]))
        names = [next(in_order) if plain_name(name) in order else name for name in table]
        known = dict(enumerate(map(self._hint, names)))
        columns = [known[at].prepare(object_column(table[name])) for at, name in enumerate(names)]
        return _call_with_frame(predict, names, columns, known)

    def _hint(self, key: str) -> FittedColumn:
        return self._hints.get(plain_name(key), UNKNOWN)

    def _value(self, key: str, value: Any) -> Any:
        """Return a record's value. A code that CSV has made a number is text again."""
        return (
            str(value) if type(value) is int and self._hint(key).type == Untyped.CATEGORY else value
        )


def inputs_for(names: Sequence[str] | None, columns: Sequence[FittedColumn | None]) -> TableInputs:
    """Return the inputs of a model that takes a table, with names for its columns or without."""
    return NamedInputs(names, columns) if names else MatrixInputs(columns)


def _type_of(column: FittedColumn, shape: Shape = (ROWS,)) -> TensorType:
    if not column.is_typed:
        return untyped(column.type, shape)
    if column.type == "string":
        known = frozenset(() if column.parse or column.saved_as else column.categories)
        return TensorType("string", TEXT, shape, known)
    return tensor_type(column.type, shape)


def _dtype_of(field: Field) -> np.dtype[Any]:
    assert isinstance(field.type, TensorType)
    return field.type.dtype


def _matrix_of(rows: Sequence[Sequence[Any]]) -> Array:
    """Return rows as a matrix of numbers if they are all numbers, and otherwise of objects."""
    rows = [[math.nan if x is None else x for x in row] for row in rows]
    is_numbers = {type(x) for row in rows for x in row} <= {int, float, bool}
    return np.array(rows, None if is_numbers else object)


def _call_with_frame(
    predict: Predict, names: Iterable[Any], columns: Columns, known: Mapping[int, FittedColumn]
) -> Any:
    """Call a model with a data frame.

    JSON has no dates or categories, and custom code does not say whether it needs them. So if the
    model refuses a column of unknown type in one of these forms, it is given the other.
    """
    pandas = import_module("pandas")
    plain, categorical, dates = {}, {}, {}
    for at, (name, cells) in enumerate(zip(names, columns, strict=True)):
        column = known.get(at, NUMBER)
        if not column.is_typed:
            values = cells.tolist()
            present = [x for x in values if not is_missing(x)]
            is_empty_text = not present and isinstance(column.example, str)
            plain[name] = pandas.Series(values, dtype=object if is_empty_text else None)
            if column.is_categorical:
                categorical[name] = _categorical(pandas, cells, column)
            elif present and all(type(x) is str and _ISO_DATE.fullmatch(x) for x in present):
                dates[name] = values
        elif column.is_categorical:
            plain[name] = _categorical(pandas, cells, column)
        elif column.parse:  # pandas gives dates and intervals their own dtypes
            plain[name] = pandas.Series(cells.tolist())
        elif column.is_object or cells.dtype == object:
            plain[name] = pandas.Series(cells, dtype=object)
        else:
            plain[name] = cells

    def forms() -> Iterator[dict[Any, Any]]:
        yield from (as_sent := [plain | categorical, plain] if categorical else [plain])
        if dates:
            parsed = {name: _parse_dates(pandas, name, x) for name, x in dates.items()}
            yield from (form | parsed for form in as_sent)

    errors = []
    for form in forms():
        try:
            return predict(pandas.DataFrame(form))
        except DATA_ERRORS as error:
            errors.append(error)
    # Code that needs dates refuses their text, which hides the real fault.
    cause = errors[len(errors) // 2 if dates and not isinstance(errors[0], ValueError) else 0]
    if ".dt accessor" in str(cause):
        raise ValueError(
            "its code needs a date in some column; send dates like 2024-01-31T09:30:00"
        )
    raise cause


def _parse_dates(pandas: Any, name: str, texts: list[Any]) -> Any:
    try:
        return pandas.to_datetime(texts, format="ISO8601")
    except ValueError:
        raise ValueError(f"column {quote(name)} has an invalid date, or mixed time zones") from None


def _categorical(pandas: Any, cells: Array, column: FittedColumn) -> Any:
    """Return cells as a Categorical that has the categories of the fit, and then any new ones."""
    codes = {each: at for at, each in enumerate(column.categories)}
    names, found = dict(enumerate(codes)), []
    for cell in cells.tolist():
        if is_missing(cell):
            found.append(-1)
            continue
        code = codes.setdefault(column.saved_as(cell) if column.saved_as else cell, len(codes))
        if column.saved_as or code not in names:  # The caller's name replaces a damaged one.
            names[code] = cell
        found.append(code)
    return pandas.Categorical.from_codes(found, list(names.values()))
