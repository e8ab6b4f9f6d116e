"""Turns OpenAI's tokens back into text. LangChain sends them in place of texts by default.

cl100k_base.tiktoken.gz is the vocabulary of OpenAI's embedding models, unchanged, as published
with tiktoken under the MIT licence. Each line has a token's bytes in base64, and its number.
"""

import base64
import gzip
from collections.abc import Sequence
from functools import cache
from importlib import resources

from cortex.lib.errors import InputError

VOCABULARY = resources.files(__package__) / "cl100k_base.tiktoken.gz"


def decode_tokens(tokens: Sequence[int]) -> str:
    """Return the text that tokens stand for. Raises InputError."""
    pieces = _pieces()
    if unknown := [token for token in tokens if not 0 <= token < len(pieces)]:
        raise InputError(f'"input": {unknown[0]} is no token of text in cl100k_base; send texts')
    # A caller that cuts a text by its tokens may cut a character in two.
    return b"".join([pieces[token] for token in tokens]).decode(errors="replace")


@cache
def _pieces() -> list[bytes]:
    return list(map(base64.b64decode, gzip.decompress(VOCABULARY.read_bytes()).split()[::2]))
