"""Splits the CSV of a request into its header and rows, and tells whether it has a header."""

import io
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import BadInput, InputError, TooLarge
from cortex.lib.table.cells import MISSING
from cortex.lib.table.csv_layout import (
    HEAD_BYTES,
    CsvLayout,
    Row,
    column_names,
    find_layout,
    has_sep_line,
    has_typed_cell,
    is_proven_header,
    read_rows,
)
from cortex.lib.wording import listing

MAX_CELLS = 4_000_000  # each becomes a Python string, many times the size of a short one

_INDEX_NAMES = ("", "Unnamed: 0")  # pandas' row labels, as written once, and as written twice
_LONG_COUNT = 4  # so many numbers that count up from 0, above fractions, are pandas' header


class CsvTable(Struct):
    """Holds the cells of CSV as text. Each row has one for every column."""

    names: Sequence[str] | None  # None: there is no header
    rows: list[Row]
    delimiter: str


class CsvBody(Struct):
    """Holds a request's CSV, which is split only once it is known what the model takes."""

    text: str
    has_header: bool | None  # what its Content-Type says
    max_cells: int

    def split(self, width: int | None, knows: Callable[[Sequence[str]], bool]) -> CsvTable:
        """Return the table, without any column of row labels. Raises InputError or TooLarge.

        `width` is how many columns a table with no header must have, if that is known. `knows`
        tells whether a row has names that the model expects.
        """
        try:
            layout = self._layout(has_titles=self.has_header is not False)
            has_header = self.has_header
            if has_header is None:
                has_header = _is_header(layout.rows[0], layout.rows[1:], knows)
            table = self._with_header(layout) if has_header else self._without_header(width)
        except BadInput as error:
            raise InputError(f"the CSV: {without_flags(str(error))}") from None
        if not table.rows:
            raise InputError("the CSV has no rows")
        return table

    def _layout(self, *, has_titles: bool, delimiter: str | None = None) -> CsvLayout:
        head, is_whole = self.text[:HEAD_BYTES], len(self.text) <= HEAD_BYTES
        if not (layout := find_layout(head, is_whole, delimiter=delimiter, has_titles=has_titles)):
            raise InputError("the CSV has no rows")
        return layout

    def _with_header(self, layout: CsvLayout) -> CsvTable:
        names = column_names(layout, True, self.text.startswith('"'))
        rows = self._rows(layout, True, len(names))
        kept = [at for at, name in enumerate(names) if name not in _INDEX_NAMES]
        if not kept:
            raise InputError("the CSV's header has no names")
        if len(kept) < len(names):
            rows = [[row[at] for at in kept] for row in rows]
        return CsvTable([names[at] for at in kept], rows, layout.delimiter)

    def _without_header(self, width: int | None) -> CsvTable:
        """Read every line as a row, as one that is skipped would shift the answers."""
        layout = self._layout(has_titles=False, delimiter="," if width == 1 else None)
        layout = replace(layout, before=int(has_sep_line(self.text)))
        rows = self._rows(layout, False, width or len(layout.rows[0]))
        return CsvTable(None, rows, layout.delimiter)

    def _rows(self, layout: CsvLayout, has_header: bool, width: int) -> list[Row]:
        text, limit = self.text, min(self.max_cells, MAX_CELLS)
        lines = max(text.count("\n"), text.count("\r"))
        json_values = text.count("[") + text.count("{")  # a cell may hold any number of them
        if lines + text.count(layout.delimiter) + json_values > limit:
            raise TooLarge(f"the CSV has more than {limit:,} cells; send fewer rows, or run a job")
        rows = list(read_rows(io.StringIO(text, newline=""), layout, has_header, width, "utf-8"))
        for at, row in enumerate(rows):
            if len(row) != width:
                wanted = "the header has" if has_header else "with no header, the model takes"
                raise InputError(f"row {at} of the CSV has {len(row)} cells, and {wanted} {width}")
        return rows


def without_flags(message: str) -> str:
    """Return an error's message without the advice at its end, if that names a flag of jobs."""
    cause, _, advice = message.rpartition("; ")
    return cause if cause and " --" in advice else message


def _is_header(first: Row, rows: list[Row], knows: Callable[[Sequence[str]], bool]) -> bool:
    """Tell whether a first row is a header. Raises InputError if it may as well be data."""
    names = [cell.strip() for cell in first]
    if knows(names):
        return True
    if not rows:
        return False
    named = [at for at, name in enumerate(names) if name.lower() not in MISSING]
    words = [names[at] for at in named]
    below = [[row[at] for at in named] for row in rows if len(row) >= len(names)]
    if words == list(map(str, range(len(words)))) and len(words) == len(names) - (not names[0]):
        are_fractions = not any(cell.isdecimal() for row in below for cell in row)
        has_labels = not names[0] and [row[0] for row in rows] == list(map(str, range(len(rows))))
        if (len(words) >= _LONG_COUNT and are_fractions) or (has_labels and len(rows) > 1):
            return True
    elif has_typed_cell(words) or not words:
        return False
    else:
        try:
            if is_proven_header(words, below, ()):
                return True
        except BadInput:  # it looks like data
            return False
    raise InputError(
        f"the CSV's first row, {listing(names)}, may be names or data; add `; header=present` or "
        "`; header=absent` to the Content-Type"
    )
