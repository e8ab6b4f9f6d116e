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
_CODE = re.compile(r"0[0-9]+|\+[0-9]{7,}")  # as a number, it would lose its start
_DIGITS, _DECIMALS = re.compile(r"[0-9-]*"), re.compile(r"[0-9.eE+-]*")
_NOT_PLAIN = re.compile(r"\n([0+][0-9]|-?[0-9]{16})")
_EXACT_FLOATS = 2**53
_ROUNDED = 10**11  # from here up a spreadsheet writes an exponent, and drops digits
_EXPECTED = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "list": "a list as in JSON, such as [1.5, 2]",
}


class Unfit:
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
        return _BOOLEANS[word] if word in _BOOLEANS else Unfit(cell, kind)
    if word in _TRUTHS:
        return int(_TRUTHS[word])
    if kind == "integer":
        return Unfit(cell, kind) if (whole := _whole(word)) is None else whole
    if _NUMBER.fullmatch(word) and (math.isfinite(number := float(word)) or word[-1].isalpha()):
        return number
    return Unfit(cell, kind)


def _whole(word: str) -> int | None:
    """pandas writes 3.0 in a column that has gaps, and R writes 1e+05."""
    whole, _, fraction = word.partition(".")
    if _INTEGER.fullmatch(whole) and not fraction.strip("0"):
        return int(whole)
    if "e" in word and _NUMBER.fullmatch(word) and abs(number := Decimal(word)) < _ROUNDED:
        return int(number) if number == int(number) else None
    return None


class Evidence:
    """Of one column's type. Most cells decide, so that a stray word fails its own row, and does
    not turn every other row's number into text.
    """

    def __init__(self) -> None:
        self._kinds = Counter[str]()

    def add(self, cells: Sequence[str], decimal: str) -> None:
        if not _NOT_PLAIN.search("\n" + "\n".join(cells)):
            kinds: tuple[CellType, ...] = ("integer", "number")
            if kind := next((x for x in kinds if _all_at_once(cells, x, decimal)), None):
                self._kinds[kind] += len(cells)
                return
        for cell, count in Counter(cells).items():
            self._kinds[_kind_of(cell, decimal)] += count

    def verdict(self) -> CellType:
        kinds = self._kinds
        whole, filled = kinds["integer"] + kinds["long"], kinds.total() - kinds["silent"]
        if 2 * (whole + kinds["number"]) > filled and not kinds["code"]:
            needs_digits = kinds["long"] and whole >= kinds["number"]  # a float would drop some
            return "number" if kinds["number"] and not needs_digits else "integer"
        return "boolean" if 2 * kinds["boolean"] > filled else "text"


def _kind_of(cell: str, decimal: str) -> str:
    word = _word(cell, decimal)
    if word in MISSING or decimals.is_only_grouped(cell.strip(), decimal):
        return "silent"
    if _CODE.fullmatch(word):
        return "code"
    if _INTEGER.fullmatch(word):
        return "long" if abs(int(word)) > _EXACT_FLOATS else "integer"
    if _NUMBER.fullmatch(word) or (decimal == decimals.DOUBTED and decimals.is_ambiguous(cell)):
        return "number"
    return "boolean" if word in _TRUTHS else "text"
