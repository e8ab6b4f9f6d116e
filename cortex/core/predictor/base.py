"""The one form to which every kind of predictor is adapted."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from cortex.core.context import RequestContext
from cortex.core.payloads.annotations import Annotations, Column
from cortex.lib.client.clients import Client
from cortex.lib.tensor.declared import UNDECLARED, DeclaredSignature
from cortex.lib.threads import ThreadPool
from cortex.models.version import Revision

if TYPE_CHECKING:
    from cortex.core.directory import ModelRepository


class Handler(Struct, frozen=True):
    """One operation of a predictor. Each of its functions raises HTTPError."""

    # Reads the request's body into an item, before it is queued. A 400 comes from here.
    prepare: Callable[[RequestContext], Any]
    # Answers one item, on the executor's thread.
    run: Callable[[Any], Any]
    # Gets the item and what was returned for it, once the caller has its answer.
    after: Callable[[Any, Any], None] | None = None
    # Answers several prepared requests at once, with one value for each.
    run_batch: Callable[[Sequence[RequestContext]], Sequence[Any]] | None = None
    # Gives the key that the requests of a batch share, or None to run alone, and how much of a
    # batch the request takes up. It also gets the size of a full batch.
    batch_key: Callable[[RequestContext, int], tuple[Hashable | None, int]] | None = None


class Predictor(Struct, frozen=True):
    """What answers an API's requests: a user's code, or a model with no code."""

    handlers: Mapping[str, Handler]  # by operation
    model: str | None  # its name in the catalogue, if there is just the one
    client: Client | None
    example: Callable[[], object | None]  # a request that works
    has_code: bool = True
    has_validators: bool = False  # preparing a request may run user code
    thread: ThreadPool | None = None  # that it was built on, if that is not the executor's
    takes_batches: bool = False  # its own method does
    is_per_version: bool = False  # so each version has one, with handlers, and this has none
    kept: Revision | None = None  # whose model its constructor has taken from the client
    declared: DeclaredSignature = UNDECLARED  # its own signature, for protocols that carry tensors
    annotations: Annotations = Annotations()
    columns: Mapping[str, Column] = {}  # of a payload that is annotated as a record
    version: str | None = None  # if it is one version of a model that it has loaded itself
    directory: "ModelRepository | None" = None  # if this only stands for the predictors in that
    proto_module: Any = None  # what was compiled from `protobuf_path`
