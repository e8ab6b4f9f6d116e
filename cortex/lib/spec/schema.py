"""The keys of an API as files spell them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cortex.lib.cpu import MAX_THREADS
from cortex.lib.spec.units import Duration, Size

SPEC_VERSION = 1

Text = Annotated[str, Meta(pattern=r"\A[^\x00]{1,4096}\Z", description="1 to 4,096 characters")]
Name = Annotated[
    str,
    Meta(
        pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,127}\Z",
        description='up to 128 letters, digits, "-", "_" and ".", the first a letter or digit',
    ),
]
Endpoint = Annotated[
    str,
    Meta(pattern=r"\A[A-Za-z0-9_./-]{1,256}\Z", description="a URL path such as /iris/classify"),
]
Threads = Annotated[
    int, Meta(ge=1, le=MAX_THREADS, description=f"a whole number from 1 to {MAX_THREADS}")
]
Port = Annotated[int, Meta(ge=0, le=65535, description="a port from 0 to 65535")]
Classes = Annotated[int, Meta(ge=1, le=10_000, description="a whole number from 1 to 10000")]


class Section(Struct, frozen=True):
    """A mapping with a fixed set of keys."""


class Models(Section, frozen=True):
    path: Text
    file: Text | None = None


class Predictor(Section, frozen=True):
    type: Literal["python", "onnx"] | None = None
    path: Text | None = None
    model: Text | None = None
    models: Models | None = None
    config: dict[Any, Any] = {}
    env: dict[str, str] = {}
    python_path: Text | None = None
    threads_per_process: Threads | None = None
    compute_threads: Threads | None = None
    providers: list[str | dict[str, dict[str, str] | None]] = []
    missing_values: Literal["refuse", "nan"] | dict[str, Any] | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"


class Tracker(Section, frozen=True):
    model_type: Literal["classification", "regression"]
    key: Text | None = None
    max_classes: Classes = 100


class Limits(Section, frozen=True):
    max_body_size: Size = Size(64 * 1024**2)
    timeout: Duration | None = None


class Cors(Section, frozen=True):
    origins: list[str]


class Networking(Section, frozen=True):
    endpoint: Endpoint | None = None
    local_port: Port = 8888


class Entry(Section, frozen=True):
    predictor: Predictor
    name: Name | None = None
    kind: Literal["api", "RealtimeAPI"] | None = None
    compat: Text | None = None
    tracker: Tracker | None = None
    limits: Limits = Limits()
    cors: Cors | None = None
    debug: bool = True
    endpoint: Endpoint | None = None
    networking: Networking = Networking()

    # Added by whatever stored the spec.
    spec_version: int | None = None
    id: Name | None = None
    key: Text | None = None
    project_key: Text | None = None
    metadata_root: Text | None = None


# Accepted so that a file written for a cluster loads, and named in the log as not acted on.
IGNORED_KEYS: dict[type[Section], set[str]] = {
    Entry: {"compute", "autoscaling", "update_strategy"},
    Predictor: {
        "image",
        "tensorflow_serving_image",
        "shm_size",
        "dependencies",
        "processes_per_replica",
    },
    Networking: {"api_gateway"},
}

# What Cortex records beside a stored spec, and no runtime reads.
RECORD_KEYS: dict[type[Section], set[str]] = {
    Entry: {
        "deployment_id",
        "last_updated",
        "project_id",
        "spec_id",
        "predictor_id",
        "predictor_key",
    }
}

# Keys of Cortex that would change the answers, so they cannot be passed over.
UNSUPPORTED_KEYS: dict[type[Section], set[str]] = {
    Predictor: {"signature_key", "server_side_batching", "multi_model_reloading", "protobuf_path"},
    Models: {"paths", "dir", "signature_key", "cache_size", "disk_cache_size"},
}
