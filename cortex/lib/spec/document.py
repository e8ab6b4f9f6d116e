"""A YAML, JSON or msgpack file, parsed, that can say on which line a value stands."""

import json
import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import yaml

from cortex.lib.errors import SpecError
from cortex.lib.wording import quote

MAX_BYTES = 1024**2
MAX_DEPTH = 64
MAX_VALUES = 200_000

KeyPath = tuple[Hashable, ...]

_MSGPACK_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, and `12:30`, `0123` and dates as the text that they are."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {quote(key.value)} is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise ValueError(f"more than {MAX_VALUES:,} values")

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
                return _TAG + "float"
            if tag == _TAG + "timestamp" or ":" in value or re.fullmatch(r"0\d+", value):
                return _TAG + "str"
        return tag


@dataclass(frozen=True)
class Document:
    source: str
    value: Any
    text: str = ""

    @classmethod
    def parse(cls, source: str, data: bytes) -> "Document":
        """The format is told from the content, since stored specs have all sorts of names."""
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
            # PyYAML lets all of the first four out of a value with a wrong explicit tag.
            raise SpecError(f"{source}: cannot be read: {error}") from None
        _check_bounds(source, document.value)
        return document

    def error(self, path: KeyPath, message: str) -> SpecError:
        line, _ = self._find(path)
        return SpecError(f"{self.source}{f':{line}' if line else ''}: {message}")

    def spelling(self, path: KeyPath) -> str | None:
        """A scalar as it was typed: `1.10`, which parses as 1.1."""
        _, node = self._find(path)
        return str(node.value) if isinstance(node, yaml.ScalarNode) else None

    @cached_property
    def _root(self) -> yaml.Node | None:
        # JSON is YAML too, tabs apart, so one parser gives the lines of both.
        try:
            root: yaml.Node | None = yaml.compose(self.text.replace("\t", " "), yaml.SafeLoader)
        except yaml.YAMLError:
            return None
        return root

    def _find(self, path: KeyPath) -> tuple[int | None, yaml.Node | None]:
        """The line of the value, or else of its nearest parent; and the value's node."""
        node = self._root
        line = node.start_mark.line + 1 if node else None
        for step in path:
            children: dict[str, tuple[yaml.Node, yaml.Node]] = {}
            if isinstance(node, yaml.MappingNode):
                children = {str(key.value): (key, value) for key, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                children = {str(index): (item, item) for index, item in enumerate(node.value)}
            folded = {key.lower(): child for key, child in children.items()}
            found = children.get(str(step)) or folded.get(str(step).lower())
            if found is None:
                return line, None
            line, node = found[0].start_mark.line + 1, found[1]
        return line, node


def _parse_text(source: str, text: str) -> object:
    if text.lstrip().startswith(("{", "[")):
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if source.lower().endswith(".json"):
                raise SpecError(f"{source}:{error.lineno}: malformed JSON: {error.msg}") from None
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; use spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise SpecError(f"{source}:{line}: malformed YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise SpecError(f"{source}: malformed YAML: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise SpecError(f'{source}: holds several YAML documents; remove the "---" between them')
    return documents[0] if documents else None


def _check_bounds(source: str, value: object) -> None:
    """Aliases let a small file stand for a huge or endless value."""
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
