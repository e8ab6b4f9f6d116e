"""Which protocol a path belongs to. The supervisor asks too, so no protocol's code is loaded."""

import re
from functools import cache, lru_cache

from msgspec.structs import replace

from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.head import Head, Kind, Path, Route
from cortex.serve.protocols.open_inference import paths as open_inference
from cortex.serve.protocols.seldon import paths as seldon
from cortex.serve.protocols.tf_serving import paths as tf_serving

PATHS = (*open_inference.PATHS, *tf_serving.PATHS, *seldon.PATHS)
TOPS = sorted({path.pattern.split("/")[1] for path in PATHS})

_PREDICT = Route("cortex.predict", "predict", "call")
_JOBS = Route("cortex.jobs", "job", "query")
_ACCEPT, _RESULT = Route("cortex.later", "accept", "query"), Route("cortex.later", "get", "query")
_OPERATOR_PATHS = {"batch": "/batch/{}", "task": "/tasks/{}"}
_PREFERS_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
_JOB_METHODS = ("GET", "HEAD", "POST", "DELETE")
_ID = re.compile(r"[0-9A-Fa-f]{32}")
_VARIABLE = re.compile(r"\{(\w+)\}")
_MAX_PATH = 1024


class Routes:
    """The paths of an API. Its own endpoint comes before any protocol's."""

    def __init__(self, spec: ApiSpec) -> None:
        operators = _OPERATOR_PATHS.get(spec.kind, "/").format(spec.name)
        self.predictions = frozenset({"/predict", "/", spec.endpoint or "/", operators})
        self.takes_jobs = spec.kind in _OPERATOR_PATHS
        self.takes_requests = spec.jobs.takes_requests
        self._is_realtime = spec.kind == "realtime"
        below = {f"{route}/signature" for route in self.predictions - {"/"}} - self.predictions
        self.signatures = frozenset(below if spec.dialect.signature_route else ())
        self._own = self.predictions | self.signatures
        tops = {route.split("/")[1] for route in self.predictions}
        self.has_console = spec.console and "console" not in tops
        self._is_seldon = spec.protocols.predict == "seldon"

    def __contains__(self, head: Head) -> bool:
        """Whether pages that are allowed may call it."""
        return head.route in self._own or bool(head.found and head.found.kind != "admin")

    def find(self, head: Head) -> Route | None:
        """None for what the Flask app answers by itself."""
        if self.takes_requests and (later := self._later(head)):
            return later
        if not self._is_realtime:
            is_asked = head.route in self.predictions and head.method in _JOB_METHODS
            return _JOBS if self.takes_jobs and is_asked else None
        if head.route not in self._own:
            return _find(head.method, head.route) if len(head.route) <= _MAX_PATH else None
        if self._is_seldon and head.route in self.predictions:
            is_get = head.method == "GET" and head.route == "/predict"
            return seldon.PREDICT if is_get or head.method == "POST" else None
        return _PREDICT if head.method == "POST" and head.route in self.predictions else None

    def _later(self, head: Head) -> Route | None:
        if head.route in self._own:
            is_wanted = not self._is_realtime or _PREFERS_ASYNC.search(head.header("PREFER") or "")
            return _ACCEPT if head.method == "POST" and is_wanted else None
        above, _, id = head.route.rpartition("/")
        if not (above in self.predictions if above else _ID.fullmatch(id)):
            return None
        return _RESULT if head.method in ("GET", "HEAD") else Route("methods", "GET", "query")


@lru_cache(maxsize=1024)
def _find(method: str, path: str) -> Route | None:
    for each in PATHS:
        if match := _expression(each).fullmatch(path):
            if method in each.methods or (method == "HEAD" and "GET" in each.methods):
                named = {key: _text(value) for key, value in match.groupdict().items()}
                return replace(each.route, pattern=each.pattern, **named)
            allowed = ", ".join(each.methods)
            kind: Kind = "admin" if each.route.kind == "admin" else "query"
            return Route("methods", allowed, kind, refusal=each.route.refusal)
    return None


@cache
def _expression(path: Path) -> re.Pattern[str]:
    def group(variable: re.Match[str]) -> str:
        return ".*" if variable[1] == "rest" else f"(?P<{variable[1]}>[^/]+)"

    return re.compile(_VARIABLE.sub(group, path.pattern.replace(".", r"\.")), re.DOTALL)


def _text(wsgi: str) -> str:
    return wsgi.encode("latin-1", "replace").decode(errors="replace")
