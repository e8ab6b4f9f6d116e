"""The interface of a loaded model, and the rules for running several requests as one batch."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import Any

from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.inputs import require_default_signature
from cortex.lib.tensor.results import ResultForm, has_rows_first
from cortex.lib.tensor.signature import Array, Signature, TensorType, describe
from cortex.lib.wording import quote, redact

_HOW_TO_BATCH = "if no row can affect another's answer, set `batching: on` or pass --batching on"


class NotByRow(Exception):
    """The outputs of a batch do not have a row for each row of its inputs."""


class LastPiece(str):
    """Ends a stream of generated text, and says how many tokens that took."""

    prompt_tokens = new_tokens = 0
    is_cut = False  # a limit has ended the text, and not the model or a stop sequence

    @staticmethod
    def of(text: str, prompt_tokens: int, new_tokens: int, *, is_cut: bool) -> "LastPiece":
        """Return the piece with this text and these figures."""
        piece = LastPiece(text)
        piece.prompt_tokens, piece.new_tokens, piece.is_cut = prompt_tokens, new_tokens, is_cut
        return piece


class Model(ABC):
    """One loaded version of a model. Any number of threads may run it at once.

    A subclass gives its signature to `__init__` and implements `run`. The rest is optional.
    """

    platform = "python"  # in the metadata of the Open Inference Protocol
    provider: str | None = None  # what it runs on, such as an execution provider
    # Why one row might affect another's answer. None if that cannot happen.
    batching_obstacle: str | None = "its rows are not known to be independent"
    example: Mapping[str, object] | None = None  # a request that it is likely to accept
    result_form: ResultForm | None = None  # None if it has no `predict` of its own
    is_transformer = False  # it predicts nothing, as a scaler does
    has_cycles = False  # true if only a garbage collection frees its memory
    task: Task | None = None  # for a Hugging Face model

    def __init__(self, signature: Signature, settings: RuntimeSettings, **binding: Any) -> None:
        """Build the binder that checks requests. `binding` holds further options of `Binder`."""
        self.signature = signature
        self.binder = Binder(
            signature.inputs,
            settings.missing_values,
            folds_flat_lists=settings.folds_flat_lists,
            null_is_absent=settings.null_input_is_absent,
            **binding,
        )

    @abstractmethod
    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """Return the outputs, in the signature's order, for inputs that `binder` has checked.

        Raises InputError if the inputs are at fault.
        """

    def run_by_column(self, feed: Mapping[str, Any]) -> list[Any]:
        """Run as `run` does, but return a `MapRows` for a list of maps, if that is quicker."""
        return self.run(feed)

    def batch_shares(self, feed: Mapping[str, Any]) -> Array | None:
        """Return the share of a full batch that each row takes, if the model can tell.

        Its rows must then be independent, as a request that is over one batch is run in parts.
        """
        return None

    def stream(self, feed: Mapping[str, Any]) -> Generator[str]:
        """Yield generated text as it is made, ending with a `LastPiece`. Raises InputError."""
        raise InputError("the model does not generate text")

    def with_signature(self, key: str) -> "Model":
        """Return the model with the signature that a caller names. Raises UnknownSignature."""
        require_default_signature(key)
        return self

    def for_tf_examples(self) -> "Model":
        """Return the model as it is to be called with serialised tf.Example messages."""
        return self

    def describe_inputs(self) -> dict[str, dict[str, object]]:
        """Return the inputs as a client's `input_signature` shows them."""
        return describe(self.signature.inputs)

    def is_available(self) -> bool:
        """Return whether it can run now. One that runs in another server may have to wait."""
        return True

    def recover(self, error: HTTPError) -> bool:
        """Try to undo the cause of a failed run, and return whether to run again."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release whatever dropping the last reference would not."""


def refused_input(reason: str) -> InputError:
    """Return the error for an input that a model's own library has refused."""
    return InputError(f"the model refused the input: {redact(reason)}")


def why_unbatched(model: Model, *, needs_proof: bool) -> str | None:
    """Return why a model's requests must run one by one, or None if they may be batched.

    `needs_proof` is false if the configuration says that the model's rows are independent.
    """
    batchable = row_inputs(model.signature)
    for field in model.signature.inputs:
        if field.required and field.name not in batchable:
            return f"the input {quote(field.name)} has no open first axis"
    if not needs_proof:
        return None
    # An optional column of a table has rows, and joins only requests that have it too.
    defaults = (x for x in model.signature.inputs if not (x.required or x.nullable))
    optional = (f"the input {quote(x.name)} is optional" for x in defaults)
    obstacle = model.batching_obstacle or next(optional, None)
    return obstacle and f"{obstacle}; {_HOW_TO_BATCH}"


def row_inputs(signature: Signature) -> frozenset[str]:
    """Return the names of the inputs whose first axis may have any length."""
    return frozenset(
        field.name
        for field in signature.inputs
        if isinstance(kind := field.type, TensorType)
        and (kind.shape is None or (kind.shape and not isinstance(kind.shape[0], int)))
    )


def require_rows(outputs: list[Any], signature: Signature, count: int) -> None:
    """Raise NotByRow unless every output has `count` rows, on its first axis."""
    for field, value in zip(signature.outputs, outputs, strict=True):
        if not has_rows_first(field.name, value, signature, count):
            raise NotByRow(f"the output {quote(field.name)} has no row for each row of input")
