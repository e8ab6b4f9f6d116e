"""Defines the `predictor` branch of the configuration tree: an API's code and its models.

`cortex.config.keys` says how to read these classes.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

from msgspec import Meta, Struct, field

from cortex.config import plugins
from cortex.config.keys import (
    AT_LOAD,
    MAX_LABELS,
    Count,
    Derived,
    Digest,
    Duration,
    ModelName,
    Seconds,
    Section,
    Text,
    Threads,
    Workers,
    WrittenAs,
    one_of,
)
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.client.settings import MissingValues, OpenVinoSpec, Provider

DEFAULT_MODEL = "_cortex_default"  # the name that a stored spec may give to its only model


# Models, as a file writes them. There are several ways, and loading turns each into a `ModelsSpec`.


class OpenVinoKeys(Section, frozen=True, kw_only=True):
    """Holds a model's settings for OpenVINO, spelt as OVMS spells them."""

    batch_size: Any = None
    """OpenVINO: the size of the batch axis, as a number, a range such as `"1:8"`, `-1` for any,
    or `auto`. Default: the model's."""
    shape: Any = None
    """OpenVINO: the input's shape, such as `"(1,3,-1,200:400)"`, or `auto`, or a mapping of these
    by input; it overrides `batch_size`. Default: the model's."""
    layout: Any = None
    """OpenVINO: the caller's axes and then the model's, such as `"NHWC:NCHW"`, or a mapping of
    these by input and output. Default: the model's."""
    nireq: Any = None
    """OpenVINO: how many runs of one version each worker makes at once, up to 100,000.
    Default: no limit."""
    target_device: Any = None
    """OpenVINO: the device to run on, such as `GPU` or `"AUTO:GPU,CPU"`. Default: `CPU`."""
    plugin_config: Any = None
    """OpenVINO: a mapping of properties that are passed to the device's plugin."""


class NamedModelKeys(OpenVinoKeys, frozen=True):
    """Describes one of several models. Its keys override those in `predictor.models`."""

    name: ModelName
    """The name that callers and the predictor choose the model by."""
    path: Text | None = None
    """The model's file, folder or archive; leave it out if TF Serving already has the model."""
    model_path: Text | None = None
    """An older name for `predictor.models.paths.path`."""
    signature_key: Text | None = None
    """The SavedModel signature to use for this model."""
    sha256: Digest | None = None
    """The SHA-256 digest of `path`, if that is one file or archive. Other content is refused."""
    versions: Any = None
    """Which of this model's versions are served. Default: `predictor.models.versions`."""
    labels: Annotated[dict[str, str], Meta(max_length=MAX_LABELS)] = {}
    """Names for this model's versions, added to `predictor.models.labels`."""


class ModelKeys(OpenVinoKeys, frozen=True):
    """Says where the models are, and which of their versions to serve."""

    path: Text | None = None
    """One model: a file, a folder or an archive, local or at a URL."""
    paths: list[NamedModelKeys] = []
    """Several models, each with a `name` and a `path`."""
    dir: Text | None = None
    """Several models: each subfolder is a model of that name. Subfolders may be added and
    removed while the server runs."""
    file: Text | None = None
    """Which file to load when a version holds several. Default: the only model file."""
    signature_key: Text | None = None
    """The SavedModel signature to use. Default: `predictor.signature_key`."""
    cache_size: Count | None = None
    """How many versions each worker keeps in memory. With it, a version is loaded on first use.
    It needs `disk_cache_size`."""
    disk_cache_size: Count | None = None
    """How many versions each worker keeps on disk; at least `cache_size`."""
    sha256: Digest | None = None
    """The SHA-256 digest of `path`, if that is one file or archive. Other content is refused."""
    versions: Any = None
    """Which versions are served: `latest`, `latest N`, `all`, or a list of up to 1,000 numbers.
    Default: `latest`."""
    labels: Annotated[dict[str, str], Meta(max_length=MAX_LABELS)] = {}
    """Up to 100 names for versions, such as `{stable: 3}`; a version with a label is served
    whatever `latest N` says."""
    poll_interval: Duration | None = None
    """How often storage is listed for new versions: `10ms` or more, or `0` for only at the start
    and on SIGHUP. Default: `10s`, or `5m` if a path is `hf://`."""
    allow_signature_change: bool = False
    """Lets a new version serve even if its inputs or outputs would break callers."""


# Models, once loaded.


class Choice(Struct, frozen=True):
    """Says which of a model's versions to serve. With neither `newest` nor `listed`, all."""

    newest: int | None = 1
    listed: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()  # each name, in lower case, and its version


class ModelSpec(Struct, frozen=True):
    """Says where one model is, and how to load it."""

    name: str
    path: str | None  # None: TF Serving has it already
    file: str | None
    signature_key: str | None
    served_as: str  # its name in TF Serving
    choice: Choice = Choice()
    sha256: str | None = None
    openvino: OpenVinoSpec = OpenVinoSpec()


class ModelsSpec(Struct, frozen=True):
    """Lists an API's models: by name, or as the subfolders of one folder."""

    named: tuple[ModelSpec, ...]
    is_single: bool  # there is one model, which answers to any name
    folder: str | None  # `dir`: each folder in it is a model
    # These three, and `openvino`, apply to the models in `folder`.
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
        """Return whether versions are loaded on first use."""
        return self.cache_size is not None

    def of(self, name: str) -> ModelSpec:
        """Return the model of that name: the entry in `named`, or else a subfolder of `folder`."""
        if model := next((each for each in self.named if each.name == name), None):
            return model
        path = f"{str(self.folder).rstrip('/')}/{name}"
        return ModelSpec(
            name, path, self.file, self.signature_key, name, self.choice, None, self.openvino
        )


class TlsSpec(Section, frozen=True):
    """Names the PEM files for a TLS connection to TF Serving."""

    ca_file: Text | None = None
    """The authority that signed TF Serving's certificate. Default: the public authorities."""
    cert_file: Text | None = None
    """The client's certificate; it needs `key_file`."""
    key_file: Text | None = None
    """The private key of `cert_file`."""


class TfServingSpec(Section, frozen=True):
    """Names a separate TF Serving that runs the models. Without it, this server runs them."""

    address: Text = AT_LOAD
    """The `host:port` of TF Serving's gRPC service. Without a port, it is 8500.
    Default: from `--tf-serve-port`."""
    model_name: Text | None = None
    """The model's name in TF Serving, if the API has one model. Default: the API's name."""
    timeout: Seconds = 300.0
    """How long to wait for a prediction, within `limits.timeout`."""
    startup_timeout: Seconds = AT_LOAD
    """How long to wait for the model at the start. Default: the same as `timeout`."""
    tls: Annotated[TlsSpec | None, WrittenAs(bool | TlsSpec)] = cast(Any, False)
    """`true` connects with TLS and trusts the public authorities; a mapping names PEM files."""

    one_per_worker: Derived[bool] = False  # worker N uses the port in `address` plus N


class Dependencies(Section, frozen=True):
    """Names the project's files that `--install` installs packages from."""

    pip: Text = "requirements.txt"
    """The requirements file for pip."""
    conda: Text = "conda-packages.txt"
    """A list of conda packages, which is accepted and not installed."""
    shell: Text = "dependencies.sh"
    """A script that is run with `bash -e`, before pip."""


class CodeSpec(Struct, frozen=True):
    """Says where the predictor's code is."""

    project: str  # a folder, or an archive of one
    path: str  # relative to the project. The paths below may also be absolute
    python_path: str | None
    class_name: str | None
    dependencies: Dependencies
    protobuf_path: str | None = None


class FieldSpec(Struct, frozen=True):
    """Describes one tensor of `predictor.signature`."""

    name: str
    type: str  # "float32", "string", "bytes" ...
    shape: tuple[int | str | None, ...] | None


class SignatureSpec(Struct, frozen=True):
    """Lists the tensors that a predictor, and not its model, takes and gives."""

    inputs: tuple[FieldSpec, ...]
    outputs: tuple[FieldSpec, ...]


class Convention(Struct, frozen=True):
    """Marks code that was written for another server. A subclass adds that server's settings."""

    name: str  # its `predictor.type`

    extra: ClassVar[str | None] = None  # the extra of cortex-serve that such code needs
    reads_columns_by_position: ClassVar[bool] = False

    def deployment_keys(self, predictor: "PredictorSpec") -> dict[str, Any]:
        """Return keys to add to a stored spec, which a server reads before it has the files."""
        return {}


_TypeKey = one_of(*RUNTIMES, *plugins.APPLY_SETTINGS)
_ProvidersKey = list[str | dict[str, dict[str, str] | None]]
_MissingValuesKey = Literal["auto", "refuse", "nan"] | dict[str, Any]


class PredictorSpec(Section, frozen=True):
    """Says what answers a request: your code, a model, or your code around models."""

    CLUSTER_KEYS = ("image", "shm_size", "tensorflow_serving_image")

    type: Annotated[str | None, WrittenAs(_TypeKey)] = None
    """The model's runtime, or the other server that the code was written for.
    Default: detected from the model's files and the class."""
    path: Text | None = None
    """The Python file with the predictor's class; leave it out to serve a model with no code."""
    class_name: Text | None = None
    """The class in that file. Default: `PythonPredictor`, `ONNXPredictor` and so on, by `type`."""
    protobuf_path: Text | None = None
    """A `.proto` file with one gRPC service, whose `Predict` method the predictor answers."""
    signature: Annotated[SignatureSpec | None, WrittenAs(dict[str, Any])] = None
    """The tensors that your class takes and returns, for the V2 and TF Serving protocols:
    `inputs` and `outputs`, each such as `{x: {type: float32, shape: [-1, 4]}}`.
    Default: from the annotations of `predict`, if any."""
    model: Text | None = None
    """A shorter way to write `models.path`."""
    models: Annotated[ModelsSpec | None, WrittenAs(ModelKeys | list[NamedModelKeys])] = None
    """Where the models are, and which versions to serve. A list is short for `models.paths`."""
    signature_key: Text | None = None
    """The SavedModel signature to use.
    Default: the only one, else `predict`, else `serving_default`."""
    tf_serving: TfServingSpec | None = None
    """A TF Serving that runs the models."""
    config: Mapping[Any, Any] = {}
    """Any values, which the class's constructor gets as `config`."""
    env: Mapping[str, str] = {}
    """Environment variables to set before the code is imported; none may start with `CORTEX_`."""
    python_path: Text | None = None
    """A folder in the project to add to Python's import path."""
    dependencies: Dependencies = Dependencies()
    """The files that `--install` installs packages from."""
    workers: Workers = field(name="processes_per_replica", default=AT_LOAD)
    """How many worker processes there are, each with its own predictor and models. Default: 1."""
    threads: Threads = field(name="threads_per_process", default=AT_LOAD)
    """How many calls each worker's predictor gets at once. Default: 1."""
    compute_threads: Threads | None = None
    """How many threads a model's runtime and numeric libraries may use in each worker.
    Default: a worker's share of the CPU quota."""
    providers: Annotated[tuple[Provider, ...], WrittenAs(_ProvidersKey)] = cast(Any, [])
    """ONNX Runtime's execution providers in order of preference, with any options, such as
    `[{cuda: {device_id: 1}}, cpu]`. Default: a GPU if there is one, else the CPU."""
    precision: Literal["auto", "int8"] = "auto"
    """With `int8`, a Hugging Face model of the BERT family multiplies in 8 bits. That changes its
    numbers."""
    missing_values: Annotated[MissingValues, WrittenAs(_MissingValuesKey)] = AT_LOAD
    """What `null` in an input means: `auto` passes it on where the model is known to handle a
    missing value, and is a 400 elsewhere. `refuse` is always a 400, `nan` is NaN in every float
    input, and a mapping gives a value for the inputs that it names. Default: `auto`."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe level that is logged."""
    server_side_batching: dict[str, Any] | None = None
    """Batching as Cortex did it, with `max_batch_size` and `batch_interval`: each argument of
    `predict` becomes a list. New projects should use `batching`."""

    metadata: dict[Any, Any] = {}
    """An older name for `predictor.config`."""
    model_path: Text | None = None
    """An older name for `predictor.models.path`."""
    multi_model_reloading: ModelKeys | None = None
    """An older name for `predictor.models`."""

    # Code reads this in place of `path`, `class_name`, `protobuf_path`, `python_path` and
    # `dependencies`, which stay as they were written. None: a model with no code.
    code: Derived[CodeSpec | None] = None
    has_handlers: Derived[bool] = False  # the code is pre_inference and post_inference
    convention: Derived[Convention | None] = None  # None: the code is written for this server

    @property
    def has_code(self) -> bool:
        """Return whether a predictor or handlers answer requests, and not a model alone."""
        return self.code is not None or self.has_handlers
