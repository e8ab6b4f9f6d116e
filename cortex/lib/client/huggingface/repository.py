"""Reads from a Hugging Face model's files what it does, what runs it, and which files it needs.

The supervisor imports this module, so it must not import NumPy.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.settings import Task
from cortex.lib.errors import ModelError
from cortex.lib.examples import EXAMPLES
from cortex.lib.wording import quote

# What runs a model: a graph that we build from its weights, its own ONNX export, or PyTorch.
Backend = Literal["graph", "export", "transformers"]

CONFIG, MODULES = "config.json", "modules.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
ENCODER_TASKS = (Task.EMBEDDING, Task.CLASSIFICATION, Task.RERANKING)

_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
_EXPORTS = ("onnx/model.onnx", "model.onnx")
_SAFETENSORS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_PICKLES = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?")
_WEIGHTS = re.compile(r"(?is).*\.(safetensors|bin|onnx|onnx.data|h5|ot|msgpack|gguf|pth?|ckpt)")
# The settings, vocabularies and code at the top, and the folders of sentence-transformers' modules.
_SMALL_FILES = re.compile(
    r"[^/]*\.(json|txt|model|tiktoken|jinja|py)|\d+_\w+/(config\.json|model\.safetensors)"
)
# A setting such as "attn_implementation": "ORG/NAME" has code fetched from the Hub.
_HUB_KERNEL = re.compile(r'_implementation\w*": (\{[^}]*|"[^"]*)/')
_MAX_SETTINGS_BYTES = 16 * 1024**2  # a config.json may list tens of thousands of labels
# By the end of the name of the model's class.
_TASKS = {
    "ForSequenceClassification": Task.CLASSIFICATION,
    "ForTokenClassification": Task.ENTITIES,
    "ForImageClassification": Task.IMAGE_CLASSIFICATION,
    "ForImageClassificationWithTeacher": Task.IMAGE_CLASSIFICATION,
    "ForCTC": Task.TRANSCRIPTION,
    "WhisperForConditionalGeneration": Task.TRANSCRIPTION,
    "ForCausalLM": Task.GENERATION,
    "LMHeadModel": Task.GENERATION,
    "ForMaskedLM": Task.EMBEDDING,
    "ForPreTraining": Task.EMBEDDING,
    "Model": Task.EMBEDDING,
}


def is_repository(names: Collection[str]) -> bool:
    """Return whether these are the files of a Hugging Face model.

    A model.onnx at the top is a plain ONNX model, to which callers send tensors, unless
    sentence-transformers has saved it.
    """
    if CONFIG not in names or (_EXPORTS[1] in names and MODULES not in names):
        return False
    has_export = _EXPORTS[0] in names and TOKENIZER in names
    has_weights = any(_SAFETENSORS.fullmatch(name) or _PICKLES.fullmatch(name) for name in names)
    return has_export or has_weights or MODULES in names


class Repository:
    """Describes one version of a model. It reads only what is asked, and raises ModelError."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.export = next((name for name in _EXPORTS if name in files.names), None)
        self.safetensors = list(filter(_SAFETENSORS.fullmatch, files.names))
        self._pickles = list(filter(_PICKLES.fullmatch, files.names))
        self.has_weights = bool(self.export or self.safetensors or self._pickles)

    def error(self, problem: str) -> ModelError:
        """Return the error for a problem with this model."""
        return ModelError(f"{self.files.source}: {problem}")

    def read(self, name: str, kind: type = dict) -> Any:
        """Return the content of a JSON file, which is empty if there is no such file."""
        if name not in self.files.names:
            return kind()
        try:
            content = json.loads(self.files.read_settings_file(name, _MAX_SETTINGS_BYTES))
        except (ValueError, RecursionError) as error:
            raise self.error(f"{name} is not JSON ({error}); download it again") from None
        if not isinstance(content, kind):
            raise self.error(f"{name} has an unexpected content: {quote(content)}")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(self.read(CONFIG))

    @cached_property
    def labels(self) -> list[str]:
        """Return a classifier's labels, in the order of its outputs."""
        named = self.config.get("id2label")
        count = len(named) if isinstance(named, dict) else self.config.get("num_labels", 2)
        try:
            return [str(named[str(at)]) if named else f"LABEL_{at}" for at in range(count)]
        except (KeyError, TypeError):
            raise self.error(f"{CONFIG}: id2label must number its labels from 0") from None

    @cached_property
    def task(self) -> Task:
        architectures = self.config.get("architectures")
        name = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
        task = next((x for end, x in _TASKS.items() if (name or "Model").endswith(end)), None)
        if task is Task.CLASSIFICATION:
            return Task.RERANKING if len(self.labels) == 1 else task
        if MODULES in self.files.names:
            return Task.EMBEDDING
        has_other_inputs = "preprocessor_config.json" in self.files.names
        if task is None or (task is Task.EMBEDDING and has_other_inputs):
            raise self.error(
                f"the architecture {quote(name)} has no task that is served with no code; "
                "load it with transformers in a PythonPredictor"
            )
        return task

    @cached_property
    def has_own_code(self) -> bool:
        """Return whether `transformers` would have to run Python files that come with it."""
        return bool(self.config.get("auto_map") or self.read(TOKENIZER_CONFIG).get("auto_map"))

    @cached_property
    def backend(self) -> Backend:
        config = self.config
        if self.task not in ENCODER_TASKS:
            return "transformers"
        is_plain_bert = (
            config.get("model_type") in _FAMILIES
            and config.get("hidden_act", config.get("activation", "gelu")) in _ACTIVATIONS
            and config.get("position_embedding_type", "absolute") == "absolute"
            and not any(map(config.get, ("is_decoder", "auto_map", "quantization_config")))
        )
        if is_plain_bert and self.safetensors:
            return "graph"
        return "export" if self.export else "transformers"

    @property
    def extra(self) -> str:
        """Return the extra of cortex-serve that it needs."""
        return "transformers" if self.backend == "transformers" else "huggingface"

    @property
    def libraries(self) -> tuple[str, ...]:
        """Return the modules that must be installed."""
        more = ("transformers", "torch", "av", "PIL") if self.backend == "transformers" else ()
        return "tokenizers", "safetensors", "ml_dtypes", *more

    def why_untrusted(self) -> str | None:
        """Return how loading it would run code from its files, if it would."""
        if self.backend != "transformers":
            return None
        if self.has_own_code or _HUB_KERNEL.search(json.dumps(self.config)):
            return "comes with code of its own, which can do anything"
        # `transformers` opens whatever files these name, and unpickles any of another suffix.
        shards = self.read("model.safetensors.index.json").get("weight_map")
        named = [*shards.values()] if isinstance(shards, dict) else []
        named += filter(None, [self.config.get("transformers_weights")])
        is_pickled = self._pickles and not self.safetensors
        is_pickled = is_pickled or not all(str(x).endswith(".safetensors") for x in named)
        return "has its weights in a pickle, which can run any code" if is_pickled else None

    def needed_files(self) -> set[str]:
        """Return the files to download. A repository often has its weights in many formats."""
        names, weights = self.files.names, self.safetensors or self._pickles
        if self.export and (not weights or self.backend == "export"):
            weights = [name for name in names if name.startswith(self.export)]
        has_examples = EXAMPLES in map(str.lower, names)  # which may name any other file
        return {*weights} | {
            name
            for name in names
            if not (_SAFETENSORS.fullmatch(name) or _PICKLES.fullmatch(name))
            if _SMALL_FILES.fullmatch(name) or (has_examples and not _WEIGHTS.fullmatch(name))
        }
