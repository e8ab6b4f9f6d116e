"""What the command line and the environment say about a server process."""

from dataclasses import dataclass
from pathlib import Path

Address = tuple[str, int]


@dataclass(frozen=True)
class ServeOptions:
    target: str
    api: str | None
    host: str
    port: int | None  # None: the spec's
    threads: int | None  # None: the spec's
    statsd: Address
    cache_dir: Path
    state_dir: Path
