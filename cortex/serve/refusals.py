"""Writes errors in the forms that other servers' clients read.

They are kept apart from their protocols, because a request may be refused, as for a wrong key,
before its protocol has been imported. The supervisor imports this module.
"""

from msgspec import json

from cortex.core.http import JSON, Reply, error_body, error_headers
from cortex.lib.errors import HTTPError

_MLFLOW_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "RESOURCE_DOES_NOT_EXIST",
    501: "NOT_IMPLEMENTED",
    503: "TEMPORARILY_UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found"}


def mlflow_error(error: HTTPError) -> Reply:
    """Return an error as MLflow's scoring server writes it."""
    otherwise = "BAD_REQUEST" if error.status < 500 else "INTERNAL_ERROR"
    code = _MLFLOW_CODES.get(error.status, otherwise)
    return _reply(error, {"error_code": code, "message": _message(error)})


def openai_error(error: HTTPError) -> Reply:
    """Return an error as OpenAI's API writes it."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = _OPENAI_CODES.get(error.status)
    body = {"message": _message(error), "type": kind, "param": None, "code": code}
    return _reply(error, {"error": body})


def cohere_error(error: HTTPError) -> Reply:
    """Return an error as Cohere's API writes it."""
    return _reply(error, {"message": _message(error)})


def tei_error(error: HTTPError) -> Reply:
    """Return an error as Text Embeddings Inference writes it."""
    kind = (
        "Validation" if error.status < 500 else "Overloaded" if error.status == 503 else "Backend"
    )
    return _reply(error, {"error": _message(error), "error_type": kind})


def _message(error: HTTPError) -> object:
    return error_body(error)["error"]


def _reply(error: HTTPError, body: object) -> Reply:
    return Reply(error.status, json.encode(body), JSON, error_headers(error))
