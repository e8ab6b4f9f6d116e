"""Reads the tables that pandas' `to_json` writes as one object, in each of its orients."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

ORIENT_FORMS = {
    "columns": '{"column": {"label": value}} or {"column": [value]}',
    "index": '{"label": {"column": value}}',
    "split": '{"columns": [...], "data": [[...]]}',
    "table": '{"schema": {...}, "data": [{...}]}',
}

TableParts = tuple[list[str], Sequence[Any], list[list[Any]]]  # column names, row labels and rows


def named_orient(value: Mapping[str, Any]) -> str | None:
    """Return "table" or "split" if an object has the keys of that orient."""
    if isinstance(value.get("data"), list):
        if value.keys() == {"schema", "data"} and isinstance(value["schema"], dict):
            return "table"
        if {"data"} < value.keys() <= {"columns", "name", "index", "data"}:
            return "split"
    return None


def read_orient(document: Any, orient: str) -> TableParts:
    """Return the table in a parsed document. Raises ValueError if it is not in that orient."""
    readers = {"columns": _by_column, "index": _by_label, "split": _split, "table": _with_schema}
    try:
        return readers[orient](document)
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"expected {ORIENT_FORMS[orient]}") from None


def _by_column(document: dict[str, Any]) -> TableParts:
    columns = [dict(enumerate(x)) if isinstance(x, list) else x for x in document.values()]
    labels = list(dict.fromkeys(chain.from_iterable(x.keys() for x in columns)))
    return list(document), labels, [[x[label] for x in columns] for label in labels]


def _by_label(document: dict[str, Any]) -> TableParts:
    records = [x if isinstance(x, dict) else {"0": x} for x in document.values()]
    names = list(dict.fromkeys(chain.from_iterable(records)))
    return names, list(document), [list(map(x.get, names)) for x in records]


def _split(document: dict[str, Any]) -> TableParts:
    rows = document["data"]
    labels = document.get("index", range(len(rows)))
    if "columns" not in document:  # a Series
        return [str(document["name"] or 0)], labels, [[x] for x in rows]
    if not all(isinstance(x, list) for x in (document["columns"], *rows)):
        raise TypeError
    return list(map(str, document["columns"])), labels, rows


def _with_schema(document: dict[str, Any]) -> TableParts:
    """Read `orient="table"`, where an index with no name is a field called `index`."""
    names, records = [str(x["name"]) for x in document["schema"]["fields"]], document["data"]
    if document["schema"].get("primaryKey") == ["index"]:
        names.remove("index")
    labels = [x.get("index", at) for at, x in enumerate(records)]
    return names, labels, [list(map(x.get, names)) for x in records]
