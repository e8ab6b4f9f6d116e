"""Describes the columns that a model was fitted on, and gives a request's cells their form."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date
from importlib import import_module
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.tensor.arrays import object_column
from cortex.lib.tensor.signature import Array
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import quote

# A table as a list of its columns, or as a matrix that has a row for each column.
Columns = Any

_UNTYPED = (Untyped.ANY, Untyped.CATEGORY, Untyped.OBJECT, Untyped.ROW)
_DIGITS = re.compile(r"[-+]?[0-9.]+")
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_EXACT_FLOAT = 2**53  # Above it, float64 does not tell neighbouring whole numbers apart.
_IS_MISSING = "is missing, and the model does not handle a missing value there"


class FittedColumn(Struct, frozen=True):
    """Holds what is known of one column of the table that a model was fitted on."""

    # "float64", "int64", "bool" or "string", or if that is not known, one of `Untyped`.
    type: str = "float64"
    example: Any = 1.0
    categories: tuple[Any, ...] = ()  # the values that the model knows
    is_closed: bool = False  # it refuses any other value
    is_categorical: bool = False  # it needs the dtype `category` in a data frame
    is_object: bool = False  # it needs the dtype `object`, even for numbers
    is_float32: bool = False
    missing: Any = math.nan  # what stands for a missing value among objects
    parse: Callable[[Any], Any] | None = None  # turns the caller's value into a category
    # Finds a value's entry in `categories`, where the library has saved their names damaged.
    saved_as: Callable[[Any], Any] | None = None
    # The ids of the transformers that it goes through. Numbers that share them take a gap alike.
    route: tuple[int, ...] = ()

    @property
    def is_typed(self) -> bool:
        return self.type not in _UNTYPED

    @property
    def is_number(self) -> bool:
        return self.type == "float64" and not self.categories

    @property
    def fits_float64(self) -> bool:
        """Whether the model takes this column's values from a matrix of floats."""
        whole = (each for each in self.categories if isinstance(each, int))
        is_exact = all(abs(each) <= _MAX_EXACT_FLOAT for each in whole)
        return self.type in ("float64", "int64", "bool") and is_exact and not self.is_object

    def as_hint(self) -> "FittedColumn":
        """Return the column of unknown type that custom code may have turned into this one."""
        has_codes = any(map(is_digits, self.categories))
        kind = Untyped.CATEGORY if has_codes or self.type == Untyped.CATEGORY else Untyped.ANY
        categories = self.categories if self.is_categorical else ()
        return FittedColumn(
            kind,
            self.example,
            categories,
            is_categorical=self.is_categorical,
            saved_as=self.saved_as,
        )

    def prepare(self, cells: Array) -> Array:
        """Return a column of a feed as the model knows it. In a feed, None is a missing object."""
        if cells.dtype != object:
            return to_float32(cells) if self.is_float32 else cells
        values = cells.tolist()
        if self.parse:
            values = [x if x is None else self.parse(x) for x in values]
        elif None not in values:
            return cells
        cells = object_column([self.missing if x is None else x for x in values])
        return cells.astype(np.float64) if self.type == "int64" else cells

    def bad_cells(self, cells: Array, is_nullable: bool, reason: str) -> Iterator[tuple[int, str]]:
        """Yield the position and the problem of each cell for which a model has refused a feed.

        `reason` is the model's own message. Some models take an infinity, and say nothing of it.
        """
        if cells.dtype.kind == "f" and "inf" in reason.lower():
            for row in np.flatnonzero(np.abs(cells) > _MAX_FLOAT32).tolist():
                yield row, f"{quote(cells[row].item())} is too large for the model"
        if is_nullable and not (self.is_closed or self.parse):
            return
        known = set(self.categories)
        for row, cell in enumerate((to_float32(cells) if self.is_float32 else cells).tolist()):
            if is_missing(cell):
                if not is_nullable:
                    yield row, _IS_MISSING
                continue
            try:
                category = self.parse(cell) if self.parse else cell
            except ValueError:
                yield row, f"expected a date as in ISO 8601, got {quote(cell)}"
                continue
            category = self.saved_as(category) if self.saved_as else category
            if self.is_closed and (isinstance(cell, list | dict) or category not in known):
                yield row, f"the model has not seen the category {quote(cell)}"


NUMBER, UNKNOWN, FREE_TEXT = (
    FittedColumn(),
    FittedColumn(Untyped.ANY),
    FittedColumn("string", "text"),
)


def is_missing(value: Any) -> bool:
    """Return whether a cell is None, NaN or one of pandas's missing values."""
    return value is None or type(value).__name__ == "NAType" or (value != value) is True


def is_digits(category: Any) -> bool:
    """Return whether a category is text that CSV does not tell from a number, such as "0150"."""
    return isinstance(category, str) and bool(_DIGITS.fullmatch(category))


def category_column(values: Iterable[Any], **facts: Any) -> FittedColumn:
    """Return the column whose categories are these values, of which some may be missing."""
    if getattr(values, "dtype", np.dtype(object)).kind == "M":
        values = import_module("pandas").DatetimeIndex(values)
    given = [x.item() if isinstance(x, np.generic) else x for x in values]
    known = tuple(x for x in given if not is_missing(x))
    gaps = [x for x in given if is_missing(x)]
    if len(gaps) == 1 and not isinstance(gaps[0], float):
        facts["missing"] = gaps[0]
    kinds = set(map(type, known))
    if not known:
        return FittedColumn(Untyped.ANY, **facts)
    if kinds <= {str, int, float, bool}:
        names: dict[object, str] = {(str,): "string", (int,): "int64", (bool,): "bool"}
        kind = names.get(tuple(kinds), Untyped.ANY if str in kinds else "float64")
        return FittedColumn(kind, known[0], known, **facts)
    return FittedColumn("string", str(known[0]), known, parse=_parser_of(known), **facts)


def _parser_of(categories: tuple[Any, ...]) -> Callable[[Any], Any]:
    """Return what finds a category that JSON lacks, such as a date or an interval, by its text."""
    by_text = {str(each): each for each in categories}
    if not isinstance(categories[0], date):
        return lambda text: by_text.get(text, text)
    timestamp = import_module("pandas").Timestamp
    by_time = {timestamp(each): each for each in categories}
    return lambda text: by_time.get(moment := timestamp(text), moment)


def by_plain_name(columns: Mapping[str, FittedColumn]) -> dict[str, FittedColumn]:
    """Return columns by their `plain_name`."""
    return {plain_name(name): each for name, each in columns.items()}


def plain_name(name: str) -> str:
    """Return a column's name as every library has it. LightGBM replaces its spaces."""
    return name.replace(" ", "_")


def to_float32(numbers: Any) -> Array:
    """Return numbers as float32, with infinity for those that are too large."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float32)
