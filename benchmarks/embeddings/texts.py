"""Makes up texts of a given number of MiniLM's tokens."""

import random

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def make_texts(count, least, most):
    """Each word is one token, and two special tokens frame a text."""
    vocabulary = Tokenizer.from_file(hf_hub_download(EMBEDDER, "tokenizer.json")).get_vocab()
    words = sorted(x for x, id in vocabulary.items() if 2000 < id < 7000 and x.isalpha())
    chance = random.Random(most)
    return [
        " ".join(chance.choices(words, k=chance.randint(least, most) - 2)) for _ in range(count)
    ]
