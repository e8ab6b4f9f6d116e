"""Reads how many workers and threads there are, and what they take on."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from types import MappingProxyType
from typing import Any

from msgspec.structs import asdict, replace

from cortex.compat.cortex.releases import options_of
from cortex.compat.cortex.spellings import modernised
from cortex.compat.tf_serving import ModelList
from cortex.config import plugins, schema
from cortex.config.document import Document
from cortex.config.keys import Duration, Size
from cortex.config.models import ModelKeys
from cortex.config.selection import Selection, fingerprint, select_api
from cortex.config.spec import (
    ApiSpec,
    BatchingSpec,
    CaptureSpec,
    CodeSpec,
    Convention,
    Dependencies,
    FieldSpec,
    JobsSpec,
    Kind,
    Limits,
    ModelsSpec,
    PredictorSpec,
    ProtocolsSpec,
    Provider,
    QueueSpec,
    RolloutSpec,
    SignatureSpec,
    StatsdSpec,
    TrackerSpec,
)
from cortex.config.validation import normal_keys
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote, suggest

WORKERS_VARIABLE = "CORTEX_PROCESSES_PER_REPLICA"
THREADS_VARIABLE = "CORTEX_THREADS_PER_PROCESS"
DELAY_VARIABLE, GRACE_VARIABLE = "CORTEX_DRAIN_DELAY", "CORTEX_SHUTDOWN_GRACE"
_HANG_SECONDS = 300.0
_GRACE_SECONDS = 30.0
_SPARE_CONNECTIONS = 3072  # beyond the requests in flight: idle callers, probes, those refused
_JSON_OBJECTS = 6_000_000  # a full body of RGB pixels has over five million lists
_MAX_CONCURRENCY = 100_000


class CapacityKeys:
    def __init__(self, selection: Selection, environ: Mapping[str, str]) -> None:
        assert selection.entry.predictor is not None
        given = selection.entry.predictor
        self._entry = selection.entry
        self._config = given.config
        self._dialect = selection.dialect
        self._error = selection.error
        self._environ = environ
        self.workers = self._variable(WORKERS_VARIABLE) or given.processes_per_replica or 1
        self.threads = (
            self._variable(THREADS_VARIABLE) or given.threads_per_process or self._default_threads()
        )

    def limits(self) -> Limits:
        given = self._entry.limits
        timeout = self._dialect.timeout if given.timeout is None else given.timeout
        hang = given.hang_timeout
        # Unless it is given, a call that may run for long is not taken for a hung one.
        hang_timeout = (timeout and max(_HANG_SECONDS, 2 * timeout)) if hang is None else hang
        body, in_flight = self._max_body_size(), self._max_in_flight()
        delay = self._duration(DELAY_VARIABLE, given.drain_delay) or 0.0
        for key in ("read_timeout", "idle_timeout"):
            if not getattr(given, key):
                raise self._error(f"limits.{key}", "expected a duration above zero")
        return Limits(
            max_body_size=body,
            max_header_size=int(given.max_header_size),
            max_json_depth=given.max_json_depth,
            max_json_objects=given.max_json_objects or max(_JSON_OBJECTS, body // 12),
            max_tensor_elements=given.max_tensor_elements or body,
            max_uploads=given.max_uploads,
            max_image_pixels=given.max_image_pixels,
            max_in_flight=in_flight,
            max_queued_bytes=int(given.max_queued_bytes),
            max_connections=given.max_connections or in_flight + _SPARE_CONNECTIONS,
            max_worker_requests=given.max_worker_requests,
            max_worker_memory=given.max_worker_memory,
            timeout=timeout or None,
            hang_timeout=hang_timeout or None,
            read_timeout=given.read_timeout,
            idle_timeout=given.idle_timeout,
            max_connection_age=given.max_connection_age or None,
            load_timeout=given.load_timeout or None,
            drain_delay=delay,
            shutdown_grace=self._grace(delay),
        )

    def _duration(self, variable: str, otherwise: float | None) -> float | None:
        try:
            return Duration.parse(x) if (x := self._environ.get(variable)) else otherwise
        except ValueError as error:
            raise SpecError(f"{variable}: {error}, got {quote(x)}") from None

    def _grace(self, delay: float) -> float:
        grace = self._duration(GRACE_VARIABLE, self._entry.limits.shutdown_grace)
        if grace is not None and grace <= delay:
            raise self._error(
                "limits.shutdown_grace",
                f"it counts from the signal, so it must be more than drain_delay ({delay:g}s)",
            )
        return delay + _GRACE_SECONDS if grace is None else grace

    def _max_in_flight(self) -> int:
        """Cortex's settings count the requests that run as well as those that wait."""
        each = self._variable("CORTEX_MAX_PROCESS_CONCURRENCY", "CORTEX_MAX_WORKER_CONCURRENCY")
        total = self._variable("CORTEX_MAX_REPLICA_CONCURRENCY")
        total = total or self._entry.autoscaling.max_replica_concurrency or 0
        return (
            each or math.ceil(total / self.workers) or self.threads + self._entry.limits.max_queue
        )

    def _variable(self, *names: str) -> int | None:
        for name in names:
            if (text := self._environ.get(name)) is not None:
                match = re.fullmatch(r"\s*([0-9]{1,6})\s*", text)
                if not match or not 1 <= int(text) <= _MAX_CONCURRENCY:
                    raise SpecError(f"{name}: expected 1 to {_MAX_CONCURRENCY}, got {quote(text)}")
                return int(text)
        return None

    def _default_threads(self) -> int:
        """Waitress's threads were the predictor's in Cortex, and projects set them to 1."""
        threads = self._config.get("waitress_threads", self._dialect.threads)
        if not re.fullmatch(r"[1-9][0-9]{0,2}", str(threads)):
            raise self._error(
                "predictor.config.waitress_threads", f"expected 1 to 999, got {quote(threads)}"
            )
        return int(threads)

    def _max_body_size(self) -> int:
        """Projects for Cortex set it as Waitress's option."""
        limits, key = self._entry.limits, "waitress_max_request_body_size"
        if key not in self._config or "max_body_size" in schema.keys_set(limits):
            return int(limits.max_body_size)
        try:
            return int(Size.parse(self._config[key]))
        except ValueError as error:
            raise self._error(f"predictor.config.{key}", str(error)) from None


# Reads `batching`, and Cortex's `server_side_batching`.

BATCHING_VARIABLE = "CORTEX_BATCHING"
MAX_WAIT_SECONDS = 60.0
_CORTEX_KEY = "predictor.server_side_batching"


def read_batching(selection: Selection, environ: Mapping[str, str]) -> BatchingSpec | None:
    given: bool | str | schema.Batching | None = selection.entry.batching
    predictor = selection.entry.predictor
    assert predictor is not None
    if predictor.server_side_batching and predictor.type != "tensorflow":  # that is TF Serving's
        if given is not None:
            raise selection.error("batching", f"it and {_CORTEX_KEY} are both set; keep one")
        if predictor.type in ("onnx", "openvino") or predictor.path is None:
            problem = "it is for a Python predictor; for a model, set `batching: auto` instead"
            raise selection.error(_CORTEX_KEY, problem)
        return server_side_batching(selection)
    if chosen := environ.get(BATCHING_VARIABLE, "").strip().lower():
        if chosen not in ("auto", "on", "off"):
            problem = f'expected "auto", "on" or "off", got {quote(chosen)}'
            raise SpecError(f"{BATCHING_VARIABLE}: {problem}")
        if not (chosen == "on" and isinstance(given, schema.Batching)):
            given = chosen
    if isinstance(given, schema.Batching):
        if given.max_wait > MAX_WAIT_SECONDS:
            raise selection.error("batching.max_wait", f"expected at most {MAX_WAIT_SECONDS:g}s")
        return BatchingSpec(given.max_batch_size, given.max_wait)
    if given in (True, "on"):
        return BatchingSpec(schema.Batching().max_batch_size, 0.0)
    if given == "auto" or (given is None and selection.dialect.batches):
        return BatchingSpec(schema.Batching().max_batch_size, 0.0, is_auto=True)
    return None


def server_side_batching(selection: Selection) -> BatchingSpec | None:
    """The schema keeps it as a plain mapping, because an API's default id depends on that."""
    predictor = selection.entry.predictor
    if not predictor or not predictor.server_side_batching:
        return None
    given = normal_keys(predictor.server_side_batching)
    if given.keys() != {"max_batch_size", "batch_interval"}:
        problem = f'expected "max_batch_size" and "batch_interval", got {listing(given)}'
        raise selection.error(_CORTEX_KEY, problem)
    size, interval = str(given["max_batch_size"]), given["batch_interval"]
    if not (size.isdecimal() and len(size) < 5 and 1 <= int(size) <= schema.MAX_BATCH_SIZE):
        problem = f"expected 1 to {schema.MAX_BATCH_SIZE}, got {quote(given['max_batch_size'])}"
        raise selection.error(f"{_CORTEX_KEY}.max_batch_size", problem)
    if type(interval) is int and selection.entry.project_key:  # as Go stores a duration
        interval = f"{interval}ns"
    try:
        seconds = Duration.parse(interval)
    except ValueError as error:
        raise selection.error(f"{_CORTEX_KEY}.batch_interval", str(error)) from None
    return BatchingSpec(int(size), seconds, through_predict=True)


# Reads the keys for work that goes through a queue: `kind`, `async`, `queue` and `jobs`.

STATE_VARIABLE = "CORTEX_JOB_STATE"
LEASES = (1.0, 3600.0)

_KINDS: dict[str | None, Kind] = {"BatchAPI": "batch", "AsyncAPI": "async", "TaskAPI": "task"}
_OPERATORS = {"batch": "CORTEX_JOB_SPEC", "task": "CORTEX_TASK_SPEC", "async": "CORTEX_QUEUE_URL"}
_QUEUE_URL = re.compile(r"https?://[^\s/@]+/\S+")


def kind_of(entry: schema.Entry) -> Kind:
    return _KINDS.get(entry.kind, "realtime")


def read_jobs(selection: Selection, folder: str, environ: Mapping[str, str]) -> JobsSpec:
    entry, dialect, given = selection.entry, selection.dialect, selection.entry.jobs
    if entry.async_ and kind_of(entry) in ("batch", "task"):
        raise selection.error("async", f"it is for a realtime API, and this is a {entry.kind}")
    predictor, speaks = entry.predictor, entry.protocols.predict
    protocol = speaks or (predictor.type if predictor else None)
    if protocol in plugins.PREDICT_ROUTES and (entry.async_ or kind_of(entry) == "async"):
        problem = "async requests have the bodies of Cortex; set protocols.predict to cortex"
        raise selection.error("async" if entry.async_ else "kind", problem)
    if not given.result_ttl:
        raise selection.error("jobs.result_ttl", "expected a duration above zero")

    def place(key: str, text: str, seen_from: str = folder) -> str:
        url = urls.resolve(seen_from, text)
        if urls.problem(text) or (urls.is_remote(url) and not urls.is_s3(url)):
            problem = f"expected a local folder or s3://bucket/prefix, got {quote(text)}"
            raise selection.error(key, problem)
        return url.rstrip("/") or "/"

    state = given.state and place("jobs.state", given.state)
    if STATE_VARIABLE in environ:
        state = place("jobs.state", environ[STATE_VARIABLE], os.getcwd())
    timeout = dialect.call_timeout if given.call_timeout is None else given.call_timeout
    return JobsSpec(
        queue=_queue(selection),
        takes_requests=entry.async_ or kind_of(entry) == "async",
        state=state,
        allowed_prefixes=tuple(place("jobs.allowed_prefixes", x) for x in given.allowed_prefixes),
        max_workers=given.max_workers,
        max_active=given.max_active,
        max_tries=given.max_tries or dialect.max_tries,
        call_timeout=timeout or None,
        max_backlog=given.max_backlog,
        result_ttl=given.result_ttl,
        operator=environ.get(_OPERATORS.get(kind_of(entry), "")),
    )


def _queue(selection: Selection) -> QueueSpec:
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
    if not LEASES[0] <= given.lease <= LEASES[1]:
        raise selection.error("queue.lease", "expected 1s to 1h")
    return QueueSpec(kind, url, given.fifo, float(given.lease))


# Reads `predictor.signature`: the tensors that a predictor, and not its model, takes and gives.

MAX_FIELDS, MAX_RANK = 1000, 32

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_TYPES = {name: name for name in ("bool", *_INTEGERS, *_FLOATS.values(), "string", "bytes")}
_TYPE_KEYS = ("type", "dtype", "datatype")


def read_signature(given: Mapping[str, object]) -> SignatureSpec:
    """Raises ValueError."""
    keys = normal_keys(given)
    if not keys or not keys.keys() <= {"inputs", "outputs"}:
        raise ValueError(f'expected "inputs" and "outputs", got {listing(given)}')
    return SignatureSpec(*(_fields(side, keys.get(side, {})) for side in ("inputs", "outputs")))


def _fields(side: str, given: object) -> tuple[FieldSpec, ...]:
    """By name, as `GET /predict` shows a model's; or in a list, as V2's metadata does."""
    if isinstance(given, list):
        pairs = [(normal_keys(each).get("name"), each) for each in given]
    elif isinstance(given, dict):
        pairs = list(given.items())
    else:
        raise ValueError(f"{side}: expected {{x: {{type: float32, shape: [-1, 4]}}}}")
    names = [name for name, _ in pairs]
    if len(names) > MAX_FIELDS:
        raise ValueError(f"{side}: there may be at most {MAX_FIELDS:,}")
    if not all(name and isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise ValueError(f"{side}: each needs a name of its own, got {listing(names)}")
    return tuple(_field(f"{side}: {quote(name)}", str(name), each) for name, each in pairs)


def _field(place: str, name: str, given: object) -> FieldSpec:
    keys = normal_keys(given) if isinstance(given, dict) else {"type": given}
    for key in keys.keys() - {"name", "shape", *_TYPE_KEYS}:
        raise ValueError(f"{place}: unknown key {quote(key)}; {suggest(key, ['type', 'shape'])}")
    written = str(next((keys[key] for key in _TYPE_KEYS if key in keys), "")).strip().lower()
    if (kind := (_TYPES | _FLOATS).get(written)) is None:
        raise ValueError(f"{place}: unknown type {quote(written)}; {suggest(written, _TYPES)}")
    if (shape := keys.get("shape")) is None:
        return FieldSpec(name, kind, None)
    if not isinstance(shape, list) or len(shape) > MAX_RANK or not all(map(_is_size, shape)):
        problem = f"expected up to {MAX_RANK} sizes, with -1 for any, got {quote(shape)}"
        raise ValueError(f"{place}: shape: {problem}")
    return FieldSpec(name, kind, tuple(None if size == -1 else size for size in shape))


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, str) or (type(size) is int and -1 <= size < 2**63)


# Turns a valid entry into an `ApiSpec`: defaults filled, paths resolved, keys cross-checked.

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_PLACEHOLDER = re.compile(r"\{(\w*)\}")
_OWN_ROUTES = ("/healthz", "/readyz")
_LOG_LEVELS = ("debug", "info", "warning", "error")


class Resolver:
    """`folder` is where the document lies, on disk or in S3. Variables beat its keys."""

    def __init__(
        self, document: Document, folder: str, api: str | None, environ: Mapping[str, str]
    ) -> None:
        self._folder = folder
        self._environ = {name: value for name, value in environ.items() if value}
        as_written = select_api(document, api, self._environ)
        self._id = as_written.entry.id or fingerprint(as_written.entry)
        self._has_handlers = not (as_written.entry.predictor or as_written.entry.definition)
        self._selection = modernised(as_written)
        self.entry = self._entry = self._selection.entry
        self._dialect = self._selection.dialect
        self._error = self._selection.error
        assert self._entry.predictor is not None
        self._given = self._entry.predictor
        self._capacity = CapacityKeys(self._selection, self._environ)
        self._batching = read_batching(self._selection, self._environ)
        self._name = self._entry.name or plain_name(urls.basename(folder))

    def spec(self, class_name: str | None = None, *, is_written: bool = True) -> ApiSpec:
        entry, dialect = self._entry, self._dialect
        predictor = self._predictor(class_name)
        return ApiSpec(
            name=self._name,
            id=self._id,
            app_name=self._selection.app_name,
            dialect=dialect,
            predictor=predictor,
            tracker=TrackerSpec(**asdict(entry.tracker)) if entry.tracker else None,
            statsd=self._statsd(),
            metadata_root=entry.metadata_root and self._stored(entry.metadata_root),
            endpoint=self._endpoint(),
            port=entry.networking.local_port,
            limits=self._capacity.limits(),
            batching=self._batching,
            cors_origins=self._origins(),
            has_listed_origins=self._entry.cors is not None,
            debug=entry.debug,
            log_level=self._log_level(),
            ignored_keys=self._ignored(),
            rollout=self._rollout(predictor),
            capture=self._capture(),
            home=self._folder if is_written and not urls.is_remote(self._folder) else None,
            kind=kind_of(entry),
            jobs=read_jobs(self._selection, self._folder, self._environ),
            protocols=self._protocols(),
            console=entry.console,
            **options_of(dialect),
        )

    def _protocols(self) -> ProtocolsSpec:
        given = self._entry.protocols
        return ProtocolsSpec(
            predict=given.predict or "cortex",
            tensor_content=given.tensor_content,
            stream_replies=given.stream_replies or "wrapped",
            ovms=given.ovms,
            any_signature=given.any_signature,
        )

    def _signature(self) -> SignatureSpec | None:
        if (given := self._given.signature) is None:
            return None
        if self._given.path is None:
            raise self._error("predictor.signature", 'a bare model has its own; this needs "path"')
        try:
            return read_signature(given)
        except ValueError as error:
            raise self._error("predictor.signature", str(error)) from None

    def _rollout(self, predictor: PredictorSpec) -> RolloutSpec | None:
        if (given := self._entry.rollout) is None:
            return None
        models = predictor.models
        if not models or not (models.folder or any(model.path for model in models.named)):
            raise self._error("rollout", "it needs predictor.models, with a path to new versions")
        if models.poll_interval is None:
            raise self._error("rollout", "it needs predictor.models.poll_interval above zero")
        return RolloutSpec(**asdict(given))

    def _capture(self) -> CaptureSpec | None:
        if (given := self._entry.capture) is None:
            return None
        to = urls.resolve(self._folder, given.to)
        if urls.problem(given.to) or (urls.is_remote(to) and not urls.is_s3(to)):
            problem = f"expected a local folder or s3://bucket/prefix, got {quote(given.to)}"
            raise self._error("capture.to", problem)
        if not given.max_age:
            raise self._error("capture.max_age", "expected a duration above zero")
        return CaptureSpec(to, given.share, tuple(given.mask), given.max_size, given.max_age)

    def _predictor(self, class_name: str | None) -> PredictorSpec:
        given = self._given
        keys = ModelKeys(self._selection, self._name, self._folder, self._environ)
        code, models = self._code(class_name), keys.models()
        self._check_parts(code, models)
        for name, value in given.env.items():
            if name.startswith("CORTEX_"):
                raise self._error("predictor.env", f"{quote(name)}: the prefix CORTEX_ is reserved")
            if not name or "=" in name or "\0" in name + value:
                raise self._error("predictor.env", f"{quote(name)} cannot be set as a variable")
        missing = given.missing_values
        kind: Any
        kind, convention = "openvino" if keys.are_for_openvino else given.type, None
        if kind in plugins.APPLY_SETTINGS:
            if models:
                raise self._error("predictor.models", f"type {kind} loads its own; remove it")
            convention, kind = Convention(kind), "python"
        return PredictorSpec(
            type=kind or ("tensorflow" if given.tf_serving else None),
            code=code,
            has_handlers=self._has_handlers,
            models=models,
            tf_serving=keys.tf_serving(),
            config=MappingProxyType(given.config),
            env=MappingProxyType(given.env),
            workers=self._capacity.workers,
            threads=1 if self._batches_in_predict() else self._capacity.threads,
            compute_threads=given.compute_threads,
            providers=self._providers(),
            missing_values=(
                MappingProxyType(missing)
                if isinstance(missing, dict)
                else missing or self._dialect.missing_values
            ),
            signature=self._signature(),
            convention=convention,
        )

    def _batches_in_predict(self) -> bool:
        """Cortex's threads then only waited, and one other made every call."""
        return self._batching is not None and self._batching.through_predict

    def _check_parts(self, code: CodeSpec | None, models: ModelsSpec | None) -> None:
        kind = self._given.type
        if kind_of(self._entry) == "task" and (code is None or models):
            raise self._error("predictor", 'a task has "path" (the Python file), and no models')
        if kind_of(self._entry) != "realtime" and self._batches_in_predict():
            raise self._error("predictor.server_side_batching", "it is for a realtime API")
        if models is None and kind in ("onnx", "openvino"):
            raise self._error("predictor", f'an {kind} predictor needs "models: {{path: ...}}"')
        if models is None and kind == "tensorflow":
            raise self._error(
                "predictor",
                'type tensorflow needs "models: {path: ...}" or "tf_serving: {address: ...}"',
            )
        if code is None and (models is None or kind == "python"):
            raise self._error("predictor", '"path" (the Python file) or a model is required')
        if code is None and models and not models.lone and not self._dialect.query_chooses_model:
            raise self._error("predictor", 'several models need "path": code that chooses one')
        protocol = self._environ.get("CORTEX_SERVING_PROTOCOL", "http").strip().lower()
        if protocol != "http" and not (protocol == "grpc" and code and code.protobuf_path):
            raise SpecError(
                'CORTEX_SERVING_PROTOCOL: expected "http", or "grpc" with predictor.protobuf_path'
            )
        if self._given.protobuf_path and (code is None or self._batches_in_predict()):
            problem = 'it needs "path", and cannot go with server_side_batching'
            raise self._error("predictor.protobuf_path", problem)

    def _ignored(self) -> tuple[str, ...]:
        ignored = list(self._selection.ignored_keys)
        if isinstance(document := self._selection.document, ModelList):
            ignored += document.ignored_keys
        if self._given.server_side_batching and not self._batches_in_predict():
            ignored.append("predictor.server_side_batching")
        return tuple(ignored)

    def _code(self, class_name: str | None) -> CodeSpec | None:
        given, environ = self._given, self._environ
        if given.path is None:
            return None
        if self._entry.project_key:
            project = self._stored(self._entry.project_key)
        elif not urls.is_remote(self._folder):
            project = self._folder
        elif not (project := environ.get("CORTEX_PROJECT_DIR", "")):
            raise self._error("predictor.path", 'a spec in S3 needs "project_key" to find its code')
        python_path = given.python_path and self._inside("predictor.python_path", given.python_path)
        if self._dialect.release:
            python_path = environ.get("PYTHON_PATH", python_path)
        files = {
            kind: environ.get(f"CORTEX_DEPENDENCIES_{kind.upper()}")
            or self._inside(f"predictor.dependencies.{kind}", file)
            for kind, file in asdict(given.dependencies).items()
        }
        proto = given.protobuf_path and self._inside("predictor.protobuf_path", given.protobuf_path)
        return CodeSpec(
            project,
            self._inside("predictor.path", given.path),
            environ.get("CORTEX_PYTHON_PATH", python_path),
            class_name or given.class_name,
            Dependencies(**files),
            proto and environ.get("CORTEX_PROTOBUF_FILE", proto),
        )

    def _inside(self, key: str, path: str) -> str:
        relative = PurePosixPath(os.path.normpath(path.replace("\\", "/")))
        if relative.is_absolute() or ".." in relative.parts:
            raise self._error(key, f"expected a path inside the project, got {quote(path)}")
        return str(relative)

    def _providers(self) -> tuple[Provider, ...]:
        return tuple(
            (name, MappingProxyType(options or {}))
            for item in self._given.providers
            for name, options in (item.items() if isinstance(item, dict) else [(item, None)])
        )

    def _stored(self, key: str) -> str:
        """Keys count from the top of the spec's bucket, or of a local copy of that bucket."""
        if urls.is_s3(self._folder):
            root = urls.bucket_root(self._folder)
        elif bucket := self._environ.get("CORTEX_BUCKET"):
            root = f"s3://{bucket}"
        else:
            root = self._folder.removesuffix("/" + os.path.dirname(self._entry.key or ""))
        return urls.resolve(root, key)

    def _endpoint(self) -> str | None:
        endpoint, default = self._entry.networking.endpoint, self._dialect.default_endpoint
        if endpoint is None and default is None:
            return None
        app = plain_name(self._selection.app_name or self._name)
        route = endpoint or str(default).format(app=app, name=self._name)
        route = "/" + "/".join(filter(None, route.split("/")))
        if route in _OWN_ROUTES:
            raise self._error("endpoint", f"{route} is a route of the server's; choose another")
        return route

    def _origins(self) -> tuple[str, ...]:
        if self._entry.cors is None:  # no page is to start a job unless it is listed
            return () if kind_of(self._entry) in ("batch", "task") else self._dialect.cors_origins
        origins = tuple(each.strip().lower().rstrip("/") for each in self._entry.cors.origins)
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                expected = 'expected "*" or an origin such as "https://app.example"'
                raise self._error("cors.origins", f"{expected}, got {quote(origin)}")
        return origins

    def _log_level(self) -> str:
        level = self._environ.get("CORTEX_LOG_LEVEL", self._given.log_level).strip().lower()
        if level not in _LOG_LEVELS:
            raise SpecError(
                f"CORTEX_LOG_LEVEL: expected one of {listing(_LOG_LEVELS)}, got {quote(level)}"
            )
        return level

    def _statsd(self) -> StatsdSpec:
        given: schema.Statsd = self._entry.statsd
        values = {
            "app": self._selection.app_name or self._name,
            "name": self._name,
            "id": self._id,
            "predictor_id": self._entry.predictor_id or self._id,
            "deployment_id": self._entry.deployment_id or self._id,
        }

        def fill(match: re.Match[str]) -> str:
            if match[1] not in values:
                known = ", ".join(f"{{{name}}}" for name in values)
                raise self._error("statsd.tags", f"expected one of {known}, got {quote(match[0])}")
            return values[match[1]]

        tag_sets = [[f"{key}:{value}" for key, value in tags.items()] for tags in given.tags]
        names = {key: name for key, name in asdict(given).items() if isinstance(name, str)}
        return StatsdSpec(
            replace(self._dialect.metric_names, **names),
            tuple(
                tuple(_PLACEHOLDER.sub(fill, tag) for tag in tags)
                for tags in tag_sets or self._dialect.tag_sets
            ),
        )


def plain_name(text: str) -> str:
    """A file's or folder's name, made fit to name an API."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).lstrip("_.-")[:128] or "model"
