"""What differs between our own spec and Cortex's releases, as one table of data."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from cortex.config import behaviour
from cortex.config.behaviour import JobMetricNames, MetricNames
from cortex.config.validation import normal_keys

Tags = tuple[str, ...]
# The name that Cortex gives to an API's only model.
DEFAULT_MODEL = "_cortex_default"


class Dialect(Struct, frozen=True):
    """The defaults are our own behaviour."""

    release: str | None = None
    is_guess: bool = False

    # Defaults for keys that the file leaves out.
    threads: int = 1
    timeout: float | None = 60.0
    batches: bool = True
    missing_values: Literal["refuse", "nan"] = "refuse"
    cors_origins: tuple[str, ...] = ()
    default_endpoint: str | None = None
    max_tries: int = 3
    call_timeout: float | None = 3600.0

    # Models.
    lone_model: str = "{name}"
    lone_tf_model: str = "{name}"  # its name in TF Serving
    all_versions: bool = False
    poll_interval: float | None = 10.0
    downloader_fills_model_dir: bool = False
    tf_serving_reads_model_dir: bool = False  # so it needs no telling
    plain_tf_inputs: bool = False  # each in its own shape, and no other keys
    flat_tf_outputs: bool = False

    # User code and its input.
    module_functions: bool = False
    project_before_packages: bool = True
    query_chooses_model: bool = True  # Cortex left ?model= and ?version= to the predictor
    folds_flat_lists: bool = False
    null_input_is_absent: bool = False
    literal_content_types: bool = False  # predictors parse other bodies themselves
    text_is_bytes: bool = False
    payload_label: str = "payload"

    # Replies.
    message: str = "make a prediction by sending a POST request to this endpoint"
    summary_has_client: bool = False
    signature_route: bool = False
    sorted_json: bool = False
    str_is_text: bool = False
    failure: tuple[int, str] | None = None  # when user code or a client raises
    fault_text: str | None = None  # when the server does
    malformed_json_text: str | None = None
    bad_body_is_text: bool = False
    preflight_status: int = 204
    cors_credentials: bool = False
    cors_max_age: int = 600

    # Metrics. Each is sent once for each set of tags.
    statsd_port: int = 8125
    metric_names: MetricNames = MetricNames()
    job_metric_names: JobMetricNames = JobMetricNames()
    tag_sets: tuple[Tags, ...] = (("APIName:{name}", "APIID:{id}"),)
    tracks_rows: bool = True
    classes_folder: str = "classes"

    # Probes: each path, and the folder whose presence shows that a probe reads it.
    readiness_files: tuple[tuple[str, str], ...] = ()
    liveness_files: tuple[tuple[str, str], ...] = ()
    requests_folders: tuple[tuple[str, str], ...] = ()


OWN = Dialect()

_MESSAGE = "make a prediction by sending a post request to this endpoint with a json "
_READY = ("/mnt/workspace/api_readiness.txt", "/mnt/workspace")
_LIVE = ("/mnt/workspace/api_liveness.txt", "/mnt/workspace")

# What each minor release changed. A change holds until a later row changes it again.
_CHANGES: dict[int, dict[str, Any]] = {
    9: dict(
        threads=4,
        timeout=None,
        batches=False,
        missing_values="nan",
        cors_origins=("*",),
        default_endpoint="/{app}/{name}",
        max_tries=1,
        call_timeout=None,
        lone_model=DEFAULT_MODEL,
        lone_tf_model="model",
        poll_interval=None,
        downloader_fills_model_dir=True,
        tf_serving_reads_model_dir=True,
        plain_tf_inputs=True,
        flat_tf_outputs=True,
        module_functions=True,
        project_before_packages=False,
        query_chooses_model=False,
        folds_flat_lists=True,
        null_input_is_absent=True,
        payload_label="sample",
        message=_MESSAGE + "sample",
        summary_has_client=True,
        signature_route=True,
        sorted_json=True,
        failure=(406, "prediction failed: error: {place}: {message}: runtime exception"),
        malformed_json_text="malformed json",
        preflight_status=200,
        cors_credentials=True,
        cors_max_age=1728000,
        tag_sets=(("AppName:{app}", "APIName:{name}", "APIID:{id}"),),
        tracks_rows=False,
        classes_folder="{id}/classes",
        readiness_files=(("/health_check.txt", "/mnt/project"),),
    ),
    12: dict(
        module_functions=False,
        payload_label="payload",
        message=_MESSAGE + "payload",
        signature_route=False,
    ),
    13: dict(default_endpoint="/{name}", tag_sets=OWN.tag_sets),
    14: dict(
        threads=1,
        sorted_json=False,
        failure=(500, "internal server error"),
        fault_text="internal server error",
        malformed_json_text=None,
        bad_body_is_text=True,
        preflight_status=204,
        readiness_files=(_READY, ("/mnt/api_readiness.txt", "/mnt/project")),
        liveness_files=(_LIVE, ("/mnt/api_liveness.txt", "/mnt/project")),
        requests_folders=(("/mnt/requests", "/mnt/requests"),),
    ),
    16: dict(str_is_text=True),
    17: dict(
        literal_content_types=True,
        text_is_bytes=True,
        tag_sets=(("APIName:{name}",), ("APIName:{name}", "APIID:{id}")),
        classes_folder="classes",
    ),
    18: dict(lone_tf_model=DEFAULT_MODEL, tf_serving_reads_model_dir=False),
    20: dict(
        tag_sets=(
            ("APIName:{name}",),
            ("APIName:{name}", "PredictorID:{predictor_id}", "DeploymentID:{deployment_id}"),
        ),
        readiness_files=(_READY,),
        liveness_files=(_LIVE,),
    ),
    22: dict(all_versions=True, poll_interval=10.0, downloader_fills_model_dir=False),
    25: dict(text_is_bytes=False),
    28: dict(
        statsd_port=9125,
        metric_names=MetricNames("cortex_status_code", "cortex_latency", code_tag="response_code"),
        job_metric_names=JobMetricNames(
            *("cortex_batch_succeeded", "cortex_batch_failed", "cortex_time_per_batch"),
            *("cortex_rows_succeeded", "cortex_rows_failed", "api_name", "job_id"),
        ),
        tag_sets=(
            ("api_name:{name}",),
            (
                "api_name:{name}",
                "api_id:{id}",
                "predictor_id:{predictor_id}",
                "deployment_id:{deployment_id}",
            ),
        ),
    ),
}
FIRST, LAST = 9, 33


def cortex_dialect(minor: int) -> Dialect:
    """Release 0.`minor`, or the nearest that there is."""
    minor = min(max(minor, FIRST), LAST)
    dialect = Dialect(release=f"0.{minor}")
    for since, changes in _CHANGES.items():
        if since <= minor:
            dialect = replace(dialect, **changes)
    return dialect


# Which release of Cortex a file was written for.

_RELEASE = re.compile(r"v?([0-9]{1,4})\.([0-9]{1,4})([.+-].*)?")
_GUESS = "+guess"
_IN_KEY = re.compile(r"([0-9.]+)-spec\.\w+$")

AFTER_0_33 = (
    "this is a file for Cortex 0.34 or later, and the last release served is 0.33. "
    'Rename "handler" to "predictor", the class Handler to PythonPredictor or TensorFlowPredictor, '
    "its handle_post to predict, and model_client to python_client"
)
AFTER_0_35 = (
    "this is a file for Cortex 0.36 or later, which runs containers of your own. Replace "
    '"pod" with "predictor: {type: python, path: predictor.py}", and move the code that answers a '
    "request into the predict method of a class PythonPredictor in that file"
)


def stated_dialect(release: object) -> Dialect | None:
    """None unless this is a release number."""
    match = _RELEASE.fullmatch(str(release).strip().lower())
    if match is None:
        return None
    minor = LAST if int(match[1]) else int(match[2])
    return _guessed(minor) if match[3] == _GUESS else cortex_dialect(minor)


def statement(dialect: Dialect) -> str | None:
    """The `compat` that gives the same behaviour."""
    stated = stated_dialect(dialect.release)
    if stated is None or stated == replace(dialect, is_guess=False):
        return dialect.release
    return f"{dialect.release}{_GUESS}"


def recorded_dialect(stored: Mapping[str, Any]) -> Dialect | None:
    """The release that the operator noted in a context, or in a spec's key."""
    cluster = normal_keys(stored.get("cluster_config") or stored.get("cortex_config"))
    in_key = _IN_KEY.search(str(stored.get("key"))[-100:])
    return stated_dialect(cluster.get("api_version") or (in_key and in_key[1]))


def inferred_dialect(entries: Sequence[Mapping[str, Any]], has_app: bool) -> Dialect:
    return _guessed(_minor(entries, has_app))


def _guessed(minor: int) -> Dialect:
    # The keys of 0.18 lasted beyond the releases that gave text as bytes.
    return replace(cortex_dialect(minor), is_guess=True, text_is_bytes=False)


def _minor(entries: Sequence[Mapping[str, Any]], has_app: bool) -> int:
    kinds = {str(entry.get("kind")).strip().lower() for entry in entries} - {"api"}
    predictors = [normal_keys(entry["predictor"]) for entry in entries if "predictor" in entry]
    top = {key for entry in entries for key in entry}
    inner = {key for predictor in predictors for key in predictor}
    if any(kind.endswith(("api", "splitter")) for kind in kinds):
        return LAST
    if top & {"monitoring", "networking"} or inner & {"model_path", "models", "image"}:
        return 18
    if any("model" in entry and "predictor" not in entry for entry in entries):
        return 9
    if top & {"tensorflow", "onnx"} or "metadata" in inner:
        return 11
    if has_app:
        return 11 if "type" not in inner else 12
    return 13


def options_of(dialect: Dialect) -> dict[str, Any]:
    """Return the fields of `ApiSpec` that a release decides."""

    def group(cls: Any, **others: Any) -> Any:
        names = [name for name in cls.__struct_fields__ if hasattr(dialect, name)]
        return cls(**{name: getattr(dialect, name) for name in names}, **others)

    guess = "that release is a guess from the keys; state it with compat or CORTEX_VERSION"
    return dict(
        compat=statement(dialect),
        emulates=dialect.release and f"Cortex {dialect.release}",
        notes=(guess,) if dialect.is_guess else (),
        http=group(behaviour.HttpOptions, json_errors=dialect.release is None),
        tensors=group(behaviour.TensorOptions),
        loading=group(behaviour.LoadingOptions),
        metrics=group(behaviour.MetricOptions, job_names=dialect.job_metric_names),
        probe_files=behaviour.ProbeFiles(
            dialect.readiness_files, dialect.liveness_files, dialect.requests_folders
        ),
    )
