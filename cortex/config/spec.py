"""The one value that says what to serve. Every path in it is absolute or a URL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct

from cortex.compat.cortex.releases import Dialect
from cortex.config.behaviour import (
    HttpOptions,
    LoadingOptions,
    MetricNames,
    MetricOptions,
    ProbeFiles,
    Tags,
    TensorOptions,
)

PredictorType = Literal["python", "onnx", "tensorflow", "openvino"]
Kind = Literal["realtime", "batch", "async", "task"]
CLASS_NAMES: Mapping[str, str] = {
    "python": "PythonPredictor",
    "onnx": "ONNXPredictor",
    "tensorflow": "TensorFlowPredictor",
    "openvino": "OpenVINOPredictor",
}
MissingValues = Literal["refuse", "nan"] | Mapping[str, object]
Provider = tuple[str, Mapping[str, str]]
Extent = tuple[int, int]  # the least and the most that an axis may have; -1 is no bound
Extents = tuple[Extent, ...]
AUTO = "auto"


class Choice(Struct, frozen=True):
    """Which of a model's versions to serve. With neither `newest` nor `listed`, all."""

    newest: int | None = 1
    listed: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()  # each name, in lower case, and its version


class OpenVinoSpec(Struct, frozen=True):
    """`shape` and `layout` go by tensor, and the name "" is that of a model's only input."""

    batch_size: Extent | str | None = None  # text is AUTO, here and in a shape
    shape: tuple[tuple[str, Extents | str], ...] = ()
    layout: tuple[tuple[str, tuple[str, str]], ...] = ()  # the caller's, and the model's
    nireq: int | None = None
    target_device: str = "CPU"
    plugin_config: str = "{}"  # JSON, as it may be nested and must be hashable


class ModelSpec(Struct, frozen=True):
    name: str
    path: str | None  # None: TF Serving has it already
    file: str | None
    signature_key: str | None
    served_as: str  # its name in TF Serving
    choice: Choice = Choice()
    sha256: str | None = None
    openvino: OpenVinoSpec = OpenVinoSpec()


class ModelsSpec(Struct, frozen=True):
    named: tuple[ModelSpec, ...]
    lone: bool  # one model, which answers to any name
    folder: str | None  # each folder in it is a model, with the three values below, and `openvino`
    file: str | None
    signature_key: str | None
    choice: Choice
    poll_interval: float | None  # None: storage is listed once
    cache_size: int | None
    disk_cache_size: int | None
    allow_signature_change: bool
    openvino: OpenVinoSpec = OpenVinoSpec()

    @property
    def caching(self) -> bool:
        return self.cache_size is not None

    def of(self, name: str) -> ModelSpec:
        """An entry in `named` beats the folder of that name."""
        if model := next((each for each in self.named if each.name == name), None):
            return model
        path = f"{str(self.folder).rstrip('/')}/{name}"
        return ModelSpec(
            name, path, self.file, self.signature_key, name, self.choice, None, self.openvino
        )


class RolloutSpec(Struct, frozen=True):
    mode: Literal["shadow", "canary"]
    share: float
    min_requests: int
    min_agreement: float
    max_error_rate: float
    max_latency_ratio: float | None
    tolerance: float
    compare: Literal["auto", "values", "classes"]
    automatic: bool


class CaptureSpec(Struct, frozen=True):
    to: str
    share: float
    mask: tuple[str, ...]
    max_size: int
    max_age: float


class TlsSpec(Struct, frozen=True):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


class TfServingSpec(Struct, frozen=True):
    address: str
    timeout: float
    startup_timeout: float
    tls: TlsSpec | None
    one_per_worker: bool = False  # on the ports from that of `address` upward


class Dependencies(Struct, frozen=True):
    pip: str
    conda: str
    shell: str


class CodeSpec(Struct, frozen=True):
    project: str  # a folder, or an archive of one
    path: str  # relative to the project, as those below may be
    python_path: str | None
    class_name: str | None
    dependencies: Dependencies
    protobuf_path: str | None = None


class FieldSpec(Struct, frozen=True):
    name: str
    type: str  # "float32", "string", "bytes" ...
    shape: tuple[int | str | None, ...] | None


class SignatureSpec(Struct, frozen=True):
    inputs: tuple[FieldSpec, ...]
    outputs: tuple[FieldSpec, ...]


class Convention(Struct, frozen=True):
    """The settings of code that was written for another server. Each has a subclass."""

    name: str  # its `predictor.type`

    extra: ClassVar[str | None] = None  # of this package, which it needs
    reads_columns_by_position: ClassVar[bool] = False

    def deployment_keys(self, predictor: "PredictorSpec") -> dict[str, Any]:
        """Return the predictor's keys for a server that reads the spec before it has the files."""
        return {}


class PredictorSpec(Struct, frozen=True):
    type: PredictorType | None  # None: the model's files decide
    code: CodeSpec | None  # None: a bare model
    has_handlers: bool  # the code, if any, is functions around the model
    models: ModelsSpec | None
    tf_serving: TfServingSpec | None
    config: Mapping[object, object]
    env: Mapping[str, str]
    workers: int
    threads: int
    compute_threads: int | None
    providers: tuple[Provider, ...]
    missing_values: MissingValues
    signature: SignatureSpec | None = None
    convention: Convention | None = None  # None: Cortex's


class TrackerSpec(Struct, frozen=True):
    model_type: Literal["classification", "regression"]
    key: str | None
    max_classes: int


class StatsdSpec(Struct, frozen=True):
    names: MetricNames
    tag_sets: tuple[Tags, ...]


class Limits(Struct, frozen=True):
    """Each holds in one worker. None is no limit."""

    max_body_size: int
    max_header_size: int
    max_json_depth: int
    max_json_objects: int  # lists, objects, keys and strings
    max_tensor_elements: int
    max_uploads: int
    max_image_pixels: int
    max_in_flight: int  # requests that are running or waiting
    max_queued_bytes: int
    max_connections: int
    max_worker_requests: int | None
    max_worker_memory: int | None
    timeout: float | None
    hang_timeout: float | None
    read_timeout: float
    idle_timeout: float
    max_connection_age: float | None  # of gRPC
    load_timeout: float | None
    drain_delay: float
    shutdown_grace: float


class BatchingSpec(Struct, frozen=True):
    max_batch_size: int  # rows for a model; requests for a predictor's own method
    max_wait: float
    is_auto: bool = False  # so a model is batched only if its rows are known to be independent
    through_predict: bool = False  # Cortex's way: each argument of `predict` is a list


class ProtocolsSpec(Struct, frozen=True):
    predict: str = "cortex"  # what /predict speaks
    tensor_content: bool = False  # in TF Serving's replies, in place of typed fields
    stream_replies: Literal["bare", "wrapped"] = "wrapped"
    ovms: bool = False  # REST metadata is in camelCase
    any_signature: bool = False  # callers name theirs, so a model needs no default one
    compresses: bool = True  # V2's replies, for a caller that accepts it
    server_name: str = "cortex-serve"
    server_version: str | None = None  # None: ours
    extensions: tuple[str, ...] = ()  # of V2, beyond ours


class SidePort(Struct, frozen=True):
    number: int
    is_customary: bool = False  # nobody has asked for it, so the server can do without it


class Listeners(Struct, frozen=True):
    """Beside the HTTP port. Flags beat them all."""

    host: str | None = None
    grpc: SidePort | None = None
    flatbuffers: SidePort | None = None
    metrics: SidePort | None = None
    metrics_path: str = "/metrics"  # on that port
    max_message_size: int | None = None  # of gRPC, both ways. None: in, limits.max_body_size


class QueueSpec(Struct, frozen=True):
    type: Literal["sqlite", "sqs"]
    url: str | None  # None: queues are made as they are needed
    fifo: bool
    lease: float


class JobsSpec(Struct, frozen=True):
    queue: QueueSpec
    takes_requests: bool  # to be answered later
    state: str | None
    allowed_prefixes: tuple[str, ...]
    max_workers: int
    max_active: int
    max_tries: int
    call_timeout: float | None
    max_backlog: int
    result_ttl: float
    operator: str | None  # the job's spec, or the queue, that Cortex's operator has started it for


class ApiSpec(Struct, frozen=True):
    name: str
    id: str
    app_name: str | None
    dialect: Dialect
    predictor: PredictorSpec
    tracker: TrackerSpec | None
    statsd: StatsdSpec
    metadata_root: str | None
    endpoint: str | None
    port: int
    limits: Limits
    batching: BatchingSpec | None
    cors_origins: tuple[str, ...]
    debug: bool
    log_level: str
    ignored_keys: tuple[str, ...]
    rollout: RolloutSpec | None
    capture: CaptureSpec | None
    home: str | None  # the folder of its cortex.yaml, if it has one on this machine
    kind: Kind
    jobs: JobsSpec
    protocols: ProtocolsSpec = ProtocolsSpec()
    listeners: Listeners = Listeners()
    console: bool = True
    compat: str | None = None
    emulates: str | None = None  # the other server that it behaves as, for the log
    notes: tuple[str, ...] = ()  # to log at the start
    http: HttpOptions = HttpOptions()
    tensors: TensorOptions = TensorOptions()
    loading: LoadingOptions = LoadingOptions()
    metrics: MetricOptions = MetricOptions()
    probe_files: ProbeFiles = ProbeFiles()
    has_listed_origins: bool = True  # or cors_origins is only another server's default

    @property
    def has_queue(self) -> bool:
        """Whether its server takes work for later."""
        return self.kind != "realtime" or self.jobs.takes_requests

    @property
    def runs_only_in_jobs(self) -> bool:
        """Its class takes a job's config, and a list of rows or nothing."""
        return self.kind in ("batch", "task") and self.predictor.code is not None

    def state_root(self, state_dir: Path) -> str:
        return self.metadata_root or str(state_dir / "apis" / self.name)

    def shown(self, model: str) -> str:
        """A lone model goes by the API's name."""
        return self.name if self.predictor.models and self.predictor.models.lone else model
