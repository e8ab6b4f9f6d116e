"""Judges whether the first row of a CSV file holds the columns' names or a row of data."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from cortex.jobs.inputs.cells import MISSING
from cortex.lib.errors import BadInput
from cortex.lib.wording import listing

NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DATE = r"([0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}|([0-9]{1,2}[-/.]){2}[0-9]{2,4})([T ][0-9]+:.*)?"
_TYPED = re.compile(rf"{NUMBER.pattern}|{_DATE}|true|false|nan|\[[-+0-9.e,\s\[\]]*\]", re.I)
_SAMPLE_ROWS = 100
_LONG_COUNT = 4  # so many numbers that count up are no accident
_NOT_IN_A_NAME = re.compile(r"[.!?]$|[@,]|://|(\s+\S+){3}")
_USUAL_WORD = re.compile(
    "(?i:(id|name|text|input|sentence|review|comment|message|title|body|content|description"
    "|prompt|question|query|document|tweet|label|category|url|path|file|code|email)s?)|[a-z]"
)


def unclear_header(names: Sequence[str]) -> BadInput:
    """Return the error for a first row that may be names or data."""
    row = listing(filter(None, names))
    return BadInput(f"its first row, {row}, may be names or data; say --header or --no-header")


def has_stray_numbers(names: Sequence[str]) -> bool:
    """Tell whether names hold numbers that do not count up from 0, or after a word as years do."""
    names = list(filter(None, names))
    numbers = list(filter(NUMBER.fullmatch, names))
    if len(numbers) < 2 or not re.fullmatch("[0-9]{1,4}", numbers[0]):
        return bool(numbers)
    start = int(numbers[0])
    is_counting = numbers == list(map(str, range(start, start + len(numbers))))
    return not (is_counting and (start == 0 or names[0] != numbers[0]))


def is_proven(names: Sequence[str], rows: Sequence[Sequence[str]], known: Collection[str]) -> bool:
    """Tell whether the first row is shown to be a header, and is not merely fit to be one.

    `known` has the names that the job expects, in lower case. Raises BadInput if the row
    looks like the rows below it.
    """
    if any(name.casefold() in known for name in names if name):
        return True
    sample = [row for row in rows[:_SAMPLE_ROWS] if len(row) >= len(names)]
    columns = [(name, [row[at].strip() for row in sample]) for at, name in enumerate(names)]
    numbered = [each for each in columns if each[0].isdecimal()]
    # A lone column is often free text, where "10/10" or "5 stars" may follow "Great".
    telling = columns if len(columns) > 1 else [x for x in columns if _are_typed(x[1])]
    if len(numbered) >= _LONG_COUNT or any(_stands_out(*each) for each in telling):
        return True
    if any(_is_like_data(*each) for each in columns):
        raise unclear_header(names)
    return bool(numbered) or any(map(_is_usual_name, names))


def _are_typed(cells: Sequence[str]) -> bool:
    """Tell whether each filled cell is a number, a list of numbers, a date or a boolean."""
    return all(cell.lower() in MISSING or _TYPED.fullmatch(cell) for cell in cells)


def _form(cell: str) -> Literal["number", "boolean", "code", "text"]:
    """Classify a cell. Dates and lists count as numbers, and `AB 12` is a code."""
    if cell.lower() in ("true", "false"):
        return "boolean"
    if not re.search("[0-9]", cell) or len(re.findall(r"[^\W\d]\S*", cell)) > 1:
        return "text"
    return "number" if NUMBER.fullmatch(cell) or not re.search(r"[^\W\d]", cell) else "code"


def _usual_form(cells: Sequence[str]) -> str:
    forms = Counter(_form(cell) for cell in cells if cell.lower() not in MISSING)
    return forms.most_common(1)[0][0] if forms else "text"


def _stands_out(name: str, cells: Sequence[str]) -> bool:
    """Tell whether a name is a word above numbers, dates, codes or booleans."""
    if name and name.lower() in MISSING:
        return False
    form, below = _form(name), _usual_form(cells)
    return (form == "text" and below != "text") or (form, below) == ("code", "number")


def _is_like_data(name: str, cells: Sequence[str]) -> bool:
    if name.isdecimal():
        return any(cell.isdecimal() and len(cell) == len(name) for cell in cells)
    is_same_form = _form(name) == _usual_form(cells) != "text"
    return bool(name) and (is_same_form or name in cells or bool(_NOT_IN_A_NAME.search(name)))


def _is_usual_name(name: str) -> bool:
    """Tell whether a name is like `text`, `Review Text`, `sentence1` or `user_id`."""
    words = re.split("[ _]+", name.rstrip("0123456789_ "))
    return all(map(_USUAL_WORD.fullmatch, words if " " in name else words[-1:]))
