"""The keys of an API as files spell them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from cortex.config.keys import Duration, Size
from cortex.lib.cpu import MAX_THREADS

SPEC_VERSION = 1
MAX_BATCH_SIZE = 1024
MAX_LABELS = 100
MODEL_NAME = r"\A[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}\Z"

Text = Annotated[str, Meta(pattern=r"\A[^\x00]{1,4096}\Z", description="1 to 4,096 characters")]
Name = Annotated[
    str,
    Meta(
        pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,127}\Z",
        description='up to 128 letters, digits, "-", "_" and ".", the first a letter or digit',
    ),
]
ModelName = Annotated[
    str, Meta(pattern=MODEL_NAME, description='up to 128 letters, digits, "-", "_" and "."')
]
MetricName = Annotated[
    str,
    Meta(pattern=r"\A[A-Za-z][A-Za-z0-9_.]{0,199}\Z", description="a name such as api.latency"),
]
Endpoint = Annotated[
    str,
    Meta(pattern=r"\A[A-Za-z0-9_./-]{1,256}\Z", description="a URL path such as /iris/classify"),
]
Threads = Annotated[
    int, Meta(ge=1, le=MAX_THREADS, description=f"a whole number from 1 to {MAX_THREADS}")
]
Port = Annotated[int, Meta(ge=0, le=65535, description="a port from 0 to 65535")]
Count = Annotated[int, Meta(ge=1, description="a whole number above zero")]
Workers = Annotated[int, Meta(ge=1, le=100, description="a whole number from 1 to 100")]
Requests = Annotated[int, Meta(ge=0, le=100_000, description="a whole number from 0 to 100000")]
Concurrency = Annotated[int, Meta(ge=1, le=100_000, description="a whole number from 1 to 100000")]
Depth = Annotated[int, Meta(ge=1, le=1024, description="a whole number from 1 to 1024")]
BatchSize = Annotated[
    int, Meta(ge=1, le=MAX_BATCH_SIZE, description=f"a whole number from 1 to {MAX_BATCH_SIZE}")
]
Classes = Annotated[int, Meta(ge=1, le=10_000, description="a whole number from 1 to 10000")]
Share = Annotated[float, Meta(gt=0, le=1, description="a number above 0 and up to 1")]
Rate = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
Amount = Annotated[float, Meta(ge=0, le=1e300, description="a number that is not negative")]
Digest = Annotated[str, Meta(pattern=r"\A[0-9A-Fa-f]{64}\Z", description="64 hexadecimal digits")]
Labels = Annotated[dict[str, str], Meta(max_length=MAX_LABELS)]


class Section(Struct, frozen=True):
    """A mapping with a fixed set of keys."""


class OpenVino(Section, frozen=True, kw_only=True):
    batch_size: Any = None
    shape: Any = None
    layout: Any = None
    nireq: Any = None
    target_device: Any = None
    plugin_config: Any = None


class NamedModel(OpenVino, frozen=True):
    name: ModelName
    path: Text | None = None
    model_path: Text | None = None
    signature_key: Text | None = None
    sha256: Digest | None = None
    versions: Any = None
    labels: Labels = {}


class Models(OpenVino, frozen=True):
    path: Text | None = None
    paths: list[NamedModel] = []
    dir: Text | None = None
    file: Text | None = None
    signature_key: Text | None = None
    cache_size: Count | None = None
    disk_cache_size: Count | None = None
    sha256: Digest | None = None
    versions: Any = None
    labels: Labels = {}
    poll_interval: Duration | None = None
    allow_signature_change: bool = False


class Tls(Section, frozen=True):
    ca_file: Text | None = None
    cert_file: Text | None = None
    key_file: Text | None = None


class TfServing(Section, frozen=True):
    address: Text | None = None
    model_name: Text | None = None
    timeout: Duration = Duration(300)
    startup_timeout: Duration | None = None
    tls: bool | Tls = False


class Dependencies(Section, frozen=True):
    pip: Text = "requirements.txt"
    conda: Text = "conda-packages.txt"
    shell: Text = "dependencies.sh"


class Predictor(Section, frozen=True):
    type: Literal["python", "onnx", "tensorflow", "openvino", "seldon", "mlserver"] | None = None
    path: Text | None = None
    class_name: Text | None = None
    protobuf_path: Text | None = None
    signature: dict[str, Any] | None = None
    model: Text | None = None
    models: Models | list[NamedModel] | None = None
    signature_key: Text | None = None
    tf_serving: TfServing | None = None
    config: dict[Any, Any] = {}
    env: dict[str, str] = {}
    python_path: Text | None = None
    dependencies: Dependencies = Dependencies()
    processes_per_replica: Workers | None = None
    threads_per_process: Threads | None = None
    compute_threads: Threads | None = None
    providers: list[str | dict[str, dict[str, str] | None]] = []
    missing_values: Literal["refuse", "nan"] | dict[str, Any] | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    server_side_batching: dict[str, Any] | None = None

    # Other releases' names for config, model and models.
    metadata: dict[Any, Any] = {}
    model_path: Text | None = None
    multi_model_reloading: Models | None = None


class Handled(Section, frozen=True):
    """A model and its request handler, as 0.10 and 0.11 gave them."""

    model: Text
    request_handler: Text | None = None
    signature_key: Text | None = None
    python_path: Text | None = None
    metadata: dict[Any, Any] = {}


class Tracker(Section, frozen=True):
    model_type: Literal["classification", "regression"]
    key: Text | None = None
    max_classes: Classes = 100


class Limits(Section, frozen=True):
    max_body_size: Size = Size(64 * 1024**2)
    max_header_size: Size = Size(64 * 1024)
    max_json_depth: Depth = 1024
    max_json_objects: Count | None = None
    max_tensor_elements: Count | None = None
    max_uploads: Requests = 1000
    max_image_pixels: Count = 64_000_000
    max_queue: Requests = 1024
    max_queued_bytes: Size = Size(512 * 1024**2)
    max_connections: Concurrency | None = None
    max_worker_requests: Count | None = None
    max_worker_memory: Size | None = None
    timeout: Duration | None = None
    hang_timeout: Duration | None = None
    read_timeout: Duration = Duration(30)
    idle_timeout: Duration = Duration(120)
    max_connection_age: Duration = Duration(300)
    load_timeout: Duration = Duration(3600)
    drain_delay: Duration = Duration(0)
    shutdown_grace: Duration | None = None


class Batching(Section, frozen=True):
    max_batch_size: BatchSize = 32
    max_wait: Duration = Duration(0)


class Rollout(Section, frozen=True):
    mode: Literal["shadow", "canary"]
    share: Share = 0.1
    min_requests: Count = 200
    min_agreement: Rate = 0.99
    max_error_rate: Rate = 0.01
    max_latency_ratio: Amount | None = None
    tolerance: Amount = 1e-5
    compare: Literal["auto", "values", "classes"] = "auto"
    automatic: bool = True


class Capture(Section, frozen=True):
    to: Text
    share: Share = 0.01
    mask: Annotated[list[Text], Meta(max_length=100)] = []
    max_size: Size = Size(1024**3)
    max_age: Duration = Duration(7 * 24 * 3600)


class Cors(Section, frozen=True):
    origins: list[str]


class Protocols(Section, frozen=True):
    predict: Literal["cortex", "seldon"] | None = None
    tensor_content: bool = False
    stream_replies: Literal["bare", "wrapped"] | None = None
    ovms: bool = False
    any_signature: bool = False


class Networking(Section, frozen=True):
    endpoint: Endpoint | None = None
    local_port: Port = 8888


class Statsd(Section, frozen=True):
    status: MetricName | None = None
    latency: MetricName | None = None
    prediction: MetricName | None = None
    code_tag: MetricName | None = None
    tags: Annotated[list[dict[str, str]], Meta(max_length=8)] = []


class Autoscaling(Section, frozen=True):
    workers_per_replica: Workers | None = None
    threads_per_worker: Threads | None = None
    max_replica_concurrency: Concurrency | None = None


class Queue(Section, frozen=True):
    type: Literal["sqlite", "sqs"] | None = None
    url: Text | None = None
    fifo: bool = False
    lease: Duration = Duration(10)


class Jobs(Section, frozen=True):
    state: Text | None = None
    allowed_prefixes: Annotated[list[Text], Meta(max_length=100)] = []
    max_workers: Workers = 16
    max_active: Classes = 100
    max_tries: Workers | None = None
    call_timeout: Duration | None = None
    max_backlog: Count = 10_000
    result_ttl: Duration = Duration(24 * 3600)


class Entry(Section, frozen=True):
    predictor: Predictor | None = None
    name: Name | None = None
    kind: Literal["api", "RealtimeAPI", "SyncAPI", "BatchAPI", "AsyncAPI", "TaskAPI"] | None = None
    compat: Text | None = None
    tracker: Tracker | None = None
    statsd: Statsd = Statsd()
    limits: Limits = Limits()
    batching: bool | Literal["auto", "on", "off"] | Batching | None = None  # YAML: on is true
    rollout: Rollout | None = None
    capture: Capture | None = None
    cors: Cors | None = None
    debug: bool = True
    console: bool = True
    networking: Networking = Networking()
    protocols: Protocols = Protocols()
    definition: Predictor | None = None  # a TaskAPI's word for its predictor
    async_: bool = field(name="async", default=False)
    queue: Queue = Queue()
    jobs: Jobs = Jobs()

    # Earlier releases' ways to say the same.
    model: Text | None = None
    model_format: Literal["onnx", "tensorflow"] | None = None
    request_handler: Text | None = None
    tf_signature_key: Text | None = None
    tensorflow: Handled | None = None
    onnx: Handled | None = None
    monitoring: Tracker | None = None
    endpoint: Endpoint | None = None
    local_port: Port | None = None
    autoscaling: Autoscaling = Autoscaling()

    # Added by whatever stored the spec.
    spec_version: int | None = None
    id: Name | None = None
    predictor_id: Name | None = None
    deployment_id: Name | None = None
    key: Text | None = None
    project_key: Text | None = None
    metadata_root: Text | None = None


def keys_set(section: Section) -> list[str]:
    """Those that differ from their defaults."""
    return [
        each.name
        for each in structs.fields(section)
        if getattr(section, each.name)
        != (each.default_factory() if callable(each.default_factory) else each.default)
    ]


# Accepted so that a file written for a cluster loads, and named in the log as not acted on.
IGNORED_KEYS: dict[type[Section], set[str]] = {
    Entry: {"compute", "update_strategy"},
    Predictor: {"image", "tensorflow_serving_image", "shm_size"},
    Networking: {"api_gateway"},
}
# Sections in which that goes for any key that is not known.
CLUSTER_SECTIONS = (Autoscaling,)

# What Cortex records beside a stored spec, and no runtime reads.
RECORD_KEYS: dict[type[Section], set[str]] = {
    Entry: {"last_updated", "project_id", "spec_id", "predictor_key"}
}
