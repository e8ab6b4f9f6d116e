"""Async requests as Cortex's own gateway stores them."""

import re
from functools import cached_property

from cortex.jobs.queues.base import Queue, QueueMessage
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.requests import AsyncResult, RequestMetadata
from cortex.jobs.work.mailbox import keep
from cortex.jobs.work.patience import Patience
from cortex.lib.storage import urls

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:=-]{0,127}")


class GatewayTray:
    """A `Tray`. Each request has a folder with its `payload`, `status` and `result.json`."""

    def __init__(self, workloads: StateFolder, queue_url: str, lease: float) -> None:
        self._workloads, self._queue_url, self._lease = workloads, queue_url, lease

    @cached_property
    def queue(self) -> Queue:
        from cortex.jobs.queues.sqs import SqsQueue

        return SqsQueue(self._queue_url)

    def take(self, patiently: Patience) -> tuple[QueueMessage, str] | None:
        queue = patiently(lambda: self.queue)
        if (message := patiently(queue.receive, self._lease, queue.poll_seconds)) is None:
            return None
        if _ID.fullmatch(id := message.body.decode()):
            return message, id
        patiently(keep, self._workloads / "_strays", message, "it is not a request's id")
        patiently(queue.delete, message)
        return None

    def begin(self, id: str) -> tuple[RequestMetadata, bytes] | None:
        folder, kind = self._workloads / id, ""
        if folder.read("status") in (b"completed", b"failed"):
            return None
        if (payload := folder.read("payload")) is None:
            folder.put("status", b"failed")
            return None
        if urls.is_s3(folder.url):
            kind = folder.stores.s3().content_type(folder.place("payload"))
        folder.put("status", b"in_progress")
        return RequestMetadata({"content-type": kind or "application/json"}), payload

    def finish(self, id: str, answer: AsyncResult) -> bool:
        folder = self._workloads / id
        if answer.error is not None:  # its payload stays
            folder.put("error", str(answer.cause).encode())
            folder.put("status", b"failed")
            return True
        is_first = folder.create("result.json", bytes(answer.result))
        folder.put("status", b"completed")
        folder.remove("payload")
        return is_first

    def sweep(self) -> None:
        """The bucket's own rules expire them."""
