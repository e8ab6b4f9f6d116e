"""Judges whether the first row of a CSV file holds the columns' names or a row of data."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Literal

from msgspec import Struct

from cortex.jobs.inputs.cells import MISSING
from cortex.jobs.inputs.decimals import decimal_mark
from cortex.jobs.inputs.files import MAX_ROW_BYTES, OpenFile, lines_of
from cortex.jobs.state.records import ReadOptions, TableSchema
from cortex.lib.errors import BadInput
from cortex.lib.wording import listing

NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DATE = r"([0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}|([0-9]{1,2}[-/.]){2}[0-9]{2,4})([T ][0-9]+:.*)?"
_TYPED = re.compile(rf"{NUMBER.pattern}|{_DATE}|true|false|nan|\[[-+0-9.e,\s\[\]]*\]", re.I)
_HEADER_SAMPLE_ROWS = 100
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
    sample = [row for row in rows[:_HEADER_SAMPLE_ROWS] if len(row) >= len(names)]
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


def _cell_kind(cell: str) -> Literal["number", "boolean", "code", "text"]:
    """Classify a cell. Dates and lists count as numbers, and `AB 12` is a code."""
    if cell.lower() in ("true", "false"):
        return "boolean"
    if not re.search("[0-9]", cell) or len(re.findall(r"[^\W\d]\S*", cell)) > 1:
        return "text"
    return "number" if NUMBER.fullmatch(cell) or not re.search(r"[^\W\d]", cell) else "code"


def _usual_form(cells: Sequence[str]) -> str:
    forms = Counter(_cell_kind(cell) for cell in cells if cell.lower() not in MISSING)
    return forms.most_common(1)[0][0] if forms else "text"


def _stands_out(name: str, cells: Sequence[str]) -> bool:
    """Tell whether a name is a word above numbers, dates, codes or booleans."""
    if name and name.lower() in MISSING:
        return False
    form, below = _cell_kind(name), _usual_form(cells)
    return (form == "text" and below != "text") or (form, below) == ("code", "number")


def _is_like_data(name: str, cells: Sequence[str]) -> bool:
    if name.isdecimal():
        return any(cell.isdecimal() and len(cell) == len(name) for cell in cells)
    is_same_form = _cell_kind(name) == _usual_form(cells) != "text"
    return bool(name) and (is_same_form or name in cells or bool(_NOT_IN_A_NAME.search(name)))


def _is_usual_name(name: str) -> bool:
    """Tell whether a name is like `text`, `Review Text`, `sentence1` or `user_id`."""
    words = re.split("[ _]+", name.rstrip("0123456789_ "))
    return all(map(_USUAL_WORD.fullmatch, words if " " in name else words[-1:]))


# Splits CSV into rows of text, and tells its delimiter, header and decimal mark.

MAX_COLUMNS = 100_000
_SAMPLE_ROWS = 1000
_MAX_TITLES = 20
_DELIMITERS = "\t;|,"  # a tie goes to the rarer, as cells often hold commas
_SAYS_DELIMITER = re.compile(r'"?sep=(.)"?[\r\n]', re.IGNORECASE)  # as Excel reads it

Row = list[str]


class _Form(Struct):
    delimiter: str
    is_spaced: bool  # a space follows each delimiter
    before: int  # rows above the table
    rows: list[Row]  # its first few, with no blank ones

    def fit(self) -> float:
        """The share of its rows that are as wide as the first."""
        width = len(self.rows[0])
        same = sum(len(_trimmed(x)) <= width <= len(x) for x in self.rows)
        return same / len(self.rows) if width > 1 else 0.0

    def padding(self) -> set[int]:
        """The widths that rows may reach with empty cells. At others, a cell may have split."""
        usual = Counter(map(len, self.rows[1:])).most_common(1)
        return {len(self.rows[0]), *(width for width, _ in usual)}


def csv_rows(
    source: OpenFile, reading: ReadOptions, known: Collection[str] | None
) -> tuple[TableSchema, Iterator[Row]]:
    """Return the table and its rows. `known` has the column names that the job expects.

    With None for `known`, any first row of words is taken for the header.
    """
    csv.field_size_limit(MAX_ROW_BYTES)
    said = _SAYS_DELIMITER.match(source.head)
    last = "\t" if ".tsv" in source.name.lower() else ","
    delimiters = reading.delimiter or (said and said[1]) or _DELIMITERS.replace(last, "") + last
    forms = [_form(source, each, bool(said), reading) for each in delimiters]
    if not all(each.rows for each in forms):
        if source.is_short and len(source.head.splitlines()) < _SAMPLE_ROWS:
            return TableSchema(()), iter(())
        raise BadInput(f"its first row must end within {_SAMPLE_ROWS:,} lines and 1 MiB")
    form = max(forms, key=lambda x: (x.fit(), x is forms[-1] and not x.fit(), -x.before))
    columns = _columns(form, reading.has_header, source.head.startswith('"'))
    has_header = reading.has_header is not False
    is_assumed = False
    if reading.has_header is None and known is not None:
        is_assumed = not is_proven(columns, form.rows[1:], known)
    decimal = reading.decimal or decimal_mark(chain(*form.rows[has_header:]), form.delimiter)
    lines = lines_of(source.text("strict", ""))
    reader = _reader(lines, form.delimiter, form.is_spaced, reading, is_strict=True)
    rows = _rows(reader, form.before + has_header, len(columns), form.padding(), source.encoding)
    return TableSchema(columns, has_header, decimal=decimal, is_header_assumed=is_assumed), rows


def _reader(
    lines: Iterable[str], delimiter: str, is_spaced: bool, reading: ReadOptions, *, is_strict: bool
) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if reading.has_quotes else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, skipinitialspace=is_spaced, quoting=quoting, strict=is_strict
    )


def _form(source: OpenFile, delimiter: str, has_sep_line: bool, reading: ReadOptions) -> _Form:
    def sample(is_spaced: bool) -> list[Row]:
        rows: list[Row] = []
        lines = io.StringIO(source.head, newline="")
        reader = _reader(lines, delimiter, is_spaced, reading, is_strict=False)
        with suppress(csv.Error):
            rows.extend(islice(reader, has_sep_line, _SAMPLE_ROWS))
        return rows if source.is_short else rows[:-1]

    rows = sample(False)
    before = _titles(rows) if reading.has_header is not False else 0
    before += next((at for at, row in enumerate(rows[before:]) if _trimmed(row)), len(rows))
    later = rows[before][1:] if before < len(rows) else []
    if is_spaced := bool(later) and all(cell.startswith(" ") for cell in later):
        rows = sample(True)
    rows = [row for row in rows[before:] if _trimmed(row)]
    return _Form(delimiter, is_spaced, before + has_sep_line, rows)


def _trimmed(row: Row) -> Row:
    """Without the empty cells at its end."""
    end = len(row)
    while end and not row[end - 1].strip(" \t\x1a"):
        end -= 1
    return row[:end]


def _titles(rows: list[Row]) -> int:
    """How many rows stand above the header. A table of one column must not lose its own."""
    wide = (at for at, row in enumerate(rows[:_MAX_TITLES]) if len(_trimmed(row)) > 1)
    above = rows[: next(wide, 0)]
    if any(row and NUMBER.fullmatch(row[0].strip()) for row in above):
        return 0
    are_wide = [len(row) > 1 for row in rows[len(above) + 1 :] if row]
    is_set_off = bool(above) and not _trimmed(above[-1]) and 2 * sum(are_wide) > len(are_wide)
    are_marked = all(len(row) != 1 or row[0].startswith("#") for row in above)
    return len(above) if is_set_off or are_marked else 0


def _columns(form: _Form, has_header: bool | None, is_quoted: bool) -> tuple[str, ...]:
    first, others = [cell.strip() for cell in _trimmed(form.rows[0])], form.rows[1:]
    if len(form.rows[0]) > MAX_COLUMNS:
        raise BadInput(f"it has more than {MAX_COLUMNS:,} columns")
    if has_header is False:
        is_padded = all(len(_trimmed(row)) <= len(first) for row in others)
        return tuple(map(str, range(len(first if is_padded else form.rows[0]))))
    if has_header is None and has_stray_numbers(first):
        raise unclear_header(first)
    width = len(form.rows[0])
    is_one_short = width == len(first) and all(len(x) == width + 1 and x[-1] for x in others)
    # Among bare commas, one cell too many is more often a number or a sentence that has split.
    if others and is_one_short and len(first) > 1 and (is_quoted or form.delimiter != ","):
        first.insert(0, "")  # R writes no name above the rows' own names
    elif 2 * sum(len(_trimmed(row)) > len(first) for row in others) > len(others) > 1:
        raise BadInput(
            f"its header is {listing(first)}, and most rows have more cells; "
            "name each column, remove what stands above the header, quote cells with commas, "
            "or give --delimiter"
        )
    return tuple(first)


def _rows(reader: Any, before: int, width: int, padding: set[int], encoding: str) -> Iterator[Row]:
    """A row of empty cells is one with all values missing, unless only such rows follow it."""
    empty, line = 0, 0
    try:
        for _ in islice(reader, before):
            line = reader.line_num
        for row in reader:
            line = reader.line_num
            if len(row) != width or not row[0]:
                if not (cells := _trimmed(row)):
                    empty += len(row) >= width or width == 1
                    continue
                if len(cells) <= width and len(row) in padding:
                    del row[width:]
            if empty:
                yield from ([""] * width for _ in range(empty))
                empty = 0
            yield row
    except csv.Error as error:
        raise BadInput(
            f"malformed CSV between lines {line + 1} and {reader.line_num}: {error}; "
            'inside a quoted cell, write " as "", or if no cell is quoted, say --no-quotes'
        ) from None
    except UnicodeDecodeError as error:
        ahead = error.object[: error.end].decode(encoding, "replace").splitlines()
        raise BadInput(
            f"line {reader.line_num + len(ahead)} is not {encoding.upper()}; save it as UTF-8, "
            "or give --encoding, such as cp1252"
        ) from None
