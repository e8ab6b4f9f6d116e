"""What the text of a CSV cell stands for."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cortex.jobs.state.records import CellType
from cortex.lib.wording import quote

# In a column that is not text.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"})
_TRUTHS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,4})?|nan|inf|infinity)")
_CODE = re.compile(r"0[0-9]+|\+[0-9]{7,}")  # as a number, it would lose its start
_DIGITS, _DECIMALS = re.compile(r"[0-9-]*"), re.compile(r"[0-9.eE+-]*")
_NOT_PLAIN = re.compile(r"\n[0+][0-9]")
_EXPECTED = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}


class Unfit:
    """Stands in for a cell that is not of its column's type."""

    def __init__(self, cell: str, kind: CellType) -> None:
        self.problem = f"expected {_EXPECTED[kind]}, got {quote(cell)}"


def read_column(cells: Sequence[str], kind: CellType, decimal: str) -> list[Any]:
    """None is a missing value."""
    if kind == "text":
        return [cell or None for cell in cells]
    if decimal == "." and kind != "boolean" and (numbers := _all_at_once(cells, kind)):
        return numbers
    return [_read(cell, kind, decimal) for cell in cells]


def _all_at_once(cells: Sequence[str], kind: CellType) -> list[Any] | None:
    text = "".join(cells)
    with suppress(ValueError):
        if kind == "integer":
            return list(map(int, cells)) if _DIGITS.fullmatch(text) else None
        if _DECIMALS.fullmatch(text) and math.isfinite(sum(numbers := list(map(float, cells)))):
            return numbers
    return None


def _word(cell: str, decimal: str) -> str:
    """Where the comma is the decimal mark, 1.234 may mean thousands, and so is no number."""
    word = cell.strip().lower()
    return word if decimal == "." else word.replace(".", "'").replace(decimal, ".")


def _read(cell: str, kind: CellType, decimal: str) -> object:
    if (word := _word(cell, decimal)) in MISSING:
        return None
    if kind == "boolean":
        return (_TRUTHS | {"1": True, "0": False}).get(word, Unfit(cell, kind))
    if word in _TRUTHS:
        return int(_TRUTHS[word])
    if kind == "integer":  # pandas writes 3.0 in a column that has gaps
        whole, _, fraction = word.partition(".")
        is_whole = _INTEGER.fullmatch(whole) and not fraction.strip("0")
        return int(whole) if is_whole else Unfit(cell, kind)
    if _NUMBER.fullmatch(word) and (math.isfinite(number := float(word)) or word[-1].isalpha()):
        return number
    return Unfit(cell, kind)


class Evidence:
    """Of one column's type. Most cells decide, so that a stray word fails its own row, and does
    not turn every other row's number into text.
    """

    def __init__(self) -> None:
        self._kinds = Counter[str]()

    def add(self, cells: Sequence[str], decimal: str) -> None:
        if decimal == "." and not _NOT_PLAIN.search("\n" + "\n".join(cells)):
            kinds: tuple[CellType, ...] = ("integer", "number")
            if kind := next((x for x in kinds if _all_at_once(cells, x)), None):
                self._kinds[kind] += len(cells)
                return
        for cell, count in Counter(cells).items():
            self._kinds[_kind_of(_word(cell, decimal))] += count

    def verdict(self) -> CellType:
        kinds = self._kinds
        numbers, filled = kinds["integer"] + kinds["number"], kinds.total() - kinds["missing"]
        if 2 * numbers > filled and not kinds["code"]:
            return "number" if kinds["number"] else "integer"
        return "boolean" if 2 * kinds["boolean"] > filled else "text"


def _kind_of(word: str) -> str:
    if word in MISSING:
        return "missing"
    if _INTEGER.fullmatch(word):
        return "code" if _CODE.fullmatch(word) else "integer"
    if _NUMBER.fullmatch(word):
        return "number"
    return "boolean" if word in _TRUTHS else "text"
