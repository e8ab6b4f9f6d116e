"""Turns texts into vectors, through the modules that sentence-transformers has saved."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from safetensors.numpy import load_file

from cortex.lib.client.huggingface.binding import (
    Columns,
    Reply,
    TaskBinder,
    column,
    one_or_many,
    read_inputs,
)
from cortex.lib.client.huggingface.encoder import Encoder, EncoderModel
from cortex.lib.client.huggingface.repository import MODULES, Repository
from cortex.lib.client.huggingface.tokenizer import SENTENCE_CONFIG, TextTokenizer, Truncation
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.errors import InputError
from cortex.lib.tensor.binding import PARAMS, Feed
from cortex.lib.tensor.parameters import Positive
from cortex.lib.tensor.signature import Array
from cortex.lib.tensor.vectors import normalised, require_dimensions
from cortex.lib.wording import quote, suggest

# Each takes the states of a text's tokens, and how many of them it is to leave out.
_POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda x, skip: x[skip],
    "max": lambda x, skip: x[skip:].max(axis=0),
    "mean": lambda x, skip: x[skip:].mean(axis=0),
    "mean_sqrt_len_tokens": lambda x, skip: x[skip:].sum(axis=0) / (len(x) - skip) ** 0.5,
    "weightedmean": lambda x, skip: np.average(x[skip:], 0, np.arange(skip, len(x)) + 1),
    "lasttoken": lambda x, skip: x[-1],
}
# Older files have a flag for each of them, in the same order.
_POOLING_FLAGS = (
    *("cls_token", "max_tokens", "mean_tokens"),
    *("mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}
_MODULE_ORDER = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
# Settings of the first module that change how a text is read.
_UNSUPPORTED = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path"),
)


class SentenceModules:
    """Holds the steps that follow a model's encoder, and its prompts. Raises ModelError.

    With no modules.json it takes the mean of the tokens, as sentence-transformers does.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        settings = repository.read("config_sentence_transformers.json")
        self._prompts: dict[str, str] = settings.get("prompts") or {}
        self._default_prompt = self._prompts.get(settings.get("default_prompt_name")) or ""
        self.dimensions: int | None = settings.get("truncate_dim")
        paths = self._module_paths()
        pooling = self._config(paths["Pooling"][0]) if paths["Pooling"] else {}
        flags = zip(_POOLINGS, _POOLING_FLAGS, strict=True)
        flagged = [mode for mode, flag in flags if pooling.get(f"pooling_mode_{flag}")]
        modes = pooling.get("pooling_mode") or flagged or "mean"
        self._modes: list[str] = [modes] if isinstance(modes, str) else modes
        self.includes_prompt: bool = pooling.get("include_prompt", True)
        self.pools_first_token = self._modes == ["cls"] and self.includes_prompt
        self._layers = list(map(self._dense_layer, paths["Dense"]))
        self.normalises = bool(paths["Normalize"])

    def prompt(self, name: str | None) -> str:
        """Return the prompt of that name, or the default one. Raises InputError."""
        if name is not None and name not in self._prompts:
            hint = suggest(name, self._prompts) if self._prompts else "it has none"
            raise InputError(f"the model has no prompt {quote(name)}; {hint}")
        return self._default_prompt if name is None else self._prompts[name] or ""

    def pool(self, states: Array, skipped: int) -> Array:
        """Return one text's vector, given the states of its tokens."""
        skipped = min(skipped, len(states) - 1)
        return np.concatenate([_POOLINGS[mode](states, skipped) for mode in self._modes])

    def project(self, vectors: Array) -> Array:
        """Pass pooled vectors through any dense layers."""
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors

    def _module_paths(self) -> dict[str, list[str]]:
        repository = self._repository
        modules, names = repository.read(MODULES, list), repository.files.names
        if not modules and any(x == SENTENCE_CONFIG or "_Pooling/" in x for x in names):
            raise repository.error(f"it has files of sentence-transformers, but lacks {MODULES}")
        kinds = [re.sub(r"^sentence_transformers\..*\.", "", each["type"]) for each in modules]
        is_embedder = repository.task is Task.EMBEDDING
        is_known = _MODULE_ORDER.fullmatch(" ".join(kinds)) if is_embedder else len(kinds) == 1
        if modules and not is_known:
            raise self._unsupported(f"the modules {', '.join(kinds)}")
        if key := next(filter(repository.read(SENTENCE_CONFIG).get, _UNSUPPORTED), None):
            raise self._unsupported(f"the setting {key}")
        paths: dict[str, list[str]] = {"Pooling": [], "Dense": [], "Normalize": []}
        for kind, module in zip(kinds, modules, strict=True):
            paths.setdefault(kind, []).append(module["path"])
        return paths

    def _dense_layer(self, path: str) -> Callable[[Array], Array]:
        config, name = self._config(path), f"{path}/model.safetensors"
        activation = _ACTIVATIONS.get(config.get("activation_function", "Tanh").split(".")[-1])
        is_plain = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
        if not (activation and is_plain) or config.get("use_residual"):
            raise self._unsupported(f"the settings in {path}")
        if name not in self._repository.files.names:
            raise self._repository.error(f"it lacks {name}; save it again with safetensors")
        weights = load_file(self._repository.files.folder / name)
        weight, bias = (np.float32(weights.get(f"linear.{x}", 0)) for x in ("weight", "bias"))
        return lambda vectors: activation(vectors @ weight.T + bias)

    def _config(self, path: str) -> dict[str, Any]:
        if not (config := self._repository.read(f"{path}/config.json")):
            raise self._repository.error(f"it lacks {path}/config.json, which {MODULES} implies")
        return dict(config)

    def _unsupported(self, what: str) -> Exception:
        return self._repository.error(
            f"{what} cannot be run with no code; use sentence-transformers in a PythonPredictor"
        )


class EmbeddingParameters(Truncation, frozen=True):
    """Holds what a caller may ask of an embedder. None leaves it to the model's files."""

    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: Positive | None = None
    encoding_format: Literal["float"] = "float"


class _Similarity(Struct, forbid_unknown_fields=True):
    """Holds the inputs of a request to compare one text with others."""

    source_sentence: str
    sentences: list[str]


class _EmbeddingBinder(TaskBinder):
    def __init__(self, modules: SentenceModules, width: int, settings: RuntimeSettings) -> None:
        super().__init__((column("text"),), settings, EmbeddingParameters)
        self._modules, self._width = modules, width

    def read(self, inputs: Any, parameters: EmbeddingParameters) -> tuple[Columns, Reply]:
        given = read_inputs(inputs, str | list[str] | _Similarity, "a text or a list of texts")
        if isinstance(given, _Similarity):
            return {"text": [given.source_sentence, *given.sentences]}, _cosines
        texts, reply = one_or_many(given)
        return {"text": texts}, reply

    def check(self, feed: Feed) -> None:
        self._modules.prompt(feed.values[PARAMS].prompt_name)
        require_dimensions(feed.values[PARAMS].dimensions, self._width)


def _cosines(outputs: list[Any]) -> Array:
    vectors = normalised(outputs[0])
    return np.asarray(vectors[1:] @ vectors[0])


class Embedder(EncoderModel):
    """Gives each text a vector, and the number of tokens that were read of it."""

    task = Task.EMBEDDING
    example = {"inputs": ["A cat sleeps on the sofa."]}

    def __init__(
        self,
        modules: SentenceModules,
        tokenizer: TextTokenizer,
        encoder: Encoder,
        settings: RuntimeSettings,
    ) -> None:
        self._modules = modules
        (states,) = encoder.run(tokenizer.encode(["a"], None, Truncation()))
        self._pooled_width = len(pooled := modules.pool(states, 0))
        width = len(modules.project(pooled)[: modules.dimensions])
        outputs = column("embedding", np.float32, width), column("tokens", np.int64)
        super().__init__(_EmbeddingBinder(modules, width, settings), outputs, tokenizer, encoder)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        modules, asked = self._modules, feed[PARAMS]
        prompt = modules.prompt(asked.prompt_name)
        texts = self._tokenizer.encode([prompt + x for x in feed["text"]], None, asked)
        skips_prompt = prompt and not modules.includes_prompt
        skipped = self._tokenizer.prompt_length(prompt) if skips_prompt else 0
        vectors = np.empty((len(texts), self._pooled_width), np.float32)
        for at, states in self._encoder.encode(texts):
            vectors[at] = modules.pool(states, skipped)
        vectors = modules.project(vectors)
        normalises = modules.normalises if asked.normalize is None else asked.normalize
        # sentence-transformers does not normalise again after the cut that a model's files ask for.
        vectors = (normalised(vectors) if normalises else vectors)[:, : modules.dimensions]
        if asked.dimensions or asked.normalize:
            vectors = vectors[:, : asked.dimensions]
            vectors = normalised(vectors) if normalises else vectors
        return [np.ascontiguousarray(vectors), np.array([len(x.ids) for x in texts], np.int64)]
