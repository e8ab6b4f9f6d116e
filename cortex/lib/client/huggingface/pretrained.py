"""Loads models with `transformers`, from their folders alone, and runs encoders in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from cortex.lib.client.huggingface.encoder import Encoder, stack_inputs
from cortex.lib.client.huggingface.repository import Repository
from cortex.lib.client.huggingface.tokenizer import Tokens
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROVIDER = f"PyTorch ({DEVICE})"

transformers.logging.set_verbosity_error()  # its warnings would quote callers' data
transformers.logging.disable_progress_bar()


def load_part(
    loader: str, repository: Repository, settings: RuntimeSettings, **options: Any
) -> Any:
    """Load part of a model with the class of that name in `transformers`."""
    return getattr(transformers, loader).from_pretrained(
        repository.files.folder,
        local_files_only=True,
        trust_remote_code=settings.allow_pickle and repository.has_own_code,
        **options,
    )


def load_network(
    loader: str, repository: Repository, settings: RuntimeSettings, **options: Any
) -> Any:
    """Load a model's weights. Raises ModelError where the library would make up random ones."""
    may_unpickle = settings.allow_pickle and not repository.safetensors
    options |= {"use_safetensors": not may_unpickle, "output_loading_info": True}
    network, report = load_part(loader, repository, settings, **options)
    # An embedder's pooler is never used, and a speech model masks sound only in training.
    unused = "pooler." if repository.task is Task.EMBEDDING else ".masked_spec_embed"
    if missing := [name for name in report["missing_keys"] if unused not in name]:
        raise repository.error(f"its weights lack {listing(sorted(missing))}")
    return network.to(DEVICE)


class TorchEncoder(Encoder):
    """Runs any encoder that `transformers` knows, in float32."""

    provider = PROVIDER

    def __init__(self, repository: Repository, settings: RuntimeSettings) -> None:
        is_embedder = repository.task is Task.EMBEDDING
        loader = "AutoModel" if is_embedder else "AutoModelForSequenceClassification"
        self._network = load_network(loader, repository, settings, dtype=torch.float32)
        if not is_embedder and getattr(self._network.config, "pad_token_id", None) is None:
            self.batch_tokens = 1  # a decoder then refuses several texts at once
        tokenizer = load_part("AutoTokenizer", repository, settings)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise repository.error(
                "its tokenizer is written in Python; use it in a PythonPredictor"
            )
        self.tokenizer = tokenizer.backend_tokenizer
        self.has_token_types = "token_type_ids" in tokenizer.model_input_names

    def run(self, batch: Sequence[Tokens]) -> Sequence[Array]:
        inputs = {name: torch.from_numpy(x).to(DEVICE) for name, x in stack_inputs(batch).items()}
        if not self.has_token_types:
            del inputs["token_type_ids"]
        with torch.inference_mode():
            return list(self._network(**inputs)[0].cpu().numpy())
