"""The state of one call, which clients find without user code handing it on."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from msgspec import Struct, field

from cortex.lib.admission import Ticket
from cortex.lib.call import Timings
from cortex.lib.log import debug_logger, log_request
from cortex.lib.model.catalogue import LATEST, Catalogue, ModelVersion
from cortex.lib.wording import preview


class Batchers(Protocol):
    least_pace: float  # a model that runs in less cannot gain

    def run(
        self, version: ModelVersion, inputs: Mapping[str, Any], context: "CallContext"
    ) -> list[Any] | None: ...


class CallContext(Struct):
    """Several threads of one call may use it at once, each for another model."""

    request_id: str = ""
    debug: bool = False
    timings: Timings = field(default_factory=Timings)
    deadline: float | None = None
    ticket: Ticket | None = None
    batchers: Batchers | None = None
    slots: int | None = None  # of its predictor, if that has any
    followed: Any = None  # its place in a batch that it has joined without waiting
    waited: float = 0.0  # seconds of the call that went on waiting for batches
    outputs: object = None  # what a client last gave its predictor
    pins: dict[str, str] = {}  # what "latest" means, by model
    leases: dict[tuple[str, str], ModelVersion] = {}  # by model, and the version asked for
    used: set[ModelVersion] = set()
    # The version that TF Serving answered with, by the leased model that it overruled.
    overruled: dict[object, ModelVersion] = {}

    def company(self) -> int:
        """How many other requests could be at a model now."""
        others = self.ticket.company() if self.ticket else 0
        return min(others, self.slots - 1) if self.slots else others

    def lease(self, catalogue: Catalogue, name: str, version: str = LATEST) -> ModelVersion:
        """A version that stays loaded, and stays this call's "latest", until the call ends."""
        leased = self.leases.get((name, version))
        if leased is None:
            wanted = self.pins.get(name, LATEST) if version == LATEST else version
            leased = self.leases[name, version] = catalogue.find(name, wanted)
        return leased

    def renew(self, asked: str, successor: ModelVersion) -> ModelVersion:
        """No lease can keep a version in another server."""
        self.leases[successor.name, asked] = successor
        return successor

    def version_used(self, lone: str | None) -> str | None:
        """None if the call used several. If it used none, that of the `lone` model."""
        if not self.used:
            return lone and self.leases[lone, LATEST].version
        if len(self.used) == 1:
            return next(iter(self.used)).version
        versions = {(each.name, each.version) for each in self.used}
        return versions.pop()[1] if len(versions) == 1 else None

    def show(self, stage: str, value: object) -> None:
        """Log what the stage saw, if the caller asked for `debug`."""
        if self.debug:
            log_request(
                debug_logger, logging.INFO, self.request_id, "%s: %s", stage, preview(value)
            )


CURRENT: ContextVar[CallContext] = ContextVar("cortex call")


def latest_of(deadlines: list[float | None]) -> float | None:
    return None if None in deadlines else max(filter(None, deadlines))


def current_context() -> CallContext:
    """Outside a call (in a constructor, or a thread of the user's) each use stands alone."""
    return CURRENT.get(None) or CallContext()
