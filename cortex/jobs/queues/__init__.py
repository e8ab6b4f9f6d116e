"""Opens and deletes durable message queues: SQLite for one machine, and SQS for many."""

import hashlib
import re
from pathlib import Path

from cortex.config.spec import QueueSpec
from cortex.jobs.queues.base import MessageQueue
from cortex.jobs.queues.sqlite import SqliteQueue, delete_sqlite_queue
from cortex.lib.storage import urls


class QueueLocation:
    """Locates the queue that belongs to a folder of job state. Methods raise StorageError.

    Each such folder has a queue of its own, unless `queue.url` names one for all of an API's work.
    """

    def __init__(self, spec: QueueSpec, api: str, folder: str, state_dir: Path) -> None:
        self._spec = spec
        digest = hashlib.sha256(folder.encode(errors="replace")).hexdigest()[:16]
        suffix = ".fifo" if spec.fifo else ""
        self._name = f"cortex-{re.sub('[^A-Za-z0-9_-]', '-', api)[:48]}-{digest}{suffix}"
        if urls.is_remote(folder):
            self._path = state_dir / "queues" / f"{self._name}.sqlite"
        else:
            self._path = Path(folder, "queue.sqlite")

    def open(self) -> MessageQueue:
        """Open the queue, and create it if it does not exist."""
        if self._spec.type == "sqlite":
            return SqliteQueue(self._path)
        from cortex.jobs.queues.sqs import SqsQueue  # imports boto3

        return SqsQueue(self._spec.url or self._name)

    def delete(self) -> None:
        """Delete the queue, unless it is the one that `queue.url` names."""
        if self._spec.type == "sqlite":
            delete_sqlite_queue(self._path)
        elif self._spec.url is None:
            from cortex.jobs.queues.sqs import delete_sqs_queue  # imports boto3

            delete_sqs_queue(self._name)
