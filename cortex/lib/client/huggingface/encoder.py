"""Defines what runs a model on tokens, and holds the encoder for a model's own ONNX export."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cortex.lib.client.huggingface.binding import TaskBinder
from cortex.lib.client.huggingface.repository import Repository
from cortex.lib.client.huggingface.tokenizer import BATCH_TOKENS, TextTokenizer, Tokens
from cortex.lib.client.model import Model
from cortex.lib.client.onnx import open_session, read_graph
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.tensor.signature import Array, Field, Signature
from cortex.lib.wording import listing

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_STATES = ("last_hidden_state", "token_embeddings")


class Encoder(ABC):
    """Runs a model on texts, in batches that need no padding."""

    provider: str
    batch_tokens = BATCH_TOKENS

    @abstractmethod
    def run(self, batch: Sequence[Tokens]) -> Sequence[Array]:
        """Return for each text the states of its tokens, or a classifier's logits."""

    def group_of(self, text: Tokens) -> int:
        """Return what the texts of a batch must share. By default that is their length."""
        return len(text.ids)

    def encode(self, texts: Sequence[Tokens]) -> Iterator[tuple[int, Array]]:
        """Run any number of texts, and yield each one's index and result, in any order."""
        batches, sizes = defaultdict[int, list[list[int]]](list), dict[int, int]()
        for at, text in enumerate(texts):
            group = self.group_of(text)
            if group not in sizes or sizes[group] + len(text.ids) > self.batch_tokens:
                batches[group].append([])
                sizes[group] = 0
            batches[group][-1].append(at)
            sizes[group] += len(text.ids)
        for indexes in (each for group in batches.values() for each in group):
            yield from zip(indexes, self.run([texts[at] for at in indexes]), strict=True)


class EncoderModel(Model):
    """A model that tokenises texts and runs an encoder on them. Its requests batch by tokens."""

    platform = "huggingface"
    batching_obstacle = None

    def __init__(
        self,
        binder: TaskBinder,
        outputs: tuple[Field, ...],
        tokenizer: TextTokenizer,
        encoder: Encoder,
    ) -> None:
        self.signature, self.binder = Signature(binder.reader.inputs, outputs), binder
        self.provider = encoder.provider
        self._tokenizer, self._encoder = tokenizer, encoder

    def batch_shares(self, feed: Mapping[str, Any]) -> Array:
        return self._tokenizer.batch_shares(feed)


def stack_inputs(batch: Sequence[Tokens]) -> dict[str, Array]:
    """Return the arrays that a model of `transformers` takes, for texts of one length."""
    ids = np.array([text.ids for text in batch], np.int64)
    types = np.array([text.types for text in batch], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}


class ExportedEncoder(Encoder):
    """Runs the ONNX graph that comes with a model."""

    def __init__(self, repository: Repository, settings: RuntimeSettings) -> None:
        files, name = repository.files, str(repository.export)
        # Such a node scales a whole batch at once, so one text would change another's numbers.
        if any("DynamicQuantize" in x.op_type for x in read_graph(files.folder / name).node):
            self.batch_tokens = 1
        self._session = open_session(files.folder / name, None, files.source, settings)
        self.provider = self._session.get_providers()[0]
        self._types = {
            each.name: np.int32 if each.type == "tensor(int32)" else np.int64
            for each in self._session.get_inputs()
        }
        outputs = [each.name for each in self._session.get_outputs()]
        wanted = _STATES if repository.task is Task.EMBEDDING else ("logits",)
        self._output = [x for x in wanted if x in outputs][:1]
        if not self._output or not self._types.keys() <= {*_INPUTS}:
            raise repository.error(
                f"{name} takes {listing(self._types)} and gives {listing(outputs)}; expected it to "
                f"take some of {listing(_INPUTS)} and give {listing(wanted[:1])}. Export it again"
            )

    def run(self, batch: Sequence[Tokens]) -> Sequence[Array]:
        given = stack_inputs(batch)
        given["position_ids"] = given["attention_mask"].cumsum(axis=1) - 1
        feed = {name: given[name].astype(kind) for name, kind in self._types.items()}
        return list(self._session.run(self._output, feed)[0].astype(np.float32, copy=False))
