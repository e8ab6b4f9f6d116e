"""Splits JSON into rows: lines, an array's items, values in sequence, or a table from pandas.

A row stays text here, so a line that is not JSON fails in the runner, and by itself.
"""

import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

from cortex.jobs.inputs.files import OpenFile, RowTooLarge, lines_of
from cortex.jobs.state.records import Orient, TableSchema
from cortex.lib.errors import BadInput, InputError
from cortex.lib.table.csv_layout import HEAD_BYTES, MAX_ROW_BYTES
from cortex.lib.table.orients import ORIENT_FORMS, named_orient, read_orient

_BLANK = " \t\r\n\ufeff\x1a"  # joined files may have byte order and end marks in the middle
_SPACE = re.compile(f"[{_BLANK}]*")
_NUMBER_START = re.compile("[0-9-]")  # must not follow a digit, or 007 would be three rows
_MARGIN = 16  # a value that is cut short fails, or ends early, this near to the cut
# This decoder only finds where a value ends, so numbers need not be converted.
_decode = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode
_LIKE_A_TABLE = re.compile(r'\s*\{\s*("(columns|schema)"|"[^"]*"\s*:\s*\{)')


def json_rows(file: OpenFile) -> Iterator[str]:
    """Yield each row's text. The file's first line shows whether it has a row on each line."""
    first, rest = [*re.split("[\r\n]", file.head.lstrip(_BLANK), maxsplit=1), ""][:2]
    first, has_more = first.rstrip(_BLANK), bool(rest.strip(_BLANK))
    text, is_value = file.text("surrogateescape", None), _is_value(first)
    if file.format == "values":
        if is_value:
            return chain.from_iterable(map(_values_in, _lines(text)))
        return _Scanner(text).values()
    if file.format == "jsonl":
        is_lines = not (first in ("[", "{") or (first[:1] == "[" and first[-1] == ","))
    else:
        is_lines = is_value and (has_more or first[0] != "[")
    if is_lines:
        return _lines(text)
    return _Scanner(text).items() if first.startswith("[") else _Scanner(text).values()


def _is_value(text: str) -> bool:
    try:
        return _decode(text)[1] == len(text)
    except (ValueError, RecursionError):
        return False


def _lines(text: IO[str]) -> Iterator[str]:
    return filter(None, (line.strip(_BLANK) for line in lines_of(text)))


def _values_in(line: str) -> list[str]:
    """Return the values on a line, or the line itself if it is malformed."""
    try:
        return [line] if _is_value(line) else list(_Scanner(io.StringIO(line)).values())
    except BadInput:
        return [line]


class _Scanner:
    """Reads JSON values that may span lines from a stream.

    A syntax error raises BadInput, as nothing then shows where the next value starts.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text, self._at, self._line, self._is_at_end = "", 0, 1, False

    def values(self) -> Iterator[str]:
        """Yield the values that follow one another."""
        while self._peek():
            value = self._value()
            if value[-1].isdigit() and _NUMBER_START.match(self._text, self._at):
                raise self._error("it is no number; text needs double quotes")
            yield value

    def items(self) -> Iterator[str]:
        """Yield the items of the array that is the stream's only value."""
        self._peek()
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            if (mark := self._peek()) == ",":
                self._at += 1
            elif mark != "]":
                raise self._error("expected , or ]" if mark else "the array is not closed")
        self._at += 1
        if self._peek():
            raise self._error("more follows the array; for a row on each line, name it .jsonl")

    def _peek(self) -> str:
        """Skip any space, and return the next character, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or self._is_at_end:
                return self._text[self._at : self._at + 1]
            self._read()

    def _value(self) -> str:
        """Return the next value's text, reading on until it is known to be whole."""
        while True:
            sure = len(self._text) + (1 if self._is_at_end else -_MARGIN)
            try:
                if (end := _decode(self._text, self._at)[1]) < sure:
                    value, self._at = self._text[self._at : end], end
                    return value.replace("\n", " ")
            except json.JSONDecodeError as error:
                if self._is_at_end or (error.pos < sure and "Unterminated" not in error.msg):
                    self._at = error.pos
                    raise self._error(error.msg.lower().removesuffix(" at")) from None
            except RecursionError:
                raise self._error("it is nested too deeply") from None
            if len(self._text) - self._at > MAX_ROW_BYTES:
                raise self._error("a row is over the limit of 64 MiB", RowTooLarge)
            self._read()

    def _read(self) -> None:
        self._line += self._text.count("\n", 0, self._at)
        rest = self._text[self._at :]
        more = self._stream.read(max(HEAD_BYTES, len(rest)))
        self._text, self._at, self._is_at_end = rest + more, 0, not more

    def _error(self, problem: str, kind: type[BadInput] = BadInput) -> BadInput:
        line = self._line + self._text.count("\n", 0, self._at)
        if self._text.startswith(("//", "/*", "#", "```"), self._at):
            problem += "; JSON has no comments or Markdown fences, so remove that one"
        return kind(f"malformed JSON at line {line}: {problem}")


def has_several_values(file: OpenFile) -> bool:
    """Tell whether a JSON file holds values one after another, and not one array or object."""
    is_array = file.format == "json" and file.head.lstrip().startswith("[")
    return not is_array and len(list(islice(json_rows(file), 2))) == 2


def refuse_whole_table(
    file: OpenFile, rows: Iterator[str], is_shard: Callable[[], bool]
) -> Iterator[str]:
    """Return the rows, unless the file's only value looks like a table. Raises BadInput.

    `is_shard` tells whether the job's other files show that each value is a row.
    """
    try:
        first = list(islice(rows, 2))
    except RowTooLarge as error:
        if _LIKE_A_TABLE.match(file.head):
            raise BadInput(f'{error}; write a table with to_json(orient="records")') from None
        raise
    value: Any = _parsed(first[0]) if len(first) == 1 else None
    is_object = isinstance(value, dict) and file.head.lstrip().startswith("{")  # not an item
    if is_object and (flags := _flags_for(value)) and not is_shard():
        raise BadInput(
            f"it is one object that looks like a table from pandas; say {flags}, "
            "or --orient records if it is one row"
        )
    is_records = isinstance(value, list) and value and type(value[0]) is dict
    if file.format == "jsonl" and is_records and not is_shard():
        raise BadInput(
            "its only line is an array of objects; say --orient records if they are the rows, "
            "or --input-format jsonl if it is one row"
        )
    return chain(first, rows)


def table_rows(
    values: Iterator[str], orient: Orient, wanted: Collection[str]
) -> tuple[TableSchema, Iterator[Sequence[Any]]]:
    """Return the table that pandas' `to_json` has written as a file's only value.

    The row labels become a column `index` if `wanted` has that name. Raises BadInput.
    """
    from cortex.lib.tensor.json_codec import read_json  # imports NumPy

    texts = list(islice(values, 2))
    try:
        (text,) = texts
        read_json(text.encode(errors="surrogateescape"))  # a worker must be able to read each value
        names, labels, rows = read_orient(_parsed(text), orient)
        if names and "index" in wanted and "index" not in names:
            names, rows = [*names, "index"], [[*x, y] for x, y in zip(rows, labels, strict=True)]
    except InputError as error:
        raise BadInput(error.message) from None
    except ValueError:
        raise BadInput(f"with --orient {orient}, expected one {ORIENT_FORMS[orient]}") from None
    return TableSchema(tuple(names), is_text=False), iter(rows)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _flags_for(value: dict[str, Any]) -> str | None:
    """Return the flags for the orients that the object may be in, if there are any."""
    if orient := named_orient(value):
        return f"--orient {orient}"
    inner = [tuple(x) if isinstance(x, dict) else None for x in value.values()]
    is_grid = len(set(inner)) == 1 and inner[0] is not None
    if value and all(map(str.isdecimal, value)) and not is_grid:  # a Series
        return "--orient index"
    return "--orient columns, which is its default, or --orient index" if is_grid else None
