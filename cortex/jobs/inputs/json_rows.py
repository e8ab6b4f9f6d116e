"""Splits JSON into rows: lines, an array's items, or values that follow one another.

A row stays text here. So a line that is not JSON fails later, and alone.
"""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from cortex.jobs.inputs.files import HEAD_BYTES, MAX_ROW_BYTES, RowTooLarge, Source, lines_of
from cortex.lib.errors import BadInput

_BLANK = " \t\r\n\ufeff\x1a"  # files that were joined may have the last two in the middle
_SPACE = re.compile(f"[{_BLANK}]*")
_RUNS_ON = re.compile("[0-9-]")  # or 007 would be three rows
_MARGIN = 16  # a value that is cut short fails, or ends early, this near to the cut
_decode = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode


def json_rows(source: Source) -> Iterator[str]:
    first, rest = [*re.split("[\r\n]", source.head.lstrip(_BLANK), maxsplit=1), ""][:2]
    first, has_more = first.rstrip(_BLANK), bool(rest.strip(_BLANK))
    text, is_value = source.text("surrogateescape", None), _is_value(first)
    if source.format == "values":
        if is_value:
            return chain.from_iterable(map(_values_in, _lines(text)))
        return _Scanner(text).values()
    if source.format == "jsonl":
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
    try:
        return [line] if _is_value(line) else list(_Scanner(io.StringIO(line)).values())
    except BadInput:
        return [line]


class _Scanner:
    """Past a fault in a value of several lines, nothing tells where the next one starts."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text, self._at, self._line, self._is_at_end = "", 0, 1, False

    def values(self) -> Iterator[str]:
        while self._next():
            value = self._value()
            if value[-1].isdigit() and _RUNS_ON.match(self._text, self._at):
                raise self._error("it is no number; text needs double quotes")
            yield value

    def items(self) -> Iterator[str]:
        self._next()
        self._at += 1
        while self._next() != "]":
            yield self._value()
            if (mark := self._next()) == ",":
                self._at += 1
            elif mark != "]":
                raise self._error("expected , or ]" if mark else "the array is not closed")
        self._at += 1
        if self._next():
            raise self._error("more follows the array; for a row on each line, name it .jsonl")

    def _next(self) -> str:
        """The first character that is no space."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or self._is_at_end:
                return self._text[self._at : self._at + 1]
            self._read()

    def _value(self) -> str:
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
