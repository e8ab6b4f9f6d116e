"""Holds a body to its limits before anything is built from it."""

import json

import numpy as np

from cortex.lib.errors import InputError, TooLarge

MAX_DEPTH = 1024  # simdjson's own, which it enforces

_PIECE = 1024**2
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def too_many_elements(limit: int) -> TooLarge:
    return TooLarge(f"the body holds more than {limit} values (limits.max_tensor_elements)")


def check_json(data: bytes, max_depth: int, max_elements: int) -> None:
    """An empty list or object counts as a value. What is not JSON is left for the parser."""
    may_be_deep = max_depth < min(MAX_DEPTH, len(data))
    if not may_be_deep and len(data) <= 2 * max_elements:  # each but the last has its comma
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    if not data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"[", b"{")):
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes, depth, values = 0, 0, 1
    for at in range(0, len(data), _PIECE):
        marks = np.frombuffer(data[at : at + _PIECE].translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        outside = marks[(quotes + is_quote.cumsum()) % 2 == 0]
        depths = depth + _STEPS[outside].cumsum()
        quotes += int(is_quote.sum())
        values += int((outside == ord(",")).sum())
        if depths.max(initial=0) > max_depth:
            raise InputError(
                f"the JSON is nested too deeply; the limit is {max_depth} (limits.max_json_depth)"
            )
        if values > max_elements:
            raise too_many_elements(max_elements)
        depth = int(depths[-1]) if depths.size else depth
