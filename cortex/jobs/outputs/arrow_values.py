"""Chooses the Arrow type of a column of JSON values or CSV cells, and converts the column to it.

No value is altered to fit. A column whose values have no type in common is text.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain, starmap
from typing import Any

import orjson
import pyarrow
from pyarrow import types

from cortex.jobs.outputs.values import Digits, as_text
from cortex.lib.table.cells import BadCell, CellType, ColumnStats, cell_type_of, read_column

MAX_STRUCT_FIELDS, MAX_NESTING = 1000, 16  # past either, the value is JSON text
_NULL = type(None)
_NUMBERS = frozenset({int, float, Digits})
_EXACT_FLOATS, _SAFE_DIGITS = 2**53, 15
_NOT_SIGNIFICANT = re.compile("[eE].*|[^0-9]")


class JsonColumn:
    """Finds the type that holds every JSON value that it is shown."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._low = self._high = 0  # of the integers
        # What its objects hold by key, or what its lists hold under the key "".
        self._members = defaultdict[str, JsonColumn](lambda: JsonColumn(depth + 1))

    def add(self, values: list[Any]) -> None:
        """Widen the type so that it holds these values too."""
        kinds = set(map(type, values))
        self._kinds |= kinds - {_NULL}
        if self._kinds <= _NUMBERS:
            self._add_numbers(values, kinds)
        elif self._depth == MAX_NESTING and not kinds.isdisjoint((list, dict)):
            self._kinds.add(str)
        elif self._kinds == {list}:
            self._members[""].add(list(chain.from_iterable(filter(None, values))))
        elif self._kinds == {dict}:
            objects = list(filter(None, values))
            keys = dict.fromkeys(chain.from_iterable(objects))
            if len(self._members.keys() | keys) > MAX_STRUCT_FIELDS:
                self._kinds.add(str)
                return
            for key in keys:
                self._members[key].add([each.get(key) for each in objects])

    def _add_numbers(self, values: list[Any], kinds: set[type]) -> None:
        if int in kinds:
            whole = [x for x in values if type(x) is int]
            self._low, self._high = min(self._low, *whole), max(self._high, *whole)
        if Digits in kinds:
            texts = [x for x in values if type(x) is Digits]
            numbers = list(map(float, texts))
            # Results are written by orjson, so this one comparison settles most columns.
            is_same = orjson.dumps(numbers)[1:-1].decode() == ",".join(texts)
            if not (is_same or all(map(_has_every_digit, numbers, texts))):
                self._kinds.add(str)

    def arrow_type(self) -> Any:
        """Return the type. It is text for a column that has only nulls."""
        kinds, low, high = self._kinds, self._low, self._high
        if kinds == {bool}:
            return pyarrow.bool_()
        if kinds == {int} and low >= -(2**63) and high < (2**63 if low else 2**64):
            return pyarrow.int64() if high < 2**63 else pyarrow.uint64()
        if kinds and kinds <= _NUMBERS and max(-low, high) <= _EXACT_FLOATS:
            return pyarrow.float64()
        if kinds == {list}:
            return pyarrow.list_(self._members[""].arrow_type())
        if kinds == {dict} and self._members:
            return pyarrow.struct({key: x.arrow_type() for key, x in self._members.items()})
        return pyarrow.string()

    def array(self, values: list[Any], kind: Any) -> Any:
        """Return values that have been added as an array of the type `kind`."""
        if types.is_string(kind):
            return pyarrow.array(as_text(values), kind)
        if types.is_floating(kind) and Digits in set(map(type, values)):
            values = [None if x is None else float(x) for x in values]
        if not types.is_nested(kind):
            return pyarrow.array(values, kind)
        mask = pyarrow.array([x is None for x in values], pyarrow.bool_())
        if types.is_struct(kind):
            members = [
                self.array([x.get(f.name) if x else None for x in values], f.type) for f in kind
            ]
            return pyarrow.StructArray.from_arrays(members, fields=list(kind), mask=mask)
        items = self.array(list(chain.from_iterable(filter(None, values))), kind.value_type)
        ends = list(accumulate((len(x or ()) for x in values), initial=0))
        return pyarrow.ListArray.from_arrays(ends, items, kind, mask=mask)


class CsvColumn(JsonColumn):
    """Finds the type of a kept column of CSV. One code, word or overlong number makes it text."""

    def __init__(self, given: CellType | None, decimals: Sequence[str]) -> None:
        """`given` is the type that `--type` names, and `decimals` are the files' decimal marks."""
        super().__init__()
        self._given, self._decimals = given, decimals

    def add(self, values: list[Any]) -> None:
        if str not in self._kinds:
            cells = [x or "" for x in values]
            first, *others = (self._read(cells, mark) for mark in self._decimals)
            super().add(first if all(repr(x) == repr(first) for x in others) else cells)

    def _read(self, cells: list[str], decimal: str) -> list[Any]:
        """Return the cells as numbers or booleans, or else as they are."""
        (stats := ColumnStats()).add(cells, decimal)
        kind, doubt = (self._given, None) if self._given else stats.infer_type()
        if kind == "text" or doubt:
            may_be_gaps = not self._given and set(read_column(cells, "number", decimal)) == {None}
            return [] if may_be_gaps else cells
        values = read_column(cells, kind, decimal)
        kinds = set(map(type, values))
        if BadCell in kinds or (not self._given and _mixes_booleans_and_numbers(cells, values)):
            return cells
        if float not in kinds:
            return values
        floats = (pair for pair in zip(values, cells, strict=True) if type(pair[0]) is float)
        return values if all(starmap(_has_every_digit, floats)) else cells

    def array(self, values: list[Any], kind: Any) -> Any:
        cell_type = cell_type_of(str(kind)) or "number"  # Arrow calls a float64 "double"
        cells = read_column([x or "" for x in values], cell_type, self._decimals[0])
        return super().array(cells, kind)


def _mixes_booleans_and_numbers(cells: list[str], values: list[Any]) -> bool:
    """Tell whether the values have lost the difference between a cell of true and one of 1."""
    text = "".join(cells).lower()
    return 0 < text.count("true") + text.count("false") < len(values) - values.count(None)


def _has_every_digit(number: float, text: str) -> bool:
    """Tell whether the text can be had back from the float that was read from it."""
    if (number and len(text) <= _SAFE_DIGITS) or not (digits := _significant(text)):
        return True
    return digits in map(_significant, (repr(number), f"{number:.{len(digits) - 1}e}"))


def _significant(number: str) -> str:
    return _NOT_SIGNIFICANT.sub("", number).strip("0")
