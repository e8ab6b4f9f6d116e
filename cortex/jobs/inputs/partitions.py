"""Adds columns to rows from the names of the folders that they lie in, such as `city=Paris`.

A file's own column of that name wins. The type is that of `--type`, else the one that pandas noted
in a Parquet file, else a number or boolean only if all values are plainly so. In CSV, the values
are cells like any other.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from cortex.jobs.inputs.cells import BadCell, read_column
from cortex.jobs.state.records import CellType, InputFile, TableSchema
from cortex.lib.errors import BadInput
from cortex.lib.wording import quote

_NULL = "__HIVE_DEFAULT_PARTITION__"
_FORMS: dict[CellType, re.Pattern[str]] = {
    "integer": re.compile("0|-?[1-9][0-9]{0,99}"),
    "number": re.compile(r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]{0,16}[1-9])?"),
    "boolean": re.compile("(?i)true|false"),
}


def partition_of(name: str) -> dict[str, str | None]:
    """Return the values in a file's path below the input folder, with their %-escapes undone."""
    pairs = [folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder[1:]]
    try:
        texts = {unquote(k, errors="strict"): unquote(x, errors="strict") for k, x in pairs if k}
    except UnicodeError:
        raise BadInput(f"the folder of {quote(name)} has an escape that is not UTF-8") from None
    return {key: None if text == _NULL else text for key, text in texts.items()}


class Partitions:
    """Holds the partition columns of all files of a job. Each method raises BadInput."""

    def __init__(self, files: Sequence[InputFile], given: Mapping[str, CellType]) -> None:
        texts: dict[str, set[str | None]] = {}
        for file in files:
            for name, text in file.partition.items():
                texts.setdefault(name, set()).add(text)
        self.types = {name: _type_of(each) for name, each in texts.items()}
        self._given = {name.casefold(): kind for name, kind in given.items()}

    def in_table(
        self,
        file: InputFile,
        table: TableSchema,
        rows: Iterator[Any],
        noted: Mapping[str, CellType],
    ) -> tuple[TableSchema, Iterator[Any]]:
        """Append the columns that the file lacks. `noted` has the types that the file records."""
        names, width = [x for x in self.types if x not in table.columns], len(table.columns)
        if not (names and width):
            return table, rows
        if table.is_text:
            cells = [file.partition.get(name) or "" for name in names]
        else:
            cells = [self._value(file, name, noted) for name in names]
        table = replace(table, columns=(*table.columns, *names), implied=(*table.implied, *names))
        return table, ([*row, *cells] if len(row) >= width else row for row in rows)

    def in_objects(self, file: InputFile, rows: Iterator[str]) -> Iterator[str]:
        """Add the keys to each row that is a JSON object. Its own key comes last, and wins."""
        if not self.types:
            return rows
        start = json.dumps({name: self._value(file, name, {}) for name in self.types})[:-1]

        def extended(row: str) -> str:
            return start + "," * (not row[1:].lstrip().startswith("}")) + row[1:]

        return (extended(row) if row.startswith("{") else row for row in rows)

    def _value(self, file: InputFile, name: str, noted: Mapping[str, CellType]) -> Any:
        kind = self._given.get(name.casefold()) or noted.get(name) or self.types[name]
        if (text := file.partition.get(name)) is None or kind == "text":
            return text
        if isinstance(value := read_column([text], kind, ".")[0], BadCell):
            raise BadInput(f"column {quote(name)}: {value.problem}; or set its type with --type")
        return value


def _type_of(texts: set[str | None]) -> CellType:
    """Return the type in which every value is written as its folder has it, so 007 is text."""
    filled = [x for x in texts if x is not None]
    return next((x for x, form in _FORMS.items() if all(map(form.fullmatch, filled))), "text")
