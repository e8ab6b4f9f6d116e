"""Decides who may call the server: API keys, allowed hosts, and CORS."""

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from cortex.config.spec import ApiSpec
from cortex.core.http import HttpRequest
from cortex.lib.errors import Forbidden, SpecError, Unauthorised
from cortex.lib.wording import quote

API_KEYS, ADMIN_KEY = "CORTEX_API_KEYS", "CORTEX_ADMIN_KEY"
ALLOWED_HOSTS = "CORTEX_ALLOWED_HOSTS"
_MAX_KEYS = 100

_KEYLESS_KINDS = ("probe", "metrics", "page")
_NO_HOSTS: frozenset[str] = frozenset()
_MAX_HOST = 300
_HOST = re.compile(r"(\[.*\]|.*?)\.?(:[0-9]*)?", re.DOTALL)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_HEADER_NAMES = re.compile(r"[A-Za-z0-9_.*, -]{1,2000}")
_EXPOSED_HEADERS = (
    "Content-Length, Content-Range, Retry-After, Server-Timing, X-Model-Version, X-Request-Id"
)


class Access:
    """Checks a request's keys, host and origin. Each check raises HTTPError."""

    def __init__(
        self, environ: Mapping[str, str], on_loopback: bool, hosts: Collection[str]
    ) -> None:
        self.keys = self._admin = None
        if API_KEYS in environ:
            listed = (key.strip() for key in re.split(r"[,\r\n]", strip_secret(environ[API_KEYS])))
            self.keys = Keys(API_KEYS, list(filter(None, listed)))
        if ADMIN_KEY in environ:
            key = strip_secret(environ[ADMIN_KEY])
            self._admin = Keys(ADMIN_KEY, [key] if key else [])
        self._on_loopback = on_loopback
        self._hosts = frozenset(map(_host_name, hosts))

    def check(self, request: HttpRequest, spec: ApiSpec) -> None:
        """Refuse a request whose caller may not use its route. A probe is open to all."""
        kind, headers = request.route.kind, request.headers
        if self._on_loopback:
            # A request is local unless its Host is a name that the user has allowed for a proxy.
            host = (headers.get("host") or "localhost")[:_MAX_HOST]
            if _is_allowed_host(host, _NO_HOSTS):
                request.is_local = True
            else:
                request.is_local = not _is_allowed_host(host, self._hosts)
                if kind != "probe":
                    self.check_host(request)
            if kind not in _KEYLESS_KINDS and ("origin" in headers or "sec-fetch-site" in headers):
                _check_origin(request, _allowed_origins(spec, request))
        if kind == "admin":
            self._check_admin(request)
        elif self.keys and kind not in _KEYLESS_KINDS and request.method != "OPTIONS":
            self.keys.check(request)  # a browser sends no key with its preflight

    def check_host(self, request: HttpRequest) -> None:
        """On loopback, refuse a name that a web page may have pointed at this machine."""
        host = request.headers.get("host") if self._on_loopback else None
        is_foreign = host and not _is_allowed_host(host[:_MAX_HOST], self._hosts)
        if is_foreign and not _is_proxied_program(request):
            raise Forbidden(
                f"the Host {quote(host)} is not this machine; behind a proxy, "
                f"give that name in {ALLOWED_HOSTS} or with --allow-host"
            )

    def _check_admin(self, request: HttpRequest) -> None:
        if self._admin is None:
            raise Forbidden(f"routes that change the server are off; {ADMIN_KEY} turns them on")
        origin = request.headers.get("origin")
        if origin and not _is_same_origin(origin.lower(), request.headers.get("host")):
            raise Forbidden("no other site's page may change the server")
        self._admin.check(request)


class Keys:
    """Holds secret keys as digests, so that timing reveals nothing, not even a key's length."""

    def __init__(self, variable: str, keys: Collection[str]) -> None:
        if not keys:
            raise SpecError(f"{variable} is set but empty; put a key in it, or unset it")
        if len(keys) > _MAX_KEYS:
            raise SpecError(f"{variable} has more than {_MAX_KEYS} keys")
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    def check(self, request: HttpRequest) -> None:
        """Raise Unauthorised unless the request has one of the keys."""
        scheme, _, token = (request.headers.get("authorization") or "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else None
        given = [key for key in (bearer, request.headers.get("x-api-key")) if key]
        if not given:
            raise Unauthorised(
                'a key is needed; send "Authorization: Bearer KEY" or "X-API-Key: KEY"'
            )
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in given]
        if not sum(hmac.compare_digest(one, other) for one in digests for other in self._digests):
            raise Unauthorised("the key is wrong")


def _allowed_origins(spec: ApiSpec, request: HttpRequest) -> tuple[str, ...]:
    """Return the origins whose pages may make this request.

    Projects from other servers allow every origin by default. That is kept in a deployment, but
    on loopback it would let any site that a developer visits call the model.
    """
    return spec.cors_origins if spec.has_listed_origins or not request.is_local else ()


def cors_headers(spec: ApiSpec, request: HttpRequest) -> list[tuple[str, str]]:
    """Return the CORS headers for any reply, including a preflight's and an error's."""
    if not (origins := _allowed_origins(spec, request)):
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
    methods = "GET, POST, OPTIONS" + (", DELETE" if spec.kind in ("batch", "task") else "")
    headers += [
        ("Access-Control-Allow-Headers", allowed),
        ("Access-Control-Allow-Methods", methods),
        ("Access-Control-Expose-Headers", _EXPOSED_HEADERS),
        ("Access-Control-Max-Age", str(spec.http.cors_max_age)),
    ]
    if spec.http.cors_credentials:
        headers.append(("Access-Control-Allow-Credentials", "true"))
    return headers


def _check_origin(request: HttpRequest, allowed: Collection[str]) -> None:
    """Refuse work that another site's page asks for, unless that site is `allowed`."""
    headers = request.headers
    origin = headers.get("origin")
    if request.method in _SAFE_METHODS:
        if request.route.kind != "call":  # some protocols predict on a GET too
            return
        if not origin and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            origin = "null"  # an <img> or a link sends no Origin
    if not origin or "*" in allowed or origin.lower() in allowed:
        return
    if not _is_same_origin(origin.lower(), headers.get("host")):
        raise Forbidden(f"pages of {quote(origin)} may not call this API; see cors.origins")


def strip_secret(value: str) -> str:
    """Remove the byte order mark and line end that a secret mounted from a file may have."""
    return value.removeprefix("\ufeff").strip()


def _is_proxied_program(request: HttpRequest) -> bool:
    """Tell whether a proxy has passed on a call that no page can have made.

    A page can forge a proxy's headers, but its browser adds an Origin to every POST.
    """
    is_forwarded = request.headers.get("x-forwarded-for") or request.headers.get("forwarded")
    return bool(is_forwarded) and request.method == "POST" and "origin" not in request.headers


def _is_same_origin(origin: str, host: str | None) -> bool:
    return host is not None and origin in (f"http://{host.lower()}", f"https://{host.lower()}")


def _host_name(host: str) -> str:
    """Return a Host header in lower case, without its port, brackets or final dot."""
    match = _HOST.fullmatch(host.strip().lower())
    assert match is not None
    return match[1].strip("[]")


@lru_cache(maxsize=64)
def _is_allowed_host(host: str, allowed: frozenset[str]) -> bool:
    """Tell whether a Host header is allowed on loopback.

    A page can point a DNS name of its own at this machine, but not an address or localhost.
    """
    name = _host_name(host)
    if name in allowed or "*" in allowed or name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
