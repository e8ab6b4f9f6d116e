"""Loads a Hugging Face model: chooses what runs it, and builds the model for its task."""

import os
from pathlib import Path

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.huggingface.bert import PackedEncoder
from cortex.lib.client.huggingface.classification import Classifier, Reranker
from cortex.lib.client.huggingface.embedding import Embedder, SentenceModules
from cortex.lib.client.huggingface.encoder import Encoder, ExportedEncoder
from cortex.lib.client.huggingface.repository import ENCODER_TASKS, Repository
from cortex.lib.client.huggingface.tokenizer import TextTokenizer, read_tokenizer
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.errors import ModelError
from cortex.lib.wording import one_line


def load_model(path: Path, files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Load a model, and have it answer its example. Raises ModelError."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # it would ignore the CPU quota
    repository = Repository(files)
    try:
        if repository.task in ENCODER_TASKS:
            model = _load_with_encoder(repository, settings)
        else:
            from cortex.lib.client.huggingface import generation, pipelines  # they import PyTorch

            is_generator = repository.task is Task.GENERATION
            load = generation.TextGenerator if is_generator else pipelines.load_pipeline
            model = load(repository, settings)
        model.run(model.binder.bind(model.example).values)
    except ModelError:
        raise
    except ImportError as error:
        raise repository.error(one_line(str(error))) from None
    except Exception as error:  # The libraries' errors have no base in common.
        problem = one_line(str(error)).replace(f"{files.folder}/", "")
        raise repository.error(
            f"it cannot be loaded ({type(error).__name__}: {problem}); "
            "check that its files are whole, and that they belong together"
        ) from None
    return model


def _load_with_encoder(repository: Repository, settings: RuntimeSettings) -> Model:
    modules = SentenceModules(repository)
    is_embedder = repository.task is Task.EMBEDDING
    encoder: Encoder
    if repository.backend == "transformers":
        from cortex.lib.client.huggingface.pretrained import TorchEncoder  # it imports PyTorch

        encoder = TorchEncoder(repository, settings)
        tokenizer, has_types = encoder.tokenizer, encoder.has_token_types
    else:
        tokenizer, has_types = read_tokenizer(repository)
        if repository.backend == "export":
            encoder = ExportedEncoder(repository, settings)
        else:
            needs_all_tokens = is_embedder and not modules.pools_first_token
            encoder = PackedEncoder(repository, settings, needs_all_tokens=needs_all_tokens)
    texts = TextTokenizer(repository, tokenizer, has_token_types=has_types)
    if is_embedder:
        return Embedder(modules, texts, encoder, settings)
    kind = Reranker if repository.task is Task.RERANKING else Classifier
    return kind(repository, modules.prompt(None), texts, encoder, settings)
