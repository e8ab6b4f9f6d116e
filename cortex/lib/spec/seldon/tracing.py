"""Seldon's settings for Jaeger, as OpenTelemetry's variables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote as escaped

from cortex.config.document import Document
from cortex.lib.errors import SpecError
from cortex.lib.wording import quote

_CONFIG = "JAEGER_CONFIG_PATH"


def otel_variables(class_name: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Only those that are not set already."""
    config = _config(variables.get(_CONFIG))
    host = _section(config, "local_agent").get("reporting_host")
    host = str(host or variables.get("JAEGER_AGENT_HOST", "0.0.0.0")).strip("[]")
    host = "127.0.0.1" if host == "0.0.0.0" else f"[{host}]" if ":" in host else host
    port = 4317 if variables.get("OTEL_EXPORTER_OTLP_PROTOCOL", "").lower() == "grpc" else 4318
    tags = _section(config, "tags")
    mapped = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{host}:{port}",
        "OTEL_RESOURCE_ATTRIBUTES": ",".join(f"{k}={escaped(str(v))}" for k, v in tags.items()),
    }
    if "service.name=" not in variables.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        mapped["OTEL_SERVICE_NAME"] = str(config.get("service_name") or class_name)
    if "OTEL_TRACES_SAMPLER" not in variables and (sampler := _section(config, "sampler")):
        mapped["OTEL_TRACES_SAMPLER"] = "parentbased_traceidratio"
        mapped["OTEL_TRACES_SAMPLER_ARG"] = str(_share(sampler))
    return {name: value for name, value in mapped.items() if value and name not in variables}


def _config(path: str | None) -> Mapping[Any, Any]:
    value = (Document.read(path, Path(path)).value if path else None) or {}
    return _section({path: value}, path)


def _section(config: Mapping[Any, Any], key: str | None) -> Mapping[Any, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise SpecError(f"{_CONFIG}: {key}: expected keys and values, got {quote(section)}")
    return section


def _share(sampler: Mapping[Any, Any]) -> float:
    kind, given = str(sampler.get("type")).lower(), sampler.get("param")
    if kind == "const":
        return float(str(given).lower() not in ("0", "0.0", "false", "none"))
    try:
        if kind == "probabilistic" and 0 <= (share := float(str(given))) <= 1:
            return share
    except ValueError:
        pass
    raise SpecError(
        f"{_CONFIG}: sampler: expected the type const, or probabilistic with a param from 0 to 1, "
        f"got {quote(sampler)}; or set OTEL_TRACES_SAMPLER"
    )
