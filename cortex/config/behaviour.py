"""Holds the options of an API that no key sets.

The defaults are this server's own behaviour. For a project that was written for another server,
`cortex.compat` changes them as the spec loads.
"""

from typing import Literal

from msgspec import Struct

Tags = tuple[str, ...]


class MetricNames(Struct, frozen=True):
    """Names the statsd metrics of requests."""

    status: str = "StatusCode"
    latency: str = "Latency"
    prediction: str = "Prediction"
    code_tag: str = "Code"


class JobMetricNames(Struct, frozen=True):
    """Names the statsd metrics of jobs."""

    succeeded: str = "Succeeded"
    failed: str = "Failed"
    seconds: str = "TimePerBatch"
    rows_succeeded: str = "RowsSucceeded"
    rows_failed: str = "RowsFailed"
    api_tag: str = "APIName"
    job_tag: str = "JobID"


class KeyDefaults(Struct, frozen=True):
    """Holds the values of keys that the file leaves out. In text, `{name}` is the API's name."""

    threads: int = 1
    timeout: float | None = 60.0
    batching: Literal["auto", "off"] = "auto"
    missing_values: Literal["auto", "nan"] = "auto"
    cors_origins: tuple[str, ...] = ()
    endpoint: str | None = None
    max_tries: int = 3
    call_timeout: float | None = 3600.0
    versions: Literal["latest", "all"] = "latest"
    poll_interval: float | None = 10.0
    model_name: str = "{name}"  # the name of an API's only model
    tf_model_name: str = "{name}"  # that model's name in TF Serving
    metric_names: MetricNames = MetricNames()
    tag_sets: tuple[Tags, ...] = (("APIName:{name}", "APIID:{id}"),)


class HttpOptions(Struct, frozen=True):
    """Says how /predict reads requests and writes replies."""

    query_chooses_model: bool = True  # otherwise ?model= and ?version= are left to the predictor
    literal_content_types: bool = False  # a body of an unknown type is bytes, and never guessed at
    text_is_bytes: bool = False  # a text/plain body is given as bytes

    message: str = "make a prediction by sending a POST request to this endpoint"  # for a GET
    summary_has_client: bool = False  # GET also shows the client's metadata and signatures
    signature_route: bool = False  # GET <endpoint>/signature exists
    sorted_json: bool = False
    str_is_text: bool = False  # a str result is sent as text/plain, and not as JSON

    json_errors: bool = True  # false if any of the next four makes an error plain text
    failure: tuple[int, str] | None = None  # the status and text when user code or a client raises
    fault_text: str | None = None  # the text when the server's own code raises
    malformed_json_text: str | None = None
    bad_body_is_text: bool = False

    preflight_status: int = 204
    cors_credentials: bool = False
    cors_max_age: int = 600


class TensorOptions(Struct, frozen=True):
    """Says how a payload becomes a model's inputs, and its outputs a result."""

    folds_flat_lists: bool = False  # a flat list of several rows is folded into the declared shape
    null_input_is_absent: bool = False  # an input that is null as a whole counts as left out
    plain_tf_inputs: bool = False  # each keeps its own shape, and other keys are refused
    flat_tf_outputs: bool = False  # each is a flat list


class LoadingOptions(Struct, frozen=True):
    """Says how the predictor's code is imported and called, and where its models may already be."""

    module_functions: bool = False  # a file may define `init` and `predict` in place of a class
    project_before_packages: bool = True  # on the import path
    payload_label: str = "payload"  # in debug lines
    # When a model that is already in --model-dir is used in place of the model's own path.
    use_model_dir: Literal["never", "if_path_is_missing", "always"] = "never"
    tf_serving_reads_model_dir: bool = False  # TF Serving has loaded that folder itself


class MetricOptions(Struct, frozen=True):
    """Says where metrics go, and what the tracker counts."""

    statsd_port: int = 8125  # unless a flag or a variable gives one
    job_names: JobMetricNames = JobMetricNames()
    tracks_rows: bool = True  # otherwise only a result that is a single value is counted
    classes_folder: str = "classes"  # below metadata_root; `{id}` is the API's id


class ProbeFiles(Struct, frozen=True):
    """Lists where probe files go when no flag says.

    Each item is a path and a folder. The path is written only if the folder exists, which shows
    that this is the kind of container whose probes read it.
    """

    readiness: tuple[tuple[str, str], ...] = ()
    liveness: tuple[tuple[str, str], ...] = ()
    requests: tuple[tuple[str, str], ...] = ()  # folders, with a file for each request in flight
