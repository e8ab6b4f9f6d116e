"""The one value that says what to serve. Every path in it is absolute or a URL."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from cortex.lib.spec.dialect import Dialect, MetricNames, Tags

PredictorType = Literal["python", "onnx", "tensorflow"]
CLASS_NAMES: Mapping[PredictorType, str] = {
    "python": "PythonPredictor",
    "onnx": "ONNXPredictor",
    "tensorflow": "TensorFlowPredictor",
}
MissingValues = Literal["refuse", "nan"] | Mapping[str, object]
Provider = tuple[str, Mapping[str, str]]


class ModelSpec(Struct, frozen=True):
    name: str
    path: str | None  # None: TF Serving has it already
    file: str | None
    signature_key: str | None
    served_as: str  # its name in TF Serving


class ModelsSpec(Struct, frozen=True):
    named: tuple[ModelSpec, ...]
    lone: bool  # one model, which answers to any name
    folder: str | None  # each folder in it is a model, with this `file` and `signature_key`
    file: str | None
    signature_key: str | None
    caching: bool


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
    max_tensor_elements: int
    max_uploads: int
    max_in_flight: int  # requests that are running or waiting
    max_queued_bytes: int
    max_connections: int
    max_worker_requests: int | None
    max_worker_memory: int | None
    timeout: float | None
    hang_timeout: float | None
    read_timeout: float
    idle_timeout: float
    drain_delay: float
    shutdown_grace: float


class BatchingSpec(Struct, frozen=True):
    max_batch_size: int  # rows for a model; requests for a predictor's own method
    max_wait: float
    is_auto: bool = False  # so a model is batched only if that is faster
    through_predict: bool = False  # Cortex's way: each argument of `predict` is a list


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
