"""Parses a YAML, JSON or msgpack file, and makes errors that name a value's line in it."""

import json
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from cortex.lib.errors import SpecError
from cortex.lib.storage.local import translate_os_errors

MAX_BYTES = 1024**2
MAX_DEPTH = 64
MAX_VALUES = 200_000

KeyPath = tuple[Hashable, ...]  # the keys and list indexes that lead to a value

_MSGPACK_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}  # the bytes that a msgpack map starts with


class Document(Struct, frozen=True):
    """Holds a parsed file, or the keys that a target with no such file implies."""

    source: str  # its name in errors
    value: Any
    text: str = ""  # the file's text, in which errors find their lines
    is_model_list: bool = False  # made from another server's list of models, which may be empty
    ignored_keys: tuple[str, ...] = ()  # the keys in such a list that are not acted on

    @classmethod
    def read(cls, source: str, path: Path) -> "Document":
        """Read and parse a local file. Raises StartError."""
        with translate_os_errors(path), path.open("rb") as file:
            return cls.parse(source, file.read(MAX_BYTES + 1))

    @classmethod
    def parse(cls, source: str, data: bytes) -> "Document":
        """Parse a file, whose format is told from its content: stored specs have any name."""
        if len(data) > MAX_BYTES:
            raise SpecError(f"{source}: a spec is at most 1 MiB; is this the right file?")
        try:
            if data and data[0] in _MSGPACK_MAPS:
                document = cls(source, msgspec.msgpack.decode(data))
            else:
                text = data.decode(json.detect_encoding(data))
                document = cls(source, _parse_text(source, text), text)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise SpecError(f"{source}:{line}: this is not UTF-8; save the file as UTF-8") from None
        except RecursionError:
            raise SpecError(f"{source}: nested more than {MAX_DEPTH} levels deep") from None
        except (ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError) as error:
            # PyYAML raises these built-in errors for a value with a wrong tag, as in !!int x.
            raise SpecError(f"{source}: cannot be read: {error}") from None
        _check_bounds(source, document.value)
        return document

    def error(self, path: KeyPath, message: str) -> SpecError:
        """Return an error that starts with the file's name and the line of the value at `path`."""
        line, _ = self._locate(path)
        return SpecError(f"{self.source}{f':{line}' if line else ''}: {message}")

    def spelling(self, path: KeyPath) -> str | None:
        """Return a scalar as it was typed, such as `1.10`, which parses as 1.1."""
        return self._locate(path)[1]

    def _locate(self, path: KeyPath) -> tuple[int | None, str | None]:
        from cortex.lib.yaml_text import locate  # PyYAML is slow to import

        return locate(self.text, path)


def _parse_text(source: str, text: str) -> object:
    named_json = source.lower().endswith(".json")
    if named_json or text.lstrip().startswith(("{", "[")):
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if named_json:
                raise SpecError(f"{source}:{error.lineno}: malformed JSON: {error.msg}") from None
    from cortex.lib.yaml_text import read_yaml  # PyYAML is slow to import

    return read_yaml(source, text)


def _check_bounds(source: str, value: object) -> None:
    """Refuse a huge or endless value. With YAML's aliases, a small file can expand to one."""
    pending, count = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        if isinstance(item, dict | list | tuple):
            count += len(item)
            if depth >= MAX_DEPTH:
                raise SpecError(f"{source}: nested more than {MAX_DEPTH} levels deep")
            if count > MAX_VALUES:
                raise SpecError(f"{source}: holds more than {MAX_VALUES:,} values")
            children = item.values() if isinstance(item, dict) else item
            pending.extend((child, depth + 1) for child in children)
