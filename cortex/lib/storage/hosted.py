"""Read-only storage in a service that an fsspec library reaches: its limits and its errors."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from msgspec import Struct

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
)
from cortex.lib.storage import urls
from cortex.lib.storage.base import Entry
from cortex.lib.storage.download import (
    PART_BYTES,
    RateLimits,
    causes,
    certificate_fault,
    is_transient,
    retried,
    within,
)
from cortex.lib.wording import one_line

T = TypeVar("T")

STAT_SECONDS = 45.0
WALK_SECONDS = 120.0
READ_SECONDS = 600.0  # for one part, while others share the line

# By name, as the libraries are optional: of aiohttp, Azure, httpx, google-auth and requests.
_BROKEN_CONNECTION = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "IncompleteReadError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
    "TransportError",
}
_NO_CREDENTIALS = {"ClientAuthenticationError", "GoogleAuthError"}


class Blob(Struct, frozen=True):
    path: str  # its URL without the scheme
    size: int
    tag: str
    modified: float = 0.0


class Service(Protocol):
    """Gives the present state, and may raise whatever its library does."""

    name: str
    access_advice: str

    def origin(self) -> str:
        """The endpoint and account, with no secret, and with no call to them."""

    def stat(self, path: str) -> Blob | None:
        """None, or FileNotFoundError, if it is not a file."""

    def below(self, path: str) -> list[Blob]:
        """At least the files below the folder `path`."""

    def read(self, blob: Blob, start: int, stop: int) -> bytes | None:
        """None if the content with that tag is gone."""


class HostedStorage:
    def __init__(self, service: Service, sleep: Callable[[float], object] = time.sleep) -> None:
        self._service = service
        self._sleep = sleep
        self._limits = RateLimits()

    def origin(self) -> str:
        return self._service.origin()

    def stat(self, url: str) -> Entry:
        blob = None
        if urls.split(url)[1] and not url.endswith("/"):
            blob = self._look(url, STAT_SECONDS, self._service.stat)
        if blob is None:
            raise NotInStorage(f"{urls.shown(url)} is not a file; check the path")
        return Entry(urls.basename(url), url, blob.size, blob.tag, blob.modified)

    def walk(self, url: str) -> Iterator[Entry]:
        prefix = _path(url) + "/"
        for blob in self._look(url, WALK_SECONDS, self._service.below):
            if blob.path.startswith(prefix) and not blob.path.endswith("/"):
                name = blob.path.removeprefix(prefix).lstrip("/")
                place = f"{urls.scheme(url)}://{blob.path}"
                yield Entry(name, place, blob.size, blob.tag, blob.modified)

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop, entry.size)
        for at in range(start, stop, PART_BYTES):
            yield self._part(entry, at, min(at + PART_BYTES, stop))

    def write(self, url: str, data: bytes) -> None:
        raise StorageError(
            f"{urls.shown(url)}: {urls.scheme(url)}:// is read-only; use a local path or s3://"
        )

    def _part(self, entry: Entry, start: int, stop: int) -> bytes:
        blob, shown = Blob(_path(entry.url), entry.size, entry.tag), urls.shown(entry.url)
        try:
            data = self._call(
                entry.url, READ_SECONDS, lambda: self._service.read(blob, start, stop)
            )
        except NotInStorage:
            data = None
        if data is None:
            raise ObjectChanged(f"{shown} changed while it was being read")
        if len(data) != stop - start:
            raise StorageError(
                f"{shown}: expected {stop - start:,} bytes, got {len(data):,}; "
                "if it is stored with a Content-Encoding, upload it without one"
            )
        return data

    def _look(self, url: str, seconds: float, look: Callable[[str], T]) -> T:
        def attempt() -> T:
            return self._call(url, None, lambda: look(_path(url)))

        # The limit is for all tries together.
        return self._call(url, seconds, lambda: retried(attempt, self._sleep))

    def _call(self, url: str, seconds: float | None, call: Callable[[], T]) -> T:
        self._limits.check(self._service.name, urls.shown(url))
        try:
            return call() if seconds is None else within(seconds, call)
        except StorageError:
            raise
        except Exception as error:  # the libraries' errors have no other base in common
            if _status(error) == 429:
                headers = getattr(getattr(error, "response", None), "headers", {})
                self._limits.note(self._service.name, headers)
            raise _explained(error, urls.shown(url), self._service) from None


def _path(url: str) -> str:
    return url.partition("://")[2].rstrip("/")


def _explained(error: Exception, shown: str, service: Service) -> StorageError:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    status, place = _status(error), f"{service.name} at {service.origin()}"
    if fault := certificate_fault(error):
        return StorageError(
            f"{shown}: cannot verify the certificate of {place} ({fault}); if it comes from a "
            "private authority, set SSL_CERT_FILE to a PEM file with that authority's certificate"
        )
    if isinstance(error, FileNotFoundError) or status == 404:
        return NotInStorage(f"{shown} does not exist in {place}; check the path")
    if status in (412, 416):
        return ObjectChanged(f"{shown} changed while it was being read")
    if is_transient(status):
        return StorageUnavailable(f"{shown}: {place} answered {status}; try later")
    if kinds & _BROKEN_CONNECTION:
        return StorageUnavailable(
            f"{shown}: cannot reach {place} ({type(error).__name__}); check the network"
        )
    said = re.sub(r"https?://\S+", lambda match: urls.shown(match[0]), one_line(str(error)))
    if isinstance(error, PermissionError) or status in (401, 403) or kinds & _NO_CREDENTIALS:
        reason = f" ({said})" if said else ""
        return AccessDenied(f"{shown}: access denied by {place}{reason}; {service.access_advice}")
    return StorageError(f"{shown}: {type(error).__name__}: {said}; check the path and settings")


def _status(error: Exception) -> int:
    for cause in causes(error):
        for holder in (cause, getattr(cause, "response", None)):
            for name in ("status_code", "code"):
                if isinstance(status := getattr(holder, name, None), int):
                    return status
    return 0
