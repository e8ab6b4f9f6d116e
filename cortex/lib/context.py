"""The state of one call, which clients find without user code handing it on."""

from contextvars import ContextVar

from msgspec import Struct, field

from cortex.lib.call import Timings
from cortex.lib.log import debug_logger
from cortex.lib.model.catalogue import LATEST, Catalogue, ModelVersion
from cortex.lib.wording import preview


class CallContext(Struct):
    request_id: str = ""
    debug: bool = False
    timings: Timings = field(default_factory=Timings)
    pins: dict[str, str] = {}  # what "latest" means, by model
    leases: dict[tuple[str, str], ModelVersion] = {}

    def lease(self, catalogue: Catalogue, name: str, version: str = LATEST) -> ModelVersion:
        """A version that stays loaded, and stays this call's "latest", until the call ends."""
        wanted = self.pins.get(name, LATEST) if version == LATEST else version
        leased = self.leases.get((name, wanted))
        if leased is None:
            leased = catalogue.find(name, wanted)
            self.leases[name, leased.version] = leased
            if version == LATEST:
                self.pins[name] = leased.version
        return leased

    def show(self, stage: str, value: object) -> None:
        """Log what the stage saw, if the caller asked for `debug`."""
        if self.debug:
            debug_logger.info("[%s] %s: %s", self.request_id, stage, preview(value))


CURRENT: ContextVar[CallContext] = ContextVar("cortex call")


def current_context() -> CallContext:
    """Outside a call (in a constructor, or a thread of the user's) each use stands alone."""
    return CURRENT.get(None) or CallContext()
