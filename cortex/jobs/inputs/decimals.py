"""Tells a CSV file's decimal mark, and takes the marks of thousands out of its numbers."""

import re
from collections.abc import Iterable

from cortex.lib.errors import BadInput
from cortex.lib.wording import quote

# Beside "." and ",", which are given or proven. Both read 1.5, and neither 1,5 nor 1,234.
ASSUMED = ""  # it reads 1.234
DOUBTED = "?"  # it does not
ADVICE = "say --decimal . or --decimal ,"

_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FRACTION = re.compile(r"[-+]?[0-9]*([.,])[0-9]+([eE][-+]?[0-9]+)?")
_GROUPED = {
    mark: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}([{other} '\u2019\xa0\u202f])[0-9]{{3}}(?:\1[0-9]{{3}})*"
        rf"([{mark}][0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """1,234 alone proves nothing. In a file of commas, "1,5" may as well be a list."""
    marked = [cell.strip() for cell in cells if "." in cell or "," in cell]
    unsure = list(filter(is_ambiguous, marked))
    proven = {_proof(cell) for cell in {*marked} - {*unsure}} - {None}
    if proven == {"."} or ("." in proven and delimiter == ","):
        return "."
    if proven == {","} and delimiter != ",":
        return ","
    if not proven and delimiter != ";" and not any("," in cell for cell in unsure):
        return ASSUMED
    if unsure:
        raise BadInput(f"{quote(unsure[0])} may be thousands or a fraction; {ADVICE}")
    return DOUBTED


def _proof(cell: str) -> str | None:
    if found := _FRACTION.fullmatch(cell):
        return found[1]
    return next((mark for mark, x in _GROUPED.items() if (y := x.fullmatch(cell)) and y[2]), None)


def with_point(word: str, decimal: str) -> str:
    """As Python writes a number. One that does not fit the mark comes back as no number."""
    if decimal in _GROUPED and (found := _GROUPED[decimal].fullmatch(word)):
        word = word.replace(found[1], "")
    if decimal == ",":
        return word.replace(".", "'").replace(",", ".")
    return "?" if decimal == DOUBTED and is_ambiguous(word) else word


def is_ambiguous(cell: str) -> bool:
    return bool(_AMBIGUOUS.fullmatch(cell.strip()))


def is_only_grouped(cell: str, decimal: str) -> bool:
    """Like 100,200 or 192.168.100.200, which may be a list or an address."""
    return bool(decimal in _GROUPED and (x := _GROUPED[decimal].fullmatch(cell)) and not x[2])


def depends_on_mark(cell: str) -> bool:
    return _proof(cell) is not None
