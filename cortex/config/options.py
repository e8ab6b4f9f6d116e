"""Holds what the command line and the environment say about loading and running an API."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

STATE_DIR_VARIABLE = "CORTEX_STATE_DIR"
# The state folder in images and manifests. What is in it is lost with the container.
CONTAINER_STATE_DIR = "/tmp/cortex/state"
CACHE_DAYS = 30  # after which an unused download or install is removed
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))?(?::([0-9]{1,5}))?")


class LoadOptions(Struct, frozen=True):
    """Says which API to load, where its files go, and what it may do."""

    target: str  # a path or URL, as the user typed it
    api: str | None  # which of the target's APIs
    cache_dir: Path
    project_dir: Path | None
    model_dir: Path | None
    install: bool
    allow_pickle: bool
    owns_tf_serving: bool  # whether it may replace the list of models in the spec's TF Serving
    variables: Mapping[str, str]  # the environment, with flags written as their variables
    more_targets: tuple[str, ...]  # whose APIs are loaded beside those of `target`
    has_siblings: bool  # `api` is one of several that the parent process serves


class RunOptions(LoadOptions, frozen=True):
    """Says, besides what to load, where a running API's metrics, logs and state go."""

    statsd_host: str
    statsd_port: int | None  # None: `ApiSpec.metrics.statsd_port`
    state_dir: Path
    json_log: bool
    log_config: Path | None
    keeps_stdout: bool  # the command prints a report, so user code's output goes to standard error
    cache_days: int


def cache_folder(given: str | os.PathLike[str] | None) -> Path:
    """Return the folder for downloads: the one that is given, or else the XDG default."""
    return _folder(given, "XDG_CACHE_HOME", "~/.cache")


def state_folder(given: str | os.PathLike[str] | None) -> Path:
    """Return the folder for state: the one that is given, or else the XDG default."""
    return _folder(given, "XDG_STATE_HOME", "~/.local/state")


def _folder(given: str | os.PathLike[str] | None, xdg_variable: str, fallback: str) -> Path:
    """Return `given`, or else the folder "cortex" below an XDG base directory."""
    default = os.path.join(os.environ.get(xdg_variable) or fallback, "cortex")
    # The path must be absolute, because the project later becomes the working directory.
    return Path(os.path.abspath(os.path.expanduser(given or default)))


def statsd_address(text: str | None) -> tuple[str, int | None]:
    """Read HOST:PORT, taking a missing part from the environment. Raises ValueError."""
    host = os.environ.get("HOST_IP") or os.environ.get("DD_AGENT_HOST") or "127.0.0.1"
    match = _ADDRESS.fullmatch((text or "").strip().removeprefix("udp://"))
    if not match or (match[2] or "").isdecimal() or not 0 < int(match[3] or 1) < 65536:
        raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:8125, got {text!r}")
    port = match[3] or os.environ.get("CORTEX_STATSD_PORT", "").strip()[:6]
    return match[1] or match[2] or host, int(port) if port.isdecimal() else None


class ProbeOptions(Struct, frozen=True):
    """Holds the paths of the files that probes and autoscalers read, where flags give them."""

    readiness_file: Path | None
    liveness_file: Path | None
    requests_dir: Path | None


class TlsFiles(Struct, frozen=True):
    """Holds the paths of a certificate chain and of its private key."""

    certificate: Path
    key: Path


class ServeOptions(RunOptions, frozen=True):
    """Holds the options of `cortex serve`."""

    host: str
    port: int | None  # None: the spec's
    backlog: int
    engine: str
    allowed_hosts: tuple[str, ...]
    reload: bool
    access_log: bool
    probes: ProbeOptions
    is_host_given: bool = True  # if not, the spec's host takes precedence
    grpc_port: int | None = None
    flatbuffers_port: int | None = None
    tls: TlsFiles | None = None
    job_workers: int | None = None  # None: as the spec has it
