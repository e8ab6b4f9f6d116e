from dataclasses import dataclass
from pathlib import Path

import numpy as np

CANDIDATES = 5


@dataclass
class Search:
    query: str


class PythonPredictor:
    """Find the help article that best answers a question."""

    def __init__(self, apis):
        self.embed, self.rerank = apis["embed"], apis["rerank"]
        self.articles = Path("articles.txt").read_text(encoding="utf-8").splitlines()
        self.vectors = np.array(self.embed.predict({"inputs": self.articles}))

    def predict(self, payload: Search):
        vector = self.embed.predict({"inputs": payload.query})
        nearest = np.argsort(self.vectors @ vector)[-CANDIDATES:]
        found = [self.articles[at] for at in nearest]
        ranked = self.rerank.predict({"query": [payload.query] * len(found), "text": found})
        return {"article": found[np.argmax(ranked["score"])]}
