"""Reads a job's CSV file as a stream of rows of text."""

from collections.abc import Collection, Iterator
from itertools import chain

from cortex.jobs.inputs.files import OpenFile, lines_of
from cortex.jobs.state.records import ReadOptions, TableSchema
from cortex.lib.table.cells import decimal_mark
from cortex.lib.table.csv_layout import Row, column_names, find_layout, is_proven_header, read_rows


def csv_rows(
    file: OpenFile, reading: ReadOptions, known: Collection[str] | None
) -> tuple[TableSchema, Iterator[Row]]:
    """Return a file's columns and its rows. Without a header, the columns are "0", "1" and so on.

    `known` has the column names that the job expects, in lower case. With None, any first row of
    words is taken for the header.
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
    lines = lines_of(file.text("strict", ""))
    rows = read_rows(lines, layout, has_header, len(columns), file.encoding)
    return TableSchema(columns, has_header, decimal=decimal, is_header_assumed=is_assumed), rows
