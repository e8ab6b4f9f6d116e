"""The REST routes."""

from cortex.serve.request import Kind, Path, Route


def _path(method: str, pattern: str, action: str, kind: Kind) -> Path:
    return Path(pattern, (method,), Route("cortex.serve.protocols.tf_serving.rest", action, kind))


_MODELS = (
    "/v1/models/{model}/versions/{version}",
    "/v1/models/{model}/labels/{label}",
    "/v1/models/{model}",
)
TF_SERVING_PATHS = (
    *(
        _path("POST", f"{model}:{verb}", verb, "call")
        for model in _MODELS
        for verb in ("predict", "classify", "regress")
    ),
    _path("POST", "/v1/models/{model}:explain", "explain", "query"),
    *(_path("GET", f"{model}/metadata", "metadata", "query") for model in _MODELS),
    _path("GET", "/v1/models", "names", "query"),
    # A POST to these has no verb, or an unknown one.
    *(
        Path(x, ("GET", "POST"), Route("cortex.serve.protocols.tf_serving.rest", "status", "query"))
        for x in _MODELS
    ),
    Path(
        "/v1/models/{rest}",
        ("GET", "POST"),
        Route("cortex.serve.protocols.tf_serving.rest", "malformed", "query"),
    ),
)
