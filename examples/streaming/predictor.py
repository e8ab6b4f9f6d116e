"""A toy language model, which knows only which word has followed which."""

import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import cortex

TEXT = """the server loads the model and the model answers the caller and the caller sends a request
and a request waits for a thread and a thread runs the predictor and the predictor answers"""


@dataclass
class Prompt:
    first_word: str = "the"
    words: int = 12
    seed: int = 0


@dataclass
class Token:
    word: str


class PythonPredictor:
    def __init__(self, config):
        self.pause = config["seconds_per_word"]
        self.followers = defaultdict(list)
        for word, following in pairwise(TEXT.split()):
            self.followers[word].append(following)

    def predict(self, payload: Prompt) -> Iterator[Token]:
        # Before the first chunk, an error still sets the status.
        if payload.first_word not in self.followers:
            raise cortex.HTTPError(422, f"start with one of: {', '.join(self.followers)}")
        word, choose = payload.first_word, random.Random(payload.seed).choice
        for _ in range(min(payload.words, 1000)):
            yield Token(word)
            time.sleep(self.pause)  # where a real model would compute
            word = choose(self.followers[word])
