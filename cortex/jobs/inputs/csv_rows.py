"""Reads a job's CSV file as a stream of rows of text."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from cortex.jobs.inputs.files import OpenFile
from cortex.jobs.state.records import ReadOptions, TableSchema
from cortex.lib.table.cells import decimal_mark
from cortex.lib.table.csv_layout import Row, column_names, find_layout, is_proven_header, read_rows

_NEED_NO_ESCAPE = bytes(set(range(0x20, 0x100)) - set(b'"\\'))  # in a string of JSON


class PlainLines(Struct, frozen=True):
    """Holds rows of CSV that need no parser, as UTF-8 lines that all have the same width."""

    data: bytes  # each line ends with a line feed
    delimiter: bytes
    width: int
    count: int

    def size(self) -> int:
        """Return the number of characters in the cells."""
        return len(self.data.decode()) - self.width * self.count

    def cut(self, count: int) -> tuple["PlainLines", "PlainLines"]:
        """Return so many of the first lines, and the others."""
        rest = self.data.split(b"\n", count)[-1]
        first = replace(self, data=self.data.removesuffix(rest), count=count)
        return first, replace(self, data=rest, count=self.count - count)

    def encoded(self) -> bytes:
        """Return a JSON array of each row's cells, with commas between the arrays."""
        return b'["%b"]' % self.data[:-1].replace(self.delimiter, b'","').replace(b"\n", b'"],["')

    def rows(self) -> list[Row]:
        """Return each row as a list of its cells."""
        return [x.split(self.delimiter.decode()) for x in self.data.decode().split("\n")[:-1]]


def csv_rows(
    file: OpenFile, reading: ReadOptions, known: Collection[str] | None, *, in_blocks: bool = False
) -> tuple[TableSchema, Iterator[Row | PlainLines]]:
    """Return a file's columns and its rows. Without a header, the columns are "0", "1" and so on.

    `known` has the column names that the job expects, in lower case. With None, any first row of
    words is taken for the header. With `in_blocks`, runs of plain lines come as `PlainLines`,
    which is several times as quick.
    """
    has_header = reading.has_header is not False
    layout = find_layout(
        file.head,
        file.is_all_in_head,
        delimiter=reading.delimiter,
        usual="\t" if ".tsv" in file.name.lower() else ",",
        has_titles=has_header,
        has_quotes=reading.has_quotes,
    )
    if layout is None:
        return TableSchema(()), iter(())
    columns = column_names(layout, reading.has_header, file.head.startswith('"'))
    is_assumed = False
    if reading.has_header is None and known is not None:
        is_assumed = not is_proven_header(columns, layout.rows[1:], known)
    decimal = reading.decimal or decimal_mark(chain(*layout.rows[has_header:]), layout.delimiter)
    shortcut = None
    if in_blocks and layout.delimiter.isascii() and not layout.is_spaced:
        shortcut = partial(_as_plain_lines, layout.delimiter.encode(), len(columns))
    rows = read_rows(file.blocks(), layout, has_header, len(columns), file.encoding, shortcut)
    return TableSchema(columns, has_header, decimal=decimal, is_header_assumed=is_assumed), rows


def _as_plain_lines(delimiter: bytes, width: int, block: str) -> tuple[PlainLines, int] | None:
    """Return a block's rows and their number, or None if a line needs a CSV parser.

    One does if it is blank, has another width, or has a quote or a character that JSON escapes.
    """
    data = block.encode()
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    marks = data.translate(None, _NEED_NO_ESCAPE.replace(delimiter, b""))
    count = len(marks) // width
    if not data.endswith(b"\n") or marks != (delimiter * (width - 1) + b"\n") * count:
        return None
    if re.search(b"\n[ %b]*\n" % re.escape(delimiter), b"\n" + data):
        return None
    return PlainLines(data, delimiter, width, count), count
