"""A request's headers as granian gives them, in the forms that the rest of the server reads."""

import io
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from cortex.lib.errors import InputError
from cortex.lib.wording import quote
from cortex.serve.engine.contract import HEAD, UNDERSCORED
from cortex.serve.head import Head
from cortex.serve.headers import HeaderMapping

# granian withholds a value that is not ASCII. This takes its place, and matches no key or origin.
_WITHHELD = "\xbf"


@lru_cache(maxsize=64)
def _http_name(wsgi_name: str) -> str:
    return wsgi_name.lower().replace("_", "-")


class Headers(HeaderMapping):
    __slots__ = ("by_name",)

    def __init__(self, given: Any) -> None:
        pairs = given.items()
        self.by_name: dict[str, str] = dict(pairs)
        if not len(pairs) == len(self.by_name) == len(given):
            self.by_name = {name: ", ".join(given.get_all(name)) for name in given}
            self.by_name |= {name: _WITHHELD for name in given if given.get(name) is None}

    def get(self, name: str, default: Any = None) -> Any:
        if (value := self.by_name.get(name.lower(), default)) is _WITHHELD:
            raise InputError(f"the header {quote(name)} must be ASCII; percent-encode its value")
        return value

    def by_wsgi_name(self, name: str) -> str | None:
        return self.by_name.get(_http_name(name))

    def size(self) -> int:
        values = self.by_name
        return len("".join(values)) + len("".join(values.values())) + 4 * len(values)

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __len__(self) -> int:
        return len(self.by_name)

    def __repr__(self) -> str:
        return repr(self.by_name)


def environ_of(head: Head, headers: Headers, query: str, body: bytes, port: int) -> dict[str, Any]:
    named = headers.by_name.items()
    environ: dict[str, Any] = {
        f"HTTP_{name.upper().replace('-', '_')}": value for name, value in named if "_" not in name
    }
    for name in ("HTTP_CONTENT_LENGTH", "HTTP_TRANSFER_ENCODING"):
        environ.pop(name, None)
    if (kind := environ.pop("HTTP_CONTENT_TYPE", None)) is not None:
        environ["CONTENT_TYPE"] = kind
    return environ | {
        HEAD: head,
        UNDERSCORED: {name: value for name, value in named if "_" in name},
        "REQUEST_METHOD": head.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": head.path,
        "QUERY_STRING": query,
        "CONTENT_LENGTH": str(len(body)),
        "REMOTE_ADDR": head.client,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": str(port),
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
