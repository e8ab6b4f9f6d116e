"""Runs BERT, RoBERTa, XLM-RoBERTa and DistilBERT in ONNX Runtime, straight from safetensors.

The texts of a batch are packed: their tokens lie end to end in one matrix, with no padding. Only
attention, in which tokens see each other, runs text by text.

The graph holds the layers. Looking up embeddings and a classifier's head are left to NumPy, which
keeps the largest table out of the graph.
"""

import re
from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import numpy as np
from safetensors import safe_open

from cortex.lib.client import onnx_builder as onnx
from cortex.lib.client.huggingface.encoder import Encoder
from cortex.lib.client.huggingface.repository import Repository
from cortex.lib.client.huggingface.tokenizer import Tokens, first_position
from cortex.lib.client.onnx import open_session
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.tensor.signature import Array

_FUSED = "com.microsoft"
# Each weight is given BERT's name for it, with no prefix for the family.
_RENAMED = {
    r"^(bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
}
# By family: the two layers of a classifier's head.
_HEADS = {
    "bert": ("pooler.dense", "classifier"),
    "distilbert": ("pre_classifier", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}


class PackedEncoder(Encoder):
    """Runs a graph that is built from a model's weights.

    Unless it `needs_all_tokens`, its last layer works out only each text's first token.
    """

    def __init__(
        self, repository: Repository, settings: RuntimeSettings, *, needs_all_tokens: bool
    ) -> None:
        config, weights = repository.config, _Weights(repository)
        self._needs_all_tokens = needs_all_tokens
        self._first_position = first_position(config)
        self._is_distilled = config["model_type"] == "distilbert"
        self._words = weights["embeddings.word_embeddings.weight"]
        self._positions = weights["embeddings.position_embeddings.weight"]
        types = "embeddings.token_type_embeddings.weight"
        self._types = None if self._is_distilled else weights[types]
        self._head: list[Array] = []
        if repository.task is not Task.EMBEDDING:
            layers = _HEADS[config["model_type"]]
            self._head = [weights[f"{x}.{part}"] for x in layers for part in ("weight", "bias")]

        graph = _Graph(weights, config, is_int8=settings.is_int8)
        model = graph.build(needs_all_tokens=needs_all_tokens)
        path = repository.files.folder / repository.safetensors[0]
        self._session = open_session(path, model, repository.files.source, settings, graph.arrays)
        self.provider = self._session.get_providers()[0]

    def group_of(self, text: Tokens) -> int:
        return 0

    def run(self, batch: Sequence[Tokens]) -> Sequence[Array]:
        lengths = np.array([len(text.ids) for text in batch], np.int64)
        starts = lengths.cumsum() - lengths
        ids = np.fromiter(chain.from_iterable(text.ids for text in batch), np.int64)
        embeddings = self._words[ids] + self._positions[self._position_ids(ids, starts, lengths)]
        if self._types is not None:
            embeddings += self._types[list(chain.from_iterable(text.types for text in batch))]
        feed = {"embeddings": embeddings[np.newaxis], "lengths": lengths, "starts": starts}
        (states,) = self._session.run(None, feed)[0]
        if self._head:
            return list(self._logits(states))
        return np.split(states, starts[1:] if self._needs_all_tokens else len(batch))

    def _position_ids(self, ids: Array, starts: Array, lengths: Array) -> Array:
        if not self._first_position:
            return np.arange(len(ids)) - starts.repeat(lengths)
        # RoBERTa does not count its padding token, even where a text spells that out.
        padding = self._first_position - 1
        is_counted = ids != padding
        counts = is_counted.cumsum()
        before = (counts - is_counted)[starts]
        return np.asarray((counts - before.repeat(lengths)) * is_counted + padding)

    def _logits(self, first_states: Array) -> Array:
        weight, bias, last_weight, last_bias = self._head
        hidden = first_states @ weight.T + bias
        hidden = np.maximum(hidden, 0) if self._is_distilled else np.tanh(hidden)
        return np.asarray(hidden @ last_weight.T + last_bias)


class _Weights:
    """Reads a model's weights as float32, by the names that they have in BERT."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._places: dict[str, tuple[Any, str]] = {}
        for file_name in (x for x in repository.safetensors if not x.endswith(".json")):
            file: Any = safe_open(repository.files.folder / file_name, framework="numpy")
            for stored in file.keys():  # noqa: SIM118
                name = stored
                for pattern, replacement in _RENAMED.items():
                    name = re.sub(pattern, replacement, name)
                self._places[name] = file, stored

    def __getitem__(self, name: str) -> Array:
        if name not in self._places:
            raise self._repository.error(f"its weights lack {name}, which its config.json implies")
        file, stored = self._places[name]
        if file.get_slice(stored).get_dtype() == "BF16":
            import ml_dtypes  # noqa: F401  It gives NumPy that type, and takes half a second.
        return np.asarray(file.get_tensor(stored), np.float32)


class _Graph:
    """Builds the graph of the layers. Its weights stay outside it, in `arrays`."""

    def __init__(self, weights: _Weights, config: dict[str, Any], *, is_int8: bool) -> None:
        self.arrays: dict[str, Array] = {}
        self._weights, self._is_int8 = weights, is_int8
        self._layers = config.get("num_hidden_layers") or config["n_layers"]
        self._heads = config.get("num_attention_heads") or config["n_heads"]
        self._activation = config.get("hidden_act", config.get("activation", "gelu"))
        self._epsilon = float(config.get("layer_norm_eps", 1e-12))
        self._nodes: list[Any] = []
        self._names = (f"v{at}" for at in count())

    def build(self, *, needs_all_tokens: bool) -> bytes:
        """Return the serialised model, which takes embeddings as [1, tokens, width]."""
        states = self._normalise("embeddings", "embeddings.LayerNorm")
        for at in range(self._layers):
            layer = f"encoder.layer.{at}"
            attended = self._attend(states, f"{layer}.attention.self")
            if at == self._layers - 1 and not needs_all_tokens:
                attended = self._node("Gather", attended, "starts", axis=1)
                states = self._node("Gather", states, "starts", axis=1)
            states = self._add_and_normalise(states, attended, f"{layer}.attention.output")
            inner = self._activate(self._linear(states, f"{layer}.intermediate.dense"))
            states = self._add_and_normalise(states, inner, f"{layer}.output")
        width = len(self._weights["embeddings.LayerNorm.weight"])
        inputs = [
            onnx.value("embeddings", np.float32, [1, None, width]),
            *(onnx.value(name, np.int64, [None]) for name in ("lengths", "starts")),
        ]
        graph = onnx.graph(self._nodes, inputs, [onnx.value(states, np.float32)], self.arrays)
        return onnx.serialise(graph, {"": 17, _FUSED: 1})

    def _attend(self, states: str, name: str) -> str:
        parts = ("query", "key", "value")
        by_text = [
            self._node("SplitToSequence", self._linear(states, f"{name}.{x}"), "lengths", axis=1)
            for x in parts
        ]
        attention = onnx.node(
            "MultiHeadAttention", parts, "attended", domain=_FUSED, num_heads=self._heads
        )
        *inputs, output = (onnx.value(x, np.float32) for x in (*parts, "attended"))
        body = onnx.graph([attention], inputs, [output], {})
        attended = self._node("SequenceMap", *by_text, body=body)
        return self._node("ConcatFromSequence", attended, axis=1)

    def _linear(self, value: str, name: str) -> str:
        weight, bias = self._weights[f"{name}.weight"], self._weight(f"{name}.bias")
        if not self._is_int8:
            return self._node("Add", self._node("MatMul", value, self._constant(weight.T)), bias)
        return self._int8_linear(value, weight, bias)

    def _int8_linear(self, value: str, weight: Array, bias: str) -> str:
        """Multiply in 8 bits. Each token has scales of its own, so no text affects another."""
        block = 128 if weight.shape[1] % 128 == 0 else 16
        blocks = np.pad(weight, [(0, 0), (0, -weight.shape[1] % block)])
        blocks = blocks.reshape(len(weight), -1, block)
        scales = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / 127, 1e-30)
        codes = (np.rint(blocks / scales) + 128).astype(np.uint8)
        inputs = value, self._constant(codes), self._constant(scales[..., 0]), "", "", bias
        sizes = {"N": weight.shape[0], "K": weight.shape[1], "block_size": block}
        return self._node("MatMulNBits", *inputs, domain=_FUSED, bits=8, accuracy_level=4, **sizes)

    def _activate(self, value: str) -> str:
        if self._activation == "relu":
            return self._node("Relu", value)
        operator = "Gelu" if self._activation == "gelu" else "FastGelu"
        return self._node(operator, value, domain=_FUSED)

    def _add_and_normalise(self, states: str, value: str, name: str) -> str:
        added = self._node("Add", self._linear(value, f"{name}.dense"), states)
        return self._normalise(added, f"{name}.LayerNorm")

    def _normalise(self, value: str, name: str) -> str:
        scale, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        return self._node("LayerNormalization", value, scale, bias, epsilon=self._epsilon)

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = next(self._names)
        self._nodes.append(onnx.node(operator, inputs, output, **attributes))
        return output

    def _weight(self, name: str) -> str:
        return self._constant(self._weights[name])

    def _constant(self, array: Array) -> str:
        self.arrays[name := next(self._names)] = np.ascontiguousarray(array)
        return name
