"""The request bodies that `--data` or a server's example stands for."""

import json
import os
import re

from msgspec import Struct

from cortex.tools.bench.errors import BadArgument

MAX_FILE_BYTES = 256 * 1024**2
MAX_BODIES = 100_000
JSON = "application/json"
_SUFFIXES = (".json", ".jsonl", ".npy")


class Body(Struct, frozen=True):
    data: bytes
    content_type: str


def read_bodies(data: str, content_type: str | None) -> list[Body]:
    """`data` is the text itself, or `@FILE`."""
    if not data.startswith("@"):
        if content_type is None and data.lower().endswith(_SUFFIXES) and os.path.isfile(data):
            raise BadArgument(
                f"--data: write @{data} for the file; for that text, add --content-type"
            )
        text = os.fsencode(data)
        # Broken JSON goes as JSON too, so that the server says what is wrong with it.
        is_json = text.lstrip().startswith((b"{", b"[")) or _is_json(text)
        return [Body(text, content_type or (JSON if is_json else "text/plain"))]
    path = os.path.expanduser(data[1:])
    content = _read(path)
    if path.lower().endswith(".jsonl"):
        return [Body(each, content_type or JSON) for each in _requests(path, _as_utf8(content))]
    content_type = content_type or _guess_type(path, content)
    return [Body(_as_utf8(content) if content_type == JSON else content, content_type)]


def example_body(summary: bytes, content_type: str | None) -> Body | None:
    """From the reply to `GET /predict`."""
    try:
        example = json.loads(summary)["example"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return None if example is None else Body(_json(example), content_type or JSON)


def check_content_type(content_type: str | None) -> None:
    if content_type is not None and not re.fullmatch(r"[!-~]+/[ -~]+", content_type):
        raise BadArgument(f"--content-type: expected a type such as {JSON}, got {content_type!r}")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadArgument(f"--data: cannot read {path!r}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BadArgument(f"--data: {path!r} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content


def _guess_type(path: str, content: bytes) -> str:
    if content.startswith(b"\x93NUMPY"):
        return "application/x-npy"
    is_json = path.lower().endswith(".json") or _is_json(content)
    return JSON if is_json else "application/octet-stream"


def _requests(path: str, content: bytes) -> list[bytes]:
    requests = []
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            requests.append(_json(json.loads(line)["request"]))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise BadArgument(f'{path}:{number}: expected a line of {{"request": ...}}') from None
        if len(requests) > MAX_BODIES:
            raise BadArgument(f"--data: {path!r} is over the limit of {MAX_BODIES:,} requests")
    if not requests:
        raise BadArgument(f'--data: {path!r} is empty; expected lines of {{"request": ...}}')
    return requests


def _as_utf8(content: bytes) -> bytes:
    """Without a byte order mark, which many servers refuse."""
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content


def _is_json(content: bytes) -> bool:
    try:
        json.loads(content)
    except (ValueError, RecursionError):
        return False
    return True


def _json(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # half a surrogate pair stays a JSON escape
