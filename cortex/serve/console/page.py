"""Serves the console's static files. They say nothing about the API, so they need no key."""

from functools import cache
from pathlib import Path

from cortex.core.http import Reply

_SCRIPTS = (
    "admin",
    "console",
    "dom",
    "drift",
    "jobs",
    "models",
    "plots",
    "reply",
    "request",
    "server",
)
PAGE_ROUTES = {
    "/console": ("console.html", "text/html"),
    "/console/console.css": ("console.css", "text/css"),
    **{f"/console/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def page_reply(path: str) -> Reply:
    """Return the file at a path, or a redirect that removes the path's trailing slashes.

    Every link is relative, so that the page works below a proxy's prefix.
    """
    route = path.rstrip("/")
    if slashes := len(path) - len(route):
        above = "../" * min(slashes, 10) + route.rpartition("/")[2]
        return Reply(308, b"", "text/plain", [("Location", above)])
    name, kind = PAGE_ROUTES[route]
    headers = [
        ("Content-Security-Policy", _POLICY),
        ("X-Content-Type-Options", "nosniff"),
        ("Cache-Control", "no-cache"),
    ]
    return Reply(200, _read(name), f"{kind}; charset=utf-8", headers)


@cache
def _read(name: str) -> bytes:
    return (Path(__file__).with_name("static") / name).read_bytes()
