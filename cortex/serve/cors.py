"""Which pages may call the prediction routes, said in headers."""

import re

from cortex.lib.spec.api_spec import ApiSpec

_HEADER_NAMES = re.compile(r"[A-Za-z0-9_.*, -]{1,2000}")
_METHODS = "GET, POST, OPTIONS"
_EXPOSED = (
    "Content-Length, Content-Range, Retry-After, Server-Timing, X-Model-Version, X-Request-Id"
)


def cors_headers(spec: ApiSpec, origin: str, asked_headers: str) -> list[tuple[str, str]]:
    """For any answer, a preflight's or an error's too."""
    if "*" in spec.cors_origins:
        headers = [("Access-Control-Allow-Origin", "*")]
    elif origin.lower() in spec.cors_origins:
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
