"""The REST routes, the FlatBuffers one, and how each refuses."""

from msgspec import json

from cortex.core.http import JSON, Kind, Path, Reply, Route, error_body, error_headers
from cortex.lib.errors import HTTPError, Unavailable


def reason_for(error: HTTPError) -> str:
    usual = "MICROSERVICE_BAD_DATA" if error.status < 500 else "MICROSERVICE_INTERNAL_ERROR"
    return getattr(error, "reason", "").encode(errors="replace").decode() or usual


def status_reply(error: HTTPError) -> Reply:
    info, reason = error_body(error)["error"], reason_for(error)
    body = json.encode({"status": {"status": 1, "code": -1, "info": info, "reason": reason}})
    return Reply(error.status, body, JSON, error_headers(error))


def failure_frame(error: HTTPError) -> Reply:
    from cortex.compat.seldon.flatbuffers import write_failure  # needs NumPy

    return Reply(error.status, write_failure(error.message, reason_for(error)))


def _ping(problem: str | None) -> Reply:
    return status_reply(Unavailable(problem)) if problem else Reply(200, b"pong", "text/plain")


def _route(operation: str, kind: Kind = "call") -> Route:
    return Route("cortex.compat.seldon.rest", operation, kind, refusal=status_reply)


PREDICT = _route("predict")
FLATBUFFERS = Route("cortex.compat.seldon.flatbuffers", "predict", "call", refusal=failure_frame)

_APIS, _TOPS = ("/api/v1.0", "/api/v0.1"), ("", "/api/v1.0")
PATHS = (
    *(Path(f"{api}/predictions", ("POST",), PREDICT) for api in _APIS),
    *(Path(f"{api}/feedback", ("POST",), _route("send_feedback")) for api in _APIS),
    *(
        Path(f"/{name}", ("GET", "POST"), _route(name.replace("-", "_")))
        for name in ("send-feedback", "transform-input", "transform-output", "route", "aggregate")
    ),
    Path("/health/ping", ("GET",), Route("", "", "probe", refusal=status_reply, probe=_ping)),
    *(Path(f"{top}/health/status", ("GET",), _route("health_status", "query")) for top in _TOPS),
    *(Path(f"{top}/metadata", ("GET",), _route("metadata", "query")) for top in _TOPS),
    Path("/seldon.json", ("GET",), _route("openapi", "query")),
)
