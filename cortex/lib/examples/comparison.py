"""Where a reply departs from an example's."""

import math
from collections.abc import Iterator
from typing import Any
from unicodedata import normalize

from msgspec import Struct

from cortex.lib.examples.format import MASKED, Example
from cortex.lib.wording import quote

_ABSENT: Any = object()


class Heard(Struct, frozen=True):
    """What came of putting an example to the predictor."""

    status: int
    value: Any = None  # JSON's values, text, or for a stream a list of them
    problem: str | None = None
    is_inconclusive: bool = False  # it failed for lack of room or time, or in an outage
    version: str | None = None
    models: frozenset[str] = frozenset()  # that it asked for, of those whose versions are gated
    keys: frozenset[str] = frozenset()  # of the editions that it used


class Difference(Struct, frozen=True):
    path: tuple[str | int, ...]
    expected: Any
    got: Any
    remark: str = ""

    @property
    def size(self) -> float | None:
        """Between two numbers."""
        return _distance(self.expected, self.got)

    def field(self, *, any_index: bool = False) -> str:
        text = str(self.path[0])
        for step in self.path[1:]:
            if isinstance(step, int):
                text += "[]" if any_index else f"[{step}]"
            else:
                is_plain = step.isidentifier() and len(step) < 100
                text += f".{step}" if is_plain else f"[{quote(step)}]"
        return text

    def __str__(self) -> str:
        expected, got = ("nothing" if x is _ABSENT else quote(x) for x in (self.expected, self.got))
        return f"{self.field()}: expected {expected}, got {got}{self.remark}"


def differences(example: Example, heard: Heard) -> Iterator[Difference]:
    """Of two failures, only the status counts."""
    is_success = heard.status < 400
    if heard.status != example.status and (example.status or not is_success):
        remark = f" ({heard.problem})" if heard.problem else ""
        yield Difference(("status",), example.status or 200, heard.status, remark)
    elif example.has_response and is_success:
        yield from _walk(example.response, heard.value, example.tolerance)


def _walk(expected: Any, got: Any, tolerance: float) -> Iterator[Difference]:
    """With a stack of its own, as JSON may be deeper than Python's."""
    stack: list[tuple[tuple[str | int, ...], Any, Any]] = [(("response",), expected, got)]
    while stack:
        path, one, other = stack.pop()
        if isinstance(one, dict) and isinstance(other, dict):
            keys = reversed([*one, *(key for key in other if key not in one)])
            stack += [((*path, x), one.get(x, _ABSENT), other.get(x, _ABSENT)) for x in keys]
        elif isinstance(one, list) and isinstance(other, list):
            if len(one) != len(other):
                yield Difference(path, one, other, f" ({len(other)} items, not {len(one)})")
            else:
                stack += [((*path, at), one[at], other[at]) for at in reversed(range(len(one)))]
        elif not _agree(one, other, tolerance):
            texts = [normalize("NFC", x) for x in (one, other) if isinstance(x, str)]
            look_alike = len(texts) == 2 and texts[0] == texts[1]
            yield Difference(path, one, other, " (its accents are encoded otherwise)" * look_alike)


def _agree(expected: Any, got: Any, tolerance: float) -> bool:
    if expected == MASKED and got is not _ABSENT:
        return True
    if (distance := _distance(expected, got)) is not None:
        return distance <= tolerance
    if isinstance(expected, float) and not math.isfinite(expected):  # which replies write as null
        return got is None or repr(got) == repr(expected)
    return type(expected) is type(got) and expected == got


def _distance(one: Any, other: Any) -> float | None:
    if type(one) not in (int, float) or type(other) not in (int, float):
        return None
    try:
        distance = float(abs(one - other))
    except OverflowError:
        return None
    return distance if math.isfinite(distance) else None
