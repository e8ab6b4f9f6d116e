"""Holds the versions that the running request uses, and defines the interfaces that find them.

The context is in a `ContextVar`, so that clients find it without user code passing it on.
"""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from msgspec import Struct, field

from cortex.lib.client.settings import LATEST
from cortex.lib.errors import HTTPError, Unavailable
from cortex.lib.log import REQUEST_ID, debug_logger, log_request
from cortex.lib.wording import preview
from cortex.models.version import Lease, ModelVersion, Revision

if TYPE_CHECKING:  # the supervisor imports this module, and must not import NumPy
    from cortex.lib.client.model import Model

T = TypeVar("T")

_CHANGED = "the model has changed during the call; try again"


class Timings(Struct):
    """Holds the seconds spent in each stage of one request. `predict` includes `model`."""

    decode: float = 0.0
    queue: float = 0.0
    predict: float = 0.0
    model: float = 0.0
    encode: float = 0.0


class Versions(Protocol):
    """Finds and leases the versions of one model. `asked` is "latest", a number or a label."""

    def acquire(self, asked: str, context: "ModelContext", chosen: Revision | None) -> ModelVersion:
        """Return a version, loaded and leased to the context. Raises HTTPError.

        `chosen` is the revision that the context had before it released its leases.
        """

    def resolve(self, asked: str) -> str:
        """Return a version's number. Raises HTTPError if there is no such version."""

    def is_loaded(self, asked: str) -> bool:
        """Return, without blocking, whether a version is in memory. Raises HTTPError as above."""

    def latest(self) -> ModelVersion | None:
        """Return the latest version if it is loaded. It is not leased, so it must not be run."""

    def listed(self) -> list[tuple[str, int]]:
        """Return the number and timestamp of each version that serves, the lowest first."""

    def is_available(self) -> bool:
        """Return whether the model can answer now. This may wait for another server."""

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        """Return the version to run again on, if another server's change may explain the error."""


class ModelLookup(Protocol):
    """Finds an API's models by name: the part of `ModelRegistry` that requests and clients use."""

    models: dict[str, Versions]
    is_caching: bool  # only so many versions fit in memory

    @property
    def names(self) -> tuple[str, ...]:
        """Return the names of the models that have a version."""

    def of(self, name: str) -> Versions:
        """Return a model's versions. Raises UnknownModel."""

    def loaded(self) -> dict[str, "Model"]:
        """Return each model's latest version, for those that a runtime has loaded."""


class Batcher(Protocol):
    """Runs the calls that several requests make to one model as a batch."""

    def run_in_batch(
        self, version: ModelVersion, inputs: Mapping[str, Any], caller: "ModelContext"
    ) -> list[Any] | None:
        """Return the caller's outputs, or None if its call is to run alone."""


class RolloutSample(Struct):
    """Holds the callbacks by which a rollout measures one request."""

    key: str  # identifies the revision that the request was given
    mirror: Callable[[Mapping[str, Any]], None] | None  # gets the inputs of its first run
    count: Callable[[float | None], None] | None  # gets its seconds, or None if it failed


class CallTree(Struct, eq=False):
    """Holds what a request shares with its steps, which are the calls that it makes to other APIs.

    The keys of its versions are the API, the model, and the version as it was asked for.
    """

    candidates: Mapping[str, Revision] = {}  # by API: what "latest" means for an example
    revisions: dict[tuple[str, str, str], Revision | None] = {}  # all that the steps have had
    # The versions that later steps get again. None once the request has ended.
    held: dict[tuple[str, str, str], tuple[ModelVersion, list[Lease]]] | None = {}
    seconds: list[tuple[str, float]] | None = None  # each step's API and time, under `debug`
    timed_out_in_queue: bool = False  # a step has run out of time in a queue

    def share_versions(self, other: "CallTree") -> bool:
        """Give later steps the versions that the other's have had. Return False if some differ."""
        if self.held is not None:
            for key, held in (other.held or {}).copy().items():
                self.held.setdefault(key, held)
        theirs = other.revisions.copy().items()
        return all(self.revisions.setdefault(key, each) == each for key, each in theirs)


class ModelContext(Struct, eq=False, kw_only=True):
    """Holds the model versions that one request has leased, and what their clients need to know.

    Several threads may use one context, each for a different model.
    """

    id: str = ""  # the request's
    api: str = ""  # the name of the API that it is for
    is_step: bool = False  # another API has made it, on behalf of the request that `id` names
    tree: CallTree | None = None  # if it is a step, or may make some
    debug: bool = False
    timings: Timings = field(default_factory=Timings)
    deadline: float | None = None  # on the clock of time.monotonic
    may_block: bool = True  # if false, a lease that would have to wait raises WouldBlock
    is_live: bool = True  # false for an example, a replay or a shadow
    by_column: bool = False  # a list of maps may come from the model as `MapRows`
    batcher: Batcher | None = None
    waited: float = 0.0  # the seconds that its calls have waited for batches
    outputs: object = None  # what a client last returned to the predictor

    # Which version it gets.
    chosen_model: str | None = None  # by the request, for a client that is given no name
    pins: dict[str, str] = {}  # what "latest" means, by model
    candidate: Revision | None = None  # what "latest" means for an example; it may not serve yet

    # What it holds. The keys are the model, and the version as it was asked for.
    acquired: dict[tuple[str, str], ModelVersion] = {}
    leases: list[Lease] = []
    released: dict[tuple[str, str], Revision | None] | None = None
    rollout_samples: list[RolloutSample] | None = None

    # What it has used.
    used: set[ModelVersion] = set()
    requested_models: set[str] | None = None  # if the gate wants to know them
    is_exposed: bool = False  # user code has been given a model to run itself
    # For each leased model, the version that TF Serving answered with, if that was another one.
    answered_by: dict[object, ModelVersion] = {}

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work` with this as the context that clients and the log find."""
        current, id = CURRENT.set(self), REQUEST_ID.set(self.id or None)
        try:
            return work(*arguments)
        finally:
            CURRENT.reset(current)
            REQUEST_ID.reset(id)

    def acquire(self, models: ModelLookup, name: str, version: str = LATEST) -> ModelVersion:
        """Return a version, which stays loaded and keeps its meaning until the request ends."""
        leased = self.acquired.get((name, version))
        if leased is None:
            if self.requested_models is not None:
                self.requested_models.add(name)
            wanted = self.pins.get(name, LATEST) if version == LATEST else version
            before = self.released.get((name, version)) if self.released else None
            if self.is_step:
                leased = self._acquire_for_step(models, name, wanted, before)
            else:
                leased = models.of(name).acquire(wanted, self, before)
            if before and before != leased.revision and before in {x.revision for x in self.used}:
                raise Unavailable(_CHANGED)
            self.acquired[name, version] = leased
        return leased

    def _acquire_for_step(
        self, models: ModelLookup, name: str, asked: str, chosen: Revision | None
    ) -> ModelVersion:
        """Return the version that the request's earlier steps have had, or else lease one."""
        assert self.tree is not None
        key, revisions, held = (self.api, name, asked), self.tree.revisions, self.tree.held
        if held is None or models.is_caching:  # holding one version could keep the next one out
            leased = models.of(name).acquire(asked, self, chosen or revisions.get(key))
            if revisions.setdefault(key, leased.revision) != leased.revision and held is not None:
                raise Unavailable(_CHANGED)
            return leased
        if key not in held:
            leased = models.of(name).acquire(asked, self, chosen)
            revisions[key] = held.setdefault(key, (leased, self.leases.copy()))[0].revision
        leased, leases = held[key]
        self.leases += leases
        return leased

    def release(self) -> None:
        """Release the leases, so that the cache has room. Later it gets the same versions again."""
        revisions = {key: each.revision for key, each in self.acquired.copy().items()}
        self.released = (self.released or {}) | revisions
        self.acquired.clear()
        self.leases.clear()

    def end(self, seconds: float | None = None, *, has_failed: bool = False) -> None:
        """End the leases, and tell any rollout how the request went."""
        self.acquired.clear()
        self.leases.clear()
        if self.tree is not None and not self.is_step:
            self.tree.held = None
        if self.rollout_samples and (has_failed or seconds is not None):
            self.count(None if has_failed else seconds)

    def count(self, seconds: float | None) -> None:
        """Tell the rollouts, once, how long the request took. None means that it failed."""
        samples, self.rollout_samples = self.rollout_samples or (), None
        for sample in samples:
            if sample.count:
                sample.count(seconds)

    def mirror(self, version: ModelVersion, inputs: Mapping[str, Any]) -> None:
        """Give a rollout that samples this request a copy of its first inputs to this version."""
        for sample in self.rollout_samples or ():
            if sample.mirror and version.revision and version.revision.key == sample.key:
                mirror, sample.mirror = sample.mirror, None
                mirror(inputs)

    def version_used(self, single: str | None, kept: Revision | None = None) -> str | None:
        """Return the number of the version that answered, or None if the request used several.

        If the request ran none, the answer is the version that the predictor has `kept` from its
        constructor, or else the version that the request leased of the API's `single` model.
        """
        if not self.used:
            known = kept or self.acquired.get((single or "", LATEST))
            return known.version if known else None
        if len(self.used) == 1:
            return next(iter(self.used)).version
        versions = {(each.name, each.version) for each in self.used}
        return versions.pop()[1] if len(versions) == 1 else None

    def show(self, stage: str, value: object) -> None:
        """Log the value that a stage saw, if the caller asked for `debug`."""
        if self.debug:
            stage = f"{self.api}: {stage}" if self.is_step else stage
            log_request(debug_logger, logging.INFO, self.id, "%s: %s", stage, preview(value))


CURRENT: ContextVar[ModelContext] = ContextVar("cortex call")


def current_context() -> ModelContext:
    """Return the running request's context. Outside a request, each call gets a new one."""
    return CURRENT.get(None) or ModelContext()
