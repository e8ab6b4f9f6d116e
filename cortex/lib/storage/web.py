"""Read-only storage on a web server, where each URL is one file or archive.

A check for changes is a GET of the first byte. What follows depends on the reply's headers:

- With a size and a validator (ETag or Last-Modified), those identify the file.
- Without a size, or with a gzipped body, the file is read through for its size and hash. It is
  hashed again when its validator changes.
- Without a validator, it is hashed again when its size changes, and otherwise every 10 minutes.

No library's error message is passed on, as those quote the URL with its secrets.
"""

import gzip
import hashlib
import io
import re
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from datetime import timezone
from email.utils import parsedate_to_datetime
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import requests
import urllib3
from msgspec import Struct

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
    causes,
)
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.download import RateLimits, certificate_fault, is_transient, with_retries
from cortex.lib.storage.stores import CHUNK_BYTES, Entry
from cortex.lib.wording import format_size, quote
from cortex.version import __version__

REHASH_SECONDS = 600
MAX_HASHED_BYTES = 100 * 1000**3  # A body of no stated length may have no end.
MAX_REDIRECTS = 10
TIMEOUTS = (5.0, 20.0)  # to connect, and between two pieces of the reply

_HASH_TAG = "sha256:"  # begins the tag of a file that is identified by its hash
_CONTENT_RANGE = re.compile(r"(?i)bytes[ =]([0-9]{1,19})-[0-9]+/([0-9]{1,19})")
_GZIP_MAGIC = b"\x1f\x8b"


class _HashedFile(Struct, frozen=True):
    """Holds the result of reading a file through, and what its headers said at that time."""

    entry: Entry
    validator_and_size: tuple[str, int | None]
    hashed_at: float


class WebStorage:
    """Reads https:// URLs, and http:// URLs on this machine."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._limits = RateLimits()
        # By URL. Threads share these with no lock, as a lost race only costs a request.
        self._hashed: dict[str, _HashedFile] = {}
        self._has_ranges: dict[str, bool] = {}

    def origin(self) -> str:
        return "web"  # The URL names the host.

    def stat(self, url: str) -> Entry:
        return with_retries(lambda: self._stat(url))

    def walk(self, url: str) -> Iterator[Entry]:
        raise NotInStorage(
            f"{urls.shown(url)}: an https URL names one file or archive, not a folder; "
            "pack the folder as a .zip or .tar.gz"
        )

    def has_ranges(self, entry: Entry) -> bool:
        """Return whether a part of the file can be read without all that comes before it."""
        return self._has_ranges.get(entry.url, False) and not entry.tag.startswith(_HASH_TAG)

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop, entry.size)
        read = self._read_hashed if entry.tag.startswith(_HASH_TAG) else self._read_range
        try:
            while start < stop:  # A server may limit the size of its ranges.
                start = yield from read(entry, start, stop)
        except NotInStorage:
            raise _changed(entry) from None

    def write(self, url: str, data: bytes) -> None:
        raise StorageError(f"{urls.shown(url)}: https:// is read-only; use a local path or s3://")

    def _stat(self, url: str) -> Entry:
        with self._get(url, range(1)) as reply:  # Not HEAD, as a presigned URL allows only GET.
            # An empty file has no first byte, and some ranges do not give the file's size.
            is_usable = reply.status == 200 or reply.size is not None
            self._has_ranges[url] = is_usable and reply.status == 206
            if is_usable:
                reply.refuse_html()
        if not is_usable:
            with self._get(url) as reply:
                reply.refuse_html()
        # A file that was hashed once is always hashed, or its tag could change with no new content.
        if known := self._hashed.get(url):
            is_fresh = reply.validator or self._clock() < known.hashed_at + REHASH_SECONDS
            if is_fresh and known.validator_and_size == (reply.validator, reply.size):
                return known.entry
        elif reply.validator and reply.size is not None:
            return Entry(urls.basename(url), url, reply.size, reply.tag, reply.modified)
        else:
            missing = "size" if reply.validator else "ETag or usable Last-Modified"
            logger.info("%s has no %s; reading it through to identify it", urls.shown(url), missing)
        entry = self._hash(url)
        self._hashed[url] = _HashedFile(entry, (reply.validator, reply.size), self._clock())
        return entry

    def _hash(self, url: str) -> Entry:
        digest, size = hashlib.sha256(), 0
        with self._get(url) as reply:
            for chunk in reply.chunks():
                digest.update(chunk)
                if (size := size + len(chunk)) > MAX_HASHED_BYTES:
                    raise StorageError(
                        f"{urls.shown(url)} goes on past {format_size(MAX_HASHED_BYTES)}; "
                        "serve it with a Content-Length and an ETag"
                    )
        return Entry(urls.basename(url), url, size, _HASH_TAG + digest.hexdigest(), reply.modified)

    def _read_range(self, entry: Entry, start: int, stop: int) -> Generator[bytes, None, int]:
        """Yield the bytes that one request brings, and return the position after them."""
        is_range = stop - start < entry.size or self.has_ranges(entry)
        with self._get(entry.url, range(start, stop) if is_range else None) as reply:
            # If-Match would not do: servers ignore it, and it fails for weak ETags.
            if (
                reply.status == 416
                or reply.tag != entry.tag
                or reply.size not in (entry.size, None)
            ):
                raise _changed(entry)
            if reply.start > start or (reply.status == 206 and reply.size is None):
                raise StorageError(
                    f"{urls.shown(entry.url)}: the server did not send the range asked for"
                )
            at = reply.start
            for chunk in reply.chunks():
                if piece := chunk[max(start - at, 0) : stop - at]:
                    yield piece
                if (at := at + len(chunk)) >= stop:
                    return stop
        if reply.status == 206 and at > start:
            return at
        raise StorageUnavailable(f"{urls.shown(entry.url)}: the answer broke off; try later")

    def _read_hashed(self, entry: Entry, start: int, stop: int) -> Generator[bytes, None, int]:
        """Yield a range from a GET of the whole file. The last piece waits for the hash's check."""
        digest, at, last_piece = hashlib.sha256(), 0, b""
        with self._get(entry.url) as reply:
            for chunk in reply.chunks():
                digest.update(chunk)
                if piece := chunk[max(start - at, 0) : max(stop - at, 0)]:
                    yield last_piece
                    last_piece = piece
                if (at := at + len(chunk)) > entry.size:
                    break
        if _HASH_TAG + digest.hexdigest() != entry.tag:
            self._hashed.pop(entry.url, None)
            raise _changed(entry)
        yield last_piece
        return stop

    @contextmanager
    def _get(self, url: str, span: range | None = None) -> Iterator["_FileResponse"]:
        """Yield the reply to a GET: a 200, or with `span` also a 206 or 416."""
        if problem := urls.problem(url):
            raise StorageError(problem)
        server = urlsplit(url).netloc.rpartition("@")[2]
        self._limits.check(server, urls.shown(url))
        # Sizes and ranges count encoded bytes, so ask for no encoding.
        headers = {"Accept-Encoding": "identity", "User-Agent": f"cortex-serve/{__version__}"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[-1]}"
        # Threads cannot share a session, and a handshake costs little beside a 16 MiB range.
        with (
            _translate_errors(urls.shown(url)),
            _SessionWithoutRedirects() as session,
            _follow_redirects(session, url, headers) as response,
        ):
            if response.status_code == 429:
                self._limits.note(server, response.headers)
            if response.status_code not in ((200, 206, 416) if span else (200,)):
                raise _status_error(urls.shown(url), response.status_code)
            yield _FileResponse(url, response)


class _FileResponse:
    """Wraps the reply to a GET: what its headers say about the file, and the file's bytes."""

    def __init__(self, url: str, response: requests.Response) -> None:
        self._url = url
        self._headers = headers = response.headers
        self._raw = response.raw
        self._raw.enforce_content_length = True  # the default only since urllib3 2
        self._raw.auto_close = False  # BufferedReader takes a closed stream for an error.
        self._encoding = headers.get("Content-Encoding", "").strip().lower() or "identity"
        self.status = response.status_code
        self.modified = _timestamp(headers.get("Last-Modified", ""))

        # This changes when the file does. It is empty if the server gives nothing that would.
        self.validator = headers.get("ETag", "")
        # A file may change again within a second, and some servers always give the present time.
        is_old = self.modified and abs(_timestamp(headers.get("Date", "")) - self.modified) > 1
        if is_old and (not self.validator or self.validator.startswith("W/")):
            self.validator += f"@{self.modified:.0f}"
        self.tag = f"http:{self.validator}"

        self.start = 0  # where in the file the body starts
        self.size: int | None = None  # the whole file's size, if the headers give it
        if self._encoding == "identity":
            content_range = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
            length = re.fullmatch(r"[0-9]{1,19}", headers.get("Content-Length", ""))
            if self.status == 206 and content_range:
                self.start, self.size = int(content_range[1]), int(content_range[2])
            elif self.status == 200 and length and "Transfer-Encoding" not in headers:
                self.size = int(length[0])

    def refuse_html(self) -> None:
        """Raise StorageError if this is a web page, such as a login form. It may read the body."""
        is_labelled = self._headers.get("Content-Type", "").lower().startswith("text/html")
        if is_labelled and next(self.chunks(), b"").lstrip().startswith(b"<"):
            raise StorageError(
                f"{urls.shown(self._url)} is a web page, not a model; use the link that downloads "
                "the file, and one that needs no login"
            )

    def chunks(self) -> Iterator[bytes]:
        """Yield the body, without any gzip encoding that the server added to the file.

        urllib3's decoder would not notice a cut stream, and would unpack a .tar.gz itself.
        """
        shown = urls.shown(self._url)
        if self._encoding not in ("identity", "gzip", "x-gzip"):
            raise StorageError(
                f"{shown} comes with the Content-Encoding {quote(self._encoding)}; "
                "serve it as it is, or with gzip"
            )
        body = io.BufferedReader(self._raw, CHUNK_BYTES)
        try:
            stream = gzip.GzipFile(fileobj=body) if self._has_added_gzip(body) else body
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
        except EOFError:
            raise ConnectionAbortedError from None
        except (gzip.BadGzipFile, zlib.error):
            raise StorageError(
                f"{shown} is not the gzip that its Content-Encoding says; correct that header"
            ) from None

    def _has_added_gzip(self, body: io.BufferedReader) -> bool:
        if self._encoding == "identity":
            return False
        if not urls.basename(self._url).lower().endswith((".gz", ".tgz")):
            return True
        # Many servers call a .tar.gz's own compression an encoding. Others do add a second one.
        return zlib.decompressobj(wbits=31).decompress(body.peek(), 2) == _GZIP_MAGIC


class _SessionWithoutRedirects(requests.Session):
    """Follows no redirects. Even with allow_redirects=False, requests reads their whole body."""

    def get_redirect_target(self, resp: requests.Response) -> None:
        return None


def _follow_redirects(
    session: requests.Session, url: str, headers: dict[str, str]
) -> requests.Response:
    """GET a URL. Never go from https to http, and send its password only to its own origin."""
    first, location = urlsplit(url), url
    login = unquote_to_bytes(first.username or ""), unquote_to_bytes(first.password or "")
    for _ in range(MAX_REDIRECTS + 1):
        at = urlsplit(location)
        is_origin = (at.scheme, at.hostname, at.port) == (first.scheme, first.hostname, first.port)
        response = session.get(
            location,
            headers=headers,
            auth=requests.auth.HTTPBasicAuth(*login) if is_origin and any(login) else None,
            # Plain http is only for this machine, and a proxy would take it elsewhere.
            proxies={"no_proxy": at.hostname or ""} if at.scheme == "http" else None,
            stream=True,
            timeout=TIMEOUTS,
        )
        if not response.is_redirect:
            return response
        response.close()
        location = urljoin(location, response.headers["Location"].encode("latin-1").decode())
        if urls.scheme(location) not in ("https", at.scheme) or urls.problem(location):
            raise StorageError(
                f"{urls.shown(url)} redirects to {urls.shown(location)!a}, which is not followed; "
                "use a URL that stays on https://"
            )
    raise StorageError(
        f"{urls.shown(url)} redirects more than {MAX_REDIRECTS} times; use the file's own URL"
    )


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Turn the errors of requests and urllib3 into StorageErrors that quote `url`."""
    try:
        yield
    except (ValueError, OSError, urllib3.exceptions.HTTPError) as error:
        if fault := certificate_fault(error):
            raise StorageError(
                f"{url}: cannot verify the server's certificate ({fault}); if it comes from a "
                "private authority, set REQUESTS_CA_BUNDLE to a PEM file with that authority's "
                "certificate"
            ) from None
        if isinstance(error, ValueError):
            raise StorageError(
                f"{url}: the URL, a proxy's or the server's answer is malformed "
                f"({type(error).__name__}); check the URL and HTTPS_PROXY"
            ) from None
        *_, root = causes(error)
        raise StorageUnavailable(
            f"{url}: the connection failed ({type(root).__name__}); check the URL and the network"
        ) from None


def _status_error(url: str, status: int) -> StorageError:
    if status in (404, 410):
        return NotInStorage(f"{url} does not exist ({status}); check the URL")
    if status in (401, 403):
        return AccessDenied(
            f"{url}: access denied ({status}); check the URL's credentials, "
            "and sign it again if it has expired"
        )
    if is_transient(status):
        return StorageUnavailable(f"{url}: the server answered {status}; try later")
    return StorageError(f"{url}: expected a file, got the status {status}; check the URL")


def _changed(entry: Entry) -> ObjectChanged:
    return ObjectChanged(f"{urls.shown(entry.url)} changed while it was being read")


def _timestamp(http_date: str) -> float:
    """Return a date as seconds since the epoch, or 0 if it is not a date."""
    try:
        moment = parsedate_to_datetime(http_date)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError):
        return 0.0
