"""Completes an API as it was written: fills in defaults, resolves paths and cross-checks keys.

Environment variables override keys. Every function here raises SpecError for a mistake.
"""

import math
import os
import re

from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.keys import MAX_BATCH_SIZE, Duration, Size, given_keys
from cortex.config.predictor import resolve_predictor, stored_url
from cortex.config.predictor_spec import ModelsSpec
from cortex.config.selection import Selection, fingerprint
from cortex.config.spec import (
    ApiSpec,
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
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote

WORKERS_VARIABLE = "CORTEX_PROCESSES_PER_REPLICA"
THREADS_VARIABLE = "CORTEX_THREADS_PER_PROCESS"
DELAY_VARIABLE = "CORTEX_DRAIN_DELAY"
GRACE_VARIABLE = "CORTEX_SHUTDOWN_GRACE"
BATCHING_VARIABLE = "CORTEX_BATCHING"
STATE_VARIABLE = "CORTEX_JOB_STATE"

_KINDS: dict[str, Kind] = {"BatchAPI": "batch", "AsyncAPI": "async", "TaskAPI": "task"}
_SERVER_SIDE = "predictor.server_side_batching"


def resolve(
    selection: Selection, folder: str, class_name: str | None = None, home: str | None = None
) -> ApiSpec:
    """Return the finished spec of the selected API, whose relative paths count from `folder`.

    `class_name` overrides `predictor.class_name`. `home` is the local folder of its cortex.yaml.
    """
    api_id = selection.entry.id or fingerprint(selection.entry)
    variables = {name: text for name, text in selection.environ.items() if text}
    source: Selection = plugins.load(plugins.APPLY_RELEASE)(replace(selection, environ=variables))
    entry = replace(
        source.entry,
        id=api_id,
        name=source.entry.name or plain_name(urls.basename(folder)),
        kind=_KINDS.get(source.entry.kind, "realtime"),
    )
    source = replace(source, entry=entry, folder=folder)

    workers, threads, limits = resolve_capacity(source)
    batching, ignored = _batching(source), entry.ignored_keys
    predictor = resolve_predictor(source, class_name)
    if batching and batching.through_predict:
        threads = 1  # Cortex made every batched call from one thread
    elif predictor.server_side_batching:
        ignored += (_SERVER_SIDE,)
    _check_rollout(source, predictor.models)
    protocols = replace(
        entry.protocols,
        predict=entry.protocols.predict or "cortex",
        stream_replies=entry.protocols.stream_replies or "wrapped",
    )
    spec = replace(
        entry,
        predictor=replace(predictor, workers=workers, threads=threads),
        limits=limits,
        batching=batching,
        protocols=protocols,
        jobs=_jobs(source),
        capture=_capture(source),
        statsd=_statsd(source),
        metadata_root=entry.metadata_root and stored_url(source, entry.metadata_root),
        endpoint=_endpoint(source),
        port=entry.networking.local_port,
        cors_origins=_origins(source),
        has_listed_origins=entry.cors is not None,
        log_level=_log_level(source),
        ignored_keys=ignored,
        home=home,
    )
    if predictor.convention:
        apply_settings = plugins.load(plugins.APPLY_SETTINGS[predictor.convention.name])
        spec = apply_settings(spec, entry, selection.environ)
    return spec


def plain_name(text: str) -> str:
    """Turn the name of a file or a folder into a valid name for an API."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).lstrip("_.-")[:128] or "model"


# Workers, threads and limits

_HANG_SECONDS = 300.0
_GRACE_SECONDS = 30.0
_SPARE_CONNECTIONS = 3072  # beyond the requests in flight: idle callers, probes, those refused
_JSON_OBJECTS = 6_000_000  # a full body of RGB pixels has over five million lists
_MAX_CONCURRENCY = 100_000


def resolve_capacity(source: Selection) -> tuple[int, int, Limits]:
    """Return the number of workers, the threads in each, and the limits that hold in each."""
    entry, given = source.entry, source.entry.limits
    workers = _count(source, WORKERS_VARIABLE) or entry.predictor.workers or 1
    threads = (
        _count(source, THREADS_VARIABLE) or entry.predictor.threads or _default_threads(source)
    )

    # These count the requests that run as well as those that wait.
    each = _count(source, "CORTEX_MAX_PROCESS_CONCURRENCY")
    each = each or _count(source, "CORTEX_MAX_WORKER_CONCURRENCY")
    total = _count(source, "CORTEX_MAX_REPLICA_CONCURRENCY")
    total = total or entry.autoscaling.max_replica_concurrency or 0
    in_flight = each or math.ceil(total / workers) or threads + given.max_queue

    for key in ("read_timeout", "idle_timeout"):
        if not getattr(given, key):
            raise source.error(f"limits.{key}", "expected a duration above zero")
    timeout = entry.defaults.timeout if given.timeout is None else given.timeout
    hang_timeout = given.hang_timeout
    if hang_timeout is None and timeout:  # a call that may run for long is not taken for a hung one
        hang_timeout = max(_HANG_SECONDS, 2 * timeout)
    delay = _duration(source, DELAY_VARIABLE, given.drain_delay) or 0.0
    grace = _duration(source, GRACE_VARIABLE, given.shutdown_grace)
    if grace is not None and grace <= delay:
        problem = f"it counts from the signal, so it must be more than drain_delay ({delay:g}s)"
        raise source.error("limits.shutdown_grace", problem)

    body = _max_body_size(source)
    limits = replace(
        given,
        max_body_size=body,
        max_json_objects=given.max_json_objects or max(_JSON_OBJECTS, body // 12),
        max_tensor_elements=given.max_tensor_elements or body,
        max_in_flight=in_flight,
        max_connections=given.max_connections or in_flight + _SPARE_CONNECTIONS,
        timeout=timeout or None,
        hang_timeout=hang_timeout or None,
        max_connection_age=given.max_connection_age or None,
        load_timeout=given.load_timeout or None,
        drain_delay=delay,
        shutdown_grace=grace or delay + _GRACE_SECONDS,
    )
    return workers, threads, limits


def _count(source: Selection, variable: str) -> int | None:
    if (text := source.environ.get(variable)) is None:
        return None
    if not re.fullmatch(r"\s*[0-9]{1,6}\s*", text) or not 1 <= int(text) <= _MAX_CONCURRENCY:
        raise SpecError(f"{variable}: expected 1 to {_MAX_CONCURRENCY}, got {quote(text)}")
    return int(text)


def _duration(source: Selection, variable: str, otherwise: float | None) -> float | None:
    try:
        return Duration.parse(text) if (text := source.environ.get(variable)) else otherwise
    except ValueError as error:
        raise SpecError(f"{variable}: {error}, got {quote(text)}") from None


def _default_threads(source: Selection) -> int:
    """Return `config.waitress_threads`, if set: older projects chose their threads that way."""
    threads = source.entry.predictor.config.get("waitress_threads", source.entry.defaults.threads)
    if not re.fullmatch(r"[1-9][0-9]{0,2}", str(threads)):
        problem = f"expected 1 to 999, got {quote(threads)}"
        raise source.error("predictor.config.waitress_threads", problem)
    return int(threads)


def _max_body_size(source: Selection) -> int:
    """Return `limits.max_body_size`, whose default a project may give as an option of Waitress."""
    limits, config = source.entry.limits, source.entry.predictor.config
    key = "waitress_max_request_body_size"
    if key not in config or "max_body_size" in given_keys(limits):
        return int(limits.max_body_size)
    try:
        return int(Size.parse(config[key]))
    except ValueError as error:
        raise source.error(f"predictor.config.{key}", str(error)) from None


# Batching

_MAX_WAIT_SECONDS = 60.0


def _batching(source: Selection) -> BatchingSpec | None:
    entry, predictor = source.entry, source.entry.predictor
    given: object = entry.batching
    # For TensorFlow, server_side_batching is TF Serving's to do.
    if predictor.server_side_batching and predictor.type != "tensorflow":
        if given is not None:
            raise source.error("batching", f"it and {_SERVER_SIDE} are both set; keep one")
        if (predictor.type in RUNTIMES and predictor.type != "python") or predictor.path is None:
            problem = "it is for a Python predictor; for a model, set `batching: auto` instead"
            raise source.error(_SERVER_SIDE, problem)
        if entry.kind != "realtime":
            raise source.error(_SERVER_SIDE, "it is for a realtime API")
        if predictor.protobuf_path:
            problem = 'it needs "path", and cannot go with server_side_batching'
            raise source.error("predictor.protobuf_path", problem)
        return server_side_batching(source)

    if chosen := source.environ.get(BATCHING_VARIABLE, "").strip().lower():
        if chosen not in ("auto", "on", "off"):
            problem = f'expected "auto", "on" or "off", got {quote(chosen)}'
            raise SpecError(f"{BATCHING_VARIABLE}: {problem}")
        if not (chosen == "on" and isinstance(given, BatchingSpec)):
            given = chosen
    if isinstance(given, BatchingSpec):
        if given.max_wait > _MAX_WAIT_SECONDS:
            raise source.error("batching.max_wait", f"expected at most {_MAX_WAIT_SECONDS:g}s")
        return given
    mode = entry.defaults.batching if given is None else given
    return None if mode in (False, "off") else BatchingSpec(is_auto=mode == "auto")


def server_side_batching(selection: Selection) -> BatchingSpec | None:
    """Read `predictor.server_side_batching`. It is no section, as that would change API ids."""
    predictor = selection.entry.predictor
    if not predictor or not predictor.server_side_batching:
        return None
    given = normal_keys(predictor.server_side_batching)
    if given.keys() != {"max_batch_size", "batch_interval"}:
        problem = f'expected "max_batch_size" and "batch_interval", got {listing(given)}'
        raise selection.error(_SERVER_SIDE, problem)
    size, interval = str(given["max_batch_size"]), given["batch_interval"]
    if not (size.isdecimal() and len(size) < 5 and 1 <= int(size) <= MAX_BATCH_SIZE):
        problem = f"expected 1 to {MAX_BATCH_SIZE}, got {quote(given['max_batch_size'])}"
        raise selection.error(f"{_SERVER_SIDE}.max_batch_size", problem)
    if type(interval) is int and selection.entry.project_key:  # as Go stores a duration
        interval = f"{interval}ns"
    try:
        return BatchingSpec(int(size), Duration.parse(interval), through_predict=True)
    except ValueError as error:
        raise selection.error(f"{_SERVER_SIDE}.batch_interval", str(error)) from None


# Jobs and async requests

_OPERATOR_VARIABLES = {
    "batch": "CORTEX_JOB_SPEC",
    "task": "CORTEX_TASK_SPEC",
    "async": "CORTEX_QUEUE_URL",
}
_QUEUE_URL = re.compile(r"https?://[^\s/@]+/\S+")


def _jobs(source: Selection) -> JobsSpec:
    entry, given = source.entry, source.entry.jobs
    takes_requests = entry.async_ or entry.kind == "async"
    if entry.async_ and entry.kind in ("batch", "task"):
        problem = f"it is for a realtime API, and this is a {entry.kind.title()}API"
        raise source.error("async", problem)
    if (
        takes_requests
        and (entry.protocols.predict or entry.predictor.type) in plugins.PREDICT_ROUTES
    ):
        problem = "async requests have the bodies of Cortex; set protocols.predict to cortex"
        raise source.error("async" if entry.async_ else "kind", problem)
    if not given.result_ttl:
        raise source.error("jobs.result_ttl", "expected a duration above zero")

    def folder(key: str, text: str, base: str = source.folder) -> str:
        return _writable_url(source, key, text, base).rstrip("/") or "/"

    state = given.state and folder("jobs.state", given.state)
    if STATE_VARIABLE in source.environ:
        state = folder("jobs.state", source.environ[STATE_VARIABLE], os.getcwd())
    timeout = entry.defaults.call_timeout if given.call_timeout is None else given.call_timeout
    return replace(
        given,
        state=state,
        allowed_prefixes=tuple(folder("jobs.allowed_prefixes", x) for x in given.allowed_prefixes),
        max_tries=given.max_tries or entry.defaults.max_tries,
        call_timeout=timeout or None,
        queue=_queue(source),
        takes_requests=takes_requests,
        operator=source.environ.get(_OPERATOR_VARIABLES.get(entry.kind, "")),
    )


def _queue(source: Selection) -> QueueSpec:
    given = source.entry.queue
    kind = given.type or ("sqs" if given.url or given.fifo else "sqlite")
    url = given.url and given.url.strip().rstrip("/")
    if url and not _QUEUE_URL.fullmatch(url):
        example = "https://sqs.us-east-1.amazonaws.com/123456789012/name"
        raise source.error("queue.url", f"expected a URL such as {example}, got {quote(url)}")
    if kind == "sqlite" and (url or given.fifo):
        raise source.error("queue.type", '"url" and "fifo" are for type sqs')
    if url and given.fifo and not url.endswith(".fifo"):
        raise source.error("queue.fifo", "the URL of a FIFO queue ends in .fifo")
    if not 1 <= given.lease <= 3600:
        raise source.error("queue.lease", "expected 1s to 1h")
    # A job's record stores this, and its encoder takes only a plain float.
    return replace(given, type=kind, url=url or None, lease=float(given.lease))


def _writable_url(source: Selection, key: str, text: str, base: str) -> str:
    url = urls.resolve(base, text)
    if urls.problem(text) or (urls.is_remote(url) and not urls.is_s3(url)):
        raise source.error(key, f"expected a local folder or s3://bucket/prefix, got {quote(text)}")
    return url


# The other sections

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_PLACEHOLDER = re.compile(r"\{(\w*)\}")
_PROBE_ROUTES = ("/healthz", "/readyz")
_LOG_LEVELS = ("debug", "info", "warning", "error")


def _check_rollout(source: Selection, models: ModelsSpec | None) -> None:
    if source.entry.rollout is None:
        return
    if not models or not (models.folder or any(model.path for model in models.named)):
        raise source.error("rollout", "it needs predictor.models, with a path to new versions")
    if models.poll_interval is None:
        raise source.error("rollout", "it needs predictor.models.poll_interval above zero")


def _capture(source: Selection) -> CaptureSpec | None:
    if (given := source.entry.capture) is None:
        return None
    to = _writable_url(source, "capture.to", given.to, source.folder)
    if not given.max_age:
        raise source.error("capture.max_age", "expected a duration above zero")
    return replace(given, to=to, mask=tuple(given.mask))


def _endpoint(source: Selection) -> str | None:
    entry = source.entry
    if (route := entry.networking.endpoint) is None:
        if entry.defaults.endpoint is None:
            return None
        app = plain_name(entry.app_name or entry.name)
        route = entry.defaults.endpoint.format(app=app, name=entry.name)
    route = "/" + "/".join(filter(None, route.split("/")))
    if route in _PROBE_ROUTES:
        raise source.error("endpoint", f"{route} is a route of the server's; choose another")
    return route


def _origins(source: Selection) -> tuple[str, ...]:
    entry = source.entry
    if entry.cors is None:  # no web page may start a job unless its origin is listed
        return () if entry.kind in ("batch", "task") else entry.defaults.cors_origins
    origins = tuple(each.strip().lower().rstrip("/") for each in entry.cors.origins)
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            expected = 'expected "*" or an origin such as "https://app.example"'
            raise source.error("cors.origins", f"{expected}, got {quote(origin)}")
    return origins


def _log_level(source: Selection) -> str:
    level = source.environ.get("CORTEX_LOG_LEVEL", source.entry.predictor.log_level).strip().lower()
    if level not in _LOG_LEVELS:
        raise SpecError(
            f"CORTEX_LOG_LEVEL: expected one of {listing(_LOG_LEVELS)}, got {quote(level)}"
        )
    return level


def _statsd(source: Selection) -> StatsdSpec:
    entry = source.entry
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
            raise source.error("statsd.tags", f"expected one of {known}, got {quote(match[0])}")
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
