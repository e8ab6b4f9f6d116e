"""Holds a body to its limits before anything is built from it."""

import json

import numpy as np

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.spec.api_spec import Limits

MAX_DEPTH = 1024  # simdjson's own, which it enforces
# In the tensors of a binary body. Each becomes a Python object, many times the size of a short one.
MAX_STRINGS = 4_000_000

_PIECE = 1024**2
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def too_many_elements(limit: int) -> TooLarge:
    return TooLarge(f"the body holds more than {limit} values (limits.max_tensor_elements)")


def require_few_strings(count: int) -> None:
    """Raise TooLarge if a body's tensors have more strings than MAX_STRINGS."""
    if count > MAX_STRINGS:
        raise TooLarge(f"the tensors hold {count:,} strings; send at most {MAX_STRINGS:,} at once")


def check_json(data: bytes, limits: Limits) -> None:
    """Raise HTTPError if JSON text is too deep, or holds too many values or objects.

    An empty list or object counts as a value. What is not JSON is left for the parser.
    """
    max_depth, max_elements = limits.max_json_depth, limits.max_tensor_elements
    may_be_deep = max_depth < min(MAX_DEPTH, len(data))
    # Each value but the last has its comma, and each object its two brackets or quotes.
    may_have_many = len(data) > 2 * max_elements
    if not (may_be_deep or may_have_many or len(data) > 2 * limits.max_json_objects):
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    if not data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"[", b"{")):
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    ignored = _NOT_STRUCTURE if may_have_many else _NOT_STRUCTURE + b","
    quotes, depth, values, opened = 0, 0, 1, 0
    for at in range(0, len(data), _PIECE):
        marks = np.frombuffer(data[at : at + _PIECE].translate(None, ignored), np.uint8)
        is_quote = marks == ord('"')
        outside = marks[(quotes + is_quote.cumsum()) % 2 == 0]
        steps = _STEPS[outside]
        depths = depth + steps.cumsum()
        opened += int((steps > 0).sum())
        quotes += int(is_quote.sum())
        values += int((outside == ord(",")).sum())
        if depths.max(initial=0) > max_depth:
            raise InputError(
                f"the JSON is nested too deeply; the limit is {max_depth} (limits.max_json_depth)"
            )
        if values > max_elements:
            raise too_many_elements(max_elements)
        if opened + quotes // 2 > limits.max_json_objects:
            raise TooLarge(
                f"the JSON holds more than {limits.max_json_objects} lists, objects, keys and "
                "strings (limits.max_json_objects); send fewer rows, or binary tensors"
            )
        depth = int(depths[-1]) if depths.size else depth
