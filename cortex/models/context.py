"""The models that the running call uses. Clients find them without user code handing them on."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from msgspec import Struct, field

from cortex.lib.errors import Unavailable
from cortex.lib.log import REQUEST_ID, debug_logger, log_request
from cortex.lib.wording import preview
from cortex.models.version import LATEST, Catalogue, Lease, ModelVersion, Revision, Watch

T = TypeVar("T")


class Timings(Struct):
    """Holds the seconds spent in each stage of one request. `predict` includes `model`."""

    decode: float = 0.0
    queue: float = 0.0
    predict: float = 0.0
    model: float = 0.0
    encode: float = 0.0


class Batcher(Protocol):
    """Runs the calls that several requests make to one model as a batch."""

    def run_in_batch(
        self, version: ModelVersion, inputs: Mapping[str, Any], caller: "ModelContext"
    ) -> list[Any] | None:
        """Return the caller's outputs, or None if its call is to run alone."""


class ModelContext(Struct, eq=False, kw_only=True):
    """The model versions that one piece of work has leased, and what their clients need to know.

    It is the catalogue's `Holder`. Several threads may use one, each for another model.
    """

    id: str = ""  # of its request
    debug: bool = False
    timings: Timings = field(default_factory=Timings)
    deadline: float | None = None  # on the clock of time.monotonic
    may_block: bool = True  # or a lease that would have to wait raises WouldBlock
    batcher: Batcher | None = None
    waited: float = 0.0  # seconds of the call that went on waiting for batches
    outputs: object = None  # what a client last gave its predictor
    is_live: bool = True  # and not an example, a replay or a shadow
    is_exposed: bool = False  # user code has been given a model to run itself
    chosen_model: str | None = None  # by the request, for a client that is given no name
    candidate: Revision | None = None  # what the gate makes "latest" mean
    pins: dict[str, str] = {}  # what "latest" means, by model
    asked_for: set[str] | None = None  # the models, if the gate wants to know
    held: list[Lease] = []
    watches: list[Watch] | None = None
    given_up: dict[tuple[str, str], Revision | None] | None = None  # to get the same again
    leases: dict[tuple[str, str], ModelVersion] = {}  # by model, and the version asked for
    used: set[ModelVersion] = set()
    # The version that TF Serving answered with, by the leased model that it overruled.
    overruled: dict[object, ModelVersion] = {}

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work` with this as the context that clients and the log find."""
        current, id = CURRENT.set(self), REQUEST_ID.set(self.id or None)
        try:
            return work(*arguments)
        finally:
            CURRENT.reset(current)
            REQUEST_ID.reset(id)

    def lease(self, catalogue: Catalogue, name: str, version: str = LATEST) -> ModelVersion:
        """A version that stays loaded, and stays this call's "latest", until the call ends."""
        leased = self.leases.get((name, version))
        if leased is None:
            if self.asked_for is not None:
                self.asked_for.add(name)
            wanted = self.pins.get(name, LATEST) if version == LATEST else version
            before = self.given_up.get((name, version)) if self.given_up else None
            leased = catalogue.of(name).lease(wanted, self, before)
            if before and before != leased.edition and before in {x.edition for x in self.used}:
                raise Unavailable("the model has changed during the call; try again")
            self.leases[name, version] = leased
        return leased

    def let_go(self) -> None:
        """Give up its leases, so that the cache has room. It gets the same versions again later."""
        editions = {key: each.edition for key, each in self.leases.copy().items()}
        self.given_up = (self.given_up or {}) | editions
        self.leases.clear()
        self.held.clear()

    def end(self, seconds: float | None = None, *, has_failed: bool = False) -> None:
        """End its leases, and tell a rollout how the call went."""
        self.leases.clear()
        self.held.clear()
        if self.watches and (has_failed or seconds is not None):
            self.count(None if has_failed else seconds)

    def count(self, seconds: float | None) -> None:
        """Tell the rollouts, once, how long the call took. None means that it failed."""
        watches, self.watches = self.watches or (), None
        for watch in watches:
            if watch.count:
                watch.count(seconds)

    def mirror(self, version: ModelVersion, inputs: Mapping[str, Any]) -> None:
        """Give a rollout that shadows this version a copy of the call's first inputs."""
        for watch in self.watches or ():
            if watch.mirror and version.edition and version.edition.key == watch.key:
                mirror, watch.mirror = watch.mirror, None
                mirror(inputs)

    def renew(self, asked: str, successor: ModelVersion) -> ModelVersion:
        """Replace a lease with the version that TF Serving has moved to, and return that."""
        self.leases[successor.name, asked] = successor
        return successor

    def version_used(self, lone: str | None, kept: Revision | None = None) -> str | None:
        """None if the call used several. If it used none, the one that the predictor has `kept`
        since its constructor, or else that of the `lone` model.
        """
        if not self.used:
            known = kept or self.leases.get((lone or "", LATEST))
            return known.version if known else None
        if len(self.used) == 1:
            return next(iter(self.used)).version
        versions = {(each.name, each.version) for each in self.used}
        return versions.pop()[1] if len(versions) == 1 else None

    def show(self, stage: str, value: object) -> None:
        """Log what the stage saw, if the caller asked for `debug`."""
        if self.debug:
            log_request(debug_logger, logging.INFO, self.id, "%s: %s", stage, preview(value))


CURRENT: ContextVar[ModelContext] = ContextVar("cortex call")


def latest_of(deadlines: list[float | None]) -> float | None:
    """Return the last of these deadlines. None, which is no deadline, is later than any."""
    return None if None in deadlines else max(filter(None, deadlines))


def current_context() -> ModelContext:
    """Return the running call's context. Outside a call, each use gets a new one."""
    return CURRENT.get(None) or ModelContext()
