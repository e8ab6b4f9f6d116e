"""What the command line and the environment say about loading an API, and about running it."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct


class LoadOptions(Struct, frozen=True):
    target: str
    api: str | None
    cache_dir: Path
    project_dir: Path | None
    model_dir: Path | None
    install: bool
    allow_pickle: bool
    variables: Mapping[str, str]  # the environment, and over it the flags that bear on the spec


class RunOptions(LoadOptions, frozen=True):
    statsd_host: str
    statsd_port: int | None  # None: the release's
    state_dir: Path
    json_log: bool
    log_config: Path | None
    keeps_stdout: bool  # for its own report, so what user code prints goes to standard error
