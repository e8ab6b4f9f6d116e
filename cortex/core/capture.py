"""Captures a sample of requests and their replies, masked, as lines of examples.

A thread does the writing. If storage fails or falls behind, lines are dropped and no request waits.
"""

import base64
import json
import random
import re
import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import gmtime, strftime, time
from typing import Any

from msgspec import Struct

from cortex.config.spec import CaptureSpec
from cortex.core.bodies import NOT_JSON, HttpBody, json_or_text
from cortex.core.http import HttpRequest
from cortex.lib.errors import HTTPError, StorageError
from cortex.lib.examples import CAPTURE_FILE_SUFFIX, FORMAT_VERSION, INLINE, MASKED
from cortex.lib.log import RateLimit, logger, timestamp
from cortex.lib.metrics.prometheus import Snapshot, counter
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Writable

# A masked value is also masked wherever else it appears, if it has this many characters. A shorter
# one would turn up by chance.
MIN_REPEAT = 4
MAX_SEARCHED = 64 * 1024**2  # the masked values of one line, times the characters left in it
_CREDENTIAL = re.compile(
    r"(?i)(.*[-_.])?(key|sig|auth|authorization|jwt|pwd)"
    r"|.*(apikey|token|secret|password|passwd|signature|credentials?)"
)

MAX_FILE_BYTES = 1024**2  # a file is larger only if it holds one larger line
_PARTS = 16  # one file takes at most a sixteenth of `capture.max_size`, and of `capture.max_age`
_SWEEP_SECONDS = 60.0
# For this long a file is rewritten with each new line. A file for each write would be too many.
_GROWING_SECONDS = 3600.0
MAX_EXCHANGE_BYTES = 4 * 1024**2  # a request and its reply count together
MAX_QUEUED_BYTES = 32 * 1024**2
_OVERHEAD_BYTES = 256  # counted for each queued request, so that empty ones fill the queue too


class Exchange(Struct, frozen=True):
    """Holds what is captured of one request and its reply. The only headers are content types."""

    id: str
    body: HttpBody
    content_type: str
    query: Sequence[tuple[str, str]]
    status: int
    response: bytes
    response_type: str  # empty for a stream, which is not captured
    version: str | None

    @classmethod
    def of(cls, http: HttpRequest) -> "Exchange":
        """Return the parts of an answered `/predict` request, still unparsed."""
        body, reply = http.body, http.reply
        assert isinstance(body, HttpBody)
        return cls(
            http.id,
            body,
            http.headers.get("content-type", ""),
            [pair for pair in http.query.multi_items() if pair[0] != "debug"],
            reply.status,
            reply.body,
            reply.declared_type() if reply.rest is None else "",
            next((value for name, value in reply.headers if name == "X-Model-Version"), None),
        )


class Capture:
    """Queues sampled requests, and writes them on a thread of its own."""

    def __init__(self, spec: CaptureSpec, files: "CaptureFiles") -> None:
        self._spec = spec
        self._files = files
        self._masks = Masks(spec.mask)
        self._random = random.Random()  # user code may seed the shared one
        self._wake, self._is_closing = threading.Event(), False
        self._lock = threading.Lock()  # guards the three below
        self._queue: deque[Callable[[], bytes | None]] = deque()
        self._bytes = 0
        self._counts = Counter(dict.fromkeys(("written", "dropped", "skipped"), 0))
        self._writer = threading.Thread(target=self._run, name="cortex-capture", daemon=True)
        self._writer.start()

    def is_sampled(self) -> bool:
        """Decide at random whether a request is to be captured."""
        return self._random.random() < self._spec.share

    def add(self, http: HttpRequest) -> None:
        """Queue an answered request, masked if need be. It never waits for storage or raises."""
        exchange = Exchange.of(http)
        size = len(exchange.body.raw) + len(exchange.response)
        if size > MAX_EXCHANGE_BYTES:
            return self._count("skipped")
        size += _OVERHEAD_BYTES
        if self._bytes + size > MAX_QUEUED_BYTES:
            return self._count("dropped")
        line: Callable[[], bytes | None] = partial(self._line, exchange, time())
        if self._spec.mask or any(is_credential(key) for key, _ in exchange.query):
            if (masked := line()) is None:
                return self._count("skipped")
            line = partial(bytes, masked)
        with self._lock:
            self._queue.append(line)
            self._bytes += size
        if self._bytes > MAX_QUEUED_BYTES // 4:
            self._wake.set()
        return None

    def snapshot(self) -> Snapshot:
        """Return the capture's metrics."""
        with self._lock:
            text = "Requests drawn for capture, by what became of them."
            return {"cortex_captures": counter(text, "result", self._counts)}

    def close(self, timeout: float) -> None:
        """Write what is queued, waiting for up to `timeout` seconds."""
        self._is_closing = True
        self._wake.set()
        self._writer.join(timeout)

    def _line(self, exchange: Exchange, at: float) -> bytes | None:
        """Return the line for a request, or None if it cannot be masked."""
        fields: dict[str, object] = {}
        parts: dict[str, Any] = {}
        try:
            if (request := exchange.body.json()) is not NOT_JSON:
                parts["request"] = request
            elif self._spec.mask:
                return None
            else:
                fields["file"] = INLINE + base64.b64encode(exchange.body.raw).decode()
                fields["content_type"] = exchange.content_type
            if exchange.query:
                query: dict[str, list[str]] = {}
                for key, value in exchange.query:
                    query.setdefault(key, []).append(value)
                parts["query"] = {key: x[0] if len(x) == 1 else x for key, x in query.items()}
            if exchange.status != 200:
                fields["status"] = exchange.status
            if exchange.status < 400:  # an error's message may quote the request
                response = json_or_text(exchange.response, exchange.response_type)
                if response is not NOT_JSON:
                    parts["response"] = response
            fields = self._masks.apply(parts) | fields
            fields |= {"time": timestamp(at), "id": exchange.id}
            fields |= {"version": exchange.version, "format": FORMAT_VERSION}
            return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        except (HTTPError, RecursionError, ValueError):
            return None

    def _count(self, result: str, count: int = 1) -> None:
        with self._lock:
            self._counts[result] += count

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(self._files.pause)
            self._wake.clear()
            is_last = self._is_closing
            with self._lock:
                queued, self._queue, self._bytes = self._queue, deque(), 0
            count = len(queued)
            lines = list(filter(None, (queued.popleft()() for _ in range(count))))
            written = self._files.write(lines)
            self._count("skipped", count - len(lines))
            self._count("written", written)
            self._count("dropped", len(lines) - written)


class CaptureFiles:
    """Writes a capture's files, and removes the oldest to keep within its size and age.

    It is for one thread. Every worker and replica writes files of its own, and sweeps them all.
    """

    def __init__(
        self, spec: CaptureSpec, api: str, storage: Writable, clock: Callable[[], float] = time
    ) -> None:
        self.pause = 5.0 if urls.is_remote(spec.to) else 0.5  # seconds between writes
        self._spec = spec
        self._api = api
        self._storage = storage
        self._clock = clock
        self._own_names = re.compile(re.escape(api) + CAPTURE_FILE_SUFFIX)
        self._max_bytes = min(MAX_FILE_BYTES, spec.max_size // _PARTS)
        self._url, self._data, self._began = "", b"", 0.0  # the file that is being added to
        self._swept_at = self._bytes_since_sweep = self._free = 0.0
        self._warnings = RateLimit(1, 60.0)

    def write(self, lines: Sequence[bytes]) -> int:
        """Store lines, and return how many were written. With none, it still sweeps if due."""
        written, pending, size = 0, list[bytes](), 0
        try:
            if self._clock() > self._began + min(self._spec.max_age / _PARTS, _GROWING_SECONDS):
                self._data = b""
            for line in (each for each in lines if len(each) <= self._spec.max_size):
                if len(self._data) + size + len(line) > self._max_bytes:
                    written += self._flush(pending)
                    self._data, pending, size = b"", [], 0
                pending.append(line)
                size += len(line)
            written += self._flush(pending)
            self._sweep_if_due(0)
        except StorageError as error:
            self._data = b""
            if self._warnings.allows():
                logger.warning("captured requests are being dropped: %s", error)
        return written

    def _flush(self, lines: list[bytes]) -> int:
        """Add lines to the growing file, or to a new one, and return how many they are."""
        if not lines:
            return 0
        added = b"".join(lines)
        self._sweep_if_due(len(added))
        if not self._data:
            self._began = now = self._clock()
            when = f"{strftime('%Y%m%dT%H%M%S', gmtime(now))}.{int(now % 1 * 1000):03}Z"
            self._url = urls.join(self._spec.to, f"{self._api}-{when}-{uuid.uuid4().hex[:8]}.jsonl")
        self._storage.write_private(self._url, self._data + added)
        self._data += added
        self._bytes_since_sweep += len(added)
        return len(lines)

    def _sweep_if_due(self, incoming_bytes: int) -> None:
        """Remove old files. A failure fails the write too, or the capture would have no bound."""
        now, spec = self._clock(), self._spec
        is_due = now >= self._swept_at + min(_SWEEP_SECONDS, spec.max_age / _PARTS)
        if not is_due and self._bytes_since_sweep + incoming_bytes <= min(
            self._free, spec.max_size / _PARTS
        ):
            return
        files = [x for x in self._storage.walk(spec.to) if self._own_names.fullmatch(x.name)]
        size, kept = sum(each.size for each in files), set()
        for entry in sorted(files, key=lambda each: each.name):
            if size + incoming_bytes > spec.max_size or entry.modified < now - spec.max_age:
                self._storage.remove(entry.url)
                size -= entry.size
            else:
                kept.add(entry.url)
        if self._url not in kept:
            self._data = b""
        self._swept_at, self._bytes_since_sweep, self._free = now, 0, spec.max_size - size


class Masks:
    """Masks the values of the keys that `capture.mask` names, and any repeats of those values."""

    def __init__(self, names: Sequence[str]) -> None:
        self._paths = [name.strip().casefold().split(".") for name in names]
        self._paths += [[".".join(path)] for path in self._paths if len(path) > 1]

    def apply(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Return a line's `request`, `query` and `response`, masked.

        Raises ValueError if there is too much to search for repeats.
        """
        hidden = [value for key, value in parts.get("query", {}).items() if is_credential(key)]
        if not (hidden or self._paths):
            return parts
        parts = {name: self._mask_by_key(part, [], hidden) for name, part in parts.items()}
        if query := parts.get("query"):
            parts["query"] = {key: MASKED if is_credential(key) else x for key, x in query.items()}
        secrets = {text for text in _texts(hidden, with_keys=False) if len(text) >= MIN_REPEAT}
        rest = "\0".join(_texts(list(parts.values()), with_keys=True)) if secrets else ""
        if len(secrets) * len(rest) > MAX_SEARCHED:
            raise ValueError("too much to search")
        if repeated := [secret for secret in secrets if secret in rest]:
            parts = {name: _mask_repeats(part, repeated) for name, part in parts.items()}
        if parts.get("query") == MASKED:  # a line's query has to be a map
            del parts["query"]
        return parts

    def _mask_by_key(self, value: Any, above: list[str], hidden: list[Any]) -> Any:
        """Mask a name at any depth, and `a.b` as `b` inside `a`. Add the values to `hidden`."""
        if isinstance(value, list):
            return [
                self._mask_by_key(x, above, hidden) if isinstance(x, dict | list) else x
                for x in value
            ]
        if not isinstance(value, dict):
            return value
        masked: dict[str, Any] = {}
        for key, item in value.items():
            path = [*above, key.strip().casefold()]
            if any(path[-len(mask) :] == mask for mask in self._paths):
                hidden.append(item)
                masked[key] = MASKED
            else:
                masked[key] = self._mask_by_key(item, path, hidden)
        return masked


def is_credential(parameter: str) -> bool:
    """Tell whether a query parameter has a name that credentials usually go by."""
    return _CREDENTIAL.fullmatch(parameter.strip()) is not None


def _texts(value: Any, *, with_keys: bool) -> Iterator[str]:
    """Yield each text and number in a JSON value, in the form in which it is compared."""
    if isinstance(value, dict):
        value = [*(value if with_keys else ()), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item, with_keys=with_keys)
    elif type(value) in (str, int, float):
        yield _normalised(value)


def _normalised(value: object) -> str:
    return value.strip().casefold() if isinstance(value, str) else str(value).removesuffix(".0")


def _mask_repeats(value: Any, secrets: list[str]) -> Any:
    """Mask each text that holds a secret, each number that is one, and each map keyed by one."""
    if isinstance(value, list):
        return [_mask_repeats(item, secrets) for item in value]
    if isinstance(value, dict):
        if any(_normalised(key) in secrets for key in value):
            return MASKED
        return {key: _mask_repeats(item, secrets) for key, item in value.items()}
    text = _normalised(value)
    is_repeat = any(x in text for x in secrets) if isinstance(value, str) else text in secrets
    return MASKED if is_repeat else value
