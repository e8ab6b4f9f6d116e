"""Where requests go, and their bytes on the wire."""

import re
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from msgspec import Struct

from cortex import __version__
from cortex.tools.bench.bodies import Body
from cortex.tools.bench.errors import BadArgument

Headers = tuple[tuple[str, str], ...]

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\x00-\x08\x0a-\x1f\x7f]*)", re.ASCII)
_URL_PUNCTUATION = "%/:?@!$&'()*+,;="


class Endpoint(Struct, frozen=True):
    secure: bool
    host: str
    port: int
    path: str
    query: str
    headers: Headers

    def __str__(self) -> str:
        """Without the query, which may hold a key."""
        return f"{'https' if self.secure else 'http'}://{self._authority()}{self.path}"

    def post(self, body: Body) -> bytes:
        headers = [("Content-Type", body.content_type), ("Content-Length", str(len(body.data)))]
        return self._head("POST", self._target(), [*headers, *self.headers]) + body.data

    def get_summary(self) -> bytes:
        return self._get(self._target())

    def get_metrics(self) -> bytes:
        """Beside /predict, as a proxy may have put a prefix before both."""
        prefix, _, last = self.path.rpartition("/")
        return self._get(f"{prefix}/metrics" if last == "predict" else "/metrics")

    def _get(self, target: str) -> bytes:
        about_predictions = ("content-", "accept")
        headers = (x for x in self.headers if not x[0].lower().startswith(about_predictions))
        return self._head("GET", target, headers)

    def _head(self, method: str, target: str, headers: Iterable[tuple[str, str]]) -> bytes:
        ours = [("Host", self._authority()), ("User-Agent", f"cortex-bench/{__version__}")]
        last = {name.lower(): f"{name}: {value}" for name, value in (*ours, *headers)}
        lines = [f"{method} {target} HTTP/1.1", *last.values(), "", ""]
        return "\r\n".join(lines).encode(errors="surrogateescape")

    def _target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path

    def _authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.secure else 80) else f"{host}:{self.port}"


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def read_url(url: str, headers: Headers) -> Endpoint:
    """No error repeats the URL, which may hold a key."""
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        if not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
            raise ValueError
    except ValueError:
        raise BadArgument("TARGET: expected a URL such as http://localhost:8888/predict") from None
    if parts.username is not None:
        raise BadArgument("TARGET: give credentials with --header, and not in the URL")
    secure = parts.scheme == "https"
    path, query = (
        quote(part, _URL_PUNCTUATION, errors="surrogateescape")
        for part in (parts.path or "/predict", parts.query)
    )
    return Endpoint(secure, host, port or (443 if secure else 80), path, query, headers)


def read_headers(lines: Iterable[str]) -> Headers:
    """No error repeats a header, which may hold a key."""
    headers = []
    for number, line in enumerate(lines, 1):
        # A key read from a file with CRLF line ends brings the CR along.
        if not (match := _HEADER.fullmatch(line.strip())):
            raise BadArgument(f'--header number {number}: expected "Name: value" on one line')
        if match[1].lower() in ("content-length", "transfer-encoding"):
            raise BadArgument(f"--header number {number}: the body's length is set for you")
        headers.append((match[1], match[2].strip()))
    return tuple(headers)
