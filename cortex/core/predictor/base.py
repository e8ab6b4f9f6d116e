"""The one form to which every kind of predictor is adapted."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from cortex.core.context import Handler
from cortex.core.payloads.annotations import Annotations, Column
from cortex.lib.client.clients import Client
from cortex.lib.tensor.declared import UNDECLARED, DeclaredSignature
from cortex.lib.threads import ThreadPool
from cortex.models.registry import ModelRepository
from cortex.models.version import Revision


class Predictor(Struct, frozen=True):
    """What answers an API's requests: a user's code, or a model with no code."""

    handlers: Mapping[str, Handler]  # by operation
    model: str | None  # its name in the registry, if there is just the one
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
    repository: "PredictorRepository | None" = None  # if each model has its own predictor
    proto_module: Any = None  # what was compiled from `protobuf_path`


class PredictorRepository(ModelRepository, Protocol):
    """A repository that loads its models itself, and has a predictor for each."""

    def predictor(self, name: str | None, version: str | None) -> Predictor:
        """Return a model's predictor. No name means the only model. Raises HTTPError."""
