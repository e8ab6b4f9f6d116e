"""Reads `examples.jsonl`, and compares a predictor's replies with the expected ones.

A capture has the same lines, with a few more keys that say where each is from. The readers raise
SpecError or StorageError.
"""

import base64
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from unicodedata import normalize

from msgspec import Struct

from cortex.lib.errors import InputError, SpecError, StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import quote, suggest

EXAMPLES = "examples.jsonl"
CAPTURE_FILE_SUFFIX = r"-\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{8}\.jsonl"  # after the API's name
FORMAT_VERSION = 1
TOLERANCE = 1e-5
MASKED = "[masked]"
INLINE = "data:;base64,"  # a `file` that is in the line itself
JSON = "application/json"
MAX_EXAMPLES, MAX_BYTES = 10_000, 256 * 1024**2  # in one file, with the files that it names
MAX_LINE = 64 * 1024**2
MAX_OFFERED_BYTES = 4096  # the longest line whose request is shown to callers as an example

_KEYS = ("request", "file", "content_type", "query", "response", "status", "tolerance")
_NOTES = {"format", "time", "id", "version", "name", "note", "comment", "description"}
_SEARCHED_BYTES = 1024**2

_ABSENT: Any = object()


class Example(Struct, frozen=True):
    """Holds one request, and what its reply has to be."""

    place: str  # its file and line
    body: bytes
    content_type: str = JSON
    query: tuple[tuple[str, str], ...] = ()
    has_response: bool = False  # without one it is a warm-up, which only has to succeed
    response: Any = None
    status: int | None = None  # None: any success
    tolerance: float = TOLERANCE
    is_own: bool = False  # it lies in a version's folder, and not in the project's


class ExampleResult(Struct, frozen=True):
    """Holds what the predictor answered to an example."""

    status: int
    value: Any = None  # JSON's values, text, or for a stream a list of them
    problem: str | None = None
    is_inconclusive: bool = False  # it failed for lack of room or time, or in an outage
    version: str | None = None
    models: frozenset[str] = frozenset()  # the models with versions that the predictor asked for
    keys: frozenset[str] = frozenset()  # the keys of the revisions that it used


class Difference(Struct, frozen=True):
    """Describes one place at which a reply differs from the expected one."""

    path: tuple[str | int, ...]
    expected: Any
    got: Any
    remark: str = ""

    @property
    def size(self) -> float | None:
        """Return how far apart the values are, if both are numbers."""
        return _distance(self.expected, self.got)

    def field(self, *, any_index: bool = False) -> str:
        """Return the path as text, such as `response.rows[2]`, or with `any_index` `rows[]`."""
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


def examples_in(folder: Path) -> Path | None:
    """Return a folder's examples file, whose name may be in any letter case, or None."""
    with translate_os_errors(folder):
        found = (path for path in sorted(folder.iterdir()) if path.name.lower() == EXAMPLES)
        return next((path for path in found if path.is_file()), None)


def project_examples(folder: Path, name: str) -> Path | None:
    """Return the examples file that a spec names. Only the one with the usual name is optional."""
    if name == EXAMPLES:
        return examples_in(folder)
    if not (folder / name).is_file():
        raise SpecError(f"examples: the project has no file {quote(name)}")
    return folder / name


def read_examples(path: Path, shown: str) -> list[Example]:
    """Return all examples of a file. `shown` is its name in error messages."""
    examples, size = [], 0
    with translate_os_errors(path), path.open("rb") as file:
        for example in each_example(file, shown, path.parent):
            examples.append(example)
            size += len(example.body)
            if len(examples) > MAX_EXAMPLES or max(size, file.tell()) > MAX_BYTES:
                raise SpecError(f"{shown}: the gate takes {MAX_EXAMPLES:,} examples and 256 MiB")
    if not examples:
        raise SpecError(
            f'{shown} is empty, so it checks nothing; add a line such as {{"request": ..., '
            '"response": ...}, or remove the file'
        )
    return examples


def each_example(file: BinaryIO, shown: str, folder: Path | None) -> Iterator[Example]:
    """Yield a file's examples one by one. `folder` holds the files that its lines name."""
    for place, line in _lines(file, shown):
        yield _example(_parse(line, place), place, folder)


def first_example(path: Path | None) -> object | None:
    """Return the first small request in a file of examples, to show to callers, or None."""
    if path is None:
        return None
    with translate_os_errors(path), path.open("rb") as file:
        for place, line in _lines(file, str(path)):
            if len(line) <= MAX_OFFERED_BYTES:
                fields = _parse(line, place)
                if "request" in fields and fields.get("status", 200) == 200:
                    return fields["request"]  # type: ignore[no-any-return]
            if file.tell() > _SEARCHED_BYTES:
                break
    return None


def _lines(file: BinaryIO, shown: str) -> Iterator[tuple[str, str]]:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text, number = io.TextIOWrapper(file, encoding, "surrogateescape"), 0
    try:
        while line := text.readline(MAX_LINE + 1):
            number += 1
            if len(line) > MAX_LINE:
                raise SpecError(f"{shown}:{number}: a line is at most 64 MiB")
            if line.strip():
                yield f"{shown}:{number}", line
    except UnicodeError:
        raise SpecError(f"{shown}:{number + 1}: this is not text; save it as UTF-8") from None
    finally:
        if not file.closed:
            text.detach()


def _parse(line: str, place: str) -> dict[str, Any]:
    from cortex.lib.tensor.json_codec import read_json  # heavy: it imports NumPy

    try:
        fields = read_json(line.strip().removeprefix("\ufeff").encode())
    except UnicodeError:
        raise SpecError(f"{place}: this is not UTF-8; save the file as UTF-8") from None
    except InputError as error:
        raise SpecError(f"{place}: {error}; write one example a line") from None
    if not isinstance(fields, dict):
        raise SpecError(
            f'{place}: expected {{"request": ..., "response": ...}}, got {quote(fields)}'
        )
    return {key.strip().lower(): value for key, value in fields.items()}


def _example(fields: dict[str, Any], place: str, folder: Path | None) -> Example:
    def wrong(key: str, expected: str) -> SpecError:
        return SpecError(f"{place}: {key}: expected {expected}, got {quote(fields[key])}")

    if fields.get("format", FORMAT_VERSION) != FORMAT_VERSION:
        raise wrong("format", f"{FORMAT_VERSION}; a later release may have written it")
    # A check whose "response" is misspelt would pass for a warm-up.
    if (key := min(fields.keys() - _KEYS - _NOTES, default=None)) is not None:
        hint = suggest(key, [each for each in _KEYS if each not in fields] or _KEYS)
        raise SpecError(f"{place}: unknown key {quote(key)}; {hint}")
    if ("request" in fields) == ("file" in fields):
        raise SpecError(f'{place}: give one of "request" and "file"')
    tolerance, status = fields.get("tolerance", TOLERANCE), fields.get("status")
    if type(tolerance) not in (int, float) or not 0 <= tolerance < math.inf:
        raise wrong("tolerance", "a number that is not negative")
    if status is not None and (type(status) is not int or not 200 <= status <= 599):
        raise wrong("status", "a number from 200 to 599")
    query = fields.get("query") or {}
    if not isinstance(query, dict):
        raise wrong("query", 'a mapping, such as {"model": "small"}')
    for key in {"file", "content_type"} & fields.keys():
        if not isinstance(fields[key], str):
            raise wrong(key, "text")
    if "file" in fields:
        body, kind = _read_body(fields["file"], place, folder), "application/octet-stream"
    else:
        body, kind = json.dumps(fields["request"]).encode(), JSON
        if isinstance(fields["request"], str) and "json" not in fields.get("content_type", JSON):
            body = fields["request"].encode(errors="replace")
    pairs = tuple(
        (key, item if isinstance(item, str) else json.dumps(item))
        for key, value in query.items()
        for item in (value if isinstance(value, list) else [value])
    )
    response = "response" in fields, fields.get("response")
    return Example(
        place, body, fields.get("content_type", kind), pairs, *response, status, tolerance
    )


def _read_body(name: str, place: str, folder: Path | None) -> bytes:
    try:
        if name.startswith(INLINE):
            return base64.b64decode(name.removeprefix(INLINE), validate=True)
        if folder is None:
            raise SpecError(f"{place}: {quote(name)} can be read only beside a local file")
        path = folder / urls.safe_relative_path(name.replace("\\", "/"), "file")
        with translate_os_errors(name), path.open("rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise SpecError(f"{place}: {quote(name)} is over 256 MiB")
        return data
    except (StorageError, ValueError) as error:
        raise SpecError(f"{place}: {error}") from None


def differences(example: Example, result: ExampleResult) -> Iterator[Difference]:
    """Yield each way in which a reply differs. Of two failures, only the statuses count."""
    is_success = result.status < 400
    if result.status != example.status and (example.status or not is_success):
        remark = f" ({result.problem})" if result.problem else ""
        yield Difference(("status",), example.status or 200, result.status, remark)
    elif example.has_response and is_success:
        yield from _compare(example.response, result.value, example.tolerance)


def _compare(expected: Any, got: Any, tolerance: float) -> Iterator[Difference]:
    """Compare two JSON values without recursion, as JSON may be deeper than Python's stack."""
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
        elif not _are_equal(one, other, tolerance):
            texts = [normalize("NFC", x) for x in (one, other) if isinstance(x, str)]
            look_alike = len(texts) == 2 and texts[0] == texts[1]
            remark = " (its accents are encoded otherwise)" if look_alike else ""
            yield Difference(path, one, other, remark)


def _are_equal(expected: Any, got: Any, tolerance: float) -> bool:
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
