"""Completes an API as it was written: fills in defaults, resolves paths and cross-checks keys.

Environment variables override keys. Every function here raises SpecError for a mistake.
"""

import hashlib
import math
import os
import re

from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.keys import MAX_BATCH_SIZE, Duration, Section, Size, given_keys, keys_of
from cortex.config.predictor import path_in_project, resolve_predictor, stored_url
from cortex.config.predictor_spec import ModelsSpec
from cortex.config.selection import Selection
from cortex.config.spec import (
    ApiSpec,
    Autoscaling,
    BatchingSpec,
    CaptureSpec,
    JobsSpec,
    Kind,
    Limits,
    QueueSpec,
    StatsdSpec,
)
from cortex.config.validation import normal_keys
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.errors import SpecError
from cortex.lib.examples import EXAMPLES
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote

WORKERS_VARIABLE = "CORTEX_PROCESSES_PER_REPLICA"
THREADS_VARIABLE = "CORTEX_THREADS_PER_PROCESS"
DELAY_VARIABLE = "CORTEX_DRAIN_DELAY"
GRACE_VARIABLE = "CORTEX_SHUTDOWN_GRACE"
BATCHING_VARIABLE = "CORTEX_BATCHING"
STATE_VARIABLE = "CORTEX_JOB_STATE"

_KINDS: dict[str, Kind] = {"BatchAPI": "batch", "AsyncAPI": "async", "TaskAPI": "task"}
_SERVER_SIDE_KEY = "predictor.server_side_batching"


def resolve(
    selection: Selection, folder: str, class_name: str | None = None, home: str | None = None
) -> ApiSpec:
    """Return the finished spec of the selected API, whose relative paths count from `folder`.

    `class_name` overrides `predictor.class_name`. `home` is the local folder of its cortex.yaml.
    """
    api_id = selection.entry.id or _default_id(selection.entry)
    environ = selection.environ
    # An empty variable counts as unset. Another server's settings are read by its own rules.
    not_empty = {name: text for name, text in environ.items() if text}
    selection = plugins.load(plugins.APPLY_RELEASE)(replace(selection, environ=not_empty))
    entry = replace(
        selection.entry,
        id=api_id,
        name=selection.entry.name or plain_name(urls.basename(folder)),
        kind=_KINDS.get(selection.entry.kind, "realtime"),
    )
    selection = replace(selection, entry=entry, folder=folder)

    workers, threads, limits = resolve_capacity(selection)
    batching, ignored = _resolve_batching(selection), entry.ignored_keys
    predictor = resolve_predictor(selection, class_name)
    if batching and batching.through_predict:
        threads = 1  # Cortex made every batched call from one thread
    elif predictor.server_side_batching:  # only `cortex manifests` acts on it, for TF Serving
        ignored += (_SERVER_SIDE_KEY,)
    _check_rollout(selection, predictor.models)
    protocols = replace(
        entry.protocols,
        predict=entry.protocols.predict or "cortex",
        stream_replies=entry.protocols.stream_replies or "wrapped",
    )
    if entry.calls and (predictor.code is None or predictor.convention or predictor.has_handlers):
        raise selection.error("calls", 'it needs a predictor class, whose constructor takes "apis"')
    callers = _callers_of(entry.name, selection)
    has_project = bool(home or predictor.code or selection.path)
    spec: ApiSpec = replace(
        entry,
        predictor=replace(predictor, workers=workers, threads=threads),
        limits=limits,
        batching=batching,
        protocols=protocols,
        jobs=_resolve_jobs(selection),
        capture=_resolve_capture(selection),
        statsd=_resolve_statsd(selection),
        metadata_root=entry.metadata_root and stored_url(selection, entry.metadata_root),
        endpoint=_resolve_endpoint(selection),
        port=entry.networking.local_port,
        cors_origins=_resolve_origins(selection),
        has_listed_origins=entry.cors is not None,
        log_level=_resolve_log_level(selection),
        ignored_keys=ignored,
        home=home,
        calls=tuple(dict.fromkeys(entry.calls)),
        callers=callers,
        reference=_resolve_reference(selection),
        examples=_resolve_examples(selection, bool(callers)) if has_project else None,
    )
    if predictor.convention:
        apply_settings = plugins.load(plugins.APPLY_SETTINGS[predictor.convention.name])
        spec = apply_settings(spec, entry, environ)
    return spec


def plain_name(text: str) -> str:
    """Turn the name of a file or a folder into a valid name for an API."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).lstrip("_.-")[:128] or "model"


def _names(written: object) -> list[str]:
    """Return the names in a key that has not been validated, and holds one name or a list."""
    return [str(each) for each in (written if isinstance(written, list) else [written])]


def _callers_of(name: object, selection: Selection) -> tuple[str, ...]:
    """Return the names of the file's APIs that call this one, directly or through others."""
    calls = {str(x.get("name")): _names(x.get("calls")) for x in selection.other_apis()}
    found = [name]
    for each in found:  # The list grows meanwhile.
        found += [x for x, called in calls.items() if each in called and x not in found]
    return tuple(map(str, found[1:]))


def _resolve_reference(selection: Selection) -> str | bool | None:
    given = selection.entry.reference
    return path_in_project(selection, "reference", given) if isinstance(given, str) else given


def _resolve_examples(selection: Selection, is_called: bool) -> str | None:
    """Return the path in the project of the API's examples, or None if it has none."""
    given: object = selection.entry.examples
    if isinstance(given, str):
        return path_in_project(selection, "examples", given)
    if given is None:
        claimed = (keys.get("examples") for keys in selection.other_apis())
        is_taken = any(x is True or os.path.normpath(str(x)).lower() == EXAMPLES for x in claimed)
        given = not (is_called or is_taken)
    return EXAMPLES if given else None


# Workers, threads and limits

_HANG_SECONDS = 300.0
_GRACE_SECONDS = 30.0
_SPARE_CONNECTIONS = 3072  # beyond the requests in flight: idle callers, probes, those refused
_JSON_OBJECTS = 6_000_000  # a full body of RGB pixels has over five million lists
_MAX_CONCURRENCY = 100_000


def resolve_capacity(selection: Selection) -> tuple[int, int, Limits]:
    """Return the number of workers, the threads in each, and the limits that hold in each."""
    entry, given = selection.entry, selection.entry.limits
    workers = _count_variable(selection, WORKERS_VARIABLE) or entry.predictor.workers or 1
    threads = (
        _count_variable(selection, THREADS_VARIABLE)
        or entry.predictor.threads
        or _default_threads(selection)
    )

    # A concurrency limit counts the requests that run as well as those that wait.
    per_worker = _count_variable(selection, "CORTEX_MAX_PROCESS_CONCURRENCY")
    per_worker = per_worker or _count_variable(selection, "CORTEX_MAX_WORKER_CONCURRENCY")
    total = _count_variable(selection, "CORTEX_MAX_REPLICA_CONCURRENCY")
    total = total or entry.autoscaling.max_replica_concurrency or 0
    in_flight = per_worker or math.ceil(total / workers) or threads + given.max_queue

    for key in ("read_timeout", "idle_timeout"):
        if not getattr(given, key):
            raise selection.error(f"limits.{key}", "expected a duration above zero")
    timeout = entry.defaults.timeout if given.timeout is None else given.timeout
    hang_timeout = given.hang_timeout
    if hang_timeout is None and timeout:  # a call within `timeout` must never count as hung
        hang_timeout = max(_HANG_SECONDS, 2 * timeout)
    delay = _duration_variable(selection, DELAY_VARIABLE, given.drain_delay) or 0.0
    grace = _duration_variable(selection, GRACE_VARIABLE, given.shutdown_grace)
    if grace is not None and grace <= delay:
        problem = f"it counts from the signal, so it must be more than drain_delay ({delay:g}s)"
        raise selection.error("limits.shutdown_grace", problem)

    body = _max_body_size(selection)
    limits = replace(
        given,
        max_body_size=body,
        max_json_objects=given.max_json_objects or max(_JSON_OBJECTS, body // 12),
        max_tensor_elements=given.max_tensor_elements or body,
        max_in_flight=in_flight,
        max_connections=given.max_connections or in_flight + _SPARE_CONNECTIONS,
        timeout=timeout or None,  # here and below, a file's 0 means no limit
        hang_timeout=hang_timeout or None,
        max_connection_age=given.max_connection_age or None,
        load_timeout=given.load_timeout or None,
        drain_delay=delay,
        shutdown_grace=grace or delay + _GRACE_SECONDS,
    )
    return workers, threads, limits


def _count_variable(selection: Selection, variable: str) -> int | None:
    """Return the whole number in an environment variable, or None if it is not set."""
    if (text := selection.environ.get(variable)) is None:
        return None
    if not re.fullmatch(r"\s*[0-9]{1,6}\s*", text) or not 1 <= int(text) <= _MAX_CONCURRENCY:
        raise SpecError(f"{variable}: expected 1 to {_MAX_CONCURRENCY}, got {quote(text)}")
    return int(text)


def _duration_variable(
    selection: Selection, variable: str, otherwise: float | None
) -> float | None:
    """Return the seconds in an environment variable, or `otherwise` if it is not set."""
    try:
        return Duration.parse(text) if (text := selection.environ.get(variable)) else otherwise
    except ValueError as error:
        raise SpecError(f"{variable}: {error}, got {quote(text)}") from None


def _default_threads(selection: Selection) -> int:
    """Return `config.waitress_threads`, if set: older projects chose their threads that way."""
    threads = selection.entry.predictor.config.get(
        "waitress_threads", selection.entry.defaults.threads
    )
    if not re.fullmatch(r"[1-9][0-9]{0,2}", str(threads)):
        problem = f"expected 1 to 999, got {quote(threads)}"
        raise selection.error("predictor.config.waitress_threads", problem)
    return int(threads)


def _max_body_size(selection: Selection) -> int:
    """Return `limits.max_body_size`, whose default a project may give as an option of Waitress."""
    limits, config = selection.entry.limits, selection.entry.predictor.config
    key = "waitress_max_request_body_size"
    if key not in config or "max_body_size" in given_keys(limits):
        return int(limits.max_body_size)
    try:
        return int(Size.parse(config[key]))
    except ValueError as error:
        raise selection.error(f"predictor.config.{key}", str(error)) from None


# Batching

_MAX_WAIT_SECONDS = 60.0


def _resolve_batching(selection: Selection) -> BatchingSpec | None:
    """Return how requests are batched, or None if they are not."""
    entry = selection.entry
    # For TensorFlow, TF Serving does the batching that this key asks for.
    if entry.predictor.server_side_batching and entry.predictor.type != "tensorflow":
        _check_server_side_batching(selection)
        return server_side_batching(selection)

    given: object = entry.batching
    if chosen := selection.environ.get(BATCHING_VARIABLE, "").strip().lower():
        if chosen not in ("auto", "on", "off"):
            problem = f'expected "auto", "on" or "off", got {quote(chosen)}'
            raise SpecError(f"{BATCHING_VARIABLE}: {problem}")
        if not (chosen == "on" and isinstance(given, BatchingSpec)):  # "on" keeps the file's sizes
            given = chosen
    if isinstance(given, BatchingSpec):
        if given.max_wait > _MAX_WAIT_SECONDS:
            raise selection.error("batching.max_wait", f"expected at most {_MAX_WAIT_SECONDS:g}s")
        return given
    mode = entry.defaults.batching if given is None else given
    return None if mode in (False, "off") else BatchingSpec(is_auto=mode == "auto")


def _check_server_side_batching(selection: Selection) -> None:
    entry, predictor = selection.entry, selection.entry.predictor
    if entry.batching is not None:
        raise selection.error("batching", f"it and {_SERVER_SIDE_KEY} are both set; keep one")
    if (predictor.type in RUNTIMES and predictor.type != "python") or predictor.path is None:
        problem = "it is for a Python predictor; for a model, set `batching: auto` instead"
        raise selection.error(_SERVER_SIDE_KEY, problem)
    if entry.kind != "realtime":
        raise selection.error(_SERVER_SIDE_KEY, "it is for a realtime API")
    if predictor.protobuf_path:
        problem = 'it needs "path", and cannot go with server_side_batching'
        raise selection.error("predictor.protobuf_path", problem)


def server_side_batching(selection: Selection) -> BatchingSpec | None:
    """Return the batching that `predictor.server_side_batching` asks for, if it is set.

    The key is read here, and not as a `Section`, because that would change the ids of APIs.
    """
    predictor = selection.entry.predictor
    if not predictor or not predictor.server_side_batching:
        return None
    given = normal_keys(predictor.server_side_batching)
    if given.keys() != {"max_batch_size", "batch_interval"}:
        problem = f'expected "max_batch_size" and "batch_interval", got {listing(given)}'
        raise selection.error(_SERVER_SIDE_KEY, problem)
    size, interval = str(given["max_batch_size"]), given["batch_interval"]
    if not (size.isdecimal() and len(size) < 5 and 1 <= int(size) <= MAX_BATCH_SIZE):
        problem = f"expected 1 to {MAX_BATCH_SIZE}, got {quote(given['max_batch_size'])}"
        raise selection.error(f"{_SERVER_SIDE_KEY}.max_batch_size", problem)
    if type(interval) is int and selection.entry.project_key:  # a stored spec has nanoseconds
        interval = f"{interval}ns"
    try:
        return BatchingSpec(int(size), Duration.parse(interval), through_predict=True)
    except ValueError as error:
        raise selection.error(f"{_SERVER_SIDE_KEY}.batch_interval", str(error)) from None


# Jobs and async requests

_OPERATOR_VARIABLES = {
    "batch": "CORTEX_JOB_SPEC",
    "task": "CORTEX_TASK_SPEC",
    "async": "CORTEX_QUEUE_URL",
}
_QUEUE_URL = re.compile(r"https?://[^\s/@]+/\S+")


def _resolve_jobs(selection: Selection) -> JobsSpec:
    entry, given = selection.entry, selection.entry.jobs
    takes_requests = entry.async_ or entry.kind == "async"
    if entry.async_ and entry.kind in ("batch", "task"):
        problem = f"it is for a realtime API, and this is a {entry.kind.title()}API"
        raise selection.error("async", problem)
    protocol = entry.protocols.predict or entry.predictor.type
    if takes_requests and protocol in plugins.PREDICT_ROUTES:
        problem = "async requests have the bodies of Cortex; set protocols.predict to cortex"
        raise selection.error("async" if entry.async_ else "kind", problem)
    if not given.result_ttl:
        raise selection.error("jobs.result_ttl", "expected a duration above zero")

    def folder(key: str, text: str, base: str = selection.folder) -> str:
        return _writable_url(selection, key, text, base).rstrip("/") or "/"

    state = given.state and folder("jobs.state", given.state)
    if STATE_VARIABLE in selection.environ:
        state = folder("jobs.state", selection.environ[STATE_VARIABLE], os.getcwd())
    timeout = entry.defaults.call_timeout if given.call_timeout is None else given.call_timeout
    return replace(
        given,
        state=state,
        allowed_prefixes=tuple(folder("jobs.allowed_prefixes", x) for x in given.allowed_prefixes),
        max_tries=given.max_tries or entry.defaults.max_tries,
        call_timeout=timeout or None,
        queue=_resolve_queue(selection),
        takes_requests=takes_requests,
        operator=selection.environ.get(_OPERATOR_VARIABLES.get(entry.kind, "")),
    )


def _resolve_queue(selection: Selection) -> QueueSpec:
    given = selection.entry.queue
    kind = given.type or ("sqs" if given.url or given.fifo else "sqlite")
    url = given.url and given.url.strip().rstrip("/")
    if url and not _QUEUE_URL.fullmatch(url):
        example = "https://sqs.us-east-1.amazonaws.com/123456789012/name"
        raise selection.error("queue.url", f"expected a URL such as {example}, got {quote(url)}")
    if kind == "sqlite" and (url or given.fifo):
        raise selection.error("queue.type", '"url" and "fifo" are for type sqs')
    if url and given.fifo and not url.endswith(".fifo"):
        raise selection.error("queue.fifo", "the URL of a FIFO queue ends in .fifo")
    if not 1 <= given.lease <= 3600:
        raise selection.error("queue.lease", "expected 1s to 1h")
    # A job's record stores this, and its encoder takes only a plain float.
    return replace(given, type=kind, url=url or None, lease=float(given.lease))


def _writable_url(selection: Selection, key: str, text: str, base: str) -> str:
    """Resolve a path against `base`. It must be local or in S3, where a server can write."""
    url = urls.resolve(base, text)
    if urls.problem(text) or (urls.is_remote(url) and not urls.is_s3(url)):
        raise selection.error(
            key, f"expected a local folder or s3://bucket/prefix, got {quote(text)}"
        )
    return url


# Rollouts, capture, networking, logs and metrics

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_PLACEHOLDER = re.compile(r"\{(\w*)\}")
_PROBE_ROUTES = ("/healthz", "/readyz")
_LOG_LEVELS = ("debug", "info", "warning", "error")


def _check_rollout(selection: Selection, models: ModelsSpec | None) -> None:
    if selection.entry.rollout is None:
        return
    if not models or not (models.folder or any(model.path for model in models.named)):
        raise selection.error("rollout", "it needs predictor.models, with a path to new versions")
    if models.poll_interval is None:
        raise selection.error("rollout", "it needs predictor.models.poll_interval above zero")


def _resolve_capture(selection: Selection) -> CaptureSpec | None:
    if (given := selection.entry.capture) is None:
        return None
    to = _writable_url(selection, "capture.to", given.to, selection.folder)
    if not given.max_age:
        raise selection.error("capture.max_age", "expected a duration above zero")
    return replace(given, to=to, mask=tuple(given.mask))


def _resolve_endpoint(selection: Selection) -> str | None:
    entry = selection.entry
    if (route := entry.networking.endpoint) is None:
        if entry.defaults.endpoint is None:
            return None
        app = plain_name(entry.app_name or entry.name)
        route = entry.defaults.endpoint.format(app=app, name=entry.name)
    route = "/" + "/".join(filter(None, route.split("/")))
    if route in _PROBE_ROUTES:
        raise selection.error("endpoint", f"{route} is a route of the server's; choose another")
    return route


def _resolve_origins(selection: Selection) -> tuple[str, ...]:
    entry = selection.entry
    if entry.cors is None:  # no web page may start a job unless its origin is listed
        return () if entry.kind in ("batch", "task") else entry.defaults.cors_origins
    origins = tuple(each.strip().lower().rstrip("/") for each in entry.cors.origins)
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            expected = 'expected "*" or an origin such as "https://app.example"'
            raise selection.error("cors.origins", f"{expected}, got {quote(origin)}")
    return origins


def _resolve_log_level(selection: Selection) -> str:
    level = (
        selection.environ.get("CORTEX_LOG_LEVEL", selection.entry.predictor.log_level)
        .strip()
        .lower()
    )
    if level not in _LOG_LEVELS:
        raise SpecError(
            f"CORTEX_LOG_LEVEL: expected one of {listing(_LOG_LEVELS)}, got {quote(level)}"
        )
    return level


def _resolve_statsd(selection: Selection) -> StatsdSpec:
    """Return `statsd` with its default names and tags, and its placeholders filled in."""
    entry = selection.entry
    values = {
        "app": entry.app_name or entry.name,
        "name": entry.name,
        "id": entry.id,
        "predictor_id": entry.predictor_id or entry.id,
        "deployment_id": entry.deployment_id or entry.id,
    }

    def fill(match: re.Match[str]) -> str:
        if match[1] not in values:
            known = ", ".join(f"{{{name}}}" for name in values)
            raise selection.error("statsd.tags", f"expected one of {known}, got {quote(match[0])}")
        return values[match[1]]

    names = given_keys(entry.statsd)
    tag_sets = [[f"{key}:{value}" for key, value in tags.items()] for tags in names.pop("tags", ())]
    return replace(
        entry.statsd,
        names=replace(entry.defaults.metric_names, **names),
        tag_sets=tuple(
            tuple(_PLACEHOLDER.sub(fill, tag) for tag in tags)
            for tags in tag_sets or entry.defaults.tag_sets
        ),
    )


# The API's id

# Dashboards and stored classes are filed under an API's id, so the text that is hashed for it must
# never change. A section goes by its class's name without "Spec", or else by this name:
_HASHED_NAMES = {
    "ApiSpec": "Entry",
    "ModelKeys": "Models",
    "NamedModelKeys": "NamedModel",
    "HandlerBlock": "Handled",
}
# These keys are hashed whatever their values. Any other counts only when it is set, so that adding
# a key to the tree changes no id.
_ALWAYS_HASHED = {
    "Entry": "predictor name kind compat tracker limits cors debug endpoint networking "
    "spec_version id key project_key metadata_root",
    "Predictor": "type path model models config env python_path threads_per_process "
    "compute_threads providers missing_values log_level",
    "Models": "path file",
    "Tracker": "model_type key max_classes",
    "Limits": "max_body_size timeout",
    "Networking": "endpoint local_port",
}


def _default_id(entry: ApiSpec) -> str:
    """Return the id of an API whose file gives none: a hash of its keys as they were written.

    The number of workers, and how many requests they take, do not count.
    """
    entry = replace(
        entry,
        predictor=entry.predictor and replace(entry.predictor, workers=None),
        autoscaling=Autoscaling(threads_per_worker=entry.autoscaling.threads_per_worker),
    )
    return hashlib.sha256(_hashed_text(entry).encode()).hexdigest()[:16]


def _hashed_text(value: object) -> str:
    """Return a value as text such as `Limits(max_body_size=67108864, timeout=None)`."""
    if isinstance(value, list):
        return f"[{', '.join(map(_hashed_text, value))}]"
    if not isinstance(value, Section):
        return ascii(value)
    section = _HASHED_NAMES.get(name := type(value).__name__, name.removesuffix("Spec"))
    always = _ALWAYS_HASHED.get(section, "").split()
    pairs = []
    for key in (*always, *sorted(given_keys(value).keys() - always)):
        item = getattr(value, keys_of(type(value))[key].attribute)
        pairs.append(f"{'async_' if key == 'async' else key}={_hashed_text(item)}")
    return f"{section}({', '.join(pairs)})"
