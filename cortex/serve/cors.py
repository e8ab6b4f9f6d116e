"""Which pages may call the prediction routes, said in headers."""

import re

from cortex.config.spec import ApiSpec
from cortex.serve.request import HttpRequest

_HEADER_NAMES = re.compile(r"[A-Za-z0-9_.*, -]{1,2000}")
_METHODS = "GET, POST, OPTIONS"
_EXPOSED = (
    "Content-Length, Content-Range, Retry-After, Server-Timing, X-Model-Version, X-Request-Id"
)


def allowed_origins(spec: ApiSpec, request: HttpRequest) -> tuple[str, ...]:
    """Return the origins whose pages may make this request.

    Cortex and Seldon allowed all by default. That holds for a deployment, but on loopback it would
    let any site that a developer visits call the model on their machine.
    """
    return spec.cors_origins if spec.has_listed_origins or not request.is_local else ()


def cors_headers(spec: ApiSpec, request: HttpRequest) -> list[tuple[str, str]]:
    """Return the CORS headers for any answer, a preflight's or an error's too."""
    if not (origins := allowed_origins(spec, request)):
        return []
    origin = request.headers.get("origin", "")
    asked_headers = request.headers.get("access-control-request-headers", "")
    if "*" in origins:
        headers = [("Access-Control-Allow-Origin", "*")]
    elif origin.lower() in origins:
        headers = [("Access-Control-Allow-Origin", origin), ("Vary", "Origin")]
    else:
        return [("Vary", "Origin")]
    allowed = asked_headers if _HEADER_NAMES.fullmatch(asked_headers) else "*"
    headers += [
        ("Access-Control-Allow-Headers", allowed),
        ("Access-Control-Allow-Methods", _METHODS + ", DELETE" * (spec.kind in ("batch", "task"))),
        ("Access-Control-Expose-Headers", _EXPOSED),
        ("Access-Control-Max-Age", str(spec.dialect.cors_max_age)),
    ]
    if spec.dialect.cors_credentials:
        headers.append(("Access-Control-Allow-Credentials", "true"))
    return headers
