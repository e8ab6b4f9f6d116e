"""Checks the texts of a request against the limits on their number and length."""

from collections.abc import Sequence
from typing import Any

from cortex.lib.errors import InputError, TooLarge


def require_few_texts(count: int, most: int) -> None:
    """Raise TooLarge if a request has more inputs than limits.max_texts."""
    if count > most:
        raise TooLarge(f"there are {count:,} inputs; send at most {most:,} (limits.max_texts)")


def check_texts(cells: Sequence[Any], longest: int, first: int = 0) -> None:
    """Raise HTTPError if a text is too long or is not valid. Errors count them from `first`."""
    for at, text in enumerate(cells, first):
        if type(text) is not str:
            continue
        if len(text) > longest:
            raise TooLarge(
                f"text {at} has {len(text):,} characters; "
                f"send at most {longest:,} (limits.max_text_length)"
            )
        try:
            text.encode()
        except UnicodeError:
            raise InputError(f"text {at} is not valid Unicode: it has a lone surrogate") from None
