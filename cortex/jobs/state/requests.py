"""Stores async requests, from their arrival until their results expire.

requests/waiting/<id>    a line of RequestMetadata, and then the body
requests/begun/<id>      an empty file, while a worker has the request
requests/answers/<id>    CallResult
requests/failed/<id>     what was in waiting/, for `cortex job retry async`
requests/queue.sqlite    their queue, if that is local
"""

import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from cortex.config.spec import ApiSpec
from cortex.jobs.queues import MessageQueue
from cortex.jobs.state.jobs import JobStore, QueueLocation
from cortex.jobs.state.records import (
    CallResult,
    RequestHeader,
    RequestMetadata,
    decode_message,
    decode_record,
    encode_message,
)
from cortex.lib.errors import StorageError, Unavailable

_REQUEST_ID = re.compile(r"[0-9a-f]{32}")
_SECRET_HEADERS = {"authorization", "proxy-authorization", "x-api-key", "cookie"}
_DEPTH_SECONDS = 1.0  # how long SQS's count of messages is reused, as it lags anyway
_LOST_SECONDS = 300.0  # a request that has waited so long is sent again if the queue is empty


class RequestStore:
    """Holds an API's async requests and results. It is thread-safe, and raises StorageError."""

    def __init__(self, jobs: JobStore, spec: ApiSpec) -> None:
        self._jobs, self._spec, self.strays = jobs, spec, jobs.strays
        self._folder = folder = jobs.root / "requests"
        self._waiting, self._begun = folder / "waiting", folder / "begun"
        self._results, self._failed = folder / "answers", folder / "failed"
        self._lock = threading.Lock()  # guards the three below
        self._depth, self._counted_at, self._arriving = 0, float("-inf"), 0

    @cached_property
    def queue(self) -> MessageQueue:
        """Open the requests' queue."""
        self._jobs.make_private()
        spec, url = self._spec, self._folder.url
        return QueueLocation(spec.jobs.queue, spec.name, url, self._jobs.state_dir).open()

    def accept(self, metadata: RequestMetadata, body: bytes) -> str:
        """Store and queue a request, and return its id. Raises Unavailable if too many wait."""
        id = secrets.token_hex(16)
        headers = {name: x for name, x in metadata.headers.items() if name not in _SECRET_HEADERS}
        self._reserve()
        try:
            self._waiting.create(id, encode_message(RequestMetadata(headers, metadata.query), body))
            self._send(id)
        except StorageError:
            with suppress(StorageError):
                self._waiting.remove(id)
            raise
        finally:
            with self._lock:
                self._arriving -= 1
                self._depth += 1
        return id

    def _reserve(self) -> None:
        """Count one more request against `jobs.max_backlog`."""
        with self._lock:
            now = time.monotonic()
            if not self.queue.lag_seconds or now > self._counted_at + _DEPTH_SECONDS:
                self._depth, self._counted_at = self.queue.depth(), now
            if self._depth + self._arriving >= self._spec.jobs.max_backlog:
                raise Unavailable("too many requests are waiting (jobs.max_backlog); try again")
            self._arriving += 1

    def _send(self, id: str) -> None:
        self.queue.send([encode_message(RequestHeader(self._spec.name, id))])

    def id_in(self, message: bytes) -> str | None:
        """Return the id in a queue's message, or None if it is no request to this API.

        Raises JobError if the message cannot be read.
        """
        header, _ = decode_message(message)
        if isinstance(header, RequestHeader) and header.api == self._spec.name:
            return header.id
        return None

    def look_up(self, id: str) -> CallResult | str | None:
        """Return a request's result, or else its status, or None if it is unknown or expired."""
        if not _REQUEST_ID.fullmatch(id):
            return None
        if (result := self._results.get(id, CallResult)) is None:
            if self._begun.has(id):
                return "in_progress"
            if self._waiting.has(id):
                return "in_queue"
            result = self._results.get(id, CallResult)  # it may have finished just now
        return result if result and not self._has_expired(result.time) else None

    def begin(self, id: str) -> tuple[RequestMetadata, bytes] | None:
        """Mark a request as in progress and return it, or return None if it needs no work."""
        if not _REQUEST_ID.fullmatch(id):
            return None
        if self._results.has(id) or (data := self._waiting.read(id)) is None:
            self._forget(id)
            return None
        self._begun.put(id)
        line, _, body = data.partition(b"\n")
        return decode_record(line, RequestMetadata, self._waiting.url_of(id)), body

    def finish(self, id: str, result: CallResult) -> bool:
        """Store a request's result. Return False if it had one already, which is kept."""
        if result.error is not None and (data := self._waiting.read(id)) is not None:
            self._failed.put(id, data)
        is_first = self._results.create(id, result)
        self._forget(id)
        return is_first

    def _forget(self, id: str) -> None:
        self._begun.remove(id)
        self._waiting.remove(id)

    def failures(self) -> Iterator[dict[str, object]]:
        """Yield the id, real cause and body of each request that has failed."""
        for id, result, data in self._failures():
            body = data.partition(b"\n")[2]
            yield {"id": id, "error": result.cause, "input": body.decode(errors="replace")}

    def _failures(self) -> Iterator[tuple[str, CallResult, bytes]]:
        """Yield the id, result and stored form of each request that has failed."""
        for id in self._failed.names():
            result, data = self.look_up(id), self._failed.read(id)
            if isinstance(result, CallResult) and result.error is not None and data is not None:
                yield id, result, data

    def retry(self) -> int:
        """Queue the failed requests again under their ids, and return how many there were."""
        count = 0
        for id, _, data in self._failures():
            self._waiting.put(id, data)
            self._results.remove(id)
            self._failed.remove(id)
            self._send(id)
            count += 1
        return count

    def sweep(self) -> None:
        """Remove the results that have expired, and queue again what the queue has lost."""
        for folder in (self._results, self._failed):
            for entry in folder.entries():
                if self._has_expired(entry.modified + 1):  # S3 counts in whole seconds
                    folder.remove(entry.name)
        if not self.queue.depth():
            for entry in self._waiting.entries():
                if entry.modified < time.time() - _LOST_SECONDS:
                    self._send(entry.name)

    def _has_expired(self, since: float) -> bool:
        return time.time() > since + self._spec.jobs.result_ttl
