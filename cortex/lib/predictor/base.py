"""The one form to which every kind of predictor is adapted."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from cortex.lib.call import Request
from cortex.lib.client.base import Client
from cortex.lib.context import CallContext
from cortex.lib.model.catalogue import ModelVersion
from cortex.lib.model.edition import Edition
from cortex.lib.payload.base import Annotations, Column
from cortex.lib.slots import Slots
from cortex.lib.tensor.declared import UNDECLARED, Declared

if TYPE_CHECKING:
    from cortex.lib.directory import Directory


class Hook(Struct, frozen=True):
    """One operation: `read` runs on the caller's thread, and `run` takes its result to a slot.

    `after` gets both their results, in the same slot, once the caller has its answer.
    `run_batch` is `run` for a list, with a list out. Where `run` is nothing but a model's run,
    `inputs` finds that model's inputs in what `read` gave, if they can join a batch.
    """

    read: Callable[[Request, CallContext], Any]
    run: Callable[[Any], Any]
    after: Callable[[Any, Any], None] | None = None
    run_batch: Callable[[list[Any]], Sequence[Any]] | None = None
    inputs: Callable[[Any], tuple[ModelVersion, Mapping[str, Any]] | None] | None = None


class Predictor(Struct, frozen=True):
    hooks: Mapping[str, Hook]  # by operation
    slots: Slots | None  # None: no user code, so any thread will do
    model: str | None  # its name in the catalogue, if there is just the one
    client: Client | None
    example: Callable[[], object | None]  # a request that works
    takes_batches: bool = False  # its own method does
    is_per_version: bool = False  # so each version has one, with hooks, and this has none
    kept: Edition | None = None  # whose model its constructor has taken from the client
    declared: Declared = UNDECLARED  # its own signature, for protocols that carry tensors
    annotations: Annotations = Annotations()
    columns: Mapping[str, Column] = {}  # of a payload that is annotated as a record
    version: str | None = None  # if it is one version of a model that it has loaded itself
    directory: "Directory | None" = None  # if this only stands for the predictors in that
    proto_module: Any = None  # what was compiled from `protobuf_path`
