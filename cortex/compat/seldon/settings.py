"""Recognises a Seldon class without running it, and reads Seldon's variables into a spec.

The supervisor imports this module, so it must not import NumPy.
"""

import ast
import json
import os
import re
import urllib.parse
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

from msgspec.structs import replace

from cortex.config.keys import given_keys
from cortex.config.predictor_spec import Convention, PredictorSpec
from cortex.config.resolution import THREADS_VARIABLE, WORKERS_VARIABLE, plain_name
from cortex.config.spec import ApiSpec, Limits, Listeners, SidePort
from cortex.lib.cpu import MAX_THREADS
from cortex.lib.document import Document
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote

PARAMETERS, GENERATION = "PREDICTIVE_UNIT_PARAMETERS", "SELDON_GENERATION"
ANNOTATIONS = Path("/etc/podinfo/annotations")

_MAX_ANNOTATIONS = 1024**2  # characters
_MAX_INT32 = 2**31 - 1
_HTTP_PORT, _GRPC_PORT, _METRICS_PORT, _SINGLE_PORT = 9000, 5000, 6000, 5000
_PORT_VARIABLES = [
    f"PREDICTIVE_UNIT_{each}SERVICE_PORT" for each in ("HTTP_", "GRPC_", "METRICS_", "")
]
_API_TYPES = ("REST", "GRPC", "FBS")
_LOG_LEVELS = {x: x for x in ("debug", "info", "warning", "error")}
_LOG_LEVELS |= {"warn": "warning", "critical": "error", "fatal": "error"}
_IGNORED_VARIABLES = ("PAYLOAD_PASSTHROUGH", "PERSISTENCE", "SELDON_DEBUG", "JAEGER_AGENT_PORT")
_JAEGER_CONFIG = "JAEGER_CONFIG_PATH"
_YES, _NO = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")

# What a class's source shows of the server that it was written for.
_MAX_SOURCE_BYTES = 1024**2  # a larger file is not looked at
_CORTEX_ARGUMENTS = {"payload", "query_params", "headers", "batch_id", "context"}
_NAMES_ARGUMENTS = {"names", "feature_names", "features_names"}
_HOOK = re.compile(
    r"predict_(raw|rest|grpc)|(transform_(in|out)put|route|aggregate)(_raw|_rest|_grpc)?"
)
_OLD_IMPORT = re.compile(rb"(?m)^\s*(from|import)\s+seldon_core\.microservice\b")
_NEW_IMPORT = re.compile(rb"(?m)^\s*(from|import)\s+seldon_core\.(user_model|flask_utils)\b")
_OLD_PIN = re.compile(rb"(?im)^(\xef\xbb\xbf)?\s*seldon[-_]core\s*[=~]=\s*0\.[12]\b")


class SeldonSettings(Convention, frozen=True):
    """Holds what a Seldon class is constructed with, and what its replies show."""

    parameters: Mapping[str, object]  # the constructor's arguments
    is_old: bool  # it runs by the rules of seldon-core 0.2, and not of 1.x
    unit: str | None  # the name of its node in a graph
    image: str | None
    labels: Mapping[str, str]  # for its metrics
    includes_metrics: bool  # in replies
    metadata: str | None  # MODEL_METADATA, in YAML

    reads_columns_by_position: ClassVar[bool] = True

    def deployment_keys(self, predictor: PredictorSpec) -> dict[str, Any]:
        return {"env": {GENERATION: "old" if self.is_old else "new"}}


def find(
    url: str, class_name: str | None, environ: Mapping[str, str]
) -> tuple[str, Document] | None:
    """Return the project's folder and the spec that it implies, if a target is a Seldon class."""
    if urls.is_remote(url):
        return None
    path, file = Path(url), None
    folder, name = path.parent, path.name
    if os.path.isdir(url):
        folder, name = path, environ.get("MODEL_NAME", "").strip()
        file = _file_of_class(folder, name)
    elif not os.path.exists(url):  # it may be a class's name, such as MyModel
        file = _file_of_class(folder, name)
    elif path.suffix == ".py" and _is_seldon_class(path, class_name):
        file, name = path, class_name or path.stem
    if file is None:
        return None
    name = name.rpartition(".")[2]
    predictor = {"type": "seldon", "path": str(file.relative_to(folder)), "class_name": name}
    return str(folder), Document(file.name, {"name": plain_name(name), "predictor": predictor})


def apply_settings(spec: ApiSpec, entry: ApiSpec, environ: Mapping[str, str]) -> ApiSpec:
    """Return a spec with Seldon's settings wherever `entry`, the spec as written, has none."""
    given = {**environ, **spec.predictor.env}
    variables = {name: text for name, x in given.items() if (text := x.lstrip("\ufeff").strip())}
    annotations = _annotations()
    size = _number(annotations, "seldon.io/grpc-max-message-size", 1, _MAX_INT32)
    timeout = _number(annotations, "seldon.io/rest-timeout", 1, _MAX_INT32)  # in milliseconds
    port, listeners = _ports(variables)
    ignored = [x for x in _IGNORED_VARIABLES if variables.get(x, "0").lower() not in ("0", "false")]
    return replace(
        spec,
        predictor=_predictor(spec.predictor, entry.predictor, variables),
        port=spec.port if "local_port" in given_keys(entry.networking) else port,
        listeners=replace(listeners, max_message_size=size),
        limits=_limits(spec.limits, entry.limits, size, timeout),
        protocols=replace(spec.protocols, predict=entry.protocols.predict or "seldon"),
        cors_origins=spec.cors_origins if entry.cors else ("*",),
        log_level=_log_level(entry.predictor, variables) or spec.log_level,
        ignored_keys=(*spec.ignored_keys, *ignored),
    )


def split_image(image: str | None) -> tuple[str, str]:
    """Return a container image's name and tag."""
    name, colon, version = (image or "").rpartition(":")
    return (name, version) if colon and "/" not in version else (image or "", "")


def _file_of_class(folder: Path, name: str) -> Path | None:
    """Return the file that holds the class `Foo` or `pkg.mod.Foo`, if there is one."""
    *modules, last = parts = name.split(".")
    if not all(map(str.isidentifier, parts)):
        return None
    stem = folder.joinpath(*modules or [last])
    for file in (stem / "__init__.py", stem.with_suffix(".py")):
        if os.path.isfile(file):
            # A mistyped `model.onnx` must not be taken for the class `onnx` in model.py.
            is_class_name = not modules and last[0].isupper()
            return file if is_class_name or last in _defined_names(_parse(file)) else None
    return None


def _is_seldon_class(file: Path, name: str | None) -> bool:
    """Tell whether a class has Seldon's methods, and could not be one of our own predictors."""
    module = _parse(file)
    if name is None and not _defined_names(module).isdisjoint(("PythonPredictor", "*")):
        return False
    methods, imported_bases = _methods_of(module, name or file.stem)
    if predict := methods.get("predict"):
        takes = [x.arg for x in (*predict.posonlyargs, *predict.args) if x.arg != "self"]
        return len(takes) > 1 and (
            takes[0] not in _CORTEX_ARGUMENTS or takes[1] in _NAMES_ARGUMENTS
        )
    may_predict = "predict_batch" in methods or imported_bases - {"object", "SeldonComponent"}
    return not may_predict and any(map(_HOOK.fullmatch, methods))


def _methods_of(module: ast.Module, name: str) -> tuple[dict[str, ast.arguments], set[str]]:
    """Return a class's methods, inherited ones too, and its bases that come from other files."""
    classes = {each.name: each for each in module.body if isinstance(each, ast.ClassDef)}
    methods: dict[str, ast.arguments] = {}
    ancestors, imported_bases = [name], set()
    for each in ancestors:  # the list grows as bases are found
        if (found := classes.pop(each, None)) is None:
            imported_bases.add(each.rpartition(".")[2])
            continue
        ancestors += [base for base in map(ast.unparse, found.bases) if base not in ancestors]
        for member in found.body:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                methods.setdefault(member.name, member.args)
    return methods, imported_bases


def _read_source(file: Path) -> bytes:
    try:
        is_small = file.is_file() and file.stat().st_size <= _MAX_SOURCE_BYTES
        return file.read_bytes() if is_small else b""
    except OSError:
        return b""


def _parse(file: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(_read_source(file))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the import will report it
        return ast.Module([], [])


def _defined_names(module: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names |= {each.asname or each.name for each in node.names}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _predictor(
    predictor: PredictorSpec, given: PredictorSpec, variables: Mapping[str, str]
) -> PredictorSpec:
    code = predictor.code
    assert code is not None
    path = Path(code.path)
    name = code.class_name or (path.parent.name if path.stem == "__init__" else path.stem)
    workers = threads = None
    if not given.workers and WORKERS_VARIABLE not in variables:
        workers = _number(variables, "GUNICORN_WORKERS", 1, 100)
    if not given.threads and THREADS_VARIABLE not in variables:
        threads = _number(variables, "GUNICORN_THREADS", 1, MAX_THREADS)
    tracing = _otel_variables(name, variables) if _is_on(variables, "TRACING") else {}
    return replace(
        predictor,
        code=replace(code, class_name=name),
        env=MappingProxyType({**predictor.env, **tracing}),
        workers=workers or predictor.workers,
        threads=threads or predictor.threads,
        convention=_class_settings(predictor, variables),
    )


def _class_settings(predictor: PredictorSpec, variables: Mapping[str, str]) -> SeldonSettings:
    is_old = _is_old(predictor, variables)
    config = {str(k): v for k, v in predictor.config.items() if not str(k).startswith("waitress_")}
    return SeldonSettings(
        "seldon",
        parameters=MappingProxyType(_parameters(variables.get(PARAMETERS, "[]"), is_old) | config),
        is_old=is_old,
        unit=variables.get("PREDICTIVE_UNIT_ID"),
        image=variables.get("PREDICTIVE_UNIT_IMAGE"),
        labels=MappingProxyType(_labels(variables)),
        includes_metrics=_is_on(variables, "INCLUDE_METRICS_IN_CLIENT_RESPONSE", default=True),
        metadata=variables.get("MODEL_METADATA"),
    )


def _is_old(predictor: PredictorSpec, variables: Mapping[str, str]) -> bool:
    """Tell whether a variable, or else the class's imports or requirements, ask for Seldon 0.2."""
    if (stated := variables.get(GENERATION)) is not None:
        if stated.lower() not in ("old", "new"):
            raise SpecError(f'{GENERATION}: expected "old" or "new", got {quote(stated)}')
        return stated.lower() == "old"
    if variables.get("API_TYPE", "").upper() == "FBS":
        return True
    code = predictor.code
    assert code is not None
    source = _read_source(Path(code.project, code.path))
    requirements = _read_source(Path(code.project, code.dependencies.pip))
    looks_old = _OLD_IMPORT.search(source) or _OLD_PIN.search(requirements)
    return bool(looks_old) and not _NEW_IMPORT.search(source)


def _parameters(text: str, is_old: bool) -> dict[str, object]:
    """Return the constructor's arguments, from the JSON in PREDICTIVE_UNIT_PARAMETERS."""
    example = '[{"name": "k", "value": "3", "type": "INT"}]'
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, list):
        raise SpecError(f"{PARAMETERS}: expected JSON such as {example}, got {quote(text)}")
    readers: dict[str, Callable[[str], object]] = {"INT": int, "FLOAT": float, "DOUBLE": float}
    readers |= {"STRING": str, "BOOL": bool if is_old else _boolean}  # to 0.2, "false" was true
    parameters: dict[str, object] = {}
    for entry in entries:
        keys = {k.lower(): v for k, v in entry.items()} if isinstance(entry, dict) else {}
        name, value, kind = keys.get("name"), keys.get("value"), str(keys.get("type")).upper()
        if not isinstance(name, str) or value is None:
            raise SpecError(f"{PARAMETERS}: expected entries as in {example}, got {quote(entry)}")
        place = f"{PARAMETERS}: {quote(name)}"
        if (read := readers.get(kind.strip())) is None:
            got = quote(keys.get("type"))
            raise SpecError(f"{place}: expected a type among {listing(readers)}, got {got}")
        try:
            parameters[name] = read(value if read in (bool, str) else str(value))
        except ValueError:
            raise SpecError(f"{place}: {quote(value)} is not of type {kind}") from None
    return parameters


def _labels(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the labels that Seldon puts on a class's own metrics."""
    image, version = split_image(variables.get("PREDICTIVE_UNIT_IMAGE"))
    try:
        predictor_version = json.loads(variables.get("PREDICTOR_LABELS", "{}")).get("version")
    except (ValueError, AttributeError, RecursionError):
        raise SpecError("PREDICTOR_LABELS: expected a JSON object") from None
    labels = {
        "deployment_name": variables.get("SELDON_DEPLOYMENT_ID"),
        "predictor_name": variables.get("PREDICTOR_ID"),
        "predictor_version": predictor_version,
        "model_name": variables.get("PREDICTIVE_UNIT_ID"),
        "model_image": image,
        "model_version": version,
    }
    return {key: str(value) for key, value in labels.items() if value}


def _ports(variables: Mapping[str, str]) -> tuple[int, Listeners]:
    """Return the HTTP port and the others. Before Seldon 1.5, API_TYPE chose what one port did."""
    numbers = [_number(variables, name, 0, 65535) for name in _PORT_VARIABLES]
    http, grpc, metrics, single = numbers
    kind = variables.get("API_TYPE", "REST").upper()
    if kind not in _API_TYPES:
        raise SpecError(f"API_TYPE: expected one of {listing(_API_TYPES)}, got {quote(kind)}")
    flatbuffers, has_one_port = None, single is not None or "API_TYPE" in variables
    single = _SINGLE_PORT if single is None else single
    if kind == "FBS":
        flatbuffers = single
    elif has_one_port and http is None and grpc is None:
        http, grpc = (single, None) if kind == "REST" else (None, single)
    if http is None:  # the probes need an HTTP port in any case
        http = _HTTP_PORT + 1 if _HTTP_PORT in (grpc, flatbuffers) else _HTTP_PORT

    def side_port(number: int | None, default: int) -> SidePort | None:
        if number is not None:
            return SidePort(number)
        return None if default in (http, grpc, flatbuffers) else SidePort(default, is_optional=True)

    path = variables.get("PREDICTIVE_UNIT_METRICS_ENDPOINT", "metrics")
    return http, Listeners(
        host="0.0.0.0" if any(each is not None for each in numbers) else None,
        grpc=side_port(grpc, _GRPC_PORT),
        flatbuffers=None if flatbuffers is None else SidePort(flatbuffers),
        metrics=side_port(metrics, _METRICS_PORT),
        metrics_path="/" + path.lstrip("/"),
    )


def _limits(limits: Limits, given: Limits, size: int | None, timeout: int | None) -> Limits:
    """Apply the annotations' message size and timeout, unless the spec gives those limits."""
    if size and "max_body_size" not in given_keys(given):
        limits = replace(limits, max_body_size=max(size, limits.max_body_size))
    if timeout and given.timeout is None:
        seconds, hang = timeout / 1000, limits.hang_timeout
        if hang and given.hang_timeout is None:
            hang = max(hang, 2 * seconds)
        limits = replace(limits, timeout=seconds, hang_timeout=hang)
    return limits


def _log_level(given: PredictorSpec, variables: Mapping[str, str]) -> str | None:
    text = variables.get("SELDON_LOG_LEVEL")
    if text is None or "CORTEX_LOG_LEVEL" in variables or "log_level" in given_keys(given):
        return None
    if text.lower() not in _LOG_LEVELS:
        raise SpecError(
            f"SELDON_LOG_LEVEL: expected one of {listing(_LOG_LEVELS)}, got {quote(text)}"
        )
    return _LOG_LEVELS[text.lower()]


def _otel_variables(class_name: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Convert Seldon's Jaeger settings to OTEL_ variables, leaving out any that are set."""
    path = variables.get(_JAEGER_CONFIG)
    config = _section({path: Document.read(path, Path(path)).value}, path) if path else {}
    host = _section(config, "local_agent").get("reporting_host")
    host = str(host or variables.get("JAEGER_AGENT_HOST", "0.0.0.0")).strip("[]")
    if host == "0.0.0.0":
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
    port = 4317 if variables.get("OTEL_EXPORTER_OTLP_PROTOCOL", "").lower() == "grpc" else 4318
    tags = [f"{k}={urllib.parse.quote(str(v))}" for k, v in _section(config, "tags").items()]
    mapped = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{host}:{port}",
        "OTEL_RESOURCE_ATTRIBUTES": ",".join(tags),
    }
    if "service.name=" not in variables.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        mapped["OTEL_SERVICE_NAME"] = str(config.get("service_name") or class_name)
    if "OTEL_TRACES_SAMPLER" not in variables and (sampler := _section(config, "sampler")):
        mapped["OTEL_TRACES_SAMPLER"] = "parentbased_traceidratio"
        mapped["OTEL_TRACES_SAMPLER_ARG"] = str(_sampled_share(sampler))
    return {name: value for name, value in mapped.items() if value and name not in variables}


def _section(config: Mapping[Any, Any], key: str | None) -> Mapping[Any, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise SpecError(f"{_JAEGER_CONFIG}: {key}: expected keys and values, got {quote(section)}")
    return section


def _sampled_share(sampler: Mapping[Any, Any]) -> float:
    kind, given = str(sampler.get("type")).lower(), sampler.get("param")
    if kind == "const":
        return float(str(given).lower() not in ("0", "0.0", "false", "none"))
    try:
        if kind == "probabilistic" and 0 <= (share := float(str(given))) <= 1:
            return share
    except ValueError:
        pass
    raise SpecError(
        f"{_JAEGER_CONFIG}: sampler: expected the type const, or probabilistic with a param "
        f"from 0 to 1, got {quote(sampler)}; or set OTEL_TRACES_SAMPLER"
    )


def _annotations() -> dict[str, str]:
    """Return the pod's annotations, which Kubernetes writes as lines of key="value" text."""
    try:
        with ANNOTATIONS.open(encoding="utf-8-sig", errors="replace") as file:
            lines = file.read(_MAX_ANNOTATIONS).splitlines()
    except OSError:
        return {}
    pairs = (line.partition("=") for line in lines)
    return {key.strip(): value.strip().strip('"') for key, _, value in pairs}


def _number(given: Mapping[str, str], name: str, low: int, high: int) -> int | None:
    if (text := given.get(name)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text) or not low <= int(text) <= high:
        raise SpecError(f"{name}: expected a whole number from {low} to {high}, got {quote(text)}")
    return int(text)


def _is_on(variables: Mapping[str, str], name: str, *, default: bool = False) -> bool:
    try:
        return _boolean(variables[name]) if name in variables else default
    except ValueError:
        raise SpecError(f"{name}: expected true or false, got {quote(variables[name])}") from None


def _boolean(text: str) -> bool:
    if (word := text.strip().lower()) not in (*_YES, *_NO):
        raise ValueError
    return word in _YES
