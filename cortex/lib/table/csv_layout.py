"""Splits CSV into rows of text, and detects its delimiter and header.

The delimiter is a comma, semicolon, tab or |, or the one in Excel's `sep=` line. Quotes are as in
RFC 4180. The header is the first row below any titles and # lines. `csv.Sniffer` is not used, as it
guesses where a wrong guess would give wrong results with no error.
"""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from cortex.lib.errors import BadInput
from cortex.lib.table.cells import MISSING
from cortex.lib.wording import listing

MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 64 * 1024**2
HEAD_BYTES = 1024**2  # a file's format and layout are detected from so much of its start
# Callers choose the text that these patterns read, so none may match a run in several ways.
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DATE = r"([0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}|([0-9]{1,2}[-/.]){2}[0-9]{2,4})([T ][0-9]+:.*)?"
_TYPED = re.compile(
    rf"{_NUMBER.pattern}|{_DATE}|true|false|nan|[-+]?inf(inity)?|\[[-+0-9.e,\s\[\]]*\]", re.I
)
_HEADER_SAMPLE_ROWS = 100
_LONG_COUNT = 4  # so many numbers that count up are no accident
_NOT_IN_A_NAME = re.compile(r"[.!?]$|[@,]|://|\s\S+\s+\S+\s+\S")  # the last: four words
_USUAL_WORD = re.compile(
    "(?i:(id|name|text|input|sentence|review|comment|message|title|body|content|description"
    "|prompt|question|query|document|tweet|label|category|url|path|file|code|email)s?)|[a-z]"
)
_SAMPLE_ROWS = 1000
_MAX_TITLES = 20
_DELIMITERS = "\t;|,"  # a tie goes to the rarer, as cells often hold commas
_SAYS_DELIMITER = re.compile(r'"?sep=(.)"?[\r\n]', re.IGNORECASE)  # as Excel reads it

Row = list[str]


class CsvLayout(Struct):
    """Holds the start of a file as one delimiter splits it."""

    delimiter: str
    is_spaced: bool  # a space follows each delimiter
    has_quotes: bool
    before: int  # how many rows are above the table
    rows: list[Row]  # the table's first rows, without blank ones

    def fit(self) -> float:
        """Return the share of the rows that are as wide as the first, or 0 for a single column."""
        width = len(self.rows[0])
        same = sum(len(_trim(x)) <= width <= len(x) for x in self.rows)
        return same / len(self.rows) if width > 1 else 0.0

    def padding(self) -> set[int]:
        """Return the widths that rows may reach with empty cells. At others, a cell has split."""
        usual = Counter(map(len, self.rows[1:])).most_common(1)
        return {len(self.rows[0]), *(width for width, _ in usual)}


def find_layout(
    head: str,
    is_whole: bool,
    *,
    delimiter: str | None = None,
    usual: str = ",",
    has_titles: bool = True,
    has_quotes: bool = True,
) -> CsvLayout | None:
    """Return the layout that fits the start of some CSV best, or None if it has no rows.

    `is_whole` says that `head` is all of it. `usual` is the delimiter of a single column.
    `has_titles` says that rows may stand above the table. Raises BadInput.
    """
    csv.field_size_limit(MAX_ROW_BYTES)
    sep_line = _SAYS_DELIMITER.match(head)
    delimiters = delimiter or (sep_line and sep_line[1]) or _DELIMITERS.replace(usual, "") + usual
    layouts = [
        _try_layout(head, is_whole, each, bool(sep_line), has_titles, has_quotes)
        for each in delimiters
    ]
    if not all(each.rows for each in layouts):
        if is_whole and len(head.splitlines()) < _SAMPLE_ROWS:
            return None
        raise BadInput(f"its first row must end within {_SAMPLE_ROWS:,} lines and 1 MiB")
    # The best fit wins. If no delimiter splits the first row, the file has one column.
    return max(layouts, key=lambda x: (x.fit(), x is layouts[-1] and not x.fit(), -x.before))


def _reader(
    lines: Iterable[str], delimiter: str, is_spaced: bool, has_quotes: bool, *, is_strict: bool
) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, skipinitialspace=is_spaced, quoting=quoting, strict=is_strict
    )


def read_rows(
    blocks: Iterable[str],
    layout: CsvLayout,
    has_header: bool,
    width: int,
    encoding: str,
    shortcut: Callable[[str], tuple[object, int] | None] | None = None,
) -> Iterator[Any]:
    """Yield the rows below the header. One of another width is yielded too, and fails by itself.

    Blank lines are skipped, but in a file of one column they are missing values. A row of empty
    cells has all values missing, unless only such rows follow it.

    Each block is one or more whole lines. `shortcut` gets those that start with a row, and may
    return one value that is yielded in place of all their rows, and the number of their lines.
    """
    blocks, ahead = iter(blocks), deque[str]()

    def lines() -> Iterator[str]:
        while ahead or (block := next(blocks, "")):
            if not ahead:
                ahead.extend(io.StringIO(block, newline=""))
            yield ahead.popleft()

    reader = _reader(lines(), layout.delimiter, layout.is_spaced, layout.has_quotes, is_strict=True)
    row: Any
    padding, empty, line, skipped = layout.padding(), 0, 0, 0
    try:
        for _ in islice(reader, layout.before + has_header):
            line = reader.line_num
        while ahead or (block := next(blocks, "")):
            if not ahead and shortcut and (taken := shortcut(block)):
                row, skipped = taken[0], skipped + taken[1]
            else:
                if not ahead:
                    ahead.extend(io.StringIO(block, newline=""))
                row, line = next(reader), reader.line_num
                if len(row) != width or not row[0]:
                    if not (cells := _trim(row)):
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
            f"malformed CSV between lines {skipped + line + 1} and {skipped + reader.line_num}: "
            f'{error}; inside a quoted cell, write " as "", or if no cell is quoted, '
            "say --no-quotes"
        ) from None
    except UnicodeDecodeError as error:
        unread = error.object[: error.end].decode(encoding, "replace").splitlines()
        raise BadInput(
            f"line {skipped + reader.line_num + len(unread)} is not {encoding.upper()}; "
            "save it as UTF-8, or give --encoding, such as cp1252"
        ) from None


def _trim(row: Row) -> Row:
    """Return a row without the empty cells at its end."""
    end = len(row)
    while end and not row[end - 1].strip(" \t\x1a"):
        end -= 1
    return row[:end]


def _try_layout(
    head: str, is_whole: bool, delimiter: str, skips_line: bool, has_titles: bool, quotes: bool
) -> CsvLayout:
    """Split the start of a file by one delimiter."""

    def sample(is_spaced: bool) -> list[Row]:
        rows: list[Row] = []
        lines = io.StringIO(head, newline="")
        reader = _reader(lines, delimiter, is_spaced, quotes, is_strict=False)
        with suppress(csv.Error):
            rows.extend(islice(reader, skips_line, _SAMPLE_ROWS))
        return rows if is_whole else rows[:-1]

    rows = sample(False)
    before = _count_titles(rows) if has_titles else 0
    before += next((at for at, row in enumerate(rows[before:]) if _trim(row)), len(rows))
    rest = rows[before][1:] if before < len(rows) else []
    if is_spaced := bool(rest) and all(cell.startswith(" ") for cell in rest):
        rows = sample(True)
    rows = [row for row in rows[before:] if _trim(row)]
    return CsvLayout(delimiter, is_spaced, quotes, before + skips_line, rows)


def _count_titles(rows: list[Row]) -> int:
    """Count the rows above the header. A table of one column must not lose its own rows."""
    wide = (at for at, row in enumerate(rows[:_MAX_TITLES]) if len(_trim(row)) > 1)
    above = rows[: next(wide, 0)]
    if any(row and _NUMBER.fullmatch(row[0].strip()) for row in above):
        return 0
    are_wide = [len(row) > 1 for row in rows[len(above) + 1 :] if row]
    is_set_off = bool(above) and not _trim(above[-1]) and 2 * sum(are_wide) > len(are_wide)
    are_marked = all(len(row) != 1 or row[0].startswith("#") for row in above)
    return len(above) if is_set_off or are_marked else 0


def column_names(layout: CsvLayout, has_header: bool | None, is_quoted: bool) -> tuple[str, ...]:
    """Return the columns' names. Raises BadInput if the first row cannot be a header."""
    first, others = [cell.strip() for cell in _trim(layout.rows[0])], layout.rows[1:]
    if len(layout.rows[0]) > MAX_COLUMNS:
        raise BadInput(f"it has more than {MAX_COLUMNS:,} columns")
    if has_header is False:
        is_padded = all(len(_trim(row)) <= len(first) for row in others)
        return tuple(map(str, range(len(first if is_padded else layout.rows[0]))))
    if has_header is None and _has_stray_numbers(first):
        raise unclear_header(first)
    width = len(layout.rows[0])
    is_one_short = width == len(first) and all(len(x) == width + 1 and x[-1] for x in others)
    # Among unquoted commas, one cell too many is more often a number or a sentence that has split.
    if others and is_one_short and len(first) > 1 and (is_quoted or layout.delimiter != ","):
        first.insert(0, "")  # R writes no name above the rows' own names
    elif 2 * sum(len(_trim(row)) > len(first) for row in others) > len(others) > 1:
        raise BadInput(
            f"its header is {listing(first)}, and most rows have more cells; "
            "name each column, remove what stands above the header, quote cells with commas, "
            "or give --delimiter"
        )
    return tuple(first)


def unclear_header(names: Sequence[str]) -> BadInput:
    """Return the error for a first row that may be names or data."""
    row = listing(filter(None, names))
    return BadInput(f"its first row, {row}, may be names or data; say --header or --no-header")


def _has_stray_numbers(names: Sequence[str]) -> bool:
    """Tell whether names hold numbers that do not count up from 0, or after a word as years do."""
    names = list(filter(None, names))
    numbers = list(filter(_NUMBER.fullmatch, names))
    if len(numbers) < 2 or not re.fullmatch("[0-9]{1,4}", numbers[0]):
        return bool(numbers)
    start = int(numbers[0])
    is_counting = numbers == list(map(str, range(start, start + len(numbers))))
    return not (is_counting and (start == 0 or names[0] != numbers[0]))


def is_proven_header(
    names: Sequence[str], rows: Sequence[Sequence[str]], known: Collection[str]
) -> bool:
    """Tell whether something shows that the first row is a header.

    It is one if it has a name that the job expects, a word above numbers, dates, codes or
    booleans, or at least four numbers that count up. Otherwise a cell that looks like data, such
    as a sentence or a value that comes again below, raises BadInput. That leaves plain words
    above text, which are a header if one is a usual name. If not, the runner decides: it stops
    the job if the columns are taken by position, and otherwise uses the words as keys.
    """
    if any(name.casefold() in known for name in names if name):
        return True
    sample = [row for row in rows[:_HEADER_SAMPLE_ROWS] if len(row) >= len(names)]
    columns = [(name, [row[at].strip() for row in sample]) for at, name in enumerate(names)]
    numbered = [each for each in columns if each[0].isdecimal()]
    # A single column is often free text, where "10/10" or "5 stars" may follow "Great".
    telling = columns if len(columns) > 1 else [x for x in columns if _are_typed(x[1])]
    if len(numbered) >= _LONG_COUNT or any(_stands_out(*each) for each in telling):
        return True
    if any(_is_like_data(*each) for each in columns):
        raise unclear_header(names)
    return bool(numbered) or any(map(_is_usual_name, names))


def has_typed_cell(cells: Sequence[str]) -> bool:
    """Tell whether some cell is a number, a list of numbers, a date or a boolean."""
    return any(map(_TYPED.fullmatch, cells))


def has_sep_line(text: str) -> bool:
    """Tell whether CSV starts with the line in which Excel gives the delimiter."""
    return bool(_SAYS_DELIMITER.match(text))


def _are_typed(cells: Sequence[str]) -> bool:
    """Tell whether each filled cell is a number, a list of numbers, a date or a boolean."""
    return all(cell.lower() in MISSING or _TYPED.fullmatch(cell) for cell in cells)


def _cell_kind(cell: str) -> Literal["number", "boolean", "code", "text"]:
    """Classify a cell. Dates and lists count as numbers, and `AB 12` is a code."""
    if cell.lower() in ("true", "false"):
        return "boolean"
    if not re.search("[0-9]", cell) or len(re.findall(r"[^\W\d]\S*", cell)) > 1:
        return "text"
    return "number" if _NUMBER.fullmatch(cell) or not re.search(r"[^\W\d]", cell) else "code"


def _usual_kind(cells: Sequence[str]) -> str:
    kinds = Counter(_cell_kind(cell) for cell in cells if cell.lower() not in MISSING)
    return kinds.most_common(1)[0][0] if kinds else "text"


def _stands_out(name: str, cells: Sequence[str]) -> bool:
    """Tell whether a name is a word above numbers, dates, codes or booleans."""
    if name and name.lower() in MISSING:
        return False
    kind, below = _cell_kind(name), _usual_kind(cells)
    return (kind == "text" and below != "text") or (kind, below) == ("code", "number")


def _is_like_data(name: str, cells: Sequence[str]) -> bool:
    if name.isdecimal():
        return any(cell.isdecimal() and len(cell) == len(name) for cell in cells)
    is_same_kind = _cell_kind(name) == _usual_kind(cells) != "text"
    return bool(name) and (is_same_kind or name in cells or bool(_NOT_IN_A_NAME.search(name)))


def _is_usual_name(name: str) -> bool:
    """Tell whether a name is like `text`, `Review Text`, `sentence1` or `user_id`."""
    words = re.split("[ _]+", name.rstrip("0123456789_ "))
    return all(map(_USUAL_WORD.fullmatch, words if " " in name else words[-1:]))
