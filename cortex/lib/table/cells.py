"""Converts the text of CSV cells to values, and infers columns' types and the decimal mark."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal

from cortex.lib.errors import BadInput
from cortex.lib.wording import quote

CellType = Literal["text", "integer", "number", "boolean"]

# These mean a missing value, in a column that is not text.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"})
TRUTHS = {"true": True, "false": False}
_BOOLEANS = TRUTHS | {"1": True, "0": False, "1.0": True, "0.0": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_NUMBER = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,4})?|nan|inf|infinity)")
# As numbers, 007, 008.45, +4930123456, 12E3 and 101 digits would lose their spelling.
_CODE = re.compile(r"-?0[0-9]+(\.[0-9]*)?|\+[0-9]{7,}|[0-9]{2,}e[0-9]+|-?[0-9]{101,}")
_SHORT_EXPONENT = re.compile(r"[0-9]e[0-9]+")
# A label is like V58.6, AB 1000 and 12A, but not "about 5" or "12 kg".
_LABEL = re.compile(r"[^\W\d][^\s\d]*\d|[A-Z][^a-z\d]*\d+$|\d+[-/_]?[^\W\d]")
_PLACEHOLDER = re.compile(r"[-?.*\u2013\u2014]+|#[a-z/0]+[!?]")  # for a gap, or a formula's error
_NUMERIC = ("integer", "long", "number", "exponent")
_STRAY_SHARE = 0.01
_LABEL_SHARE = 0.2  # fewer labels among numbers may be typos
_DIGITS, _DECIMALS = re.compile(r"[0-9-]*"), re.compile(r"[0-9.eE+-]*")
# These need a closer look than int() and float() give: leading zeros, long numbers and 1E5.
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
    "object": 'an object as in JSON, such as {"a": 1}',
}

# A file's decimal mark is "." or "," if that is given or proven, and otherwise one of these two.
# Both read 1.5, and neither reads 1,5 or 1,234.
_POINT_ASSUMED = ""  # 1.234 is a fraction
_MARK_UNKNOWN = "?"  # 1.234 fails its row
_MARK_ADVICE = "say --decimal . or --decimal ,"

_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FRACTION = re.compile(r"[-+]?[0-9]*([.,])[0-9]+([eE][-+]?[0-9]+)?")
_GROUPED = {
    mark: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}([{other} '\u2019\xa0\u202f])[0-9]{{3}}(?:\1[0-9]{{3}})*"
        rf"([{mark}][0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def read_column(cells: Sequence[str], kind: CellType, decimal: str) -> list[Any]:
    """Return each cell as a value of this type, None if it is missing, or else a BadCell."""
    if kind == "text":
        return [cell or None for cell in cells]
    filled = list(filter(None, cells))
    if kind != "boolean" and (numbers := _read_plain_numbers(filled, kind, decimal)):
        each = iter(numbers)
        return numbers if len(filled) == len(cells) else [next(each) if x else None for x in cells]
    values = {cell: _read_cell(cell, kind, decimal) for cell in set(cells)}
    return list(map(values.__getitem__, cells))


class BadCell:
    """Takes the place of a cell that is not of its column's type, and says what is wrong."""

    def __init__(self, cell: str, kind: CellType | Literal["list", "object"]) -> None:
        self.problem = f"expected {_EXPECTED[kind]}, got {quote(cell)}"
        if kind == "number" and _proven_mark(cell.strip()):
            self.problem += f"; {_MARK_ADVICE}"


def cell_type_of(type_name: str) -> CellType | None:
    """Return the cell type for a type's name in NumPy, pandas or JSON Schema, if it has one."""
    return next((kind for prefixes, kind in _TYPE_NAMES if type_name.startswith(prefixes)), None)


def fraction_mark(decimal: str) -> str:
    """Return the character before a fraction in a file, or "" if each number needs a look."""
    return {_POINT_ASSUMED: ".", _MARK_UNKNOWN: ""}.get(decimal, decimal)


def _read_plain_numbers(cells: Sequence[str], kind: CellType, decimal: str) -> list[Any] | None:
    """Convert a whole column quickly, or return None if some cell is not a plain number."""
    text = "".join(cells)
    if "." in text and fraction_mark(decimal) != ".":
        return None
    with suppress(ValueError):
        if kind == "integer":
            return list(map(int, cells)) if _DIGITS.fullmatch(text) else None
        if _DECIMALS.fullmatch(text) and math.isfinite(sum(numbers := list(map(float, cells)))):
            return numbers
    return None


def _read_cell(cell: str, kind: CellType, decimal: str) -> object:
    if (word := _normalise(cell, decimal)) in MISSING or (word == "nan" and kind != "number"):
        return None
    if kind == "boolean":
        return _BOOLEANS[word] if word in _BOOLEANS else BadCell(cell, kind)
    if word in TRUTHS:
        return int(TRUTHS[word])
    if kind == "integer":
        return BadCell(cell, kind) if (whole := _read_integer(word)) is None else whole
    if _NUMBER.fullmatch(word) and (math.isfinite(number := float(word)) or word[-1].isalpha()):
        return number
    return BadCell(cell, kind)


def _normalise(cell: str, decimal: str) -> str:
    return _with_point(cell.strip().lower().replace("\N{MINUS SIGN}", "-"), decimal)


def _read_integer(word: str) -> int | None:
    """Return a whole number, which pandas may write as 3.0 and R as 1e+05, or else None."""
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
        """Count some more of the column's cells."""
        cells = list(filter(None, cells))
        if not _NOT_PLAIN.search("\n" + "\n".join(cells)):
            kinds: tuple[CellType, ...] = ("integer", "number")
            if kind := next((x for x in kinds if _read_plain_numbers(cells, x, decimal)), None):
                self._kinds[kind] += len(cells)
                self._examples.setdefault(kind, cells[0])
                return
        for cell, count in Counter(cells).items():
            self._kinds[found := _kind_of(cell, decimal)] += count
            self._examples.setdefault(found, cell)

    def infer_type(self) -> tuple[CellType, str | None]:
        """Return the likeliest type, and the reason if the cells leave it in doubt.

        Missing values and marks such as ? and #DIV/0! do not count. A column is text if one cell
        is a code such as 00123, if a fifth and at least two are labels such as V58.6, or if half
        are words or dates. Otherwise it is of numbers or booleans. One word among those, or up to
        1%, fails its own row. More words leave the type in doubt, and so does 1E5 among whole
        numbers, or an integer over 2^53 among mostly fractions.
        """
        kinds = self._kinds
        numbers = sum(kinds[x] for x in _NUMERIC)
        typed, filled = max(numbers, kinds["boolean"]), kinds.total() - kinds["ignored"]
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
    """Classify a cell for `ColumnStats`."""
    word = _normalise(cell, decimal)
    if word in MISSING or _PLACEHOLDER.fullmatch(word):
        return "ignored"
    if _is_only_grouped(cell.strip(), decimal):
        return "ignored"
    if _CODE.fullmatch(word):
        return "code"
    if _INTEGER.fullmatch(word):
        return "long" if abs(int(word)) > _EXACT_FLOATS else "integer"
    if _NUMBER.fullmatch(word) or (decimal == _MARK_UNKNOWN and _is_ambiguous(cell)):
        return "exponent" if _SHORT_EXPONENT.fullmatch(word) else "number"
    if word in TRUTHS:
        return "boolean"
    return "label" if _LABEL.match(cell.strip()) else "word"


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """Detect a file's decimal mark from some of its cells. Raises BadInput if it is unclear.

    1,234 alone proves nothing. In a file of commas, "1,5" may as well be a list.
    """
    marked = [cell.strip() for cell in cells if "." in cell or "," in cell]
    unsure = list(filter(_is_ambiguous, marked))
    proven = {_proven_mark(cell) for cell in {*marked} - {*unsure}} - {None}
    if proven == {"."} or ("." in proven and delimiter == ","):
        return "."
    if proven == {","} and delimiter != ",":
        return ","
    if not proven and delimiter != ";" and not any("," in cell for cell in unsure):
        return _POINT_ASSUMED
    if unsure:
        raise BadInput(f"{quote(unsure[0])} may be thousands or a fraction; {_MARK_ADVICE}")
    return _MARK_UNKNOWN


def _proven_mark(cell: str) -> str | None:
    """Return the character that acts as the decimal mark in a number, if one does."""
    if found := _FRACTION.fullmatch(cell):
        return found[1]
    return next((mark for mark, x in _GROUPED.items() if (y := x.fullmatch(cell)) and y[2]), None)


def _with_point(word: str, decimal: str) -> str:
    """Rewrite a number as Python reads it. One that does not fit the mark becomes unreadable."""
    if decimal in _GROUPED and (found := _GROUPED[decimal].fullmatch(word)):
        word = word.replace(found[1], "")
    if decimal == ",":
        return word.replace(".", "'").replace(",", ".")
    return "?" if decimal == _MARK_UNKNOWN and _is_ambiguous(word) else word


def _is_ambiguous(cell: str) -> bool:
    return bool(_AMBIGUOUS.fullmatch(cell.strip()))


def _is_only_grouped(cell: str, decimal: str) -> bool:
    """Tell whether a cell is like 100,200 or 192.168.100.200, which may be a list or an address."""
    return bool(decimal in _GROUPED and (x := _GROUPED[decimal].fullmatch(cell)) and not x[2])
