"""Parses protobuf's text format into dicts.

Unlike protobuf's own parser, this one is quick to import and needs no schema, so a caller sees
unknown fields and can name them.
"""

import re
from typing import Any

from cortex.lib.errors import SpecError
from cortex.lib.wording import quote

MAX_DEPTH = 64

_GAP = re.compile(r"(?:\s|#[^\r\n]*)*")
_TOKEN = re.compile(r"""[\w.+/-]+|"(?:[^"\\\r\n]|\\.)*"|'(?:[^'\\\r\n]|\\.)*'|[:,;{}<>\[\]]|\Z""")
_WORD = re.compile(r"[\w.+/-]+")
_ESCAPE = re.compile(
    rb"\\(?:([0-3]?[0-7]{1,2})|[xX]([0-9a-fA-F]{1,2})|(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(.))"
)
_ESCAPED = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_CLOSERS = {"{": "}", "<": ">"}


class TextMessage(dict[str, Any]):
    """Maps each field's name, in lower case, to text or a message, or a list if it is repeated."""

    line = 1  # where the message starts in the text


def read_text_format(source: str, text: str) -> TextMessage:
    """Parse the text of the file named `source`. Raises SpecError."""
    return _TextParser(source, text).message("", 0)


def first_word(text: str) -> str:
    """Return the first field's name in lower case, or "" if the text starts with no word."""
    return match[0].lower() if (match := _WORD.match(text, _after_gap(text, 0))) else ""


class _TextParser:
    """Reads text by recursive descent, with one token of lookahead."""

    def __init__(self, source: str, text: str) -> None:
        self._source, self._text = source, text
        self._token, self._end, self._line = "", 0, 1
        self._take()

    def message(self, closer: str, depth: int) -> TextMessage:
        """Read fields up to the token `closer`, which is "" for the end of the file."""
        if depth > MAX_DEPTH:
            raise self._error(f"nested more than {MAX_DEPTH} levels deep")
        message, fields = TextMessage(), dict[str, list[object]]()
        message.line = self._line
        if closer:
            self._take()
        while not self._skip(closer):
            name = self._name(closer)
            self._skip(":")
            fields.setdefault(name, []).extend(self._values(name, depth))
            if self._token in (",", ";"):
                self._take()
        message.update({name: x[0] if len(x) == 1 else x for name, x in fields.items()})
        return message

    def _name(self, closer: str) -> str:
        is_extension = self._skip("[")
        if not _WORD.fullmatch(self._token):
            raise self._expected(f'a field\'s name or "{closer}"' if closer else "a field's name")
        name = self._take().lower()
        if is_extension and not self._skip("]"):
            raise self._expected('"]"')
        return name

    def _values(self, name: str, depth: int) -> list[object]:
        if not self._skip("["):
            return [self._value(name, depth)]
        values = []
        while not self._skip("]"):
            values.append(self._value(name, depth))
            if not self._skip(",") and self._token != "]":
                raise self._expected('"," or "]"')
        return values

    def _value(self, name: str, depth: int) -> object:
        if self._token in _CLOSERS:
            return self.message(_CLOSERS[self._token], depth + 1)
        if _WORD.fullmatch(self._token):
            return self._take()
        pieces = []
        try:
            while self._token.startswith(('"', "'")):
                pieces.append(_ESCAPE.sub(_unescaped, self._token[1:-1].encode()))
                self._take()
        except ValueError:
            raise self._error(f"{name} has an unknown escape; write a backslash as \\\\") from None
        if not pieces:
            raise self._expected(f"a value for {quote(name)}")
        return b"".join(pieces).decode(errors="replace")

    def _skip(self, token: str) -> bool:
        """Take the next token if it is this one, and return whether it was."""
        if is_next := self._token == token:
            self._take()
        return is_next

    def _take(self) -> str:
        """Return the next token, and read the one after it."""
        start = _after_gap(self._text, self._end)
        self._line += self._text.count("\n", self._end, start)
        if (match := _TOKEN.match(self._text, start)) is None:
            if (character := self._text[start]) in "\"'":
                raise self._error("a string is not closed on its line")
            hint = "; use straight quotes" if character in "\u2018\u2019\u201c\u201d" else ""
            raise self._error(f"unexpected {quote(character)}{hint}")
        taken, self._token, self._end = self._token, match[0], match.end()
        return taken

    def _expected(self, what: str) -> SpecError:
        got = quote(self._token) if self._token else "the end of the file"
        return self._error(f"expected {what}, got {got}")

    def _error(self, problem: str) -> SpecError:
        return SpecError(f"{self._source}:{self._line}: {problem}")


def _after_gap(text: str, start: int) -> int:
    """Return the index after any white space and comments at `start`."""
    return gap.end() if (gap := _GAP.match(text, start)) else start


def _unescaped(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, code_point, letter = match.groups()
    if code_point:
        return chr(int(code_point[1:], 16)).encode()
    if letter is None:
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
    if letter[0] not in _ESCAPED:
        raise ValueError(letter)
    return bytes([_ESCAPED[letter[0]]])
