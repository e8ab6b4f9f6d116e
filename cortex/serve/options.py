"""What the command line and the environment say about a server process."""

from pathlib import Path

from msgspec import Struct

Address = tuple[str, int]


class ServeOptions(Struct, frozen=True):
    target: str
    api: str | None
    host: str
    port: int | None  # None: the spec's
    threads: int | None  # None: the spec's
    statsd: Address
    cache_dir: Path
    state_dir: Path
