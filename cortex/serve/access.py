"""Who may do what."""

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from cortex.lib.errors import Forbidden, SpecError, Unauthorised
from cortex.lib.wording import quote
from cortex.serve.head import Head

API_KEYS, ADMIN_KEY = "CORTEX_API_KEYS", "CORTEX_ADMIN_KEY"
ALLOWED_HOSTS = "CORTEX_ALLOWED_HOSTS"
MAX_KEYS = 100

_MAX_HOST = 300
_HOST = re.compile(r"(\[.*\]|.*?)\.?(:[0-9]*)?", re.DOTALL)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Keys:
    """Held and compared as digests, so that time tells nothing of a key, not even its length."""

    def __init__(self, variable: str, keys: Collection[str]) -> None:
        if not keys:
            raise SpecError(f"{variable} is set but empty; put a key in it, or unset it")
        if len(keys) > MAX_KEYS:
            raise SpecError(f"{variable} has more than {MAX_KEYS} keys")
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    def check(self, head: Head) -> None:
        scheme, _, token = (head.header("AUTHORIZATION") or "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else None
        given = [key for key in (bearer, head.header("X_API_KEY")) if key]
        if not given:
            raise Unauthorised(
                'a key is needed; send "Authorization: Bearer KEY" or "X-API-Key: KEY"'
            )
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in given]
        if not sum(hmac.compare_digest(one, other) for one in digests for other in self._digests):
            raise Unauthorised("the key is wrong")


class Access:
    """Each check raises HTTPError."""

    def __init__(
        self, environ: Mapping[str, str], on_loopback: bool, hosts: Collection[str]
    ) -> None:
        self.keys = self._admin = None
        if API_KEYS in environ:
            listed = (key.strip() for key in re.split(r"[,\r\n]", _tidy(environ[API_KEYS])))
            self.keys = Keys(API_KEYS, list(filter(None, listed)))
        if ADMIN_KEY in environ:
            key = _tidy(environ[ADMIN_KEY])
            self._admin = Keys(ADMIN_KEY, [key] if key else [])
        self._on_loopback = on_loopback
        self._hosts = frozenset(map(_host_name, hosts))

    def is_local(self, head: Head) -> bool:
        """Tell whether a request came to loopback other than by the allowed name of a proxy."""
        if not (self._on_loopback and self._hosts):
            return self._on_loopback
        host = (head.header("HOST") or "localhost")[:_MAX_HOST]
        return _is_served(host, frozenset()) or not _is_served(host, self._hosts)

    def check_host(self, head: Head) -> None:
        """On loopback, refuse a name that a web page may have pointed at this machine."""
        host = head.header("HOST") if self._on_loopback else None
        if host and not _is_served(host[:_MAX_HOST], self._hosts) and not _is_proxied_program(head):
            raise Forbidden(
                f"the Host {quote(host)} is not this machine; behind a proxy, "
                f"give that name in {ALLOWED_HOSTS} or with --allow-host"
            )

    def check_origin(self, head: Head, allowed: Collection[str]) -> None:
        """On loopback, refuse work that another site's page asks for, unless it is `allowed`."""
        if not self._on_loopback or "*" in allowed:
            return
        origin = head.header("ORIGIN")
        if head.method in _SAFE_METHODS:
            if not head.found or head.found.kind != "call":  # Seldon predicts on a GET too
                return
            if not origin and head.header("SEC_FETCH_SITE") in ("cross-site", "same-site"):
                origin = "null"  # an <img> or a link names none
        if not origin or origin.lower() in allowed or _is_own(origin.lower(), head.header("HOST")):
            return
        raise Forbidden(f"pages of {quote(origin)} may not call this API; see cors.origins")

    def check_caller(self, head: Head) -> None:
        if self.keys and head.method != "OPTIONS":  # a browser sends no key with its preflight
            self.keys.check(head)

    def check_admin(self, head: Head) -> None:
        if self._admin is None:
            raise Forbidden(f"routes that change the server are off; {ADMIN_KEY} turns them on")
        if (origin := head.header("ORIGIN")) and not _is_own(origin.lower(), head.header("HOST")):
            raise Forbidden("no other site's page may change the server")
        self._admin.check(head)


def require_ascii_keys(environ: Mapping[str, str]) -> None:
    for variable in (API_KEYS, ADMIN_KEY):
        if not _tidy(environ.get(variable, "")).isascii():
            raise SpecError(f"{variable}: granian reads only ASCII headers, so use ASCII keys")


def _tidy(value: str) -> str:
    """A secret that is mounted from a file keeps that file's byte order mark and line end."""
    return value.removeprefix("\ufeff").strip()


def _is_proxied_program(head: Head) -> bool:
    """Tell whether a proxy has passed on a call that no page can have made.

    A page can forge a proxy's headers, but its browser adds an Origin to every POST.
    """
    is_forwarded = head.header("X_FORWARDED_FOR") or head.header("FORWARDED")
    return bool(is_forwarded) and head.method == "POST" and head.header("ORIGIN") is None


def _is_own(origin: str, host: str | None) -> bool:
    return host is not None and origin in (f"http://{host.lower()}", f"https://{host.lower()}")


def _host_name(host: str) -> str:
    match = _HOST.fullmatch(host.strip().lower())
    assert match is not None
    return match[1].strip("[]")


@lru_cache(maxsize=64)
def _is_served(host: str, allowed: frozenset[str]) -> bool:
    """A page can point a name of its own at this machine, but not an address or localhost."""
    name = _host_name(host)
    if name in allowed or "*" in allowed or name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
