"""Builds tiny Hugging Face models, and works out their answers plainly, one text at a time."""

import json
import math
import string

import numpy as np
from onnx import TensorProto, helper
from safetensors.numpy import save
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors
from tokenizers.models import WordPiece

from tests.support import models

WIDTH, HEADS, LAYERS, LIMIT = 16, 2, 2, 24
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
WORDS = [*SPECIAL, *string.ascii_lowercase, *(f"##{x}" for x in string.ascii_lowercase), "猫"]
TEXTS = ["a cat", "", "Kätzchen 猫 😀", "a [PAD] b", "long " * 40, "two dogs", "b dog"]
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")

_CLASSES = dict(zip(FAMILIES, ("Bert", "DistilBert", "Roberta", "XLMRoberta"), strict=True))
_BERT_LAYER = (
    *(f"attention.self.{x}" for x in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILLED_LAYER = (
    *(f"attention.{x}_lin" for x in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_erf = np.vectorize(math.erf)


def tokenizer():
    made = Tokenizer(WordPiece({word: at for at, word in enumerate(WORDS)}, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    made.add_special_tokens(SPECIAL)
    return made


def sentence_files(pooling=None, *, normalises=True, limit=None, dense=None, **settings):
    """Return the files that sentence-transformers adds. `dense` is a matrix."""
    kinds = [
        "Transformer",
        "Pooling",
        *["Dense"] * (dense is not None),
        *["Normalize"] * normalises,
    ]
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": limit},
        "config_sentence_transformers.json": settings,
    }
    files = {name: json.dumps(content) for name, content in files.items()}
    if dense is not None:
        files["2_Dense/config.json"] = '{"activation_function": "torch.nn.modules.activation.Tanh"}'
        files["2_Dense/model.safetensors"] = save({"linear.weight": dense})
    return files


class TinyModel:
    """A random encoder. With `labels` it is a classifier, or with one label a reranker."""

    def __init__(self, family="bert", labels=(), seed=0, **config):
        self.family, self.weights, self._random = family, {}, np.random.default_rng(seed)
        self._offset = 2 if "roberta" in family else 0
        prefix = family.removeprefix("xlm-") + "." if labels else ""
        sizes = {"word": len(WORDS), "position": LIMIT + self._offset, "token_type": 2}
        self._tables = [
            self._add(f"{prefix}embeddings.{name}_embeddings.weight", size, WIDTH)
            for name, size in list(sizes.items())[: 2 if family == "distilbert" else 3]
        ]
        self._first_norm = self._pair(f"{prefix}embeddings.LayerNorm")
        is_distilled = family == "distilbert"
        stack = prefix + ("transformer" if is_distilled else "encoder")
        self._layers = [
            [
                self._pair(f"{stack}.layer.{at}.{x}")
                for x in (_BERT_LAYER, _DISTILLED_LAYER)[is_distilled]
            ]
            for at in range(LAYERS)
        ]
        first, last = {
            "bert": ("bert.pooler.dense", "classifier"),
            "distilbert": ("pre_classifier", "classifier"),
        }.get(family, ("classifier.dense", "classifier.out_proj"))
        self._head = labels and (self._pair(first), self._pair(last, len(labels)))
        shape = (
            ("n_layers", "n_heads")
            if is_distilled
            else ("num_hidden_layers", "num_attention_heads")
        )
        self.config = {
            "model_type": family,
            "architectures": [
                _CLASSES[family] + ("ForSequenceClassification" if labels else "Model")
            ],
            "max_position_embeddings": LIMIT + self._offset,
            "pad_token_id": 1,
            **dict(zip(shape, (LAYERS, HEADS), strict=True)),
            **({"id2label": dict(enumerate(labels))} if labels else {}),
            **config,
        }

    def _add(self, name, *shape):
        self.weights[name] = self._random.normal(0, 0.4, shape).astype(np.float32)
        return self.weights[name].astype(np.float64)

    def _pair(self, name, rows=WIDTH):
        shape = (WIDTH,) if "norm" in name.lower() else (rows, WIDTH)
        return self._add(f"{name}.weight", *shape), self._add(f"{name}.bias", rows)

    def files(self):
        saved = tokenizer()
        saved.enable_truncation(8)  # Real files have such leftovers, which must have no effect.
        saved.enable_padding(length=8)
        return {
            "config.json": json.dumps(self.config),
            "model.safetensors": save(self.weights),
            "tokenizer.json": saved.to_str(),
            "tokenizer_config.json": '{"tokenizer_class": "BertTokenizer"}',
        }

    def write(self, folder, more=()):
        return models.write_files(folder, self.files() | dict(more))

    def states(self, text, pair=None, limit=LIMIT):
        (cutting := tokenizer()).enable_truncation(limit)
        tokens = cutting.encode(text, pair)
        ids = np.array(tokens.ids)
        positions = np.cumsum(ids != 1) * (ids != 1) + 1 if self._offset else np.arange(len(ids))
        x = sum(
            table[at]
            for table, at in zip(self._tables, (ids, positions, tokens.type_ids), strict=False)
        )
        x = _norm(x, self._first_norm)
        for query, key, value, out, norm, inner, outer, last_norm in self._layers:
            q, k, v = (
                _linear(x, each).reshape(len(x), HEADS, -1).swapaxes(0, 1)
                for each in (query, key, value)
            )
            attended = softmax(q @ k.swapaxes(1, 2) / math.sqrt(WIDTH / HEADS)) @ v
            x = _norm(x + _linear(attended.swapaxes(0, 1).reshape(x.shape), out), norm)
            hidden = _linear(x, inner)
            x = _norm(x + _linear(hidden * (1 + _erf(hidden / math.sqrt(2))) / 2, outer), last_norm)
        return x

    def vectors(self, texts, limit=LIMIT):
        return np.array([self.states(text, limit=limit).mean(axis=0) for text in texts])

    def logits(self, text, pair=None):
        hidden = _linear(self.states(text, pair)[0], self._head[0])
        hidden = np.maximum(hidden, 0) if self.family == "distilbert" else np.tanh(hidden)
        return _linear(hidden, self._head[1])

    def relevance(self, query, texts):
        return np.array([1 / (1 + np.exp(-self.logits(query, text)[0])) for text in texts])


def export(table):
    """Return an ONNX graph whose state for each token is that row of a table."""
    inputs = [
        models.tensor(x, TensorProto.INT64, ["N", "T"]) for x in ("input_ids", "attention_mask")
    ]
    node = helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])
    output = models.tensor("last_hidden_state", shape=["N", "T", table.shape[1]])
    return models.graph([node], inputs, [output], table=table)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def assert_close(got, expected):
    np.testing.assert_allclose(np.array(got, float), expected, rtol=0, atol=1e-5, strict=True)


def _linear(x, layer):
    return x @ layer[0].T + layer[1]


def _norm(x, layer):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(centred.var(axis=-1, keepdims=True) + 1e-12) * layer[0] + layer[1]
