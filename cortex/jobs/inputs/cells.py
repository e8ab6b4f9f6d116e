"""What the text of a CSV cell stands for."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal

from cortex.jobs.inputs import decimals
from cortex.jobs.state.records import CellType
from cortex.lib.wording import quote

# In a column that is not text.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"})
_TRUTHS = {"true": True, "false": False}
_BOOLEANS = _TRUTHS | {"1": True, "0": False, "1.0": True, "0.0": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,4})?|nan|inf|infinity)")
# As numbers, 007, 008.45, +4930123456, 12E3 and 101 digits would lose their spelling.
_CODE = re.compile(r"-?0[0-9]+(\.[0-9]*)?|\+[0-9]{7,}|[0-9]{2,}e[0-9]+|-?[0-9]{101,}")
_BARE_EXPONENT = re.compile(r"[0-9]e[0-9]+")
# Such as V58.6, AB 1000 and 12A, but not "about 5" or "12 kg".
_LABEL = re.compile(r"[^\W\d][^\s\d]*\d|[A-Z][^a-z\d]*\d+$|\d+[-/_]?[^\W\d]")
_PLACEHOLDER = re.compile(r"[-?.*\u2013\u2014]+|#[a-z/0]+[!?]")  # for a gap, or a formula's error
_NUMERIC = ("integer", "long", "number", "exponent")
_STRAY_SHARE = 0.01
_LABEL_SHARE = 0.2  # fewer labels among numbers may be typos
_DIGITS, _DECIMALS = re.compile(r"[0-9-]*"), re.compile(r"[0-9.eE+-]*")
_NOT_PLAIN = re.compile(r"\n(-?[0+][0-9]|-?[0-9]{16}|[0-9]+[eE][0-9])")
_EXACT_FLOATS = 2**53
_ROUNDED = 10**11  # from here up a spreadsheet writes an exponent, and drops digits
_TYPE_NAMES: list[tuple[tuple[str, ...], CellType]] = [
    (("str", "unicode"), "text"),
    (("int", "uint"), "integer"),
    (("float", "bfloat", "number"), "number"),
    (("bool",), "boolean"),
]
_EXPECTED = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "list": "a list as in JSON, such as [1.5, 2]",
}


def cell_type_of(type_name: str) -> CellType | None:
    """Return the cell type for a type's name in NumPy, pandas or JSON Schema, if it has one."""
    return next((kind for prefixes, kind in _TYPE_NAMES if type_name.startswith(prefixes)), None)


class BadCell:
    """Stands in for a cell that is not of its column's type."""

    def __init__(self, cell: str, kind: CellType | Literal["list"]) -> None:
        self.problem = f"expected {_EXPECTED[kind]}, got {quote(cell)}"
        if kind == "number" and decimals.depends_on_mark(cell.strip()):
            self.problem += f"; {decimals.ADVICE}"


def read_column(cells: Sequence[str], kind: CellType, decimal: str) -> list[Any]:
    """None is a missing value."""
    if kind == "text":
        return [cell or None for cell in cells]
    if kind != "boolean" and (numbers := _all_at_once(cells, kind, decimal)):
        return numbers
    return [_read(cell, kind, decimal) for cell in cells]


def _all_at_once(cells: Sequence[str], kind: CellType, decimal: str) -> list[Any] | None:
    text = "".join(cells)
    if "." in text and decimal not in (".", decimals.ASSUMED):
        return None
    with suppress(ValueError):
        if kind == "integer":
            return list(map(int, cells)) if _DIGITS.fullmatch(text) else None
        if _DECIMALS.fullmatch(text) and math.isfinite(sum(numbers := list(map(float, cells)))):
            return numbers
    return None


def _word(cell: str, decimal: str) -> str:
    return decimals.with_point(cell.strip().lower().replace("\N{MINUS SIGN}", "-"), decimal)


def _read(cell: str, kind: CellType, decimal: str) -> object:
    if (word := _word(cell, decimal)) in MISSING or (word == "nan" and kind != "number"):
        return None
    if kind == "boolean":
        return _BOOLEANS[word] if word in _BOOLEANS else BadCell(cell, kind)
    if word in _TRUTHS:
        return int(_TRUTHS[word])
    if kind == "integer":
        return BadCell(cell, kind) if (whole := _whole(word)) is None else whole
    if _NUMBER.fullmatch(word) and (math.isfinite(number := float(word)) or word[-1].isalpha()):
        return number
    return BadCell(cell, kind)


def _whole(word: str) -> int | None:
    """pandas writes 3.0 in a column that has gaps, and R writes 1e+05."""
    whole, _, fraction = word.partition(".")
    if _INTEGER.fullmatch(whole) and not fraction.strip("0"):
        return int(whole)
    if "e" in word and _NUMBER.fullmatch(word) and abs(number := Decimal(word)) < _ROUNDED:
        return int(number) if number == int(number) else None
    return None


class ColumnStats:
    """Counts the kinds of cell in one column, in order to choose the column's type."""

    def __init__(self) -> None:
        self._kinds = Counter[str]()
        self._examples: dict[str, str] = {}

    def add(self, cells: Sequence[str], decimal: str) -> None:
        if not _NOT_PLAIN.search("\n" + "\n".join(cells)):
            kinds: tuple[CellType, ...] = ("integer", "number")
            if kind := next((x for x in kinds if _all_at_once(cells, x, decimal)), None):
                self._kinds[kind] += len(cells)
                self._examples.setdefault(kind, cells[0])
                return
        for cell, count in Counter(cells).items():
            self._kinds[found := _kind_of(cell, decimal)] += count
            self._examples.setdefault(found, cell)

    def verdict(self) -> tuple[CellType, str | None]:
        """Return the likeliest type, and the reason if the cells leave it in doubt.

        A few words among numbers leave no doubt. They fail their own rows, and do not turn
        every other row's number into text.
        """
        kinds = self._kinds
        numbers = sum(kinds[x] for x in _NUMERIC)
        typed, filled = max(numbers, kinds["boolean"]), kinds.total() - kinds["silent"]
        if kinds["code"] or 2 * typed <= filled or kinds["label"] >= max(filled * _LABEL_SHARE, 2):
            return "text", None
        kind: CellType = "number" if kinds["number"] or kinds["exponent"] else "integer"
        kind, others = (kind, ["boolean"]) if typed == numbers else ("boolean", list(_NUMERIC))
        if filled - typed > max(filled * _STRAY_SHARE, 1):
            odd = self._example("word", "label", *others)
            return kind, f"{filled - typed:,} of its {filled:,} cells are no {kind}, such as {odd}"
        if kind == "number" and kinds["long"]:
            if kinds["long"] + kinds["integer"] >= kinds["number"]:
                return "integer", None
            return kind, f"it has fractions, and {self._example('long')} is too long for a float"
        if kinds["exponent"] and not kinds["number"]:
            return kind, f"{self._example('exponent')} may be a number or a code"
        return kind, None

    def _example(self, *kinds: str) -> str:
        return quote(next(self._examples[x] for x in kinds if x in self._examples))


def _kind_of(cell: str, decimal: str) -> str:
    word = _word(cell, decimal)
    if word in MISSING or _PLACEHOLDER.fullmatch(word):
        return "silent"
    if decimals.is_only_grouped(cell.strip(), decimal):
        return "silent"
    if _CODE.fullmatch(word):
        return "code"
    if _INTEGER.fullmatch(word):
        return "long" if abs(int(word)) > _EXACT_FLOATS else "integer"
    if _NUMBER.fullmatch(word) or (decimal == decimals.DOUBTED and decimals.is_ambiguous(cell)):
        return "exponent" if _BARE_EXPONENT.fullmatch(word) else "number"
    if word in _TRUTHS:
        return "boolean"
    return "label" if _LABEL.match(cell.strip()) else "word"
