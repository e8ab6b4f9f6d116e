"""Puts users' values into error messages and debug lines, safely and briefly."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Set
from itertools import islice
from typing import Any

from cortex.lib.log import escape

MAX_ITEMS = 10
MAX_TEXT = 500
MAX_DEPTH = 8
MAX_LINE = 4000

_TRACEBACK = re.compile(r'Traceback \(most recent call|File "[^"]*", line |Original stack trace')
_PATH = re.compile(r"""(?:\b(?:s3|file)://|(?<![\w/.<])(?:~|\.\.?)?/[\w.@+~-]+/)[^\s'"<>,;:)]*""")


def preview(value: object, limit: int = MAX_LINE) -> str:
    """Return a value as one escaped line, with collections and text cut short at every depth."""
    line = ""
    try:
        for piece in _pieces(value, MAX_DEPTH):
            line += piece
            if len(line) > limit:
                line = line[:limit] + "..."
                break
    except Exception:  # a user's __repr__ or __iter__ must not change the reply
        line += f"<{type(value).__name__}>"
    return escape(line)


def quote(value: object) -> str:
    """Return a preview of a value that is short enough for a sentence."""
    return preview(value, 100)


def one_line(message: str) -> str:
    """Return a library's message as one line of at most 1,000 characters."""
    return " ".join(message.split())[:1000]


def redact(message: str) -> str:
    """Remove tracebacks, paths and ARNs from a message, so that a caller may see it."""
    return _PATH.sub("<path>", without_arns(_TRACEBACK.split(message, maxsplit=1)[0]))


def without_arns(message: str) -> str:
    """Hide the accounts, roles and keys that a message from AWS names."""
    return re.sub(r"\barn:aws[^\s\"']*", "<arn>", message)


def listing(names: Iterable[object]) -> str:
    """Return the first names, quoted and joined by commas, or "none"."""
    shown = [quote(name) for name in islice(names, 2 * MAX_ITEMS + 1)]
    if len(shown) > 2 * MAX_ITEMS:
        shown[-1] = "..."
    return ", ".join(shown) or "none"


def suggest(word: object, choices: Collection[str]) -> str:
    """Return the end of a message about a wrong name: the closest choice, or else all of them."""
    if close := difflib.get_close_matches(str(word)[:100], choices, n=1):
        return f"did you mean {quote(close[0])}?"
    return f"expected one of {listing(choices)}"


def format_size(size: float) -> str:
    """Return a count of bytes as text, such as "1.5 MB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _pieces(value: Any, depth: int) -> Iterable[str]:
    if isinstance(value, str):
        yield json.dumps(value[:MAX_TEXT], ensure_ascii=False) + "..." * (len(value) > MAX_TEXT)
    elif isinstance(value, bytes | bytearray):
        yield repr(bytes(value[:MAX_TEXT])) + "..." * (len(value) > MAX_TEXT)
    elif value is None or isinstance(value, bool):
        yield json.dumps(value)
    elif isinstance(value, Mapping | list | tuple | Set):
        yield from _collection(value, depth)
    elif hasattr(value, "flat") and value.ndim:
        yield f"{value.dtype}{list(value.shape)} "
        yield from _collection(list(value.flat[: MAX_ITEMS + 1]), depth)
    else:
        yield str(value)[:MAX_TEXT]


def _collection(value: Any, depth: int) -> Iterable[str]:
    keyed = isinstance(value, Mapping)
    shown = MAX_ITEMS if depth > 0 else 0
    yield "{" if keyed else "["
    for index, item in enumerate(islice(value, shown + 1)):
        yield ", " * (index > 0)
        if index == shown:
            yield "..."
            break
        yield from _pieces(item, depth - 1)
        if keyed:
            yield ": "
            yield from _pieces(value[item], depth - 1)
    yield "}" if keyed else "]"
