"""Async requests in storage, from their arrival until their answers expire."""

import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from msgspec import Raw, Struct

from cortex.config.spec import ApiSpec
from cortex.jobs.queues.base import Queue
from cortex.jobs.state.folder import FORMAT, decode_record
from cortex.jobs.state.jobs import JobStore
from cortex.jobs.state.queues import open_queue
from cortex.jobs.state.records import RequestHeader, encode_message
from cortex.lib.errors import StorageError, Unavailable

REQUEST_ID = re.compile(r"[0-9a-f]{32}")
_NOT_STORED = {"authorization", "proxy-authorization", "x-api-key", "cookie"}
_DEPTH_SECONDS = 1.0  # for which a count that lags anyway is reused
_LOST_SECONDS = 300.0


class RequestMetadata(Struct, frozen=True):
    """The line before a request's body."""

    headers: dict[str, str]
    query: list[tuple[str, str]] = []
    format: int = FORMAT


class AsyncResult(Struct, frozen=True):
    time: float
    result: Raw = Raw(b"null")
    version: str | None = None
    error: str | None = None  # as /predict would tell its caller
    cause: str | None = None  # for the API's owner
    format: int = FORMAT


class RequestStore:
    """For any thread. Each method raises StorageError."""

    def __init__(self, jobs: JobStore, spec: ApiSpec) -> None:
        self._jobs, self._spec = jobs, spec
        self._folder = folder = jobs.root / "requests"
        self._waiting, self._begun = folder / "waiting", folder / "begun"
        self._answers, self._failed = folder / "answers", folder / "failed"
        self._lock = threading.Lock()  # guards the three below
        self._depth, self._counted_at, self._arriving = 0, float("-inf"), 0

    @cached_property
    def queue(self) -> Queue:
        self._jobs.make_private()
        spec = self._spec
        return open_queue(spec.jobs.queue, spec.name, self._folder, self._jobs.state_dir)

    def accept(self, envelope: RequestMetadata, body: bytes) -> str:
        """Its id, once it is durable. Raises Unavailable if the backlog is full."""
        id = secrets.token_hex(16)
        headers = {name: x for name, x in envelope.headers.items() if name not in _NOT_STORED}
        self._take_a_place()
        try:
            self._waiting.create(id, encode_message(RequestMetadata(headers, envelope.query), body))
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

    def _take_a_place(self) -> None:
        with self._lock:
            now = time.monotonic()
            if not self.queue.lag_seconds or now > self._counted_at + _DEPTH_SECONDS:
                self._depth, self._counted_at = self.queue.depth(), now
            if self._depth + self._arriving >= self._spec.jobs.max_backlog:
                raise Unavailable("too many requests are waiting (jobs.max_backlog); try again")
            self._arriving += 1

    def _send(self, id: str) -> None:
        self.queue.send([encode_message(RequestHeader(self._spec.name, id))])

    def look_up(self, id: str) -> AsyncResult | str | None:
        """Its answer, or else its status. None if there is no such request any more."""
        if not REQUEST_ID.fullmatch(id):
            return None
        if (answer := self._answers.get(id, AsyncResult)) is None:
            if self._begun.has(id):
                return "in_progress"
            if self._waiting.has(id):
                return "in_queue"
            answer = self._answers.get(id, AsyncResult)  # it may have come just now
        return answer if answer and not self._has_expired(answer.time) else None

    def begin(self, id: str) -> tuple[RequestMetadata, bytes] | None:
        """None if it needs no work."""
        if not REQUEST_ID.fullmatch(id):
            return None
        if self._answers.has(id) or (data := self._waiting.read(id)) is None:
            self._forget(id)
            return None
        self._begun.put(id, b"")
        line, _, body = data.partition(b"\n")
        return decode_record(line, RequestMetadata, self._waiting.place(id)), body

    def finish(self, id: str, answer: AsyncResult) -> bool:
        """False if it had an answer already, which stands."""
        if answer.error is not None and (data := self._waiting.read(id)) is not None:
            self._failed.put(id, data)
        is_first = self._answers.create(id, answer)
        self._forget(id)
        return is_first

    def _forget(self, id: str) -> None:
        self._begun.remove(id)
        self._waiting.remove(id)

    def failures(self) -> Iterator[tuple[str, AsyncResult, bytes]]:
        """Each with its request as it is stored."""
        for id in self._failed.names():
            answer, data = self.look_up(id), self._failed.read(id)
            if isinstance(answer, AsyncResult) and answer.error is not None and data is not None:
                yield id, answer, data

    def retry(self) -> int:
        """Queues those that have failed again, under their ids. Gives how many."""
        count = 0
        for id, _, data in self.failures():
            self._waiting.put(id, data)
            self._answers.remove(id)
            self._failed.remove(id)
            self._send(id)
            count += 1
        return count

    def sweep(self) -> None:
        """Removes what has expired, and queues again what the queue has lost."""
        for folder in (self._answers, self._failed):
            for entry in folder.entries():
                if self._has_expired(entry.modified + 1):  # S3 counts in whole seconds
                    folder.remove(entry.name)
        if not self.queue.depth():
            for entry in self._waiting.entries():
                if entry.modified < time.time() - _LOST_SECONDS:
                    self._send(entry.name)

    def _has_expired(self, since: float) -> bool:
        return time.time() > since + self._spec.jobs.result_ttl
