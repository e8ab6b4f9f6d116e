"""Lists Seldon's REST routes, the form of their errors, and their schemas.

The supervisor imports this module, so it must not import NumPy.
"""

from typing import Any

from msgspec import json

from cortex.config.spec import ApiSpec
from cortex.core.http import JSON, Kind, Path, Reply, Route, error_body, error_headers
from cortex.lib.errors import HTTPError, Unavailable
from cortex.version import __version__


def status_reply(error: HTTPError) -> Reply:
    """Return an error as a JSON message with a `status`."""
    info, reason = error_body(error)["error"], reason_for(error)
    body = json.encode({"status": {"status": 1, "code": -1, "info": info, "reason": reason}})
    return Reply(error.status, body, JSON, error_headers(error))


def reason_for(error: HTTPError) -> str:
    """Return the `reason` in an error's status."""
    usual = "MICROSERVICE_BAD_DATA" if error.status < 500 else "MICROSERVICE_INTERNAL_ERROR"
    return getattr(error, "reason", "").encode(errors="replace").decode() or usual


def _ping(problem: str | None) -> Reply:
    return status_reply(Unavailable(problem)) if problem else Reply(200, b"pong", "text/plain")


def _route(operation: str, kind: Kind = "call") -> Route:
    return Route("cortex.compat.seldon.rest", operation, kind, refusal=status_reply)


PREDICT = _route("predict")

# The path of each operation other than predict, and the schema of its request.
_OPERATIONS = {
    "send-feedback": "Feedback",
    "transform-input": "SeldonMessage",
    "transform-output": "SeldonMessage",
    "route": "SeldonMessage",
    "aggregate": "SeldonMessageList",
}
_APIS, _ROOTS = ("/api/v1.0", "/api/v0.1"), ("", "/api/v1.0")
PATHS = (
    *(Path(f"{api}/predictions", ("POST",), PREDICT) for api in _APIS),
    *(Path(f"{api}/feedback", ("POST",), _route("send_feedback")) for api in _APIS),
    *(Path(f"/{name}", ("GET", "POST"), _route(name.replace("-", "_"))) for name in _OPERATIONS),
    Path("/health/ping", ("GET",), Route("", "", "probe", refusal=status_reply, probe=_ping)),
    *(Path(f"{x}/health/status", ("GET",), _route("health_status", "query")) for x in _ROOTS),
    *(Path(f"{x}/metadata", ("GET",), _route("metadata", "query")) for x in _ROOTS),
    Path("/seldon.json", ("GET",), _route("openapi", "query")),
)


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _list(item: object) -> dict[str, Any]:
    return {"type": "array", "items": item}


def _map(value: object) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": value}


_TEXT, _NUMBER, _INTEGER = ({"type": each} for each in ("string", "number", "integer"))
_MESSAGE = _ref("SeldonMessage")
SCHEMAS = {
    "SeldonMessage": _object(
        status=_object(code=_INTEGER, info=_TEXT, reason=_TEXT, status={}),
        meta=_ref("Meta"),
        data=_ref("DefaultData"),
        binData=_TEXT | {"format": "byte"},
        strData=_TEXT,
        jsonData={},
    ),
    "DefaultData": _object(
        names=_list(_TEXT),
        tensor=_object(shape=_list(_INTEGER), values=_list(_NUMBER)),
        ndarray=_list({}),
        tftensor={"type": "object", "description": "A TensorProto, in protobuf's JSON."},
    ),
    "Meta": _object(
        puid=_TEXT,
        tags=_map({}),
        routing=_map(_INTEGER),
        requestPath=_map(_TEXT),
        metrics=_list(_ref("Metric")),
    ),
    "Metric": _object(
        key=_TEXT,
        type=_TEXT | {"enum": ["COUNTER", "GAUGE", "TIMER"]},
        value=_NUMBER,
        tags=_map(_TEXT),
    ),
    "Feedback": _object(request=_MESSAGE, response=_MESSAGE, reward=_NUMBER, truth=_MESSAGE),
    "SeldonMessageList": _object(seldonMessages=_list(_MESSAGE)),
}


def openapi_document(spec: ApiSpec) -> bytes:
    """Return `/seldon.json`, which describes the six operations in OpenAPI 3.0."""
    predict = "/predict" if spec.protocols.predict == "seldon" else "/api/v1.0/predictions"
    paths = {predict: _post("predict", "SeldonMessage")}
    paths |= {f"/{name}": _post(name, schema) for name, schema in _OPERATIONS.items()}
    info = {"title": f"{spec.name}, in Seldon's protocol", "version": __version__}
    return json.encode(
        {"openapi": "3.0.3", "info": info, "paths": paths, "components": {"schemas": SCHEMAS}}
    )


def _post(name: str, schema: str) -> dict[str, Any]:
    form = {
        "schema": _object(json=_ref(schema)),
        "encoding": {"json": {"contentType": JSON}},
    }
    body = {JSON: {"schema": _ref(schema)}, "application/x-www-form-urlencoded": form}
    reply = {JSON: {"schema": _MESSAGE}}
    operation = {
        "operationId": name.title().replace("-", ""),
        "requestBody": {"required": True, "content": body},
        "responses": {
            "200": {"description": "The result.", "content": reply},
            "default": {"description": "A failure, explained in `status`.", "content": reply},
        },
    }
    return {"post": operation}
