"""The route table: which protocol answers each HTTP path and each gRPC method.

The supervisor reads it too, so a protocol's code is imported only when it is first used.
"""

import re
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.spec import ApiSpec
from cortex.core.http import (
    PREDICT_ROUTE,
    HttpRequest,
    Kind,
    Path,
    Route,
    predict_route,
    probe_reply,
)
from cortex.serve.console.page import PAGE_ROUTES
from cortex.serve.protocols.paths import OPEN_INFERENCE_PATHS, TF_SERVING_PATHS

if TYPE_CHECKING:
    from cortex.core.grpc import GrpcMethod

ABOUT = "about"  # the protocol of the routes that describe the server
SERVER_PROBE = "server"  # the action of a probe that does not ask whether each model is ready

_UNMATCHED = "cortex.serve.protocols.methods"  # answers 404, 405 and CORS preflights
_GET, _POST = ("GET",), ("POST",)


def _about(pattern: str, methods: tuple[str, ...], action: str, kind: Kind = "query") -> Path:
    return Path(pattern, methods, Route(ABOUT, action, kind, has_cors=False))


_SERVER = {
    "/healthz": Route("", SERVER_PROBE, "probe", probe=lambda _: probe_reply(None), has_cors=False),
    "/readyz": Route("", SERVER_PROBE, "probe", probe=probe_reply, has_cors=False),
    "/metrics": Route("", "", "metrics", has_cors=False),
}
_PROTOCOL_PATHS = (*OPEN_INFERENCE_PATHS, *TF_SERVING_PATHS, *plugins.load(plugins.HTTP_PATHS))
_PATHS = (
    *(Path(path, _GET, route) for path, route in _SERVER.items()),
    _about("/models", _GET, "models"),
    _about("/openapi.json", _GET, "openapi"),
    _about("/admin/models/{model}/promote", _POST, "promote", "admin"),
    _about("/admin/models/{model}/reject", _POST, "reject", "admin"),
)
_CONSOLE_PATHS = (
    *(Path(path, _GET, Route("", "", "page", has_cors=False)) for path in PAGE_ROUTES),
    _about("/console/api", _GET, "overview"),
    _about("/console/snippets", _POST, "snippets"),
    _about("/console/jobs", _GET, "jobs"),
    _about("/console/jobs/{label}", _GET, "failures"),
)

_JOBS = Route("cortex.serve.protocols.jobs", "job", "query")
_ACCEPT, _RESULT = (
    Route("cortex.serve.protocols.jobs", "accept", "query"),
    Route("cortex.serve.protocols.jobs", "get", "query"),
)
_NOT_FOUND = Route(_UNMATCHED, "", "query", has_cors=False)
_OPERATOR_PATHS = {"batch": "/batch/{}", "task": "/tasks/{}"}
_PREFERS_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
_ID = re.compile(r"[0-9A-Fa-f]{32}")
_VARIABLE = re.compile(r"\{(\w+)\}")
_MAX_PATH = 1024


class Routes:
    """The routes of one API. Its own endpoint comes before any protocol's paths."""

    def __init__(self, spec: ApiSpec) -> None:
        operators = _OPERATOR_PATHS.get(spec.kind, "/").format(spec.name)
        self.predictions = frozenset({"/predict", "/", spec.endpoint or "/", operators})
        self._takes_requests = spec.jobs.takes_requests
        self._is_realtime = spec.kind == "realtime"
        self._own = {path: _prediction_methods(spec, path) for path in self.predictions}
        if spec.dialect.signature_route:
            for path in {f"{x}/signature" for x in self.predictions - {"/"}} - self.predictions:
                self._own[path] = dict.fromkeys(("GET", "HEAD"), Route(ABOUT, "signature", "query"))
        for path in _SERVER.keys() & self._own.keys():  # an endpoint cannot hide the probes
            self._own[path] |= dict.fromkeys(("GET", "HEAD"), _SERVER[path])
        tops = {path.split("/")[1] for path in self.predictions}
        self.has_console = spec.console and "console" not in tops

    def find(self, request: HttpRequest) -> Route:
        """Return a request's route. One that matches nothing gets a route that says so."""
        path, method = request.trimmed_path(), request.method
        if self._takes_requests and (later := self._later(request, path)):
            return later
        if (methods := self._own.get(path)) is not None:
            return methods.get(method) or Route(_UNMATCHED, ", ".join(sorted(methods)), "query")
        is_short = len(path) <= _MAX_PATH
        found = _find(method, path, self._is_realtime, self.has_console) if is_short else None
        if found is None:
            return replace(_NOT_FOUND, kind="admin") if path.startswith("/admin/") else _NOT_FOUND
        return found

    def _later(self, request: HttpRequest, path: str) -> Route | None:
        """Return the route of an async request, or of its result, if this is one."""
        if path in self.predictions:
            prefers_it = _PREFERS_ASYNC.search(request.headers.get("prefer", ""))
            is_wanted = not self._is_realtime or prefers_it
            return _ACCEPT if request.method == "POST" and is_wanted else None
        above, _, id = path.rpartition("/")
        if path in self._own or not (above in self.predictions if above else _ID.fullmatch(id)):
            return None
        return _RESULT if request.method in ("GET", "HEAD") else Route(_UNMATCHED, "GET", "query")


def grpc_methods(proto_module: Any) -> dict[str, "GrpcMethod"]:
    """Return the gRPC methods by their paths, with those of the predictor's own service."""
    from cortex.serve.protocols import open_inference_grpc as open_inference
    from cortex.serve.protocols import project_grpc as own
    from cortex.serve.protocols import tf_serving_grpc as tf_serving

    methods = {**open_inference.METHODS, **tf_serving.METHODS, **plugins.load(plugins.GRPC_METHODS)}
    return methods | (own.methods(proto_module) if proto_module else {})


def _prediction_methods(spec: ApiSpec, path: str) -> dict[str, Route]:
    """Return the route of each method on one of the API's own paths."""
    methods = dict.fromkeys(("GET", "HEAD"), Route(ABOUT, "summary", "query"))
    methods["OPTIONS"] = Route(_UNMATCHED, "GET, HEAD, POST", "query")
    if spec.kind in _OPERATOR_PATHS:
        return methods | dict.fromkeys(("GET", "HEAD", "POST", "DELETE"), _JOBS)
    if spec.kind != "realtime":
        return methods | {"POST": _ACCEPT}
    methods["POST"] = route = predict_route(spec)
    if route is not PREDICT_ROUTE and path == "/predict":
        methods["GET"] = route  # a plug-in's protocol takes its message in the query too
    return methods


@lru_cache(maxsize=1024)
def _find(method: str, path: str, is_realtime: bool, has_console: bool) -> Route | None:
    protocols = _PROTOCOL_PATHS if is_realtime else ()
    console = _CONSOLE_PATHS if has_console else ()
    for each in (*protocols, *_PATHS, *console):
        if match := _expression(each.pattern).fullmatch(path):
            route = each.route
            if method in each.methods or (method == "HEAD" and "GET" in each.methods):
                named = {key: _text(value) for key, value in match.groupdict().items()}
                return replace(route, pattern=each.pattern, **named)
            kind: Kind = "admin" if route.kind == "admin" else "query"
            allowed = ", ".join(each.methods)
            return Route(
                _UNMATCHED,
                allowed,
                kind,
                route.refusal,
                has_cors=route.has_cors,
            )
    return None


@cache
def _expression(pattern: str) -> re.Pattern[str]:
    def group(variable: re.Match[str]) -> str:
        return ".*" if variable[1] == "rest" else f"(?P<{variable[1]}>[^/]+)"

    return re.compile(_VARIABLE.sub(group, pattern.replace(".", r"\.")), re.DOTALL)


def _text(wsgi: str) -> str:
    return wsgi.encode("latin-1", "replace").decode(errors="replace")
