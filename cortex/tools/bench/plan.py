"""What a load test is asked to do."""

from msgspec import Struct

CLOSED_LOOP_CONNECTIONS = 16
OPEN_LOOP_CONNECTIONS = 512


class Plan(Struct, frozen=True):
    """Times are in seconds. With no `rate`, a connection sends again as soon as it is answered."""

    duration: float
    warmup: float
    timeout: float
    rate: float | None = None
    connections: int | None = None

    @property
    def connection_limit(self) -> int:
        return self.connections or (OPEN_LOOP_CONNECTIONS if self.rate else CLOSED_LOOP_CONNECTIONS)
