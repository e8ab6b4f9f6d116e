"""What the command line and the environment say about a server process."""

from pathlib import Path

from msgspec import Struct

from cortex.config.options import RunOptions


class ProbeOptions(Struct, frozen=True):
    readiness_file: Path | None
    liveness_file: Path | None
    requests_dir: Path | None


class ServeOptions(RunOptions, frozen=True):
    host: str
    port: int | None  # None: the spec's
    backlog: int
    engine: str
    allowed_hosts: tuple[str, ...]
    reload: bool
    access_log: bool
    probes: ProbeOptions
    is_host_given: bool = True  # or the spec's comes first
    grpc_port: int | None = None
    flatbuffers_port: int | None = None
    job_workers: int | None = None  # None: as the spec has it
