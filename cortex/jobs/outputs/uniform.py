"""Splits lines of results into columns with one regular expression, if they all have one shape.

A model's results do. This is several times as quick as building each line's objects.
"""

import re
from contextlib import suppress
from typing import Any, cast

import msgspec

from cortex.jobs.outputs.values import ColumnKey, Digits, exact_json, is_spread

_MAX_CELLS = 1000  # in a line
_TEXT = r'"([^"\\]*)"'
_NUMBER = r"([-0-9][^,\]}]*)"
_BOOLEAN, _NULL = "(true|false)", "(null)"
_NUMBERS = r"(\[[-+0-9.eE,]*\])"
_ERROR = r'"error":("[^"\\]*(?:\\.[^"\\]*)*")'
_PATTERNS = {str: _TEXT, int: _NUMBER, Digits: _NUMBER, bool: _BOOLEAN, type(None): _NULL}

# The rows' numbers, the columns and the errors of some lines.
LineColumns = tuple[list[Any], dict[ColumnKey, list[Any]], list[str | None]]


def split_uniform(lines: list[bytes], keep: tuple[str, ...], *, typed: bool) -> LineColumns | None:
    """Return the lines as columns, or None if they differ in shape.

    Unless the columns are to be `typed`, numbers stay text.
    """
    first = next((line for line in map(exact_json.decode, lines) if "result" in line), None)
    if first is None:
        return None
    shape = _Shape(typed)
    kept = "".join(f"{_key(name)}{shape.pattern(first[name], name)}," for name in keep)
    result = shape.pattern(first["result"], ())
    if len(shape.cells) > _MAX_CELLS:
        return None
    pattern = rf'\{{"row":([0-9]+),{kept}(?:"result":{result}|{_ERROR})\}}$'
    if len(found := re.findall(pattern, b"\n".join(lines).decode(), re.MULTILINE)) != len(lines):
        return None
    rows, *texts, errors = map(list, zip(*found, strict=True))
    failed = [at for at, error in enumerate(errors) if error]
    columns = {}
    for (key, cell), column in zip(shape.cells.items(), texts, strict=True):
        is_json = cell != _TEXT and (typed or cell != _NUMBER)
        for at in () if key in keep else failed:
            column[at] = "null" if is_json else None
        columns[key] = _decode(column) if is_json else column
    messages = [msgspec.json.decode(x) if x else None for x in errors]
    return _decode(rows) if typed else rows, columns, messages


class _Shape:
    """Builds the pattern of a line, with a group for each cell."""

    def __init__(self, typed: bool) -> None:
        self._typed = typed
        self.cells: dict[ColumnKey, str] = {}  # each one's pattern

    def pattern(self, value: Any, key: ColumnKey) -> str:
        """Return the pattern for values like this one. For some values, it matches nothing."""
        if isinstance(key, tuple) and type(value) is dict and value:
            members = (_key(name) + self.pattern(x, (*key, name)) for name, x in value.items())
            return rf"\{{{','.join(members)}\}}"
        if isinstance(key, tuple) and type(value) is list and is_spread(value, typed=self._typed):
            items = (self.pattern(x, (*key, str(at))) for at, x in enumerate(value))
            return rf"\[{','.join(items)}\]"
        # In CSV, the next line's list may be short enough to spread.
        self.cells[key] = _PATTERNS.get(type(value), _NUMBERS if self._typed else _NULL)
        return self.cells[key]


def _key(name: str) -> str:
    return re.escape(msgspec.json.encode(name).decode()) + ":"


def _decode(cells: list[str]) -> list[Any]:
    """Return the values of JSON texts, with floats if those are written back just the same."""
    text = f"[{','.join(cells)}]".encode()
    with suppress(msgspec.DecodeError):
        if msgspec.json.encode(values := msgspec.json.decode(text)) == text:
            return cast(list[Any], values)
    return cast(list[Any], exact_json.decode(text))
