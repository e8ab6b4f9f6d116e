"""What the command line and the environment say about a server process."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct


class ProbeOptions(Struct, frozen=True):
    readiness_file: Path | None
    liveness_file: Path | None
    requests_dir: Path | None


class LoadOptions(Struct, frozen=True):
    target: str
    api: str | None
    cache_dir: Path
    project_dir: Path | None
    model_dir: Path | None
    install: bool
    allow_pickle: bool
    variables: Mapping[str, str]  # the environment, and over it the flags that bear on the spec


class ServeOptions(LoadOptions, frozen=True):
    host: str
    port: int | None  # None: the spec's
    backlog: int
    engine: str
    allowed_hosts: tuple[str, ...]
    reload: bool
    statsd_host: str
    statsd_port: int | None  # None: the release's
    state_dir: Path
    json_log: bool
    access_log: bool
    log_config: Path | None
    probes: ProbeOptions
    is_host_given: bool = True  # or the spec's comes first
    grpc_port: int | None = None
    flatbuffers_port: int | None = None
