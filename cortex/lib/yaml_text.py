"""Reads YAML, and finds where in the text a value stands."""

import re
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

import yaml

from cortex.lib.errors import SpecError
from cortex.lib.wording import quote

_TAG = "tag:yaml.org,2002:"


class _YamlLoader(yaml.SafeLoader):
    """Reads `1e-5` as a number, and `12:30`, `0123` and dates as the text that they are."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Read a mapping, and refuse a key that is given twice."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {quote(key.value)} is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Return the tag that gives a node its type."""
        tag: str = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
                return _TAG + "float"
            if tag == _TAG + "timestamp" or ":" in value or re.fullmatch(r"0\d+", value):
                return _TAG + "str"
        return tag


def read_yaml(source: str, text: str) -> object:
    """Parse text that holds one YAML document. Raises SpecError."""
    try:
        documents = [each for each in yaml.load_all(text, _YamlLoader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; use spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "\xa0" in text:
            hint += "; the file has no-break spaces, as text pasted from a page may: retype them"
        raise SpecError(f"{source}:{line}: malformed YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise SpecError(f"{source}: malformed YAML: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise SpecError(f'{source}: holds several YAML documents; remove the "---" between them')
    return documents[0] if documents else None


@lru_cache(maxsize=1)
def _nodes(text: str) -> yaml.Node | None:
    # JSON is YAML too, tabs apart, so one parser gives the lines of both.
    try:
        root: yaml.Node | None = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except yaml.YAMLError:
        return None
    return root


def locate(text: str, path: Iterable[Hashable]) -> tuple[int | None, str | None]:
    """Return the line of a value or of its nearest parent, and a scalar's spelling."""
    node = _nodes(text)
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
    return line, str(node.value) if isinstance(node, yaml.ScalarNode) else None
