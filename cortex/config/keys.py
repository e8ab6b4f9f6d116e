"""Defines what the configuration tree is built from: sections, their keys and the types of values.

Each field of a `Section` is a key of cortex.yaml, unless it is `Derived`. The docstring below a
field is that key's entry in docs/reference.md and in the JSON Schema.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct, structs

from cortex.lib.cpu import MAX_THREADS

T = TypeVar("T")


class Section(Struct, frozen=True):
    """Holds one mapping of a configuration file."""

    # Keys that only a cluster acts on. A server accepts them, and logs that it ignores them.
    CLUSTER_KEYS: ClassVar[tuple[str, ...]] = ()
    ACCEPTS_ANY_KEY: ClassVar[bool] = False  # if so, every unknown key counts as a cluster key


class WrittenAs(NamedTuple):
    """Annotates a field that files write in another type, which loading converts to the field's."""

    type: Any


# Marks a field that no file may set: it is worked out as the spec loads.
Derived = Annotated[T, WrittenAs(None)]
# The default of a field that is filled in as the spec loads. Until then the field is None.
AT_LOAD: Any = None


class Key(NamedTuple):
    """Describes one key of a section."""

    attribute: str  # the field's name in Python
    type: Any  # as a file writes it
    default: Any
    required: bool


class BadKey(ValueError):
    """Reports a key's wrong value to a caller that knows the key's place in the file."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem


@cache
def keys_of(section: type[Section]) -> Mapping[str, Key]:
    """Return a section's keys, by the names that files give them."""
    keys = {}
    for field in structs.fields(section):
        marks = getattr(field.type, "__metadata__", ())
        written = next((mark.type for mark in marks if isinstance(mark, WrittenAs)), field.type)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if written is not None:
            keys[field.encode_name] = Key(field.name, written, default, field.required)
    return keys


def given_keys(section: Section) -> dict[str, Any]:
    """Return the keys that differ from their defaults, by the names that files give them."""
    return {
        name: value
        for name, key in keys_of(type(section)).items()
        if (value := getattr(section, key.attribute)) != key.default
    }


# Types of values. A description completes the error message "expected ...".


def whole_number(least: int, most: int) -> Meta:
    """Return the constraint for a whole number in a range, with its wording for errors."""
    return Meta(ge=least, le=most, description=f"a whole number from {least} to {most}")


def one_of(*choices: str) -> Any:
    """Return the `Literal` type of choices that come from a table."""
    return Literal[choices]


MAX_BATCH_SIZE = 1024
MAX_LABELS = 100
MAX_RANK = 32  # the most axes that a shape may have
MODEL_NAME = r"\A[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}\Z"

Text = Annotated[str, Meta(pattern=r"\A[^\x00]{1,4096}\Z", description="1 to 4,096 characters")]
Name = Annotated[
    str,
    Meta(
        pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,127}\Z",
        description='up to 128 letters, digits, "-", "_" and ".", the first a letter or digit',
    ),
]
ModelName = Annotated[
    str, Meta(pattern=MODEL_NAME, description='up to 128 letters, digits, "-", "_" and "."')
]
MetricName = Annotated[
    str,
    Meta(pattern=r"\A[A-Za-z][A-Za-z0-9_.]{0,199}\Z", description="a name such as api.latency"),
]
Endpoint = Annotated[
    str,
    Meta(pattern=r"\A[A-Za-z0-9_./-]{1,256}\Z", description="a URL path such as /iris/classify"),
]
Digest = Annotated[str, Meta(pattern=r"\A[0-9A-Fa-f]{64}\Z", description="64 hexadecimal digits")]
Port = Annotated[int, Meta(ge=0, le=65535, description="a port from 0 to 65535")]
Count = Annotated[int, Meta(ge=1, description="a whole number above zero")]
Threads = Annotated[int, whole_number(1, MAX_THREADS)]
Workers = Annotated[int, whole_number(1, 100)]
Fraction = Annotated[float, Meta(gt=0, le=1, description="a number above 0 and up to 1")]
Rate = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
Amount = Annotated[float, Meta(ge=0, le=1e300, description="a number that is not negative")]

MAX_DURATION = 365 * 24 * 3600
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d{1,15}(?:\.\d{1,15})?|\.\d{1,15})"
_TERM = re.compile(rf"{_NUMBER} *(ns|us|µs|ms|s|m|h|d) *")
_SIZE = re.compile(rf"{_NUMBER} *(?:([kmgt])(i?))?b?")


class Duration(float):
    """Holds seconds, which files write as Go does, and with days: `50ms`, `1m30s`, `7d`."""

    @classmethod
    def parse(cls, value: object) -> "Duration":
        """Read a duration, or raise ValueError."""
        text = str(value).strip().lower()
        if text != "0" and (not text or _TERM.sub("", text)):
            raise ValueError("expected a duration with its unit, such as 500ms, 60s or 1m30s")
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text))
        if seconds > MAX_DURATION:
            raise ValueError("expected a duration of at most a year")
        return cls(seconds)

    def written(self) -> str:
        """Return text that `parse` reads back as this duration."""
        return f"{self:.9f}".rstrip("0").rstrip(".") + "s"


class Size(int):
    """Holds bytes, which files write as Kubernetes does: `64Mi` is 64 * 2**20, `64M` 64 million."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        """Read a size, or raise ValueError."""
        if match := _SIZE.fullmatch(str(value).strip().lower()):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix) + 1 if prefix else 0
            if size := cls(float(number) * (1024 if binary else 1000) ** power):
                return size
        raise ValueError("expected a size above zero, such as 512Ki, 64Mi or 1G")


# A field of these types is a plain number to the code that reads it.
Seconds = Annotated[float, WrittenAs(Duration)]
OptionalSeconds = Annotated[float | None, WrittenAs(Duration)]
Bytes = Annotated[int, WrittenAs(Size)]
