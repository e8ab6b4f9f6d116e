"""Defines `ApiSpec`, the root of the configuration tree, and all sections except `predictor`.

The same classes say which keys a file may have and hold the loaded values. The validator fills
them with what the file says; `cortex.config.resolution` then adds defaults and makes every path
absolute or a URL. `cortex.config.keys` says how to read them.

The order of keys is part of the id that `cortex push` stores, so do not reorder them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from cortex.config import plugins
from cortex.config.behaviour import (
    HttpOptions,
    KeyDefaults,
    LoadingOptions,
    MetricNames,
    MetricOptions,
    ProbeFiles,
    Tags,
    TensorOptions,
)
from cortex.config.keys import (
    AT_LOAD,
    MAX_BATCH_SIZE,
    Amount,
    Bytes,
    Count,
    Derived,
    Endpoint,
    Fraction,
    MetricName,
    Name,
    OptionalSeconds,
    Port,
    Rate,
    Seconds,
    Section,
    Size,
    Text,
    Threads,
    Workers,
    WrittenAs,
    one_of,
    whole_number,
)
from cortex.config.predictor_spec import PredictorSpec
from cortex.lib.client.settings import MAX_IMAGE_PIXELS, MAX_TEXT_LENGTH, MAX_TEXTS

SPEC_VERSION = 1
DEFAULT_PORT = 8888
MAX_APIS = 64  # in one process
Kind = Literal["realtime", "batch", "async", "task"]


class Limits(Section, frozen=True):
    """Bounds the size, number and duration of requests. Each limit applies to each worker."""

    max_body_size: Bytes = 64 * 1024**2
    """The largest request body, compressed or not, or gRPC message. A larger one gets 413."""
    max_header_size: Bytes = 64 * 1024
    """The largest request line and headers; more gets 431."""
    max_json_depth: Annotated[int, whole_number(1, 1024)] = 1024
    """How deep lists and objects may nest in JSON; deeper gets 400."""
    max_json_objects: Count = AT_LOAD
    """How many lists, objects, keys and strings a JSON body may hold; more gets 413.
    Default: 6,000,000, or one for each 12 bytes of a larger `max_body_size`."""
    max_tensor_elements: Count = AT_LOAD
    """How many values a body or its declared shapes may hold; more gets 413.
    Default: one for each byte of `max_body_size`."""
    max_uploads: Annotated[int, whole_number(0, 100_000)] = 1000
    """How many files a form may hold; more gets 413."""
    max_image_pixels: Count = MAX_IMAGE_PIXELS
    """How many pixels a payload that is an image may have; more gets 413."""
    max_texts: Count = MAX_TEXTS
    """How many texts or files a request to a Hugging Face model, or to a route of OpenAI, Cohere or
    TEI, may hold; more gets 413."""
    max_text_length: Count = MAX_TEXT_LENGTH
    """How many characters each of those texts may have; more gets 413."""
    max_queue: Annotated[int, whole_number(0, 100_000)] = 1024
    """How many requests may wait, beyond `threads_per_process`; the next gets 503."""
    max_queued_bytes: Bytes = 512 * 1024**2
    """The memory that all request bodies may take together. Beyond it a request gets 503, unless
    it is the only one."""
    max_connections: Annotated[int, whole_number(1, 100_000)] = AT_LOAD
    """How many connections may be open; beyond it idle ones are closed, or new ones wait.
    Default: 3,072 more than the requests that may run or wait."""
    max_worker_requests: Count | None = None
    """The worker is replaced after this many requests."""
    max_worker_memory: Size | None = None
    """The worker is replaced when its resident size (on macOS, its peak) passes this."""
    timeout: OptionalSeconds = AT_LOAD
    """The longest time from a request's headers to its answer, or between a stream's chunks.
    A slower request gets 504. `0` is no limit. Default: `60s`."""
    hang_timeout: OptionalSeconds = AT_LOAD
    """The worker is replaced when one call takes this long; `0` is no limit.
    Default: the longer of `5m` and twice `timeout`; no limit if `timeout` is `0`."""
    read_timeout: Seconds = 30.0
    """How long a caller may take to send the headers, and then each 64 KiB of the body. A slower
    one gets 408."""
    idle_timeout: Seconds = 120.0
    """A connection is closed when its caller is idle, or reads no reply, for this long."""
    max_connection_age: OptionalSeconds = 300.0
    """A gRPC caller is told to reconnect after this long, so that it finds new workers and
    replicas; `0` is never."""
    load_timeout: OptionalSeconds = 3600.0
    """The start fails if loading takes this long; `0` is no limit."""
    drain_delay: Seconds = 0.0
    """After SIGTERM, how long to go on taking requests while `/readyz` fails, so that load
    balancers can notice."""
    shutdown_grace: Seconds = AT_LOAD
    """How long after SIGTERM requests may still finish; it must be more than `drain_delay`.
    Default: `30s` more than `drain_delay`."""

    max_in_flight: Derived[int] = AT_LOAD  # requests that are running or waiting


class BatchingSpec(Section, frozen=True):
    """Says how waiting requests are joined into one call."""

    max_batch_size: Annotated[int, whole_number(1, MAX_BATCH_SIZE)] = 32
    """The most rows in a model's batch, or requests for `predict_batch`; a larger request runs
    alone."""
    max_wait: Seconds = 0.0
    """How long a batch that is not full always waits for more, up to `60s`. Under load it may wait
    up to 5 ms even if this is 0."""

    is_auto: Derived[bool] = False  # batch only a model whose rows are known to be independent
    through_predict: Derived[bool] = False  # each argument of `predict` is a list


class RolloutSpec(Section, frozen=True):
    """Says how a new model version is tried on live traffic before it takes over."""

    mode: Literal["shadow", "canary"]
    """With `shadow`, the new version gets copies of requests, and callers never see its results.
    With `canary`, it answers its share of requests."""
    share: Fraction = 0.1
    """The share of requests for `latest` that the new version gets, drawn at random."""
    min_requests: Count = 200
    """How many requests are compared, in all workers together, before the new version is accepted
    or rejected."""
    min_agreement: Rate = 0.99
    """The share of compared requests on which the two versions must agree."""
    max_error_rate: Rate = 0.01
    """By how much the new version's share of failures may exceed the current version's."""
    max_latency_ratio: Amount | None = None
    """The new version's highest mean latency, as a multiple of the current version's."""
    tolerance: Amount = 1e-5
    """How far apart two numbers may be and still agree."""
    compare: Literal["auto", "values", "classes"] = "auto"
    """When two results agree. `auto`: probabilities have the same likeliest class, and other
    floats are within `tolerance`. `values`: all floats are within `tolerance`. `classes`: as
    `auto`, or each row's largest value is in the same place, which suits logits."""
    automatic: bool = True
    """With `false`, you accept or reject the new version yourself."""


class CaptureSpec(Section, frozen=True):
    """Says which requests and replies are recorded, and where."""

    to: Text
    """Where the records go: a local folder or an `s3://` prefix."""
    share: Fraction = 0.01
    """The share of requests to `/predict` that are recorded, drawn at random."""
    mask: Annotated[Sequence[Text], Meta(max_length=100)] = []
    """Up to 100 keys whose values become `"[masked]"`, at any depth and in any letter case; `a.b`
    is `b` inside `a`."""
    max_size: Bytes = 1024**3
    """The most space that this API's records may take. Beyond it, the oldest are removed."""
    max_age: Seconds = 7 * 24 * 3600.0
    """A running server removes records that are older than this."""


class TrackerSpec(Section, frozen=True):
    """Says which value of each result is sent as a metric."""

    model_type: Literal["classification", "regression"]
    """`classification` counts each class, and `regression` makes a histogram of a number."""
    key: Text | None = None
    """Which key of the result, or output of the model, to track. Default: the whole result."""
    max_classes: Annotated[int, whole_number(1, 10_000)] = 100
    """How many different classes are counted by name; later ones count as `_other`."""


class StatsdSpec(Section, frozen=True):
    """Names and tags the metrics that are sent to statsd."""

    status: MetricName | None = None
    """The name of the counter of replies. Default: `StatusCode`."""
    latency: MetricName | None = None
    """The name of the histogram of request times. Default: `Latency`."""
    prediction: MetricName | None = None
    """The name of the tracker's metric. Default: `Prediction`."""
    code_tag: MetricName | None = None
    """The name of the tag for a reply's status class, such as `2XX`. Default: `Code`."""
    tags: Annotated[list[dict[str, str]], Meta(max_length=8)] = []
    """Up to 8 sets of tags. Each metric is sent once with each set. A value may hold `{name}`,
    `{id}`, `{app}`, `{predictor_id}` or `{deployment_id}`.
    Default: `[{APIName: "{name}", APIID: "{id}"}]`."""

    # The keys above, with defaults and placeholders filled in.
    names: Derived[MetricNames] = MetricNames()
    tag_sets: Derived[tuple[Tags, ...]] = ()


class ProtocolsSpec(Section, frozen=True):
    """Adjusts the protocols, for callers that were written for another server."""

    predict: Annotated[str, WrittenAs(one_of("cortex", *plugins.PREDICT_ROUTES))] = AT_LOAD
    """The format of requests and replies at `/predict`.
    Default: `predictor.type` if that is one of the choices, else `cortex`."""
    tensor_content: bool = False
    """With `true`, TF Serving's gRPC replies use `tensor_content` in place of the typed fields."""
    stream_replies: Literal["bare", "wrapped"] = AT_LOAD
    """Each reply of V2's `ModelStreamInfer` is a `ModelStreamInferResponse` (`wrapped`, as in
    Triton) or a `ModelInferResponse` (`bare`).
    Default: `wrapped`, unless `predictor.type` names a server whose callers expect `bare`."""
    ovms: bool = False
    """With `true`, TF Serving's REST metadata is in camelCase, as OpenVINO Model Server (OVMS)
    writes it.
    Default: `true` only when the target is OVMS's `config.json`."""
    any_signature: bool = False
    """With `true`, a SavedModel loads even if it has no default signature. Callers then name one.
    Default: `true` only when the target is TF Serving's `models.config`."""

    compresses: Derived[bool] = True  # V2's replies, for a caller that accepts it
    server_name: Derived[str] = "cortex-serve"
    server_version: Derived[str | None] = None  # None: this package's version
    extensions: Derived[tuple[str, ...]] = ()  # more V2 extensions to list in the server's metadata


class QueueSpec(Section, frozen=True):
    """Says which queue carries jobs and async requests.

    A job's record stores it, so its fields are part of that format.
    """

    type: Literal["sqlite", "sqs"] = AT_LOAD
    """The kind of queue; with `sqs` and no `url`, the server creates and deletes queues.
    Default: `sqlite`, or `sqs` if `url` or `fifo` is set."""
    url: Text | None = None
    """One SQS queue, standard or FIFO, for all of this API's work."""
    fifo: bool = False
    """With `true`, the server creates FIFO queues in SQS."""
    lease: Seconds = 10.0
    """How soon another worker takes over from one that has died, from `1s` to `1h`. It does not
    limit how long the work may take."""


class JobsSpec(Section, frozen=True):
    """Bounds jobs and async requests, and says where their state is kept."""

    state: Text | None = None
    """A folder or `s3://` prefix for the state and results of jobs and async requests.
    Default: under `metadata_root`, else under `--state-dir`."""
    allowed_prefixes: Annotated[Sequence[Text], Meta(max_length=100)] = []
    """Up to 100 folders or `s3://` prefixes that a job sent over HTTP may read and write."""
    max_workers: Workers = 16
    """The most workers that a job sent over HTTP may ask for, and that a server runs for all jobs
    together."""
    max_active: Annotated[int, whole_number(1, 10_000)] = 100
    """How many jobs may be unfinished; the next gets 503."""
    max_tries: Annotated[int, whole_number(1, 100)] = AT_LOAD
    """How many times a failing row or async request is tried. Default: 3."""
    call_timeout: OptionalSeconds = AT_LOAD
    """A call that takes longer counts as a crash, except in a task; `0` is no limit.
    Default: `1h`."""
    max_backlog: Count = 10_000
    """How many async requests may wait."""
    result_ttl: Seconds = 24 * 3600.0
    """How long an async request's result is kept."""

    queue: Derived[QueueSpec] = AT_LOAD
    takes_requests: Derived[bool] = False  # whether it takes async requests
    # The URL of the job's spec, or of the queue, if a cluster's operator started this process.
    operator: Derived[str | None] = None


class Cors(Section, frozen=True):
    """Says which web pages may call the API."""

    origins: list[str]
    """The sites that may call the API, such as `https://app.example`, or `"*"` for any."""


class Networking(Section, frozen=True):
    """Says where the API listens."""

    CLUSTER_KEYS = ("api_gateway",)

    endpoint: Endpoint | None = None
    """Another URL path that answers as `/predict` does."""
    local_port: Port = DEFAULT_PORT
    """The HTTP port, unless `--port` gives one."""


class Autoscaling(Section, frozen=True):
    """Holds the keys under `autoscaling` that a server acts on. The rest are for a cluster."""

    ACCEPTS_ANY_KEY = True

    workers_per_replica: Workers | None = None
    """An older name for `predictor.processes_per_replica`."""
    threads_per_worker: Threads | None = None
    """An older name for `predictor.threads_per_process`."""
    max_replica_concurrency: Annotated[int, whole_number(1, 100_000)] | None = None
    """How many requests may run or wait in all workers together, in place of `limits.max_queue`."""


class HandlerBlock(Section, frozen=True):
    """Holds an older form of `predictor`, under `tensorflow` or `onnx`."""

    model: Text
    """The same as `predictor.models.path`."""
    request_handler: Text | None = None
    """The Python file with `pre_inference` and `post_inference`."""
    signature_key: Text | None = None
    """The same as `predictor.signature_key`."""
    python_path: Text | None = None
    """The same as `predictor.python_path`."""
    metadata: dict[Any, Any] = {}
    """Any values, which the handlers get as `metadata`."""


class SidePort(Struct, frozen=True):
    """Holds the number of a port beside the HTTP port."""

    number: int
    is_optional: bool = False  # nobody asked for it, so the server can start without it


class Listeners(Struct, frozen=True):
    """Holds the host and extra ports that another server's settings give. Flags override it."""

    host: str | None = None
    grpc: SidePort | None = None
    flatbuffers: SidePort | None = None
    metrics: SidePort | None = None
    metrics_path: str = "/metrics"  # on the metrics port
    max_message_size: int | None = None  # for gRPC, both ways. None: limits.max_body_size applies


_KindKey = Literal["api", "RealtimeAPI", "SyncAPI", "BatchAPI", "AsyncAPI", "TaskAPI"]
_BatchingKey = bool | Literal["auto", "on", "off"] | BatchingSpec  # in YAML, `on` is true


class ApiSpec(Section, frozen=True):
    """Says everything about one API: what it serves, and how."""

    CLUSTER_KEYS = ("compute", "update_strategy")

    predictor: PredictorSpec = AT_LOAD
    """What answers a request: your code, a model, or both. Default: required."""
    name: Name = AT_LOAD
    """The API's name, in routes, logs and metrics. Default: the folder's name."""
    kind: Annotated[Kind, WrittenAs(_KindKey)] = AT_LOAD
    """Whether the API answers at once, takes batch jobs, takes async requests or runs tasks; `api`
    and `SyncAPI` mean `RealtimeAPI`. Default: `RealtimeAPI`."""
    compat: Text | None = None
    """Use the defaults, replies and metrics of this release of Cortex, such as `"0.25"`. A file
    that is a list of APIs always counts as Cortex's, and its release is guessed if not given."""
    tracker: TrackerSpec | None = None
    """Sends each prediction as a metric."""
    statsd: StatsdSpec = StatsdSpec()
    """The names and tags of metrics."""
    limits: Limits = Limits()
    """Sizes, queues, timeouts and draining."""
    batching: Annotated[BatchingSpec | None, WrittenAs(_BatchingKey)] = AT_LOAD
    """Whether waiting requests are joined into one call. `auto` does so only where that is known
    to be safe. Use `on`, or a mapping, only if no row's result depends on another row.
    Default: `auto`."""
    rollout: RolloutSpec | None = None
    """Tries each new model version on live traffic before it takes over."""
    capture: CaptureSpec | None = None
    """Records a share of requests and their replies."""
    cors: Cors | None = None
    """Lets web pages on other sites call the API."""
    debug: bool = True
    """Whether a caller may add `?debug=true` to have a request's payload logged."""
    console: bool = True
    """Whether the web console is served."""
    networking: Networking = Networking()
    """The HTTP port, and another URL path for `/predict`."""
    protocols: ProtocolsSpec = ProtocolsSpec()
    """Settings for TF Serving's protocol, the Open Inference (V2) protocol and `/predict`."""
    definition: PredictorSpec | None = None
    """Takes the place of `predictor` in a `TaskAPI`."""
    async_: bool = field(name="async", default=False)
    """Whether a realtime API takes async requests too."""
    queue: QueueSpec = QueueSpec()
    """The queue for jobs and async requests."""
    jobs: JobsSpec = JobsSpec()
    """The limits of jobs and async requests, and where their state is kept."""
    calls: Annotated[Sequence[Name], Meta(max_length=MAX_APIS)] = []
    """The other APIs in this file that the predictor calls. Its constructor gets them as `apis`."""
    description: Text | None = None
    """What the API does, for `/openapi.json` and for agents.
    Default: the docstring of `predict` or of its class, or else the model's task."""
    examples: Annotated[str | None, WrittenAs(bool | Text)] = None
    """The project's file of examples for this API, or `false` for none.
    Default: `examples.jsonl`, unless another API calls this one or names that file."""
    reference: Annotated[str | bool | None, WrittenAs(bool | Text)] = None
    """The project's sample of this API's inputs, to measure drift against, or `false` for none.
    Default: `reference.csv`, `.parquet` or `.jsonl`. One in a version's folder comes first."""

    # Older spellings. `cortex.compat` moves their values to the keys above.
    model: Text | None = None
    """An older name for `predictor.models.path`."""
    model_format: Literal["onnx", "tensorflow"] | None = None
    """An older name for `predictor.type`."""
    request_handler: Text | None = None
    """An older key: the Python file with `pre_inference` and `post_inference` for `model`."""
    tf_signature_key: Text | None = None
    """An older name for `predictor.signature_key`."""
    tensorflow: HandlerBlock | None = None
    """An older form of `predictor`, for a SavedModel and its request handlers."""
    onnx: HandlerBlock | None = None
    """An older form of `predictor`, for an ONNX model and its request handlers."""
    monitoring: TrackerSpec | None = None
    """An older name for `tracker`."""

    # Once loaded, these two hold the values in force, wherever the file gave them.
    endpoint: Endpoint | None = None
    """A shorter way to write `networking.endpoint`."""
    port: Port = field(name="local_port", default=AT_LOAD)
    """A shorter way to write `networking.local_port`."""
    autoscaling: Autoscaling = Autoscaling()
    """How many replicas there are, and how many requests each takes."""

    spec_version: int | None = None
    """In a stored spec: the format's version, which is 1. Without it, a spec with `id` and
    `project_key` is taken for one that Cortex stored."""
    id: Name = AT_LOAD
    """In a stored spec: the API's id, which is the `APIID` tag of its metrics.
    Default: a hash of the spec."""
    predictor_id: Name | None = None
    """In a stored spec: the value of `{predictor_id}` in `statsd.tags`. Default: `id`."""
    deployment_id: Name | None = None
    """In a stored spec: the value of `{deployment_id}` in `statsd.tags`. Default: `id`."""
    key: Text | None = None
    """In a stored spec: the S3 key of the spec itself."""
    project_key: Text | None = None
    """In a stored spec: the project's archive or folder, as an `s3://` URL or a key in the spec's
    bucket."""
    metadata_root: Text | None = None
    """In a stored spec: where the tracker's classes, the results of rollouts, and jobs are kept,
    as an `s3://` URL or a key in the spec's bucket. Default: below `--state-dir`."""

    app_name: Derived[str | None] = None  # the name of the file's `kind: deployment` entry
    home: Derived[str | None] = None  # the folder of its cortex.yaml, if that is on this machine
    callers: Derived[tuple[str, ...]] = ()  # the APIs that call it, directly or through others
    log_level: Derived[str] = "info"
    cors_origins: Derived[tuple[str, ...]] = ()
    has_listed_origins: Derived[bool] = False  # otherwise `cors_origins` is only a default
    listeners: Derived[Listeners] = Listeners()
    ignored_keys: Derived[tuple[str, ...]] = ()  # keys in the file that a server does not act on

    emulates: Derived[str | None] = None  # the other server that it behaves as, for the log
    notes: Derived[tuple[str, ...]] = ()  # to log at the start
    defaults: Derived[KeyDefaults] = KeyDefaults()
    http: Derived[HttpOptions] = HttpOptions()
    tensors: Derived[TensorOptions] = TensorOptions()
    loading: Derived[LoadingOptions] = LoadingOptions()
    metrics: Derived[MetricOptions] = MetricOptions()
    probe_files: Derived[ProbeFiles] = ProbeFiles()

    @property
    def max_classes(self) -> int:
        """Return how many predicted classes the metrics count by name."""
        return self.tracker.max_classes if self.tracker else 100

    @property
    def has_queue(self) -> bool:
        """Return whether the API takes jobs or async requests."""
        return self.kind != "realtime" or self.jobs.takes_requests

    @property
    def runs_only_in_jobs(self) -> bool:
        """Return whether the API's class takes a job's config, and a list of rows or nothing."""
        return self.kind in ("batch", "task") and self.predictor.code is not None

    def state_root(self, state_dir: Path) -> str:
        """Return the folder or URL below which this API's state is kept."""
        return self.metadata_root or str(state_dir / "apis" / self.name)

    def public_name(self, model: str) -> str:
        """Return the name that callers know a model by. An API's only model has the API's name."""
        return self.name if self.predictor.models and self.predictor.models.is_single else model


def may_be_tensorflow(spec: ApiSpec) -> bool:
    """Return whether the API's models may be SavedModels, as far as the spec tells."""
    return spec.predictor.type == "tensorflow" or spec.predictor.code is None
