"""Reads the JSON documents in which pandas' `to_json` writes a whole table."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from cortex.jobs.inputs.files import RowTooLarge, Source
from cortex.jobs.inputs.json_rows import json_rows
from cortex.jobs.state.notes import Table
from cortex.jobs.state.records import Orient
from cortex.lib.errors import BadInput, InputError

_LIKE_A_TABLE = re.compile(r'\s*\{\s*("(columns|schema)"|"[^"]*"\s*:\s*\{)')
_EXPECTED = {
    "columns": '{"column": {"label": value}} or {"column": [value]}',
    "index": '{"label": {"column": value}}',
    "split": '{"columns": [...], "data": [[...]]}',
    "table": '{"schema": {...}, "data": [{...}]}',
}

Parts = tuple[list[str], Sequence[Any], list[list[Any]]]  # column names, row labels and rows


def has_several_values(source: Source) -> bool:
    """Tell whether a JSON file holds values one after another, and not one array or object."""
    is_array = source.format == "json" and source.head.lstrip().startswith("[")
    return not is_array and len(list(islice(json_rows(source), 2))) == 2


def refuse_whole_table(
    source: Source, rows: Iterator[str], is_shard: Callable[[], bool]
) -> Iterator[str]:
    """Return the rows, unless the file's only value looks like a table. Raises BadInput.

    `is_shard` tells whether the job's other files show that each value is a row.
    """
    try:
        first = list(islice(rows, 2))
    except RowTooLarge as error:
        if _LIKE_A_TABLE.match(source.head):
            raise BadInput(f'{error}; write a table with to_json(orient="records")') from None
        raise
    value: Any = _parsed(first[0]) if len(first) == 1 else None
    is_object = isinstance(value, dict) and source.head.lstrip().startswith("{")  # in no array
    if is_object and (flags := _flags_for(value)) and not is_shard():
        raise BadInput(
            f"it is one object that looks like a table from pandas; say {flags}, "
            "or --orient records if it is one row"
        )
    is_records = isinstance(value, list) and value and type(value[0]) is dict
    if source.format == "jsonl" and is_records and not is_shard():
        raise BadInput(
            "its only line is an array of objects; say --orient records if they are the rows, "
            "or --input-format jsonl if it is one row"
        )
    return chain(first, rows)


def table_rows(
    values: Iterator[str], orient: Orient, wanted: Collection[str]
) -> tuple[Table, Iterator[Sequence[Any]]]:
    """Return the table in a file's only JSON value. Its labels are a column `index`, if wanted."""
    from cortex.lib.tensor.json_reader import read_json  # needs NumPy

    texts = list(islice(values, 2))
    readers = {"columns": _by_column, "index": _by_label, "split": _split, "table": _with_schema}
    try:
        (text,) = texts
        read_json(text.encode(errors="surrogateescape"))  # a worker must be able to read each value
        names, labels, rows = readers[orient](_parsed(text))
        if names and "index" in wanted and "index" not in names:
            names, rows = [*names, "index"], [[*x, y] for x, y in zip(rows, labels, strict=True)]
    except InputError as error:
        raise BadInput(error.message) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadInput(f"with --orient {orient}, expected one {_EXPECTED[orient]}") from None
    return Table(tuple(names), is_text=False), iter(rows)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _flags_for(value: dict[str, Any]) -> str | None:
    """Return the flags for the orients that the object may be in, if there are any."""
    if isinstance(value.get("data"), list):
        if value.keys() == {"schema", "data"}:
            return "--orient table"
        if {"data"} < value.keys() <= {"columns", "name", "index", "data"}:
            return "--orient split"
    inner = [tuple(x) if isinstance(x, dict) else None for x in value.values()]
    is_grid = len(set(inner)) == 1 and inner[0] is not None
    if value and all(map(str.isdecimal, value)) and not is_grid:  # a Series
        return "--orient index"
    return "--orient columns, which is its default, or --orient index" if is_grid else None


def _by_column(document: dict[str, Any]) -> Parts:
    columns = [dict(enumerate(x)) if isinstance(x, list) else x for x in document.values()]
    labels = list(dict.fromkeys(chain.from_iterable(x.keys() for x in columns)))
    return list(document), labels, [[x[label] for x in columns] for label in labels]


def _by_label(document: dict[str, Any]) -> Parts:
    records = [x if isinstance(x, dict) else {"0": x} for x in document.values()]
    names = list(dict.fromkeys(chain.from_iterable(records)))
    return names, list(document), [list(map(x.get, names)) for x in records]


def _split(document: dict[str, Any]) -> Parts:
    rows = document["data"]
    labels = document.get("index", range(len(rows)))
    if "columns" not in document:  # a Series
        return [str(document["name"] or 0)], labels, [[x] for x in rows]
    if not all(isinstance(x, list) for x in (document["columns"], *rows)):
        raise TypeError
    return list(map(str, document["columns"])), labels, rows


def _with_schema(document: dict[str, Any]) -> Parts:
    """Read `orient="table"`, where an index with no name is a field called `index`."""
    names, records = [str(x["name"]) for x in document["schema"]["fields"]], document["data"]
    if document["schema"].get("primaryKey") == ["index"]:
        names.remove("index")
    labels = [x.get("index", at) for at, x in enumerate(records)]
    return names, labels, [list(map(x.get, names)) for x in records]
