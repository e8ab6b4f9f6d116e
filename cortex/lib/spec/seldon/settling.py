"""Lays Seldon's variables and annotations under the keys of a spec."""

import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from msgspec.structs import replace

from cortex.config import schema
from cortex.config.resolution import THREADS_VARIABLE, WORKERS_VARIABLE
from cortex.config.spec import ApiSpec, Limits, Listeners, PredictorSpec, SidePort
from cortex.lib.cpu import MAX_THREADS
from cortex.lib.errors import SpecError
from cortex.lib.spec.seldon.settings import is_on, read_settings
from cortex.lib.spec.seldon.tracing import otel_variables
from cortex.lib.wording import listing, quote

ANNOTATIONS = Path("/etc/podinfo/annotations")
_MAX_ANNOTATIONS = 1024**2
_MESSAGE_SIZE, _TIMEOUT = "seldon.io/grpc-max-message-size", "seldon.io/rest-timeout"
_MAX_INT32 = 2**31 - 1

_HTTP_PORT, _GRPC_PORT, _METRICS_PORT, _LONE_PORT = 9000, 5000, 6000, 5000
_PORTS = [f"PREDICTIVE_UNIT_{each}SERVICE_PORT" for each in ("HTTP_", "GRPC_", "METRICS_", "")]
_API_TYPES = ("REST", "GRPC", "FBS")
_LEVELS = {x: x for x in ("debug", "info", "warning", "error")}
_LEVELS |= {"warn": "warning", "critical": "error", "fatal": "error"}
_NOT_ACTED_ON = ("PAYLOAD_PASSTHROUGH", "PERSISTENCE", "SELDON_DEBUG", "JAEGER_AGENT_PORT")


def settle(spec: ApiSpec, entry: schema.Entry, environ: Mapping[str, str]) -> ApiSpec:
    assert entry.predictor is not None
    given = {**environ, **spec.predictor.env}
    variables = {name: text for name, x in given.items() if (text := x.lstrip("\ufeff").strip())}
    annotations = _annotations()
    size = _number(annotations, _MESSAGE_SIZE, 1, _MAX_INT32)
    port, listeners = _ports(variables)
    ignored = [x for x in _NOT_ACTED_ON if variables.get(x, "0").lower() not in ("0", "false")]
    return replace(
        spec,
        predictor=_predictor(spec.predictor, entry.predictor, variables),
        port=spec.port if "local_port" in schema.keys_set(entry.networking) else port,
        listeners=replace(listeners, max_message_size=size),
        limits=_limits(
            spec.limits, entry.limits, size, _number(annotations, _TIMEOUT, 1, _MAX_INT32)
        ),
        cors_origins=spec.cors_origins if entry.cors else ("*",),
        log_level=_log_level(entry.predictor, variables) or spec.log_level,
        ignored_keys=(*spec.ignored_keys, *ignored),
    )


def _predictor(
    predictor: PredictorSpec, given: schema.Predictor, variables: Mapping[str, str]
) -> PredictorSpec:
    code = predictor.code
    assert code is not None
    path = Path(code.path)
    name = code.class_name or (path.parent.name if path.stem == "__init__" else path.stem)
    workers = threads = None
    if not given.processes_per_replica and WORKERS_VARIABLE not in variables:
        workers = _number(variables, "GUNICORN_WORKERS", 1, 100)
    if not given.threads_per_process and THREADS_VARIABLE not in variables:
        threads = _number(variables, "GUNICORN_THREADS", 1, MAX_THREADS)
    tracing = otel_variables(name, variables) if is_on(variables, "TRACING") else {}
    return replace(
        predictor,
        code=replace(code, class_name=name),
        env=MappingProxyType({**predictor.env, **tracing}),
        workers=workers or predictor.workers,
        threads=threads or predictor.threads,
        convention=read_settings(predictor, variables),
    )


def _ports(variables: Mapping[str, str]) -> tuple[int, Listeners]:
    """Before Seldon 1.5 a server had one port, for the transport that API_TYPE named."""
    http, grpc, metrics, lone = numbers = [_number(variables, x, 0, 65535) for x in _PORTS]
    kind = variables.get("API_TYPE", "REST").upper()
    if kind not in _API_TYPES:
        raise SpecError(f"API_TYPE: expected one of {listing(_API_TYPES)}, got {quote(kind)}")
    flatbuffers, has_one_port = None, lone is not None or "API_TYPE" in variables
    lone = _LONE_PORT if lone is None else lone
    if kind == "FBS":
        flatbuffers = lone
    elif has_one_port and http is None and grpc is None:
        http, grpc = (lone, None) if kind == "REST" else (None, lone)
    if http is None:  # the probes still need one
        http = _HTTP_PORT + (_HTTP_PORT in (grpc, flatbuffers))

    def side(number: int | None, usual: int) -> SidePort | None:
        if number is not None:
            return SidePort(number)
        return None if usual in (http, grpc, flatbuffers) else SidePort(usual, is_customary=True)

    path = variables.get("PREDICTIVE_UNIT_METRICS_ENDPOINT", "metrics")
    return http, Listeners(
        "0.0.0.0" if any(each is not None for each in numbers) else None,
        side(grpc, _GRPC_PORT),
        None if flatbuffers is None else SidePort(flatbuffers),
        side(metrics, _METRICS_PORT),
        "/" + path.lstrip("/"),
    )


def _limits(limits: Limits, given: schema.Limits, size: int | None, timeout: int | None) -> Limits:
    if size and "max_body_size" not in schema.keys_set(given):
        limits = replace(limits, max_body_size=max(size, limits.max_body_size))
    if timeout and given.timeout is None:
        seconds, hang = timeout / 1000, limits.hang_timeout
        if hang and given.hang_timeout is None:
            hang = max(hang, 2 * seconds)
        limits = replace(limits, timeout=seconds, hang_timeout=hang)
    return limits


def _log_level(given: schema.Predictor, variables: Mapping[str, str]) -> str | None:
    text = variables.get("SELDON_LOG_LEVEL")
    if text is None or "CORTEX_LOG_LEVEL" in variables or "log_level" in schema.keys_set(given):
        return None
    if text.lower() not in _LEVELS:
        raise SpecError(f"SELDON_LOG_LEVEL: expected one of {listing(_LEVELS)}, got {quote(text)}")
    return _LEVELS[text.lower()]


def _annotations() -> dict[str, str]:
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
