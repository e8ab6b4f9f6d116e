"""Gives labels to texts and pairs, and a reranker's scores to the documents for a query."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from cortex.lib.client.huggingface.binding import Columns, Reply, TaskBinder, column, read_inputs
from cortex.lib.client.huggingface.encoder import Encoder, EncoderModel
from cortex.lib.client.huggingface.repository import Repository
from cortex.lib.client.huggingface.tokenizer import TextTokenizer, Truncation
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import TEXT, object_column
from cortex.lib.tensor.binding import PARAMS, Feed
from cortex.lib.tensor.parameters import Positive
from cortex.lib.tensor.signature import Array, Field, MapType, SequenceType, TensorType

_SCORES_BY_LABEL = SequenceType(
    "seq(map(string,tensor(float)))",
    MapType(
        "map(string,tensor(float))",
        TensorType("string", TEXT, None),
        TensorType("float32", np.dtype(np.float32), None),
    ),
)
_EXPECTED = 'a text, {"text": ..., "text_pair": ...}, or a list of texts or of such pairs'


class ClassificationParameters(Truncation, frozen=True):
    """Holds what a caller may ask of a classifier or a reranker."""

    top_k: Positive | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None
    max_tokens_per_doc: Positive | None = None  # of a pair's second text


class _Pair(Struct, forbid_unknown_fields=True):
    text: str
    text_pair: str | None = None


def _read_pairs(inputs: Any) -> list[_Pair]:
    given = read_inputs(inputs, str | _Pair | list[str | _Pair | tuple[str, str]], _EXPECTED)
    return [
        _Pair(x) if isinstance(x, str) else _Pair(*x) if isinstance(x, tuple) else x
        for x in (given if isinstance(given, list) else [given])
    ]


def _ranked(scores: Mapping[str, Any], top_k: int | None) -> list[dict[str, Any]]:
    labels = sorted(scores, key=scores.__getitem__, reverse=True)[:top_k]
    return [{"label": label, "score": scores[label]} for label in labels]


class _ClassifierBinder(TaskBinder):
    def read(self, inputs: Any, parameters: ClassificationParameters) -> tuple[Columns, Reply]:
        pairs = _read_pairs(inputs)
        columns: Columns = {"text": [x.text for x in pairs]}
        if any(x.text_pair for x in pairs):
            columns["text_pair"] = [x.text_pair or "" for x in pairs]
        return columns, lambda outputs: [_ranked(x, parameters.top_k) for x in outputs[1]]

    def check(self, feed: Feed) -> None:
        if feed.values[PARAMS].top_k and not feed.reply:
            raise InputError('"top_k" goes with "inputs"; inputs by name get all the scores')


class _RerankerBinder(TaskBinder):
    def __init__(self, repository: Repository, settings: RuntimeSettings) -> None:
        # A model that names its `problem_type`, such as a regression, may be for single texts.
        self._needs_query = not repository.config.get("problem_type")
        inputs = column("query", required=self._needs_query), column("text")
        super().__init__(inputs, settings, ClassificationParameters)
        (self._label,) = repository.labels

    def read(self, inputs: Any, parameters: ClassificationParameters) -> tuple[Columns, Reply]:
        pairs, label = _read_pairs(inputs), self._label
        columns: Columns = {"query": [x.text for x in pairs], "text": [x.text_pair for x in pairs]}
        if None in columns["text"]:
            if self._needs_query or any(x.text_pair is not None for x in pairs):
                raise InputError('"inputs": expected pairs, as {"text": QUERY, "text_pair": TEXT}')
            columns = {"text": columns["query"]}
        return columns, lambda outputs: [[{"label": label, "score": x}] for x in outputs[0]]

    def check(self, feed: Feed) -> None:
        if feed.values[PARAMS].function_to_apply == "softmax":
            raise InputError('"function_to_apply": the softmax of a single label is always 1')


class _Scorer(EncoderModel):
    """Turns an encoder's logits into scores, as the text classification of `transformers` does."""

    outputs: tuple[Field, ...]

    def __init__(
        self,
        repository: Repository,
        prompt: str,
        tokenizer: TextTokenizer,
        encoder: Encoder,
        settings: RuntimeSettings,
    ) -> None:
        super().__init__(self._make_binder(repository, settings), self.outputs, tokenizer, encoder)
        self._prompt, self._labels = prompt, repository.labels
        if len(set(self._labels)) < len(self._labels):
            raise repository.error("config.json: id2label gives two classes the same label")
        problem = repository.config.get("problem_type")
        is_one_of = len(self._labels) > 1 and problem != "multi_label_classification"
        self._function = (
            "none" if problem == "regression" else "softmax" if is_one_of else "sigmoid"
        )

    @abstractmethod
    def _make_binder(self, repository: Repository, settings: RuntimeSettings) -> TaskBinder:
        """Return what reads this task's requests."""

    def _scores(self, firsts: Array, seconds: list[Any] | None, asked: Any) -> Array:
        prompted = [self._prompt + text for text in firsts]
        texts = self._tokenizer.encode(prompted, seconds, asked, asked.max_tokens_per_doc)
        logits = np.empty((len(texts), len(self._labels)), np.float32)
        for at, row in self._encoder.encode(texts):
            logits[at] = row.reshape(len(self._labels))
        function = asked.function_to_apply or self._function
        if function == "softmax":
            powers = np.exp(logits - logits.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
        return np.exp(-np.logaddexp(0, -logits)) if function == "sigmoid" else logits


class Classifier(_Scorer):
    """Gives each text, or pair of texts, its likeliest label and the score of every label."""

    task = Task.CLASSIFICATION
    example = {"inputs": ["The parcel came a day early."]}
    outputs = column("label"), Field("scores", _SCORES_BY_LABEL)

    def _make_binder(self, repository: Repository, settings: RuntimeSettings) -> TaskBinder:
        pair = column("text_pair", required=False)
        return _ClassifierBinder((column("text"), pair), settings, ClassificationParameters)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        seconds = [text or None for text in feed.get("text_pair", ())]
        scores = self._scores(feed["text"], seconds, feed[PARAMS])
        labels = object_column([self._labels[at] for at in scores.argmax(axis=1)])
        return [labels, [dict(zip(self._labels, row, strict=True)) for row in scores.tolist()]]


class Reranker(_Scorer):
    """Scores how well each text answers its query, with a classifier that has a single label."""

    task = Task.RERANKING
    example = {"inputs": [{"text": "Where is Bern?", "text_pair": "Bern is in Switzerland."}]}
    outputs = (column("score", np.float32),)

    def _make_binder(self, repository: Repository, settings: RuntimeSettings) -> TaskBinder:
        return _RerankerBinder(repository, settings)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        seconds = list(feed["text"]) if "query" in feed else None
        return [self._scores(feed.get("query", feed["text"]), seconds, feed[PARAMS]).reshape(-1)]
