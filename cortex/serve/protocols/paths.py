"""The REST routes."""

from cortex.core.http import JSON, Kind, Path, Reply, Route, error_headers
from cortex.lib.errors import Unavailable


def _live(problem: str | None) -> Reply:
    return Reply(200, b'{"live":true}')


def _ready(problem: str | None) -> Reply:
    if problem is None:
        return Reply(200, b'{"ready":true}')
    return Reply(503, b'{"ready":false}', JSON, error_headers(Unavailable(problem)))


def _v2(method: str, pattern: str, action: str, kind: Kind) -> Path:
    return Path(pattern, (method,), Route("cortex.serve.protocols.open_inference", action, kind))


_V2_MODELS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
OPEN_INFERENCE_PATHS = (
    *(
        path
        for model in _V2_MODELS
        for path in (
            _v2("POST", f"{model}/infer", "infer", "call"),
            _v2("POST", f"{model}/generate", "infer", "call"),
            _v2("POST", f"{model}/infer_stream", "stream", "call"),
            _v2("POST", f"{model}/generate_stream", "stream", "call"),
            _v2("GET", f"{model}/ready", "ready", "query"),
            _v2("GET", model, "metadata", "query"),
        )
    ),
    _v2("GET", "/v2", "server", "query"),
    Path("/v2/health/live", ("GET",), Route("", "", "probe", probe=_live)),
    Path("/v2/health/ready", ("GET",), Route("", "", "probe", probe=_ready)),
    _v2("POST", "/v2/repository/index", "index", "query"),
    _v2("POST", "/v2/repository/models/{model}/load", "load", "admin"),
    _v2("POST", "/v2/repository/models/{model}/unload", "unload", "admin"),
)


# The REST routes.


def _path(method: str, pattern: str, action: str, kind: Kind) -> Path:
    return Path(pattern, (method,), Route("cortex.serve.protocols.tf_serving", action, kind))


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
        Path(x, ("GET", "POST"), Route("cortex.serve.protocols.tf_serving", "status", "query"))
        for x in _MODELS
    ),
    Path(
        "/v1/models/{rest}",
        ("GET", "POST"),
        Route("cortex.serve.protocols.tf_serving", "malformed", "query"),
    ),
)
