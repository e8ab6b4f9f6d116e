"""Reads and writes the values in a job's results, with every digit of each number."""

from typing import Any

import msgspec

MAX_SPREAD_LIST = 100  # a longer list stays in one cell

ValuePath = tuple[str, ...]  # the keys and indexes that lead to a value inside a result
ColumnKey = str | ValuePath  # text is the name of a kept column


class Digits(str):
    """Holds a number with a fraction or exponent as it was written. A float could drop digits."""

    __slots__ = ()


exact_json = msgspec.json.Decoder(float_hook=Digits)
_encode = msgspec.json.Encoder(enc_hook=lambda digits: msgspec.Raw(digits.encode())).encode


def as_text(values: list[Any]) -> list[Any]:
    """Return the values with JSON in place of each one that is not text or None."""
    if {str, Digits, type(None)}.issuperset(map(type, values)):
        return values
    return [x if x is None or isinstance(x, str) else _encode(x).decode() for x in values]


def is_spread(items: list[Any], *, typed: bool) -> bool:
    """Tell whether a list in a result gets a column for each item.

    A `typed` table has columns of lists, and spreads only mixed ones, like a label and a score.
    """
    if not 0 < len(items) <= MAX_SPREAD_LIST:
        return False
    if not typed:
        return True
    kinds = set(map(type, items)) - {type(None)}
    return len(kinds) > 1 and not kinds <= {int, Digits}
