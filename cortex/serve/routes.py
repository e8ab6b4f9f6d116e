"""The route table: says which protocol answers each HTTP path and each gRPC method.

A protocol is a module that implements `Translator`. Routes give it by name and it is imported on
first use, because the supervisor reads this table too and must stay light. This module is itself
the protocol of 404s, 405s and CORS preflights: see `answer`.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.server import SERVE_APART
from cortex.config.spec import ApiSpec
from cortex.core.grpc import GrpcMethod
from cortex.core.http import (
    JSON,
    PREDICT_ROUTE,
    HttpRequest,
    Kind,
    Path,
    Reply,
    Route,
    error_headers,
    predict_route,
    probe_reply,
    refusal,
)
from cortex.lib.client.settings import Task
from cortex.lib.errors import HTTPError, SpecError, Unavailable
from cortex.serve.console.page import PAGE_ROUTES
from cortex.serve.refusals import cohere_error, mlflow_error, openai_error, tei_error

SERVER_PROBE = "server"  # the action of a probe that does not ask whether each model is ready

_ABOUT = "cortex.serve.about"
_OPENAPI = "cortex.serve.openapi"
_CONSOLE = "cortex.serve.console.api"
_V2 = "cortex.serve.protocols.open_inference"
_TF_SERVING = "cortex.serve.protocols.tf_serving"
_MLFLOW = "cortex.serve.protocols.mlflow"
_OPENAI = "cortex.serve.protocols.openai"
_COHERE = "cortex.serve.protocols.cohere"
_TEI = "cortex.serve.protocols.tei"
_MCP = "cortex.serve.protocols.mcp"
_JOBS = "cortex.serve.protocols.jobs"

_PREFERS_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
_ASYNC_ID = re.compile(r"[0-9A-Fa-f]{32}")
_VARIABLE = re.compile(r"\{(\w+)\}")
_MAX_PATH = 1024


def _path(methods: str, pattern: str, protocol: str, action: str, kind: Kind = "query") -> Path:
    route = Route(protocol, action, kind, has_cors=protocol not in (_ABOUT, _OPENAPI, _CONSOLE))
    return Path(pattern, tuple(methods.split()), route)


def _call(
    pattern: str, protocol: str, action: str, error: Callable[[HTTPError], Reply], task: Task | None
) -> Path:
    return Path(pattern, ("POST",), Route(protocol, action, "call", error, task=task))


def _v2_live(problem: str | None) -> Reply:
    return Reply(200, b'{"live":true}')


def _v2_ready(problem: str | None) -> Reply:
    if problem is None:
        return Reply(200, b'{"ready":true}')
    return Reply(503, b'{"ready":false}', JSON, error_headers(Unavailable(problem)))


def _ping(problem: str | None) -> Reply:
    return mlflow_error(Unavailable(problem)) if problem else Reply(200, b"\n")


_V2_MODELS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
_TF_MODELS = (
    "/v1/models/{model}/versions/{version}",
    "/v1/models/{model}/labels/{label}",
    "/v1/models/{model}",
)
# Only a realtime API has these paths. The first pattern that matches wins.
_PROTOCOL_PATHS = (
    *(_path("POST", f"{x}/infer", _V2, "infer", "call") for x in _V2_MODELS),
    *(_path("POST", f"{x}/generate", _V2, "infer", "call") for x in _V2_MODELS),
    *(_path("POST", f"{x}/infer_stream", _V2, "stream", "call") for x in _V2_MODELS),
    *(_path("POST", f"{x}/generate_stream", _V2, "stream", "call") for x in _V2_MODELS),
    *(_path("GET", f"{x}/ready", _V2, "ready") for x in _V2_MODELS),
    *(_path("GET", x, _V2, "metadata") for x in _V2_MODELS),
    _path("GET", "/v2", _V2, "server"),
    Path("/v2/health/live", ("GET",), Route("", "", "probe", probe=_v2_live)),
    Path("/v2/health/ready", ("GET",), Route("", "", "probe", probe=_v2_ready)),
    _path("POST", "/v2/repository/index", _V2, "index"),
    _path("POST", "/v2/repository/models/{model}/load", _V2, "load", "admin"),
    _path("POST", "/v2/repository/models/{model}/unload", _V2, "unload", "admin"),
    *(_path("POST", f"{x}:predict", _TF_SERVING, "predict", "call") for x in _TF_MODELS),
    *(_path("POST", f"{x}:classify", _TF_SERVING, "classify", "call") for x in _TF_MODELS),
    *(_path("POST", f"{x}:regress", _TF_SERVING, "regress", "call") for x in _TF_MODELS),
    _path("POST", "/v1/models/{model}:explain", _TF_SERVING, "explain"),
    *(_path("GET", f"{x}/metadata", _TF_SERVING, "metadata") for x in _TF_MODELS),
    _path("GET", "/v1/models", f"{_OPENAI}.models", "names"),
    # A POST gets this far only if it has no verb such as :predict, or an unknown one.
    *(_path("GET POST", x, _TF_SERVING, "status") for x in _TF_MODELS),
    _path("GET POST", "/v1/models/{rest}", _TF_SERVING, "malformed"),
    _call("/v1/embeddings", f"{_OPENAI}.embeddings", "embed", openai_error, Task.EMBEDDING),
    _call("/v1/chat/completions", f"{_OPENAI}.chat", "chat", openai_error, Task.GENERATION),
    _call(
        "/v1/audio/transcriptions",
        f"{_OPENAI}.transcriptions",
        "transcribe",
        openai_error,
        Task.TRANSCRIPTION,
    ),
    *(_call(f"/v{x}/rerank", _COHERE, x, cohere_error, Task.RERANKING) for x in "12"),
    _call("/embed", _TEI, "embed", tei_error, Task.EMBEDDING),
    _call("/rerank", _TEI, "rerank", tei_error, Task.RERANKING),
    Path("/mcp", ("POST",), Route(_MCP, "predict", "query", is_addressed_by_body=True)),
    _call("/invocations", _MLFLOW, "predict", mlflow_error, None),
    Path("/ping", ("GET",), Route("", "", "probe", probe=_ping)),
    *plugins.load(plugins.HTTP_PATHS),
)
_MONITORING = {
    "/healthz": Route("", SERVER_PROBE, "probe", probe=lambda _: probe_reply(None), has_cors=False),
    "/readyz": Route("", SERVER_PROBE, "probe", probe=probe_reply, has_cors=False),
    "/metrics": Route("", "", "metrics", has_cors=False),
}
_SERVER_PATHS = (
    *(Path(path, ("GET",), route) for path, route in _MONITORING.items()),
    _path("GET", "/models", _ABOUT, "models"),
    _path("GET", "/drift", _ABOUT, "drift"),
    _path("GET", "/openapi.json", _OPENAPI, "openapi"),
    _path("GET", "/admin/models", _ABOUT, "models", "admin"),
    _path("POST", "/admin/models/{model}/pin/{version}", _ABOUT, "pin", "admin"),
    *(
        _path("POST", f"/admin/models/{{model}}/{action}", _ABOUT, action, "admin")
        for action in ("promote", "reject", "rollback", "unpin")
    ),
)
_CONSOLE_PATHS = (
    *(Path(path, ("GET",), Route("", "", "page", has_cors=False)) for path in PAGE_ROUTES),
    _path("GET", "/console/api", _CONSOLE, "overview"),
    _path("POST", "/console/snippets", _CONSOLE, "snippets"),
    _path("GET", "/console/jobs", _CONSOLE, "jobs"),
    _path("GET", "/console/jobs/{label}", _CONSOLE, "failures"),
)
_JOB_ENDPOINTS = {"batch": "/batch/{}", "task": "/tasks/{}"}  # by the API's kind
_ASYNC_SUBMIT, _ASYNC_RESULT = Route(_JOBS, "accept", "query"), Route(_JOBS, "get", "query")
NOT_FOUND = Route(__name__, "", "query", has_cors=False)
ADMIN_NOT_FOUND = replace(NOT_FOUND, kind="admin")


class RouteTable:
    """Finds the route of each request to one API. Its own endpoint comes before other paths."""

    def __init__(self, spec: ApiSpec) -> None:
        job_endpoint = _JOB_ENDPOINTS.get(spec.kind, "/").format(spec.name)
        self.endpoints = frozenset({"/predict", "/", spec.endpoint or "/", job_endpoint})
        self._takes_async = spec.jobs.takes_requests
        self._is_realtime = spec.kind == "realtime"
        self._by_endpoint = {path: _routes_by_method(spec, path) for path in self.endpoints}
        if spec.http.signature_route:
            signature = dict.fromkeys(("GET", "HEAD"), Route(_ABOUT, "signature", "query"))
            for endpoint in self.endpoints - {"/"}:
                self._by_endpoint.setdefault(f"{endpoint}/signature", signature)
        # An endpoint cannot hide the probes.
        for path in _MONITORING.keys() & self._by_endpoint.keys():
            self._by_endpoint[path] |= dict.fromkeys(("GET", "HEAD"), _MONITORING[path])
        first_segments = {path.split("/")[1] for path in self.endpoints}
        self.has_console = spec.console and "console" not in first_segments

    def find(self, request: HttpRequest, path: str) -> Route:
        """Return the route of a request to that path, which may be one to a 404 or a 405."""
        method = request.method
        if self._takes_async and (route := self._find_async(request, path)):
            return route
        if (methods := self._by_endpoint.get(path)) is not None:
            return methods.get(method) or Route(__name__, ", ".join(sorted(methods)), "query")
        is_short = len(path) <= _MAX_PATH
        found = _match(method, path, self._is_realtime, self.has_console) if is_short else None
        if found is None:
            return ADMIN_NOT_FOUND if path.startswith("/admin/") else NOT_FOUND
        return found

    def _find_async(self, request: HttpRequest, path: str) -> Route | None:
        """Return the route of an async request, or of its result, if this is one."""
        if path in self.endpoints:
            prefer = request.headers.get("prefer", "")
            is_async = not self._is_realtime or _PREFERS_ASYNC.search(prefer)
            return _ASYNC_SUBMIT if request.method == "POST" and is_async else None
        parent, _, id = path.rpartition("/")
        names_a_result = parent in self.endpoints if parent else _ASYNC_ID.fullmatch(id)
        if path in self._by_endpoint or not names_a_result:
            return None
        is_get = request.method in ("GET", "HEAD")
        return _ASYNC_RESULT if is_get else Route(__name__, "GET", "query")


def grpc_methods(proto_modules: Mapping[str, Any]) -> dict[str, GrpcMethod]:
    """Return the gRPC methods by their paths, with those of each named API's own service."""
    # These modules need NumPy and protobuf, which the supervisor must not import.
    from cortex.serve.protocols import open_inference_grpc, project_grpc, tf_serving_grpc

    methods = open_inference_grpc.METHODS | tf_serving_grpc.METHODS
    methods |= plugins.load(plugins.GRPC_METHODS)
    owners: dict[str, str] = {}
    for name, module in proto_modules.items():
        for path, method in project_grpc.methods(module).items():
            if (owner := owners.setdefault(path, name)) != name:
                raise SpecError(f"{owner} and {name} both have {path}; rename one, {SERVE_APART}")
            methods[path] = replace(method, route=replace(method.route, model=name))
    return methods


def answer(request: HttpRequest, api: Any) -> Reply:
    """Answer an unknown path, a method that the path does not take, or a CORS preflight.

    The route's action lists the methods that the path takes. It is empty for an unknown path.
    """
    route = request.route
    if not (allowed := route.action):
        paths = [f"/{each.spec.name}/predict" for each in api.served]
        raise HTTPError(404, f"not found; POST to {', '.join(paths) if paths[1:] else '/predict'}")
    reply = Reply(api.spec.http.preflight_status, b"", "text/plain")
    if request.method != "OPTIONS" or not route.has_cors:
        reply = refusal(HTTPError(405, f"method not allowed; use {allowed}"), request)
    adds_options = route.has_cors and "OPTIONS" not in allowed
    reply.headers.append(("Allow", f"{allowed}, OPTIONS" if adds_options else allowed))
    return reply


def _routes_by_method(spec: ApiSpec, path: str) -> dict[str, Route]:
    """Return the route of each method on one of the API's own endpoints."""
    routes = dict.fromkeys(("GET", "HEAD"), Route(_ABOUT, "summary", "query"))
    routes["OPTIONS"] = Route(__name__, "GET, HEAD, POST", "query")
    if spec.kind in _JOB_ENDPOINTS:
        job = Route(_JOBS, "job", "query")
        return routes | dict.fromkeys(("GET", "HEAD", "POST", "DELETE"), job)
    if spec.kind != "realtime":
        return routes | {"POST": _ASYNC_SUBMIT}
    routes["POST"] = route = predict_route(spec)
    if route is not PREDICT_ROUTE and path == "/predict":
        routes["GET"] = route  # a plug-in's protocol takes its message in the query too
    return routes


@lru_cache(maxsize=1024)
def _match(method: str, path: str, is_realtime: bool, has_console: bool) -> Route | None:
    """Return the route of the first pattern that matches, or one to a 405 for a wrong method."""
    protocols = _PROTOCOL_PATHS if is_realtime else ()
    console = _CONSOLE_PATHS if has_console else ()
    for each in (*protocols, *_SERVER_PATHS, *console):
        if match := _compile(each.pattern).fullmatch(path):
            route = each.route
            if method in each.methods or (method == "HEAD" and "GET" in each.methods):
                named = {key: _decode(value) for key, value in match.groupdict().items()}
                return replace(route, pattern=each.pattern, **named)
            kind: Kind = "admin" if route.kind == "admin" else "query"
            allowed = ", ".join(each.methods)
            return Route(__name__, allowed, kind, route.refusal, has_cors=route.has_cors)
    return None


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    def group(variable: re.Match[str]) -> str:
        return ".*" if variable[1] == "rest" else f"(?P<{variable[1]}>[^/]+)"

    return re.compile(_VARIABLE.sub(group, pattern.replace(".", r"\.")), re.DOTALL)


def _decode(segment: str) -> str:
    """Return the text of a path segment, which has one character for each byte, as in WSGI."""
    return segment.encode("latin-1", "replace").decode(errors="replace")
