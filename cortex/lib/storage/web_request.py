"""One GET of a web URL: its redirects, and its faults as StorageErrors.

No library's message is passed on, as they quote the URL with its secrets.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import requests
import urllib3

from cortex import __version__
from cortex.lib.errors import AccessDenied, NotInStorage, StorageError, StorageUnavailable
from cortex.lib.storage import urls
from cortex.lib.storage.download import RateLimits, causes, certificate_fault, is_transient

MAX_REDIRECTS = 10
TIMEOUTS = (5.0, 20.0)  # to connect, and between two pieces of the answer

_HEADERS = {
    "Accept-Encoding": "identity",  # sizes and ranges count encoded bytes
    "User-Agent": f"cortex-serve/{__version__}",
}


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Redirects are left to `_follow`, which checks each before anything is sent."""


@contextmanager
def get(url: str, span: range | None, limits: RateLimits) -> Iterator[requests.Response]:
    """A 200, or with `span` also a 206 or 416. Faults in reading its body are explained too."""
    if problem := urls.problem(url):
        raise StorageError(problem)
    server = urlsplit(url).netloc.rpartition("@")[2]
    limits.check(server, urls.shown(url))
    headers = _HEADERS | ({"Range": f"bytes={span[0]}-{span[-1]}"} if span else {})
    # A session is not safe to share among threads, and a handshake is little beside a part.
    with _explained(url), _Session() as session, _follow(session, url, headers) as response:
        if response.status_code == 429:
            limits.note(server, response.headers)
        if response.status_code not in ((200, 206, 416) if span else (200,)):
            raise _refusal(urls.shown(url), response.status_code)
        response.raw.enforce_content_length = True  # the default only since urllib3 2
        yield response


def _follow(session: requests.Session, url: str, headers: dict[str, str]) -> requests.Response:
    first, place = urlsplit(url), url
    login = unquote_to_bytes(first.username or ""), unquote_to_bytes(first.password or "")
    for _ in range(MAX_REDIRECTS + 1):
        at = urlsplit(place)
        is_home = (at.scheme, at.hostname, at.port) == (first.scheme, first.hostname, first.port)
        response = session.get(
            place,
            headers=headers,
            auth=requests.auth.HTTPBasicAuth(*login) if is_home and any(login) else None,
            # Plain http is for this machine, and a proxy would take it elsewhere.
            proxies={"no_proxy": at.hostname or ""} if at.scheme == "http" else None,
            stream=True,
            timeout=TIMEOUTS,
        )
        if not response.is_redirect:
            return response
        response.close()
        place = urljoin(place, response.headers["Location"].encode("latin-1").decode())
        is_allowed = urls.scheme(place) in ("https", at.scheme)
        if not is_allowed or urls.problem(place):
            raise StorageError(
                f"{urls.shown(url)} redirects to {urls.shown(place)!a}, which is not followed; "
                "use a URL that stays on https://"
            )
    raise StorageError(
        f"{urls.shown(url)} redirects more than {MAX_REDIRECTS} times; use the file's own URL"
    )


def _refusal(shown: str, status: int) -> StorageError:
    if status in (404, 410):
        return NotInStorage(f"{shown} does not exist ({status}); check the URL")
    if status in (401, 403):
        return AccessDenied(
            f"{shown}: access denied ({status}); check the URL's credentials, "
            "and sign it again if it has expired"
        )
    if is_transient(status):
        return StorageUnavailable(f"{shown}: the server answered {status}; try later")
    return StorageError(f"{shown}: expected a file, got the status {status}; check the URL")


@contextmanager
def _explained(url: str) -> Iterator[None]:
    shown = urls.shown(url)
    try:
        yield
    except ValueError as error:
        if fault := certificate_fault(error):
            raise _distrust(shown, fault) from None
        raise StorageError(
            f"{shown}: the URL, a proxy's or the server's answer is malformed "
            f"({type(error).__name__}); check the URL and HTTPS_PROXY"
        ) from None
    except (OSError, urllib3.exceptions.HTTPError) as error:
        if fault := certificate_fault(error):
            raise _distrust(shown, fault) from None
        if "CA certificate bundle" in str(error):
            raise _distrust(shown, "the file of trusted certificates does not exist") from None
        *_, root = causes(error)
        raise StorageUnavailable(
            f"{shown}: the connection failed ({type(root).__name__}); check the URL and the network"
        ) from None


def _distrust(shown: str, fault: str) -> StorageError:
    return StorageError(
        f"{shown}: cannot verify the server's certificate ({fault}); if it comes from a private "
        "authority, set REQUESTS_CA_BUNDLE to a PEM file with that authority's certificate"
    )
