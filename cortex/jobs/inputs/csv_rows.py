"""Splits CSV into rows of text, and tells its delimiter, header and decimal mark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from msgspec import Struct

from cortex.jobs.inputs.decimals import decimal_mark
from cortex.jobs.inputs.files import MAX_ROW_BYTES, Source, lines_of
from cortex.jobs.inputs.headers import NUMBER, has_stray_numbers, is_proven, unclear_header
from cortex.jobs.state.notes import Table
from cortex.jobs.state.records import Reading
from cortex.lib.errors import BadInput
from cortex.lib.wording import listing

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
    source: Source, reading: Reading, known: Collection[str] | None
) -> tuple[Table, Iterator[Row]]:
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
            return Table(()), iter(())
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
    return Table(columns, has_header, decimal=decimal, is_header_assumed=is_assumed), rows


def _reader(
    lines: Iterable[str], delimiter: str, is_spaced: bool, reading: Reading, *, is_strict: bool
) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if reading.has_quotes else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, skipinitialspace=is_spaced, quoting=quoting, strict=is_strict
    )


def _form(source: Source, delimiter: str, has_sep_line: bool, reading: Reading) -> _Form:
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
