"""Takes a sample of requests and replies, masks it, and leaves the writing to a thread."""

import base64
import json
import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from functools import partial
from time import time
from typing import Any

from msgspec import Struct

from cortex.config.spec import CaptureSpec
from cortex.lib.errors import HTTPError
from cortex.lib.examples.format import FORMAT_VERSION, INLINE
from cortex.lib.examples.masking import Masks, is_credential
from cortex.lib.examples.segments import Segments
from cortex.lib.metrics.prometheus import Snapshot, counter

MAX_EXCHANGE_BYTES = 4 * 1024**2  # of a request and its reply together
MAX_QUEUED_BYTES = 32 * 1024**2
NOT_JSON: Any = object()
_OVERHEAD_BYTES = 256


class Exchange(Struct, frozen=True):
    """One request and its reply. The functions give a JSON value or NOT_JSON, and may be slow."""

    id: str
    body: bytes
    content_type: str
    request: Callable[[], Any]
    query: Sequence[tuple[str, str]]
    status: int
    response: Callable[[], Any]
    version: str | None
    size: int


class Capture:
    def __init__(self, spec: CaptureSpec, segments: Segments) -> None:
        self._spec = spec
        self._segments = segments
        self._masks = Masks(spec.mask)
        self._random = random.Random()  # user code may seed the shared one
        self._wake, self._is_closing = threading.Event(), False
        self._lock = threading.Lock()  # guards the three below
        self._queue: deque[Callable[[], bytes | None]] = deque()
        self._bytes = 0
        self._counts = Counter(dict.fromkeys(("written", "dropped", "skipped"), 0))
        self._writer = threading.Thread(target=self._run, name="cortex-capture", daemon=True)
        self._writer.start()

    def is_drawn(self) -> bool:
        return self._random.random() < self._spec.share

    def add(self, exchange: Exchange) -> None:
        """Never waits for storage, and never raises. What is to be masked is never queued."""
        size = exchange.size + _OVERHEAD_BYTES
        if exchange.size > MAX_EXCHANGE_BYTES:
            return self._count("skipped")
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
        with self._lock:
            text = "Requests drawn for capture, by what became of them."
            return {"cortex_captures": counter(text, "result", self._counts)}

    def close(self, timeout: float) -> None:
        self._is_closing = True
        self._wake.set()
        self._writer.join(timeout)

    def _line(self, exchange: Exchange, at: float) -> bytes | None:
        """None if it cannot be masked."""
        when = datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="milliseconds")
        fields: dict[str, object] = {}
        parts: dict[str, Any] = {}
        try:
            if (request := exchange.request()) is not NOT_JSON:
                parts["request"] = request
            elif self._spec.mask:
                return None
            else:
                fields["file"] = INLINE + base64.b64encode(exchange.body).decode()
                fields["content_type"] = exchange.content_type
            if exchange.query:
                query: dict[str, list[str]] = {}
                for key, value in exchange.query:
                    query.setdefault(key, []).append(value)
                parts["query"] = {key: x[0] if len(x) == 1 else x for key, x in query.items()}
            if exchange.status != 200:
                fields["status"] = exchange.status
            # An error's message may quote the request.
            if exchange.status < 400 and (response := exchange.response()) is not NOT_JSON:
                parts["response"] = response
            fields = self._masks.apply(parts) | fields
            fields |= {"time": when.replace("+00:00", "Z"), "id": exchange.id}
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
            self._wake.wait(self._segments.pause)
            self._wake.clear()
            is_last = self._is_closing
            with self._lock:
                queued, self._queue, self._bytes = self._queue, deque(), 0
            count = len(queued)
            lines = list(filter(None, (queued.popleft()() for _ in range(count))))
            written = self._segments.write(lines)
            self._count("skipped", count - len(lines))
            self._count("written", written)
            self._count("dropped", len(lines) - written)
