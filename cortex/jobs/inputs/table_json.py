"""Writes rows whose cells have their own types, as in Parquet, as the JSON that a batch holds.

It is the text that the standard library writes, with NaN apart from null. A kept number goes into
the results with these digits, and a batch's length depends on them.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

import msgspec

_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 1024**2, 500
_WITHOUT_COMMAS = frozenset({int, float, bool, type(None)})  # in their JSON
_encode = json.JSONEncoder(separators=(",", ":")).encode


def rows_as_json(rows: Iterator[Sequence[Any]]) -> Iterator[str]:
    """Yield each row as a JSON array. Several are written at once, column by column."""
    count = 1
    while some := list(islice(rows, count)):
        if len(some) > 1 and len(set(map(len, some))) == 1 and some[0]:
            columns = map(_column_as_json, zip(*some, strict=True))
            texts = [f"[{cells}]" for cells in map(",".join, zip(*columns, strict=True))]
        else:
            texts = list(map(_as_json, some))
        yield from texts
        average = sum(map(len, texts)) // len(texts)
        count = min(_CHARACTERS_AT_ONCE // average + 1, _ROWS_AT_ONCE)


def _column_as_json(cells: Sequence[Any]) -> Iterable[str]:
    if not _WITHOUT_COMMAS.issuperset(map(type, cells)):
        return map(_as_json, cells)
    # msgspec is several times as quick, but differs for exponents, tiny fractions and NaN.
    text = msgspec.json.encode(cells).decode()
    if "e" in text or "0.0000" in text or text.count("null") != cells.count(None):
        text = _encode(cells)
    return text[1:-1].split(",")


def _as_json(value: Any) -> str:
    """Return a value as JSON, with every digit of a Decimal."""
    if value is None:  # for which `_encode` is slow
        return "null"
    if isinstance(value, Decimal):
        return str(value)
    try:
        return _encode(value)
    except TypeError:  # it holds a Decimal
        if isinstance(value, dict):
            return "{" + ",".join(f"{_encode(k)}:{_as_json(x)}" for k, x in value.items()) + "}"
        return f"[{','.join(map(_as_json, value))}]"
