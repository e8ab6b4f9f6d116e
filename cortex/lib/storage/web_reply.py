"""What a web server's answer says about a file, and the file's bytes in it."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from datetime import timezone
from email.utils import parsedate_to_datetime

import requests

from cortex.lib.errors import StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.base import CHUNK_BYTES
from cortex.lib.wording import quote

_RANGE = re.compile(r"(?i)bytes[ =]([0-9]{1,19})-[0-9]+/([0-9]{1,19})")
_GZIP_MAGIC = b"\x1f\x8b"


class Reply:
    def __init__(self, url: str, response: requests.Response) -> None:
        self._url = url
        self._headers = headers = response.headers
        self._raw = response.raw
        self._encoding = headers.get("Content-Encoding", "").strip().lower() or "identity"
        self.status = response.status_code
        self.modified = _seconds(headers.get("Last-Modified", ""))
        self.start = 0  # where in the file the body starts
        self.size: int | None = None  # of the whole file, if the headers can be believed
        if self._encoding != "identity":
            return
        length = headers.get("Content-Length", "")
        if self.status == 206 and (match := _RANGE.fullmatch(headers.get("Content-Range", ""))):
            self.start, self.size = int(match[1]), int(match[2])
        elif self.status == 200 and "Transfer-Encoding" not in headers:
            self.size = int(length) if re.fullmatch(r"[0-9]{1,19}", length) else None

    @property
    def validator(self) -> str:
        """Changes when the file does. Empty if the server gives nothing that would."""
        etag = self._headers.get("ETag", "")
        if etag and not etag.startswith("W/"):
            return etag
        # A file may change again within its second, and some servers always give the present.
        if self.modified and abs(_seconds(self._headers.get("Date", "")) - self.modified) > 1:
            return f"{etag}@{self.modified:.0f}"
        return etag

    def is_page(self) -> bool:
        """Whether it is HTML, as from a login form. If it is labelled so, this reads the body."""
        if not self._headers.get("Content-Type", "").lower().startswith("text/html"):
            return False
        return next(self.chunks(), b"").lstrip().startswith(b"<")

    def chunks(self) -> Iterator[bytes]:
        """The body, less any encoding that the server put on the file."""
        shown = urls.shown(self._url)
        if self._encoding not in ("identity", "gzip", "x-gzip"):
            raise StorageError(
                f"{shown} comes with the Content-Encoding {quote(self._encoding)}; "
                "serve it as it is, or with gzip"
            )
        self._raw.auto_close = False  # a buffer takes a closed stream for an error
        body = io.BufferedReader(self._raw, CHUNK_BYTES)
        try:
            stream = gzip.GzipFile(fileobj=body) if self._is_wrapped(body) else body
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
        except EOFError:
            raise ConnectionAbortedError from None
        except (gzip.BadGzipFile, zlib.error):
            raise StorageError(
                f"{shown} is not the gzip that its Content-Encoding says; correct that header"
            ) from None

    def _is_wrapped(self, body: io.BufferedReader) -> bool:
        if self._encoding == "identity":
            return False
        if not urls.basename(self._url).lower().endswith((".gz", ".tgz")):
            return True
        # Many servers call a .tar.gz's own compression an encoding. Others do add a second.
        return zlib.decompressobj(wbits=31).decompress(body.peek(), 2) == _GZIP_MAGIC


def _seconds(date: str) -> float:
    try:
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError):
        return 0.0
