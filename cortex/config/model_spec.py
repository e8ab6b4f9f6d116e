"""Reads `versions` and `labels`: which of a model's versions are served, and what they go by."""

import re
from collections.abc import Mapping

from cortex.config.spec import Choice
from cortex.lib.wording import quote

MAX_LISTED = 1000

_NEWEST = re.compile(r"latest(?:[\s:]+([1-9][0-9]{0,5}))?")
_NUMBER = re.compile(r"[0-9]{1,19}")
_LABEL = re.compile(r"[a-z][a-z0-9_.-]{0,63}")
_EXPECTED = 'expected "latest", "latest 2", "all", or a list of numbers such as [3, 4]'


def read_choice(versions: object, labels: Mapping[str, str]) -> Choice:
    """Raises ValueError(key, problem)."""
    named = _labels(labels)
    text = versions
    if isinstance(versions, dict) and len(versions) == 1:
        text = " ".join(map(str, *versions.items()))
    if isinstance(text, str):
        if (text := text.strip().lower()) == "all":
            return Choice(None, (), named)
        if match := _NEWEST.fullmatch(text):
            return Choice(int(match[1] or 1), (), named)
    numbers = list(map(_number, versions if isinstance(versions, list) else [versions]))
    if not numbers or None in numbers:
        raise ValueError("versions", f"{_EXPECTED}, got {quote(versions)}")
    if len(numbers) > MAX_LISTED:
        raise ValueError("versions", f'a list has at most {MAX_LISTED:,}; use "all"')
    for name, version in named:
        if version not in numbers:
            raise ValueError("labels", f'{quote(name)} is {version}, which "versions" leaves out')
    return Choice(None, tuple(filter(None, numbers)), named)


def _labels(labels: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    named: dict[str, str] = {}
    for given, version in labels.items():
        name, number = given.strip().lower(), _number(version)
        if name == "latest" or name in named:
            problem = "is given twice" if name in named else "is reserved"
            raise ValueError("labels", f"{quote(given)} {problem}")
        if not _LABEL.fullmatch(name):
            form = 'up to 64 letters, digits, "-", "_" and ".", the first a letter'
            raise ValueError("labels", f"expected a name of {form}, got {quote(given)}")
        if number is None:
            raise ValueError("labels", f"{quote(given)}: expected a number, got {quote(version)}")
        named[name] = number
    return tuple(named.items())


def _number(value: object) -> str | None:
    text = str(value).strip()
    return str(int(text)) if _NUMBER.fullmatch(text) else None
